"""The classes of the formats with scale bytes, and `quantize`: validation and construction."""

from typing import Literal

import torch
from torch import Tensor

from mxtensor._backends.reference import global_scale_for
from mxtensor._formats import MX_FORMATS, NVFP4, Format, resolve_rule
from mxtensor._layouts import block_count, row_bytes
from mxtensor._ops import casts, library
from mxtensor._tensor.base import BlockScaledTensor, Parts, Spec
from mxtensor._tensor.pointers import has_values

GlobalScale = Tensor | float | Literal["row"] | None


class MXTensor(BlockScaledTensor):
    """Blocks of 32 elements that share a power-of-two scale."""

    @classmethod
    def from_parts(
        cls,
        qdata: Tensor,
        scale: Tensor,
        format: str | Format,
        *,
        axis: int = -1,
        length: int | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> BlockScaledTensor:
        """Wraps canonical bytes.

        Args:
            qdata, scale: The elements and their E8M0 scales, as the properties of those names give them, or as uint8.
            format: An MX format.
            axis: The axis that blocks run along.
            length: The number of values along it, where the last block is short.
            dtype: The dtype that it decodes to.
        """
        format = format_of_class(format, MXTensor, "an MX")
        return from_parts(qdata, scale, None, format, axis, length, dtype).as_subclass(cls)


class NVFP4Tensor(BlockScaledTensor):
    """Blocks of 16 FP4 elements that share an E4M3 scale, times a float32 global scale."""

    @classmethod
    def from_parts(
        cls,
        qdata: Tensor,
        scale: Tensor,
        global_scale: Tensor | float | None = None,
        *,
        axis: int = -1,
        length: int | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> BlockScaledTensor:
        """Wraps canonical bytes.

        Args:
            qdata, scale: The elements and their E4M3 scales, as the properties of those names give them, or as uint8.
            global_scale: It multiplies, and None stands for 1.
            axis, length, dtype: As for `MXTensor.from_parts`.
        """
        return from_parts(qdata, scale, global_scale, NVFP4, axis, length, dtype).as_subclass(cls)


BlockScaledTensor._classes |= {format.name: MXTensor for format in MX_FORMATS} | {NVFP4.name: NVFP4Tensor}


def format_of_class(name: str | Format, cls: type, kind: str) -> Format:
    format = Format.named(name)
    owner = BlockScaledTensor._classes[format.name]
    if owner is not cls:
        raise ValueError(f"{format} is not {kind} format; use {owner.__name__}.from_parts")
    return format


def quantize(
    x: Tensor,
    format: str | Format,
    axis: int = -1,
    scale_rule: str | None = None,
    global_scale: GlobalScale = None,
) -> BlockScaledTensor:
    """Packs `x` in blocks along `axis`.

    Args:
        x: A float32, bfloat16 or float16 tensor of any shape and stride.
        format: A format or its name.
        axis: The axis that blocks run along.
        scale_rule: How one-byte scales are rounded; by default, the format's own rule.
        global_scale: The float32 scale of nvfp4, fp8 and fp8_tensor. By default it comes from the largest finite
            magnitude of each matrix, or for fp8 of each row. Pass "row" for one a row, or positive values that
            broadcast to `x`; 1.0 turns it off.
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"quantize takes a tensor, not {type(x).__name__}; wrap it with torch.as_tensor")
    format = Format.named(format)
    rule = resolve_rule(format, scale_rule)
    library.check_float(x.dtype, "a tensor to quantize")
    if x.layout != torch.strided:
        raise TypeError(f"cannot quantize a tensor with layout {x.layout}; call .to_dense() first")
    axis = checked_axis(axis, x.dim())
    rows = (x.dequantize() if isinstance(x, BlockScaledTensor) else x.detach()).movedim(axis, -1)
    packed = casts.pack(rows, format, rule, _outer_scale(rows, axis, format, rule, global_scale))
    return BlockScaledTensor._wrap(Parts(*packed[:3]), Spec(format.name, axis, rule), x.shape, x.dtype)


def _outer_scale(rows: Tensor, axis: int, format: Format, rule: str, given: GlobalScale) -> Tensor | None:
    if not format.has_outer_scale:
        if given is not None:
            raise ValueError(f"{format} has no global scale; leave it out, or use nvfp4")
        return None
    if given is not None and not isinstance(given, str):
        return scale_per_row(given, rows, axis, "global_scale")
    if given not in (None, "row"):
        raise ValueError(f"global_scale is None, 'row', a number or a tensor, not {given!r}")
    maxima = casts.row_maxima(rows) if (given or format.outer_scale) == "row" else _matrix_maxima(rows, axis)
    return global_scale_for(maxima, rule, format)


def with_activations(
    weight: BlockScaledTensor, activations: str | Format | None, input_scale: Tensor | float | None = None
) -> BlockScaledTensor:
    """The same bytes, with products that quantize their dense operand to `activations`.

    `input_scale` is their static outer scale, one or one for each expert; without it, it is dynamic.
    """
    format = None if activations is None else Format.named(activations)
    if input_scale is not None:
        if format is None or not format.has_outer_scale:
            raise ValueError(f"a static input scale needs nvfp4, fp8 or fp8_tensor activations, not {format}")
        input_scale = scale_per_row(input_scale, weight._data, weight.axis, "input_scale")
    return weight._replace(weight._parts._replace(input_scale=input_scale), activations=format and format.name)


def checked_axis(axis: int, dimensions: int) -> int:
    if dimensions == 0:
        raise ValueError("a 0-dimensional tensor has no axis to block; add one with .unsqueeze(0)")
    if not -dimensions <= axis < dimensions:
        raise IndexError(f"axis {axis} is out of range for a tensor with {dimensions} dimensions")
    return axis % dimensions


def _matrix_maxima(rows: Tensor, axis: int) -> Tensor:
    """For each row, the largest finite magnitude of the matrix that it crosses or lies in."""
    maxima = casts.row_maxima(rows)
    if rows.dim() == 1 or rows.numel() == 0:
        return maxima
    shared = maxima.movedim(-1, axis).amax((-2, -1), keepdim=True).movedim(axis, -1)
    return shared.expand_as(maxima).contiguous()


def scale_per_row(scale: Tensor | float, rows: Tensor, axis: int, role: str) -> Tensor:
    """Spreads a scale that broadcasts to the logical tensor over `rows`, whose blocked axis is last."""
    library.check_not_freed(scale)
    given = torch.as_tensor(scale, dtype=torch.float32).detach()
    if isinstance(scale, bool) or (
        not torch.compiler.is_compiling() and has_values(given) and not (given.isfinite() & (given > 0)).all()
    ):
        raise ValueError(f"{role} must be positive and finite, but got {scale}; 1.0 turns it off")
    per_row = rows.new_empty((*rows.shape[:-1], 1), dtype=torch.float32)
    logical = per_row.movedim(-1, axis)
    if given.numel() == 1:
        given = given.reshape(())
    elif given.dim() == 1 and rows.dim() > 1:
        # A vector counts along the first unblocked dimension: experts, or a matrix's rows.
        given = given.reshape(-1, *[1] * (rows.dim() - 1)).movedim(-1, axis)
    trailing = zip(reversed(given.shape), reversed(logical.shape), strict=False)
    if given.dim() > logical.dim() or any(size not in (1, wanted) for size, wanted in trailing):
        raise ValueError(
            f"{role} of shape {tuple(given.shape)} must broadcast to {tuple(logical.shape)}; "
            "it cannot vary along the blocked axis"
        )
    logical.copy_(given)
    return per_row


def as_bytes(part: Tensor, role: str, *dtypes: torch.dtype) -> Tensor:
    accepted = dict.fromkeys((torch.uint8, *dtypes))
    if not isinstance(part, Tensor) or part.dtype not in accepted:
        found = part.dtype if isinstance(part, Tensor) else type(part).__name__
        raise TypeError(f"{role} must be a tensor of {' or '.join(map(str, accepted))}, not {found}")
    library.check_not_freed(part)
    return part.detach().view(torch.uint8)


def from_parts(
    qdata: Tensor,
    scale: Tensor,
    global_scale: Tensor | float | None,
    format: Format,
    axis: int = -1,
    length: int | None = None,
    dtype: torch.dtype = torch.float32,
) -> BlockScaledTensor:
    element = format.element
    library.check_float(dtype, "dtype")
    data = as_bytes(qdata, f"{format} qdata", torch.float4_e2m1fn_x2 if element.bits == 4 else element.dtype)
    scale = as_bytes(scale, f"the {format} scale", format.scale.dtype)
    library.check_devices(data, scale)
    axis = checked_axis(axis, data.dim())
    length = data.shape[axis] * 8 // element.bits if length is None else length
    shape = [*data.shape[:axis], length, *data.shape[axis + 1 :]]
    for role, part, size in (("qdata", data, row_bytes(format, length)), ("scale", scale, block_count(format, length))):
        expected = (*shape[:axis], size, *shape[axis + 1 :])
        if length < 0 or tuple(part.shape) != expected:
            raise ValueError(
                f"{format} values of shape {tuple(shape)} need {role} of shape {expected}, not {tuple(part.shape)}; "
                f"pass unswizzled parts in whole blocks of {format.block}, and `length` if the last is short"
            )
    data, scale = (library.contiguous_rows(part.movedim(axis, -1)) for part in (data, scale))
    per_row = None
    if format.has_global_scale:
        per_row = scale_per_row(1.0 if global_scale is None else global_scale, data, axis, "global_scale")
    return BlockScaledTensor._wrap(
        Parts(data, scale, per_row), Spec(format.name, axis, format.default_rule), shape, dtype
    )
