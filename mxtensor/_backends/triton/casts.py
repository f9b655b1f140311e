"""Quantize, dequantize and row maxima, each in one pass."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mxtensor._backends.interface import Product, as_stack
from mxtensor._backends.triton import settings
from mxtensor._backends.triton.blocks import (
    allows_ptx,
    global_scale_for,
    magnitude_bits,
    quantize_blocks,
    round_blocks,
    scale_rule,
    works_in_pairs,
)
from mxtensor._backends.triton.elements import (
    HEADROOM,
    INFINITY_BITS,
    codec,
    decode,
    decode_scale,
    from_bits,
)
from mxtensor._backends.triton.launch import launch, loop_count
from mxtensor._backends.triton.tiles import (
    LooseRows,
    PackedRows,
    Strided,
    is_transposed,
    join_pairs,
    load_code_pairs,
    load_scales,
    load_tile,
    load_values,
    packed_rows,
    row_values,
    store_scales,
    store_values,
    store_words,
    strided,
)
from mxtensor._formats import Format
from mxtensor._layouts import CANONICAL, SWIZZLED, Packed, divide_up, empty_parts, round_up


@triton.jit
def locate_tile(
    row_tiles: tl.tensor, column_tiles: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's matrix, first row and first column."""
    tile = tl.program_id(0).to(tl.uint32)  # Unsigned numbers divide in fewer instructions.
    across, down = tl.cast(column_tiles, tl.uint32), tl.cast(row_tiles, tl.uint32)
    band = tile // across
    return band // down, (band % down).to(tl.int64) * ROWS, (tile % across).to(tl.int64) * WIDTH


