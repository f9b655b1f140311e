"""Quantize and dequantize for the FP8 formats, whose scales are float32."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from mxtensor._backends.interface import as_stack
from mxtensor._backends.triton import casts
from mxtensor._backends.triton.casts import locate_tile
from mxtensor._backends.triton.elements import E4M3, INFINITY_BITS, bits_of, decode, encode, from_bits
from mxtensor._backends.triton.launch import INTERPRETED, launch
from mxtensor._backends.triton.tiles import Strided, addresses, load_values, row_values, store_values, strided
from mxtensor._formats import FP8_BLOCK, Format
from mxtensor._layouts import Packed, divide_up, empty_parts

BLOCK = tl.constexpr(FP8_BLOCK.block)  # A program takes one block of each of its rows.
# Products divide elements by this and multiply their scales, so that a sum overflows only where its result would.
UNIT = tl.constexpr(256.0)
BAND_ROWS = 128 if INTERPRETED.value else 32  # The interpreter's cost is mostly per program.


@triton.jit
def _scale_for(maxima: tl.tensor) -> tl.tensor:
    scale = tl.maximum(tl.div_rn(maxima, tl.full(maxima.shape, E4M3.max, tl.float32)), 2.0**-126)
    return tl.where(maxima > 0, scale, 1.0)


@triton.jit(do_not_specialize=["row_tiles", "column_tiles"])
def fp8_quantize_kernel(
    x: Strided,
    given: Strided,
    data: Strided,
    scales: Strided,
    row_count: tl.tensor,
    length: tl.tensor,
    row_tiles: tl.tensor,
    column_tiles: tl.tensor,
    ROWS: tl.constexpr,
    SHARED: tl.constexpr,
) -> None:
    """`given` holds each row's scale or, if `scales` are to be written, its maximum. Without it each block has its own
    scale, which all of a program's rows share if `SHARED`.
    """
    matrix, first_row, start = locate_tile(row_tiles, column_tiles, ROWS, BLOCK)
    rows = first_row + tl.arange(0, ROWS)
    live = rows < row_count
    values = load_values(x, matrix, rows, live, start, length, BLOCK)
    magnitudes = bits_of(values) & 0x7FFFFFFF
    is_finite = magnitudes < INFINITY_BITS
    if given is None:
        top = tl.max(tl.where(is_finite, magnitudes, 0), 1)
        if SHARED:
            top = tl.maximum(top, tl.max(top, 0))
        scale = _scale_for(from_bits(top))
        tl.store(addresses(scales, matrix, rows, start // BLOCK), scale, live)
    else:
        scale = row_values(given, matrix, rows, live)
        if scales is not None:
            scale = _scale_for(scale)
            tl.store(addresses(scales, matrix, rows, 0), scale, live)  # A row's programs all store the same.
    codes = encode(tl.div_rn(values, tl.broadcast_to(scale[:, None], values.shape)), E4M3)
    codes = tl.where(is_finite, codes, E4M3.max_code + 1).to(tl.uint8)
    columns = start + tl.arange(0, BLOCK)[None, :]
    tl.store(addresses(data, matrix, rows[:, None], columns), codes, live[:, None] & (columns < length))


@triton.jit(do_not_specialize=["row_count", "row_tiles", "column_tiles"])
def fp8_dequantize_kernel(
    data: Strided,
    scales: Strided,
    out: Strided,
    row_count: tl.tensor,
    length: tl.tensor,
    row_tiles: tl.tensor,
    column_tiles: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """`scales` has one for each block, or one a row, which then broadcasts. Without it, the result is in UNITs."""
    matrix, first_row, start = locate_tile(row_tiles, column_tiles, ROWS, BLOCK)
    rows = first_row + tl.arange(0, ROWS)
    live = rows < row_count
    columns = start + tl.arange(0, BLOCK)[None, :]
    codes = tl.load(addresses(data, matrix, rows[:, None], columns), live[:, None] & (columns < length), other=0)
    values = decode(codes.to(tl.int32), E4M3)
    if scales is None:
        values *= 1 / UNIT
    else:
        values *= tl.load(addresses(scales, matrix, rows, start // BLOCK), live, other=1.0)[:, None]
    store_values(out, matrix, rows, live, start, length, values)


def _run(kernel: object, height: int, *tensors: Tensor | None, **constants: object) -> None:
    """The first tensor has a place for each value."""
    stacks = [None if tensor is None else as_stack(tensor) for tensor in tensors]
    assert stacks[0] is not None
    matrices, rows, length = stacks[0].shape
    device = stacks[0].device
    if rows == 1:  # Then no scale spans rows, and the matrices can share a program.
        stacks = [None if stack is None else stack.transpose(0, 1) for stack in stacks]
        matrices, rows, height = 1, matrices, BAND_ROWS
        constants = dict.fromkeys(constants, False)
    tiles = divide_up(rows, height), divide_up(length, FP8_BLOCK.block)
    arguments = *map(strided, stacks), rows, length, *tiles, height
    warps = 4 if height == BAND_ROWS else 16
    launch(kernel, matrices * tiles[0] * tiles[1], device, *arguments, **constants, num_warps=warps)


def quantize(x: Tensor, format: Format, rule: str, global_scale: Tensor | None, layout: str) -> tuple[Tensor, Tensor]:
    data, scale = empty_parts(format, x.shape[:-1], x.shape[-1], x.device)
    if global_scale is None:
        _run(fp8_quantize_kernel, format.block_rows, x, None, data, scale, SHARED=True)
    else:
        _run(fp8_quantize_kernel, BAND_ROWS, x, global_scale, data, None, SHARED=False)
    return data, scale


def quantize_activations(x: Tensor, format: Format, static: Tensor | None) -> Packed:
    """Rows that share no scale with each other, unless it is a `static` outer one."""
    data, scale = empty_parts(format, x.shape[:-1], x.shape[-1], x.device)
    outer = static
    if not format.has_outer_scale:
        _run(fp8_quantize_kernel, BAND_ROWS, x, None, data, scale, SHARED=False)
    elif static is not None:
        _run(fp8_quantize_kernel, BAND_ROWS, x, static, data, None, SHARED=False)
    else:
        maxima = casts.row_maxima(x)
        outer = torch.empty_like(maxima) if x.numel() else torch.ones_like(maxima)
        _run(fp8_quantize_kernel, BAND_ROWS, x, maxima, data, outer, SHARED=False)
    return Packed(data, scale, outer, format, x.shape[-1])


def elements_in_units(codes: Tensor) -> Tensor:
    """In bfloat16, which holds them exactly."""
    out = codes.new_empty(codes.shape, dtype=torch.bfloat16)
    _run(fp8_dequantize_kernel, BAND_ROWS, codes, None, out)
    return out


def dequantize(packed: Packed, dtype: torch.dtype) -> Tensor:
    out = packed.data.new_empty(packed.data.shape, dtype=dtype)
    scales = packed.scale if packed.global_scale is None else packed.global_scale
    _run(fp8_dequantize_kernel, BAND_ROWS, packed.data, scales, out)
    return out
