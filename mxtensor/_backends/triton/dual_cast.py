"""The dual cast in Triton: one load of each tile feeds both outputs."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from mxtensor._backends.training import HADAMARD_SIGNS, DualCast, Parts
from mxtensor._backends.triton import settings
from mxtensor._backends.triton.blocks import allows_ptx, quantize_blocks, scale_rule, works_in_pairs
from mxtensor._backends.triton.elements import codec, widen
from mxtensor._backends.triton.gated import gated_arguments, gated_tile
from mxtensor._backends.triton.groups import Groups, band_count, describe_groups, locate_band
from mxtensor._backends.triton.launch import launch
from mxtensor._backends.triton.tiles import (
    LooseRows,
    PackedRows,
    Strided,
    is_transposed,
    load_tile,
    packed_rows,
    row_values,
    scale_addresses,
    split_pairs,
    store_scales,
    store_words,
    strided,
    word_addresses,
)
from mxtensor._layouts import Packed, divide_up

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
def in_blocks(values: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return tl.reshape(values, (values.shape[0], values.shape[1] // F.block, F.block))


@triton.jit
def store_band(
    packed: PackedRows,
    matrix: tl.tensor,
    lines: tl.tensor,
    live: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    position: tl.tensor,
    block: tl.tensor,
    tokens: tl.tensor,
    room: tl.tensor,
    F: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """Stores as much of a band's packed columns as `tokens` take, inside the `room` bytes of each."""
    PER_WORD: tl.constexpr = 32 // F.bits
    UNIT: tl.constexpr = ALIGN // PER_WORD  # Places and sizes are multiples of this many words.
    first = position // ALIGN * UNIT
    count = tl.minimum(tl.cdiv(tokens, ALIGN), tl.cast((room // (4 * UNIT)) - position // ALIGN, tl.int32)) * UNIT
    at = tl.arange(0, words.shape[1])[None, :]
    tl.store(word_addresses(packed, matrix, lines) + first + at, words, live[:, None] & (at < count))
    blocks = tl.arange(0, scales.shape[1])
    mask = live[:, None] & ((blocks * F.block < tokens) & (block + blocks < packed.blocks))[None, :]
    tl.store(scale_addresses(packed, matrix, lines, block + blocks, False), scales.to(tl.uint8), mask)


@triton.jit(do_not_specialize=["bands", "column_tiles"])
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
    PTX: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
    up: Strided,
    grad: Strided,
    slope: tl.tensor,
    limit: tl.tensor,
    PART: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """With `up`, `x` is the gate of the `Gated` whose values are cast."""
    band, start = tl.program_id(0) // column_tiles, (tl.program_id(0) % column_tiles).to(tl.int64) * WIDTH
    if groups is None:
        matrix, first = band // bands, (band % bands).to(tl.int64) * HEIGHT
        tokens = tl.minimum(row_count - first, HEIGHT).to(tl.int32)
        group, position, block = matrix, first, first // F.block
    else:
        matrix = tl.zeros_like(band)
        group, first, tokens, position, block = locate_band(groups, band, SLOTS, HEIGHT, ALIGN, F.block)
    if up is None:
        values = load_tile(x, matrix, first, tokens, start, length, HEIGHT, WIDTH, TRANSPOSED, RUN, True)
    else:
        values = gated_tile(
            x, up, grad, slope, limit, first, tokens, start, length, PART, ACTIVATION, HEIGHT, WIDTH, RUN
        )
    rows, columns = first + tl.arange(0, HEIGHT), start + tl.arange(0, WIDTH)
    counters = matrix.to(tl.int64) * row_count + rows
    if by_row is not None:
        live = tl.arange(0, HEIGHT) < tokens
        scale = row_values(row_global, matrix, rows, live)[:, None, None] if F.has_relative_scales else None
        noise = None if seeds is None else in_blocks(noise_at(seeds, counters[:, None], columns[None, :]), F)
        words, scales = quantize_blocks(in_blocks(values, F), scale, F, ROW_RULE, PTX, None, SQUARE, noise)
        store_words(by_row, matrix, rows, live, start, words, F)
        store_scales(by_row, matrix, rows, live, start // WIDTH * (WIDTH // F.block), scales, F, False)
    if by_column is not None:
        values = hadamard(widen(tl.trans(values))) if HADAMARD else tl.trans(values)
        live = columns < length
        owner = group if groups is None else tl.minimum(group, groups.number - 1)
        scale = row_values(column_global, owner, columns, live)[:, None, None] if F.has_relative_scales else None
        noise = None if seeds is None else in_blocks(noise_at(seeds + 1, counters[None, :], columns[:, None]), F)
        words, scales = quantize_blocks(in_blocks(values, F), scale, F, COLUMN_RULE, PTX, None, SQUARE, noise)
        if groups is not None:  # Bands that no group uses fill the room that is left over with zeros.
            is_used = group < groups.number
            words, scales = tl.where(is_used, words, 0), tl.where(is_used, scales, 0)
            tokens = tl.where(is_used, tokens, HEIGHT)
        store_band(by_column, matrix, columns, live, words, scales, position, block, tokens, column_bytes, F, ALIGN)


def dual_cast(cast: DualCast) -> Parts:
    outputs = cast.empty_outputs()
    x, format, (rows, length) = cast.x, cast.format, cast.x.shape[-2:]
    if cast.offsets is not None and 0 in (cast.groups, rows):
        cast = cast.without_groups(outputs)
    device = settings.device_of(x)
    is_heavy = format.scale.is_relative or cast.hadamard or cast.seeds is not None or cast.gated is not None
    is_paired = works_in_pairs(device, format, x.dtype)
    height, width, warps, run = settings.dual_cast_tile(device, x.dtype, is_paired, is_heavy)
    groups, slots, bands, matrices = None, 0, divide_up(rows, height), cast.groups
    if cast.offsets is not None:
        groups, slots = describe_groups(cast.offsets, rows)
        bands, matrices = band_count(groups, format.block, height), 1
    by_row = packed_rows(Packed(*outputs[:2], None, format, length)) if cast.by_row else None
    by_column = packed_rows(Packed(*outputs[2:], None, format, outputs[3].shape[-1] * format.block))
    columns = by_column if groups is None else LooseRows(*by_column)  # A group's scales begin anywhere.
    rules = [scale_rule(format, cast.rule, dtype) for dtype in (x.dtype, torch.float32 if cast.hadamard else x.dtype)]
    column_tiles = divide_up(length, width)
    align = format.block if groups is None else cast.align
    launch(
        dual_cast_kernel,
        matrices * bands * column_tiles,
        x.device,
        *(
            strided(x if cast.gated is None else cast.gated.gate),
            groups,
            strided(cast.row_global),
            strided(cast.column_global),
            cast.seeds,
        ),
        *(by_row, columns if cast.by_column else None, rows, length, outputs[2].shape[-1], bands, column_tiles),
        *(codec(format), *rules, cast.square, cast.hadamard, align, slots),
        *(allows_ptx(device), is_transposed(x), height, width, run),
        *gated_arguments(cast.gated),
        num_warps=warps,
    )
    return outputs
