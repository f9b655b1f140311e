"""The one operator behind every product. `Product` in the backends' interface gives its meaning.

Its schema has no string, list or SymInt, so that a compiler can call it without Python. Two arguments stand in:

    kind      The operands' formats, the weight's layout and `across`, a byte each: see `kind_code`.
    length    A tensor of shape (length of b's blocked axis, 0). None stands for the last dimension of a dense `a`.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxtensor import _compat
from mxtensor._backends.interface import Epilogue, Kernel, Problem, Product, Repeat, group_of_each
from mxtensor._backends.selection import cached_choice, select
from mxtensor._formats import FORMATS, MXFP8, Format
from mxtensor._layouts import LAYOUTS, Packed
from mxtensor._ops import library
from mxtensor._ops.frozen import define_frozen
from mxtensor._ops.library import contiguous_rows

SIGNATURE = (
    "(Tensor a, Tensor? a_scale, Tensor? a_global, Tensor b, Tensor b_scale, Tensor? b_global, "
    "Tensor? offsets, Tensor? length, int kind, ScalarType out_dtype, Tensor? bias, float alpha, float beta) -> Tensor"
)
RELEASED_SCHEMA = (
    "product(Tensor a, Tensor? a_scale, Tensor? a_global, Tensor b, Tensor b_scale, Tensor? b_global, "
    "Tensor? bias, Tensor? offsets, str? a_format, str b_format, str b_layout, SymInt length, bool across, "
    "ScalarType out_dtype, float alpha, float beta) -> Tensor"
)
BIAS = 10  # Its place among the arguments.
# A code is a place in one of these. Exported programs store codes, so both only ever grow at the end.
CODED_FORMATS = (None, *FORMATS)
CODED_LAYOUTS = tuple(LAYOUTS)
MOST_PLANS = 4096


def kind_code(b_format: str, b_layout: str, a_format: str | None, across: bool) -> int:
    formats = CODED_FORMATS.index(b_format) | CODED_FORMATS.index(a_format) << 16
    return formats | CODED_LAYOUTS.index(b_layout) << 8 | int(across) << 24


@cache
def _kind(code: int) -> tuple[Format, str, Format | None, bool]:
    b_format, layout, a_format, across = code & 255, code >> 8 & 255, code >> 16 & 255, code >> 24
    if not b_format or max(b_format, a_format) >= len(CODED_FORMATS) or layout >= len(CODED_LAYOUTS) or across >> 1:
        raise ValueError(
            f"this mxtensor has no product of kind {code:#x}; upgrade to the one that exported the program"
        )
    formats = [FORMATS.get(CODED_FORMATS[each] or "") for each in (b_format, a_format)]
    return formats[0], CODED_LAYOUTS[layout], formats[1], bool(across)  # type: ignore[return-value]


def arguments_of(p: Product) -> tuple[Any, ...]:
    """The operator's arguments. A dense `a` must be as long as the blocked axis that it meets."""
    a, b, e = p.a, p.b, p.epilogue
    length = b.data.new_empty((b.length, 0)) if p.across or isinstance(a, Packed) else None
    a_scale, a_global, a_format = None, p.a_global, p.a_format
    if isinstance(a, Packed):
        a, a_scale, a_global, a_format, _, _ = a.canonical()
    kind = kind_code(b.format.name, b.layout, None if a_format is None else a_format.name, p.across)
    operands = a, a_scale, a_global, b.data, b.scale, b.global_scale, p.offsets
    return *operands, length, kind, e.out_dtype, e.bias, e.alpha, e.beta


def _product_of(arguments: tuple[Any, ...]) -> Product:
    a, a_scale, a_global, b, b_scale, b_global, offsets, length, kind, out_dtype, bias, alpha, beta = arguments
    b_format, layout, a_format, across = _kind(kind)
    weight = Packed(b, b_scale, b_global, b_format, a.shape[-1] if length is None else length.shape[0], layout)
    if a_scale is not None:
        a = Packed(a, a_scale, a_global, a_format, b.shape[-2] if across else weight.length)  # type: ignore[arg-type]
    return Product(
        a, weight, Epilogue(out_dtype, bias if beta else None, alpha, beta), offsets, across, a_format, a_global
    )


