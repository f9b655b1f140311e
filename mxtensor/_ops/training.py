"""Training's operators, registered when `mxtensor.training` is imported. `_backends.training` gives their meaning."""

import math
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from mxtensor import _compat
from mxtensor._backends import reference
from mxtensor._backends.interface import cast_problem
from mxtensor._backends.nonlinearity import Activation, Gating, Nonlinearity
from mxtensor._backends.selection import select
from mxtensor._backends.training import (
    HADAMARD_SIZE,
    TRAINED,
    TRAINING_RULES,
    DualCast,
    Gated,
    OuterProduct,
    Part,
    Parts,
    grouped_room,
)
from mxtensor._formats import Format
from mxtensor._layouts import Packed
from mxtensor._ops import library
from mxtensor._ops.library import check_part, contiguous_rows
from mxtensor._ops.product import check_offsets, check_offsets_shape, checked, frozen_product, product


def training_format(name: str | Format) -> Format:
    format = Format.named(name)
    if format not in TRAINED.formats:
        raise ValueError(
            f"no hardware trains in {format}; choose from {', '.join(map(str, TRAINED.formats))}, "
            f"or fine-tune for it with Recipe({format.name!r}, quantization_aware=True)"
        )
    return format


def _check_grouping(offsets: Tensor, format: Format, align: int) -> None:
    check_offsets_shape(offsets)
    if align not in (HADAMARD_SIZE, format.block):
        raise ValueError(f"{format} groups are aligned to {HADAMARD_SIZE} values or to a block, not to {align}")


def _checked_cast(*arguments: Any) -> DualCast:
    cast = DualCast(*arguments[:5], training_format(arguments[5]), *arguments[6:])  # type: ignore[call-arg]
    x, format = cast.x, cast.format
    library.check_float(x.dtype, "an operand of a quantized product")
    library.check_devices(*arguments[:5])
    if x.dim() not in ((2, 3) if cast.offsets is None else (2,)):
        raise ValueError(f"a dual cast takes a matrix, or without offsets a stack; got shape {tuple(x.shape)}")
    if cast.rule not in TRAINING_RULES:
        raise ValueError(f"a dual cast has no scale rule {cast.rule!r}; choose from {', '.join(TRAINING_RULES)}")
    if cast.square and (cast.hadamard or cast.offsets is not None):
        raise ValueError("square blocks are for weights, which take neither offsets nor the Hadamard transform")
    if cast.by_row:
        library.check_global_scale(format, cast.row_global, x.shape[:-1])
    if cast.by_column:
        library.check_global_scale(format, cast.column_global, (cast.groups, 1))
    if cast.seeds is not None:
        check_part("the seeds", cast.seeds, (2,), torch.int32)
        cast = cast._replace(seeds=cast.seeds.contiguous())
    if cast.offsets is None:
        return cast._replace(align=format.block)
    _check_grouping(cast.offsets, format, cast.align)
    return cast._replace(offsets=cast.offsets.contiguous())


def _run_cast(cast: DualCast) -> Parts:
    if cast.offsets is not None:
        check_offsets(cast.offsets, cast.x.shape[0])
    return select(cast.problem()).run(cast)


def _dual_cast(*arguments: Any) -> Parts:
    return _run_cast(_checked_cast(*arguments))


def _checked_gated(*arguments: Any) -> DualCast:
    gate, up, grad, part, activation, slope, limit, offsets, seeds, *options = arguments
    name, rule, by_row, by_column, hadamard, align = options
    if gate.dim() != 2 or (grad is None) != (Part(part) is Part.VALUES):
        raise ValueError("a gated cast takes matrices, and the result's gradient only for those of its operands")
    if training_format(name).has_outer_scale:
        raise ValueError(f"{name} needs its values' maxima first, so it has no gated cast; use dual_cast")
    for role, other in (("the gated values", up), ("their gradient", gate if grad is None else grad)):
        check_part(role, other, gate.shape, gate.dtype)
    library.check_devices(gate, up, grad)
    gated = Gated(gate, up, grad, part, Nonlinearity(Gating.SEPARATE, int(Activation(activation)), slope, limit))
    options = [name, rule, by_row, by_column, False, hadamard, align]
    return _checked_cast(gated.stand_in(), offsets, None, None, seeds, *options)._replace(gated=gated)


def row_hashes(x: Tensor) -> Tensor:
    """Of a matrix or a stack, along whichever axis lies together. It is no operator, since no graph holds it."""
    library.have_memory(x)
    bits = x if x.dtype == torch.float32 else x.view(torch.bfloat16)
    bits = bits.mT if bits.stride(-1) > bits.stride(-2) else bits
    return select(cast_problem("row_hashes", bits)).run(bits)


def _checked_outer(*arguments: Any) -> OuterProduct:
    offsets, a_format, b_format, tokens, align, out_dtype = arguments[6:]
    library.check_devices(*arguments[:7])
    library.check_float(out_dtype, "a product's result")
    operands = []
    for (data, scale, global_scale), name in ((arguments[:3], a_format), (arguments[3:6], b_format)):
        format = training_format(name)
        _check_grouping(offsets, format, align)
        for part, size in zip((data, scale), grouped_room(format, tokens, offsets.shape[0], align), strict=True):
            check_part(f"a part of {format} columns", part, (data.shape[0], size), torch.uint8)
        library.check_global_scale(format, global_scale, (offsets.shape[0], 1))
        operands.append(Packed(contiguous_rows(data), contiguous_rows(scale), global_scale, format, tokens))
    a, b = operands
    if a.format.block != b.format.block:
        raise ValueError(f"{a.format} and {b.format} have different block sizes, so their groups do not line up")
    return OuterProduct(a, b, offsets.contiguous(), align, out_dtype)


