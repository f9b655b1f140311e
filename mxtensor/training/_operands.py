"""Casts operands as a recipe says, and multiplies them, packed or not."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mxtensor._backends.interface import Epilogue, Product, describe_device, group_of_each
from mxtensor._backends.training import HADAMARD_GAIN, HADAMARD_SIZE, Gated, group_alignment
from mxtensor._compat import constant_when_compiled
from mxtensor._formats import FORMATS, Format
from mxtensor._layouts import Packed, round_up
from mxtensor._ops import casts, product, quick
from mxtensor._ops import training as ops
from mxtensor.training._recipe import Recipe, format_of


@constant_when_compiled
def _alignment(format: str, device: torch.device) -> int:
    return group_alignment(FORMATS[format], describe_device(device))


def matrix_maxima(row_maxima: Tensor) -> Tensor:
    return F.pad(row_maxima, (0, 0, 0, 1)).amax(-2, keepdim=True)


def _group_maxima(row_maxima: Tensor, offsets: Tensor | None) -> Tensor:
    """(groups, 1, 1). Rows past the last offset fall into a spare group, which is dropped."""
    if offsets is None:
        return matrix_maxima(row_maxima).reshape(-1, 1, 1)
    groups = group_of_each(row_maxima.shape[0], offsets.contiguous())
    maxima = row_maxima.new_zeros(offsets.shape[0] + 1).scatter_reduce(0, groups, row_maxima[:, 0], "amax")
    return maxima[:-1, None, None]


def cast(
    x: Tensor | Gated,
    recipe: Recipe,
    by_row: bool,
    by_column: bool,
    offsets: Tensor | None = None,
    *,
    is_gradient: bool = False,
    is_weight: bool = False,
    hadamard: bool = False,
    maximum: Tensor | None = None,
) -> tuple[Any, Any]:
    """`x` and its transpose, packed in one pass; None for the one that is not wanted.

    NVFP4's global scale is one for each weight matrix, from `maximum` if that is given. Other operands take
    one a row and, down their columns, one a group, so that no token or expert depends on another.
    Those scales need all values first, so only other formats are cast straight from a `Gated`.
    """
    if not by_row and not by_column:
        return None, None
    format, rule = format_of(recipe, is_gradient), recipe.scale_rule
    offsets, hadamard = offsets if by_column else None, hadamard and by_column
    gated = x if isinstance(x, Gated) and not format.has_outer_scale else None
    if isinstance(x, Gated):
        x = x.values() if gated is None else x.stand_in()
    row_global = column_global = seeds = None
    if format.has_outer_scale and is_weight:
        shared = ops.global_scale_for(matrix_maxima(casts.row_maxima(x)) if maximum is None else maximum)
        shared = shared.expand(*x.shape[:-2], 1, 1)
        row_global, column_global = shared.expand(*x.shape[:-1], 1), shared.reshape(-1, 1, 1)
    elif format.has_outer_scale:
        maxima = casts.row_maxima(x)
        row_global = ops.global_scale_for(maxima) if by_row else None
        if by_column:
            column_global = ops.global_scale_for(_group_maxima(maxima, offsets)) * (HADAMARD_GAIN if hadamard else 1)
    if is_gradient and recipe.stochastic_rounding:
        rule, seeds = "rceil", torch.randint(2**31 - 1, (2,), dtype=torch.int32, device=x.device)
    square, align = is_weight and bool(recipe.square_blocks), _alignment(format.name, x.device)
    choices = format.name, rule, by_row, by_column
    if quick.serves(x, offsets, x.shape[-2]):
        codes = quick.FORMAT_CODES[format.name], quick.RULE_CODES[str(rule)], by_row, by_column, square, hadamard, align
        source, *gating = (x, *quick.NOT_GATED) if gated is None else (*gated[:4], *gated.nonlinearity[1:])
        parts = quick.cast(source, offsets, row_global, column_global, seeds, *codes, *gating)
    elif gated is None:
        parts = ops.dual_cast(x, offsets, row_global, column_global, seeds, *choices, square, hadamard, align)
    else:
        parts = ops.gated_cast(*gated[:4], *gated.nonlinearity[1:], offsets, seeds, *choices, hadamard, align)
    tokens = x.shape[-2]
    if offsets is None:
        tokens = round_up(tokens, HADAMARD_SIZE) if hadamard else tokens
        if column_global is not None:
            column_global = column_global.reshape(*x.shape[:-2], 1, 1).expand(*x.shape[:-2], x.shape[-1], 1)
    rows = Packed(parts[0], parts[1], row_global, format, x.shape[-1]) if by_row else None
    return rows, Packed(parts[2], parts[3], column_global, format, tokens) if by_column else None


def multiply(
    a: Tensor | Packed,
    b: Packed,
    offsets: Tensor | None,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    across: bool = False,
    a_format: Format | None = None,
) -> Tensor:
    """`a @ b.T`, where `offsets` group the rows of `a` and `b` is a stack."""
    if isinstance(a, Packed) and not across and quick.serves(a.data, offsets, a.data.shape[0]):
        return quick.multiply(a, b, offsets, dtype, bias)
    # With dynamic=True, Dynamo makes a default float symbolic, and then fails to share it between autograd functions.
    epilogue = Epilogue(dtype, bias, alpha=1.0, beta=1.0)
    return product.multiply(Product(a, b, epilogue, offsets, across, a_format))


def multiply_columns(a: Packed, b: Packed, offsets: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`a @ b.T`, where `offsets` group the contraction and the result is a stack."""
    if offsets is None:
        return multiply(a, b, None, dtype)
    operands = a.data, a.scale, a.global_scale, b.data, b.scale, b.global_scale, offsets
    sizes = a.length, _alignment(a.format.name, offsets.device)
    if quick.serves(a.data, offsets, a.length):
        codes = quick.FORMAT_CODES[a.format.name], quick.FORMAT_CODES[b.format.name]
        return quick.outer_product(*operands, *codes, *sizes, dtype)
    return ops.outer_product(*operands, a.format.name, b.format.name, *sizes, dtype)


def multiply_plainly(a: Tensor, b: Tensor, offsets: Tensor | None, bias: Tensor | None = None) -> Tensor:
    """`a @ b` without quantization, in the dtype of `a`."""
    b = b.to(a.dtype)
    if offsets is not None:
        return ops.plain_product(a, b, offsets)
    with torch.autocast(a.device.type, enabled=False):
        return torch.mm(a, b) if bias is None else torch.addmm(bias.to(a.dtype), a, b)