def checked(arguments: tuple[Any, ...]) -> Product:
    """The product that the operator's arguments describe, if they fit one another."""
    a, _, _, b, _, _, offsets, length = arguments[:8]
    if b.dim() != (2 if offsets is None else 3) or a.dim() == 0 or (length is not None and length.dim() == 0):
        raise RuntimeError("a product takes rows and one packed matrix, or a stack of them with offsets")
    library.check_devices(*arguments[:8], arguments[BIAS])
    p = _product_of(arguments)
    library.check_packed(*p.b)
    _check_left(p)
    _check_epilogue(p.epilogue._replace(bias=arguments[BIAS]), math.prod(a.shape[:-1]), p.columns)
    if offsets is not None:
        check_offsets_shape(offsets, b.shape[0])
        if arguments[BIAS] is not None:
            raise RuntimeError("a grouped product takes no bias; add it to the result")
    return p


def _check_left(p: Product) -> None:
    if isinstance(p.a, Packed):
        if p.a.data.dim() != 2 or p.a_format is None:
            raise RuntimeError("a packed left operand must be a matrix, and needs its format")
        return library.check_packed(*p.a)
    if p.a.dtype != torch.float64:
        library.check_float(p.a.dtype, "the dense operand of a product")
    check_contraction(p.a.shape, (p.b.data.shape[-2] if p.across else p.b.length, p.columns))
    if p.a_global is not None:
        library.check_global_scale(p.a_format or MXFP8, p.a_global, (math.prod(p.a.shape[:-1]),))


def _check_epilogue(e: Epilogue, rows: int, columns: int) -> None:
    if e.out_dtype != torch.float64:
        library.check_float(e.out_dtype, "a product's result")
        if e.bias is not None:
            library.check_float(e.bias.dtype, "the bias")
    shape = () if e.bias is None else tuple(e.bias.shape)
    padded = (1, 1, *shape)
    if len(shape) > 2 or padded[-2] not in (1, rows) or padded[-1] not in (1, columns):
        raise RuntimeError(f"a bias of shape {shape} does not broadcast to the result, {(rows, columns)}")


def static_scale(input_scale: Tensor, rows: int, offsets: Tensor | None) -> Tensor | None:
    """One global scale for each activation row. Joined weights that disagree use their largest."""
    if input_scale.numel() == 0:
        return None
    library.check_not_freed(input_scale)
    per_matrix = input_scale.amax(-2)
    if offsets is None:
        return per_matrix.expand(rows, 1)
    return per_matrix[group_of_each(rows, offsets).clamp(max=len(per_matrix) - 1)]


def check_offsets_shape(offsets: Tensor, groups: int | None = None) -> None:
    if offsets.dtype != torch.int32 or offsets.dim() != 1 or (groups is not None and offsets.shape[0] != groups):
        each = "group" if groups is None else f"of the {groups} groups"
        raise RuntimeError(
            f"offs must be int32 with one end offset for each {each}, but is {offsets.dtype} of shape "
            f"{tuple(offsets.shape)}; use counts.cumsum(0, dtype=torch.int32)"
        )


def check_contraction(left: tuple[int, ...], right: tuple[int, ...]) -> None:
    if left[-1] != right[-2]:
        raise RuntimeError(
            f"shapes {tuple(left)} and {tuple(right)} cannot be multiplied: {left[-1]} columns meet {right[-2]} rows"
        )


def check_offsets(offsets: Tensor, total: int) -> None:
    """Checks offsets that are on the host already. Reading a GPU's would synchronize."""
    if not offsets.is_cpu:
        return
    ends = [0, *offsets.tolist()]
    if ends != sorted(ends):
        group = next(i for i in range(len(ends)) if ends[i + 1] < ends[i])
        raise ValueError(
            f"offs must not decrease, but group {group} runs from {ends[group]} to {ends[group + 1]}; "
            "pass each group's end, as counts.cumsum(0, dtype=torch.int32) gives"
        )
    if ends[-1] > total:
        raise ValueError(f"offs ends at {ends[-1]}, past the {total} that there are to group")


class Plan(NamedTuple):
    kernel: Kernel
    problem: Problem
    repeat: Repeat | None
    must_copy: bool  # Some packed part is not contiguous along its rows.


@cached_choice
def _plans() -> dict[object, Plan]:
    return {}


def _with_contiguous_rows(operand: Any) -> Any:
    if not isinstance(operand, Packed):
        return operand
    return operand._replace(data=contiguous_rows(operand.data), scale=contiguous_rows(operand.scale))


def _plan(arguments: tuple[Any, ...]) -> Plan:
    p = checked(arguments)
    problem, e = p.problem(), p.epilogue
    kernel = select(problem)
    must_copy = any(part.stride(-1) != 1 for each in (p.a, p.b) if isinstance(each, Packed) for part in each[:2])
    return Plan(kernel, problem, kernel.prepare(p) if e.alpha == e.beta == 1 and not must_copy else None, must_copy)