def _outer_product(*arguments: Any) -> Tensor:
    p = _checked_outer(*arguments)
    check_offsets(p.offsets, p.a.length)
    return select(p.problem()).run(p)


def _empty_plain_product(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[-1]) if b.dim() == 3 else (offsets.shape[0], a.shape[0], b.shape[1]))


def _suits_torch(operand: Tensor) -> bool:
    """Whether torch's own grouped kernel reads it, which asks for rows or columns that are 16-byte aligned."""
    strides = sorted(operand.stride())
    aligned = strides[0] == 1 and all(stride % 8 == 0 for stride in strides[1:]) and operand.data_ptr() % 16 == 0
    return aligned and operand.dtype == torch.bfloat16 and min(operand.shape) > 1


def _plain_product(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    """`F.grouped_mm` of a matrix and a stack or a matrix, for any strides, with zeros where no token reaches."""
    tokens = a.shape[0] if b.dim() == 3 else a.shape[1]
    check_offsets(offsets, tokens)
    tokens_are_rows = a.stride(1) == 1 if b.dim() == 3 else a.stride(0) == b.stride(1) == 1
    if a.is_cuda and tokens_are_rows and len(offsets) and b.shape[-1] % 8 == 0 and _suits_torch(a) and _suits_torch(b):
        out = _compat.grouped_mm(a, b, offsets)
        if b.dim() == 3:
            return out.masked_fill_(torch.arange(tokens, device=a.device)[:, None] >= offsets[-1], 0)
        return out.masked_fill_((offsets.diff(prepend=offsets.new_zeros(1)) == 0)[:, None, None], 0)
    out, ends = _empty_plain_product(a, b, offsets), [0, *offsets.tolist()]
    for group, (begin, end) in enumerate(pairwise(ends)):
        if b.dim() == 3:
            torch.mm(a[begin:end], b[group], out=out[begin:end])
        else:
            torch.mm(a[:, begin:end], b[begin:end], out=out[group])
    if b.dim() == 3:
        out[ends[-1] :] = 0
    return out


dual_cast = library.define(
    "dual_cast(Tensor x, Tensor? offsets, Tensor? row_global, Tensor? column_global, Tensor? seeds, str format, "
    "str rule, bool by_row, bool by_column, bool square, bool hadamard, int align) -> (Tensor, Tensor, Tensor, Tensor)",
    _dual_cast,
    lambda *arguments: _checked_cast(*arguments).empty_outputs(),
)
gated_cast = library.define(
    "gated_cast(Tensor gate, Tensor up, Tensor? grad, int part, int activation, float slope, float limit, "
    "Tensor? offsets, Tensor? seeds, str format, str rule, bool by_row, bool by_column, bool hadamard, int align)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    lambda *arguments: _run_cast(_checked_gated(*arguments)),
    lambda *arguments: _checked_gated(*arguments).empty_outputs(),
)
outer_product = library.define(
    "outer_product(Tensor a, Tensor a_scale, Tensor? a_global, Tensor b, Tensor b_scale, Tensor? b_global, "
    "Tensor offsets, str a_format, str b_format, SymInt tokens, int align, ScalarType out_dtype) -> Tensor",
    _outer_product,
    lambda *arguments: _checked_outer(*arguments).empty_output(),
)
plain_product = library.define(
    "plain_grouped_product(Tensor a, Tensor b, Tensor offsets) -> Tensor", _plain_product, _empty_plain_product
)
# An operator, so that a compiler cannot turn its division into a multiplication and move a block's rounding.
global_scale_for = library.define(
    'global_scale_for(Tensor maxima, str? rule=None, str format="nvfp4") -> Tensor',
    lambda maxima, rule=None, name="nvfp4": reference.global_scale_for(maxima, rule, Format.named(name)).contiguous(),
    lambda maxima, *others: maxima.new_empty(maxima.shape),
)

# A list, which is what `create_selective_checkpoint_contexts` takes.
PRODUCT_OPS = [product, outer_product, plain_product]


# Grouped products count every token, since to read a GPU's offsets would synchronize.
@register_flop_formula([product.overloadpacket, frozen_product.overloadpacket], get_raw=True)
def _product_flops(*arguments: Any, out_val: Tensor | None = None) -> int:
    p = checked(arguments)
    return 2 * math.prod(arguments[0].shape[:-1]) * p.b.data.shape[-2] * p.b.length


@register_flop_formula(outer_product.overloadpacket, get_raw=True)
def _outer_product_flops(*arguments: Any, out_val: Tensor | None = None) -> int:
    p = _checked_outer(*arguments)
    return 2 * p.a.data.shape[0] * p.b.data.shape[0] * p.a.length


@register_flop_formula(plain_product.overloadpacket)
def _plain_product_flops(a: torch.Size, b: torch.Size, offsets: torch.Size, out_shape: object = None) -> int:
    return 2 * a[0] * a[1] * b[-1]