@triton.jit(do_not_specialize=["row_tiles", "column_tiles"])
def quantize_kernel(
    x: Strided,
    global_scale: Strided,
    packed: PackedRows,
    rounded: Strided,
    row_count: tl.tensor,
    length: tl.tensor,
    row_tiles: tl.tensor,
    column_tiles: tl.tensor,
    F: tl.constexpr,
    RULE: tl.constexpr,
    REFINE: tl.constexpr,
    SWIZZLED: tl.constexpr,
    PTX: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Writes `packed`, or else the values that it would hold, as a product's operand, to `rounded`."""
    BLOCKS: tl.constexpr = WIDTH // F.block
    matrix, first_row, start = locate_tile(row_tiles, column_tiles, ROWS, WIDTH)
    rows = first_row + tl.arange(0, ROWS)
    live = rows < row_count
    values = load_tile(x, matrix, first_row, row_count - first_row, start, length, ROWS, WIDTH, TRANSPOSED, RUN)
    blocks = tl.reshape(values, (ROWS, BLOCKS, F.block))
    row_scale = row_values(global_scale, matrix, rows, live)[:, None, None] if F.has_relative_scales else None
    if rounded is None:
        words, scales = quantize_blocks(blocks, row_scale, F, RULE, PTX, REFINE)
        store_words(packed, matrix, rows, live, start, words, F)
        store_scales(packed, matrix, rows, live, start // WIDTH * BLOCKS, scales, F, SWIZZLED)
    else:
        values = tl.reshape(round_blocks(blocks, row_scale, F, RULE, PTX), (ROWS, WIDTH))
        store_values(rounded, matrix, rows, live, start, length, values)


@triton.jit(do_not_specialize=["row_count", "row_tiles", "column_tiles"])
def dequantize_kernel(
    packed: PackedRows,
    global_scale: Strided,
    out: Strided,
    row_count: tl.tensor,
    row_tiles: tl.tensor,
    column_tiles: tl.tensor,
    F: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Without its `global_scale`, NVFP4 decodes to a product's operand."""
    matrix, first_row, start = locate_tile(row_tiles, column_tiles, ROWS, WIDTH)
    rows = first_row + tl.arange(0, ROWS)
    live = rows < row_count
    even, odd = load_code_pairs(packed, matrix, rows, live, start, WIDTH, F)
    scales = decode_scale(load_scales(packed, matrix, rows, live, start, WIDTH, F, False).to(tl.int32), F)
    blocks = tl.reshape(decode(join_pairs(even, odd), F), (ROWS, WIDTH // F.block, F.block))
    values = tl.reshape(blocks * scales[:, :, None], (ROWS, WIDTH))
    if global_scale is not None:
        values *= row_values(global_scale, matrix, rows, live)[:, None]
    elif F.has_relative_scales:
        values *= 1 / HEADROOM
    store_values(out, matrix, rows, live, start, packed.length, values)


@triton.jit(do_not_specialize=["row_tiles", "steps"])
def row_maxima_kernel(
    x: Strided,
    out: tl.tensor,
    row_count: tl.tensor,
    length: tl.tensor,
    row_tiles: tl.tensor,
    steps: tl.tensor,
    AS_GLOBAL_SCALE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    matrix, first_row, _ = locate_tile(row_tiles, 1, ROWS, WIDTH)
    rows = first_row + tl.arange(0, ROWS)
    live = rows < row_count
    top = tl.full((ROWS, WIDTH), 0, tl.int32)
    for step in range(steps):
        bits = magnitude_bits(load_values(x, matrix, rows, live, tl.cast(step, tl.int64) * WIDTH, length, WIDTH))
        top = tl.maximum(top, tl.where(bits < INFINITY_BITS, bits, 0))
    maxima = from_bits(tl.max(top, 1))
    if AS_GLOBAL_SCALE:
        maxima = global_scale_for(maxima)
    tl.store(out + matrix.to(tl.int64) * row_count + rows, maxima, live)


def _stacks(main: Tensor, *others: Tensor | None, merge: bool = True) -> list[Any]:
    """Three-dimensional views. Matrices merge where they can, so that small ones still fill their tiles."""
    stacks = [t if t is None else as_stack(t) for t in (main, *others)]
    if merge and all(t is None or t.stride(0) == t.shape[1] * t.stride(1) for t in stacks):
        return [t if t is None else t.flatten(0, 1)[None] for t in stacks]
    return stacks


def _tile(operation: str, x: Tensor, paired: Format | None = None) -> settings.CastTile:
    return settings.cast_tile(operation, settings.device_of(x), x.shape[1], x.shape[2], is_transposed(x), paired)


def _quantize(
    x: Tensor,
    global_scale: Tensor | None,
    format: Format,
    rule: str,
    packed: Packed | None,
    rounded: Tensor | None,
    refine: Any = None,
) -> None:
    matrices, rows, length = x.shape
    device = settings.device_of(x)
    is_paired = packed is not None and refine is None and works_in_pairs(device, format, x.dtype)
    tile = _tile("quantize", x, format if is_paired else None)
    swizzled = packed is not None and packed.layout == SWIZZLED
    row_tiles = divide_up(round_up(rows, 128) if swizzled else rows, tile.rows)
    column_tiles = divide_up(round_up(length, 4 * format.block) if swizzled else length, tile.width)
    launch(
        quantize_kernel,
        matrices * row_tiles * column_tiles,
        x.device,
        *(strided(x), strided(global_scale), packed and packed_rows(packed), strided(rounded)),
        *(rows, length, row_tiles, column_tiles),
        *(codec(format), scale_rule(format, rule, x.dtype), refine),
        *(swizzled, allows_ptx(device), is_transposed(x), tile.rows, tile.width, tile.run),
        num_warps=tile.warps,
    )


def quantize(
    x: Tensor, format: Format, rule: str, global_scale: Tensor | None, layout: str = CANONICAL, refine: Any = None
) -> tuple[Tensor, Tensor]:
    """`refine` is a device function that improves on the rule's scales; see `quantize_blocks`."""
    data, scale = empty_parts(format, x.shape[:-1], x.shape[-1], x.device, layout)
    if data.numel():
        x, global_scale = _stacks(x, global_scale, merge=layout == CANONICAL)
        scales = scale.view(len(x), -1) if layout == SWIZZLED else scale.view(*x.shape[:2], -1)
        packed = Packed(data.view(*x.shape[:2], -1), scales, None, format, x.shape[-1], layout)
        _quantize(x, global_scale, format, rule, packed, None, refine)
    return data, scale


def _rounded_operand(x: Tensor, format: Format, global_scale: Tensor | None) -> Tensor:
    """A matrix quantized by the default rule and decoded again, in bfloat16, which holds it exactly."""
    rounded = torch.empty(x.shape, dtype=torch.bfloat16, device=x.device)
    _quantize(x[None], global_scale, format, format.default_rule, None, rounded)
    return rounded


def dequantize(packed: Packed, dtype: torch.dtype) -> Tensor:
    result = packed.data.new_empty((*packed.data.shape[:-1], packed.length), dtype=dtype)
    out, data, scale, global_scale = _stacks(result, *packed[:3])
    matrices, rows, length = out.shape
    tile = _tile("dequantize", out)
    row_tiles, column_tiles = divide_up(rows, tile.rows), divide_up(length, tile.width)
    launch(
        dequantize_kernel,
        matrices * row_tiles * column_tiles,
        out.device,
        LooseRows(*packed_rows(packed._replace(data=data, scale=scale))),
        *(strided(global_scale), strided(out)),
        *(rows, row_tiles, column_tiles, codec(packed.format), tile.rows, tile.width),
        num_warps=tile.warps,
    )
    return result


def row_maxima(x: Tensor, as_global_scale: bool = False) -> Tensor:
    out = x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)
    (x,) = _stacks(x)
    matrices, rows, length = x.shape
    tile = _tile("row_maxima", x)
    row_tiles, steps = divide_up(rows, tile.rows), loop_count(divide_up(length, tile.width))
    launch(
        row_maxima_kernel,
        matrices * row_tiles,
        x.device,
        *(strided(x), out, rows, length, row_tiles, steps, as_global_scale, tile.rows, tile.width),
        num_warps=tile.warps,
    )
    return out


def _activation_scale(x: Tensor, format: Format, static: Tensor | None) -> Tensor | None:
    """The global scales under which a product quantizes `x`."""
    return row_maxima(x, as_global_scale=True) if format.has_outer_scale and static is None else static


def packed_operand(p: Product) -> Packed:
    """A product's quantized left operand."""
    if isinstance(p.a, Packed):
        return p.a
    assert p.a_format is not None
    global_scale = _activation_scale(p.a, p.a_format, p.a_global)
    parts = quantize(p.a, p.a_format, p.a_format.default_rule, global_scale)
    return Packed(*parts, global_scale, p.a_format, p.a.shape[-1])


def dense_operand(p: Product) -> tuple[Tensor, Tensor | None]:
    """A product's left operand and its global scales. Quantized rows are decoded here, and not once a column tile."""
    if isinstance(p.a, Packed):
        return dequantize(p.a._replace(global_scale=None), torch.bfloat16), p.a.global_scale
    if p.a_format is None:
        return p.a, None
    global_scale = _activation_scale(p.a, p.a_format, p.a_global)
    return _rounded_operand(p.a, p.a_format, global_scale), global_scale