def run(*arguments: Any) -> Tensor:
    """The operator's body. Arguments like those of an earlier call are not checked or planned again."""
    a, a_scale, a_global, b, b_scale, b_global, offsets, length, kind, out_dtype, bias, alpha, beta = arguments
    key = (  # Spelled out, since a call for each tensor would show in a small product's time.
        (a.shape, a.dtype, a.device, kind, out_dtype, alpha == beta == 1, not beta),
        (b.shape, b.dtype, b.device, b.stride(), b_scale.shape, b_scale.dtype, b_scale.device, b_scale.stride()),
        None if b_global is None else (b_global.shape, b_global.dtype, b_global.device, b_global.stride()),
        None if bias is None else (bias.shape, bias.dtype, bias.device, bias.stride()),
        None if a_global is None else (a_global.shape, a_global.dtype, a_global.device, a_global.stride()),
        None if offsets is None else (offsets.shape, offsets.dtype, offsets.device, offsets.stride()),
        None if a_scale is None else (a_scale.shape, a_scale.dtype, a_scale.device, a_scale.stride(), a.stride()),
        None if length is None else length.shape,
    )
    plans = _plans()
    plan = plans.get(key)
    if plan is None:
        if len(plans) >= MOST_PLANS:
            plans.clear()
        plan = plans[key] = _plan(arguments)
    kernel, problem, repeat, must_copy = plan
    if offsets is not None:
        check_offsets(offsets, problem.rows)
    if repeat is not None:
        if a_scale is not None:
            a = Packed(a, a_scale, a_global, problem.a_format, problem.depth)  # type: ignore[arg-type]
        return repeat(a, b, b_scale, b_global, bias, offsets, a_global)
    p = _product_of(arguments)
    if must_copy:
        p = p._replace(a=_with_contiguous_rows(p.a), b=_with_contiguous_rows(p.b))
    if kernel.takes_any_rank or a.dim() == 2:
        return kernel.run(p)
    return kernel.run(p._replace(a=a.reshape(problem.rows, problem.depth))).view(*a.shape[:-1], problem.columns)


def _product_fake(*arguments: Any) -> Tensor:
    p, a = checked(arguments), arguments[0]
    return a.new_empty((*a.shape[:-1], p.columns), dtype=p.epilogue.out_dtype)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    p = _product_of(inputs)
    ctx.save_for_backward(*p.b[:3], p.offsets)
    ctx.packing, ctx.across = p.b[3:], p.across
    ctx.epilogue = Epilogue(inputs[0].dtype, None, p.epilogue.alpha, p.epilogue.beta)
    ctx.bias = None if inputs[BIAS] is None else (inputs[BIAS].shape, inputs[BIAS].dtype)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """The weight stays packed, and a quantized left operand passes its gradient straight through."""
    *parts, offsets = ctx.saved_tensors
    grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if ctx.needs_input_grad[0]:
        grads[0] = multiply(Product(grad, Packed(*parts, *ctx.packing), ctx.epilogue, offsets, not ctx.across))
    if ctx.bias is not None and ctx.needs_input_grad[BIAS]:
        rows = grad.reshape(math.prod(grad.shape[:-1]), grad.shape[-1])
        grads[BIAS] = (rows * ctx.epilogue.beta).sum_to_size(ctx.bias[0]).to(ctx.bias[1])
    return tuple(grads)


def multiply(p: Product) -> Tensor:
    return (frozen_product if _compat.is_compiling_for_inference() else product)(*arguments_of(p))


def _released_product(*arguments: Any) -> Tensor:
    """The schema that programs exported by 0.1 name."""
    *operands, bias, offsets, a_format, b_format, layout, length, across, out_dtype, alpha, beta = arguments
    kind = kind_code(Format.named(b_format).name, layout, a_format and Format.named(a_format).name, across)
    return product(*operands, offsets, operands[0].new_empty((length, 0)), kind, out_dtype, bias, alpha, beta)


product = library.define(f"product.v2{SIGNATURE}", run, _product_fake)
frozen_product = define_frozen(f"frozen_product{SIGNATURE}", run, _product_fake)
torch.library.register_autograd(product, _backward, setup_context=_save_for_backward, lib=library.LIBRARY)
library.shorten_inference(product, run)
library.LIBRARY.define(RELEASED_SCHEMA, tags=(torch.Tag.pt2_compliant_tag,))
library.LIBRARY.impl("product", _released_product, "CompositeImplicitAutograd")
