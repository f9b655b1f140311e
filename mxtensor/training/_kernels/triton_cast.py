"""The dual cast in Triton: one load of each tile feeds both outputs. It mirrors the reference step by step."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from mxtensor._backends.triton import settings
from mxtensor._backends.triton.blocks import choose_scales, magnitude_bits, scale_rule
from mxtensor._backends.triton.elements import INFINITY_BITS, bits_of, codec, decode_scale, encode, from_bits, widen
from mxtensor._backends.triton.launch import launch
from mxtensor._backends.triton.tiles import (
    PackedRows,
    Strided,
    addresses,
    packed_rows,
    row_addresses,
    row_values,
    scale_addresses,
    split_pairs,
    store_codes,
    store_scales,
    strided,
)
from mxtensor._layouts import Packed, divide_up
from mxtensor.training._kernels.interface import HADAMARD_SIGNS, DualCast, Parts
from mxtensor.training._kernels.triton_groups import Groups, band_count, describe_groups, locate_band

SIGNS = tl.constexpr(HADAMARD_SIGNS)


@triton.jit
def scramble(words: tl.tensor) -> tl.tensor:
    words = (words ^ (words >> 16)) * 0x85EBCA6B
    words = (words ^ (words >> 13)) * 0xC2B2AE35
    return words ^ (words >> 16)


@triton.jit
def noise_at(seed: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    keys = scramble((tl.load(seed) + rows).to(tl.uint32))
    return (scramble(keys ^ columns.to(tl.uint32)) >> 8).to(tl.int32)


@triton.jit
def encode_stochastically(values: tl.tensor, noise: tl.tensor, F: tl.constexpr) -> tl.tensor:
    LOWEST: tl.constexpr = 127 + F.min_exponent
    magnitude = tl.minimum(tl.abs(values), F.max)
    binade = tl.maximum(bits_of(magnitude) >> 23, LOWEST)
    fractions = (magnitude * from_bits((254 + F.mantissa_bits + 24 - binade) << 23)).to(tl.int32)
    codes = ((fractions + noise) >> 24) + ((binade - LOWEST) << F.mantissa_bits)
    return codes | ((bits_of(values) >> 31) & (1 << (F.bits - 1)))


@triton.jit
def hadamard(values: tl.tensor) -> tl.tensor:
    """Transforms each 16 values of each row."""
    COUNT: tl.constexpr = values.shape[0] * values.shape[1] // 16
    negated = (tl.full((16,), SIGNS, tl.int32) >> tl.arange(0, 16)) & 1
    mixed = tl.reshape(values, (COUNT, 16)) * (0.25 - 0.5 * negated.to(tl.float32))[None, :]
    # Each stage combines neighbours and moves their bit of the index to the top, so four restore the order.
    for _ in tl.static_range(4):
        low, high = split_pairs(mixed)
        mixed = tl.reshape(tl.permute(tl.join(low + high, low - high), (0, 2, 1)), (COUNT, 16))
    return tl.reshape(mixed, values.shape)


@triton.jit
def quantize_rows(
    values: tl.tensor,
    global_scale: tl.tensor,
    noise: tl.tensor,
    F: tl.constexpr,
    RULE: tl.constexpr,
    SQUARE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Element codes and scale codes of a tile. `global_scale` is (rows, 1, 1); it and `noise` may be None."""
    ROWS: tl.constexpr = values.shape[0]
    BLOCKS: tl.constexpr = values.shape[1] // F.block
    blocks = tl.reshape(values, (ROWS, BLOCKS, F.block))
    top = tl.max(magnitude_bits(blocks), 2, keep_dims=True)
    if SQUARE:
        squares = tl.reshape(top, (ROWS // F.block, F.block, BLOCKS))
        top = tl.reshape(tl.broadcast_to(tl.max(squares, 1, keep_dims=True), squares.shape), (ROWS, BLOCKS, 1))
    finite = top < INFINITY_BITS
    scales = choose_scales(from_bits(tl.where(finite, top, 0)), global_scale, F, RULE)
    blocks = tl.where(finite, blocks, 0.0)
    if F.has_global_scale:
        blocks = tl.div_rn(blocks, decode_scale(scales, F) * global_scale)
    else:
        blocks *= decode_scale(254 - scales, F)
    if noise is None:
        codes = encode(tl.reshape(blocks, values.shape), F)
    else:
        codes = encode_stochastically(tl.reshape(blocks, values.shape), noise, F)
    return codes, tl.reshape(tl.where(finite, scales, 0x7F if F.has_global_scale else 0xFF), (ROWS, BLOCKS))


@triton.jit
def store_band(
    packed: PackedRows,
    matrix: tl.tensor,
    lines: tl.tensor,
    live: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    position: tl.tensor,
    block: tl.tensor,
    tokens: tl.tensor,
    room: tl.tensor,
    F: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """Stores as much of a band's packed columns as `tokens` take, inside the `room` bytes of each."""
    PER_BYTE: tl.constexpr = 8 // F.bits
    if F.bits == 4:
        even, odd = split_pairs(codes)
        codes = even | (odd << 4)
    at = tl.arange(0, codes.shape[1])[None, :]
    first = tl.multiple_of(position // PER_BYTE, ALIGN // PER_BYTE)
    mask = live[:, None] & (at < (tokens + (ALIGN - 1)) // ALIGN * (ALIGN // PER_BYTE)) & (first + at < room)
    tl.store(row_addresses(packed, matrix, lines) + first + at, codes.to(tl.uint8), mask)
    blocks = tl.arange(0, scales.shape[1])
    mask = live[:, None] & ((blocks * F.block < tokens) & (block + blocks < packed.blocks))[None, :]
    tl.store(scale_addresses(packed, matrix, lines, block + blocks, False), scales.to(tl.uint8), mask)


@triton.jit
def dual_cast_kernel(
    x: Strided,
    groups: Groups,
    row_global: Strided,
    column_global: Strided,
    seeds: tl.tensor,
    by_row: PackedRows,
    by_column: PackedRows,
    row_count: tl.tensor,
    length: tl.tensor,
    column_bytes: tl.tensor,
    bands: tl.tensor,
    column_tiles: tl.tensor,
    F: tl.constexpr,
    ROW_RULE: tl.constexpr,
    COLUMN_RULE: tl.constexpr,
    SQUARE: tl.constexpr,
    HADAMARD: tl.constexpr,
    ALIGN: tl.constexpr,
    SLOTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    band, start = tl.program_id(0) // column_tiles, (tl.program_id(0) % column_tiles).to(tl.int64) * WIDTH
    matrix = band // bands
    if groups is None:
        first = (band % bands).to(tl.int64) * HEIGHT
        group, tokens, position, block, is_used = matrix, row_count - first, first, first // F.block, matrix >= 0
    else:
        group, first, tokens, position, block = locate_band(groups, band, SLOTS, HEIGHT, ALIGN, F.block)
        is_used = group < groups.number
    rows, columns = first + tl.arange(0, HEIGHT), start + tl.arange(0, WIDTH)
    live_rows, live_columns = tl.arange(0, HEIGHT) < tokens, columns < length
    mask = live_rows[:, None] & live_columns[None, :]
    values = widen(tl.load(addresses(x, matrix, rows[:, None], columns[None, :]), mask, other=0.0))
    counters = matrix.to(tl.int64) * row_count + rows
    if by_row is not None:
        scale = row_values(row_global, matrix, rows, live_rows)[:, None, None] if F.has_global_scale else None
        noise = None if seeds is None else noise_at(seeds, counters[:, None], columns[None, :])
        codes, scales = quantize_rows(values, scale, noise, F, ROW_RULE, SQUARE)
        store_codes(by_row, matrix, rows, live_rows, start, codes, F)
        store_scales(by_row, matrix, rows, live_rows, start // F.block, scales, False)
    if by_column is not None:
        values = hadamard(tl.trans(values)) if HADAMARD else tl.trans(values)
        live = columns < tl.where(is_used, length, 0)
        scale = row_values(column_global, group, columns, live)[:, None, None] if F.has_global_scale else None
        noise = None if seeds is None else noise_at(seeds + 1, counters[None, :], columns[:, None])
        codes, scales = quantize_rows(values, scale, noise, F, COLUMN_RULE, SQUARE)
        if groups is not None:  # Bands that no group uses fill the room that is left over with zeros.
            codes, scales = tl.where(live[:, None], codes, 0), tl.where(live[:, None], scales, 0)
            tokens = tl.where(is_used, tokens, HEIGHT)
        store_band(
            by_column, matrix, columns, live_columns, codes, scales, position, block, tokens, column_bytes, F, ALIGN
        )


def dual_cast(cast: DualCast) -> Parts:
    outputs = cast.empty_outputs()
    x, format, (rows, length) = cast.x, cast.format, cast.x.shape[-2:]
    if cast.offsets is not None and 0 in (cast.groups, rows):
        cast = cast.without_groups(outputs)
    # The interpreter's cost is mostly per program.
    height, width = (128, 128) if settings.device_of(x).type == "cpu" else (64, 64)
    groups, slots, bands, matrices = None, 0, divide_up(rows, height), cast.groups
    if cast.offsets is not None:
        groups, slots = describe_groups(cast.offsets, rows)
        bands, matrices = band_count(groups, format.block, height), 1
    by_row = packed_rows(Packed(*outputs[:2], None, format, length)) if cast.by_row else None
    by_column = packed_rows(Packed(*outputs[2:], None, format, outputs[3].shape[-1] * format.block))
    rules = [scale_rule(format, cast.rule, dtype) for dtype in (x.dtype, torch.float32 if cast.hadamard else x.dtype)]
    column_tiles = divide_up(length, width)
    launch(
        dual_cast_kernel,
        matrices * bands * column_tiles,
        x.device,
        *(strided(x), groups, strided(cast.row_global), strided(cast.column_global), cast.seeds),
        *(by_row, by_column if cast.by_column else None, rows, length, outputs[2].shape[-1], bands, column_tiles),
        *(codec(format), *rules, cast.square, cast.hadamard, cast.align, slots, height, width),
        num_warps=8 if format.has_global_scale or cast.hadamard or cast.seeds is not None else 4,
    )
    return outputs
