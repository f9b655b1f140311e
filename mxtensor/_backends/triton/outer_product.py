"""The grouped weight gradient in Triton, for cards without the vendor's kernel.

Every tile of the result would decode both operands again, which costs more than its multiplications.
So they are decoded once, to bfloat16, which holds them exactly, and live only for this call.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from mxtensor._backends.training import OuterProduct
from mxtensor._backends.triton import settings
from mxtensor._backends.triton.decoding import dot
from mxtensor._backends.triton.elements import codec, decode, decode_scale, narrow
from mxtensor._backends.triton.groups import (
    Groups,
    band_count,
    describe_groups,
    entry,
    group_extents,
    locate_band,
    steps_before,
)
from mxtensor._backends.triton.launch import INTERPRETED, launch
from mxtensor._backends.triton.tiles import (
    LooseRows,
    PackedRows,
    Strided,
    addresses,
    join_pairs,
    packed_rows,
    row_addresses,
    scale_addresses,
    strided,
)
from mxtensor._layouts import Packed, divide_up, round_up


@triton.jit(do_not_specialize=["bands"])
def expand_kernel(
    packed: PackedRows,
    groups: Groups,
    out: tl.tensor,
    line_count: tl.tensor,
    column_bytes: tl.tensor,
    pitch: tl.tensor,
    bands: tl.tensor,
    F: tl.constexpr,
    ALIGN: tl.constexpr,
    SLOTS: tl.constexpr,
    LINES: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> None:
    """Decodes packed columns, without their global scales. Each group stays where it is."""
    PER_BYTE: tl.constexpr = 8 // F.bits
    group, _, tokens, position, block = locate_band(groups, tl.program_id(0) % bands, SLOTS, HEIGHT, ALIGN, F.block)
    lines = (tl.program_id(0) // bands).to(tl.int64) * LINES + tl.arange(0, LINES)
    live = (lines < tl.where(group < groups.number, line_count, 0))[:, None]
    first, at = tl.multiple_of(position // PER_BYTE, ALIGN // PER_BYTE), tl.arange(0, HEIGHT // PER_BYTE)[None, :]
    codes = tl.load(row_addresses(packed, 0, lines) + first + at, live & (first + at < column_bytes), other=0)
    codes = codes.to(tl.int32)
    if F.bits == 4:
        codes = join_pairs(codes & 15, codes >> 4)
    blocks = block + tl.arange(0, HEIGHT // F.block)
    scales = tl.load(
        scale_addresses(packed, 0, lines, blocks, False), live & (blocks < packed.blocks)[None, :], other=0
    )
    values = tl.reshape(decode(codes, F), (LINES, HEIGHT // F.block, F.block))
    values = tl.reshape(values * decode_scale(scales.to(tl.int32), F)[:, :, None], (LINES, HEIGHT))
    at = tl.arange(0, HEIGHT)[None, :]
    mask = live & (at < (tokens + 15) // 16 * 16) & (position + at < pitch)
    tl.store(out + lines[:, None] * pitch + position + at, narrow(values, tl.bfloat16), mask)


@triton.jit
def add_products(
    sums: tl.tensor, a: tl.tensor, b: tl.tensor, start: tl.tensor, depth: tl.tensor, DEPTH: tl.constexpr
) -> tl.tensor:
    at = start + tl.arange(0, DEPTH)
    left = tl.load(a[:, None] + at[None, :], (at < depth)[None, :], other=0.0)
    right = tl.load(b[None, :] + at[:, None], (at < depth)[:, None], other=0.0)
    return dot(left, right, sums)


@triton.jit
def outer_product_kernel(
    a: tl.tensor,
    b: tl.tensor,
    a_global: Strided,
    b_global: Strided,
    groups: Groups,
    out: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    pitch: tl.tensor,
    ALIGN: tl.constexpr,
    SLOTS: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row_tiles, column_tiles = tl.cdiv(row_count, TILE), tl.cdiv(column_count, TILE)
    band = tl.program_id(0) // column_tiles
    group = band // row_tiles
    rows = (band % row_tiles).to(tl.int64) * TILE + tl.arange(0, TILE)
    columns = (tl.program_id(0) % column_tiles).to(tl.int64) * TILE + tl.arange(0, TILE)
    _, sizes = group_extents(groups, SLOTS)
    position = steps_before(sizes, group, ALIGN) * ALIGN
    depth = tl.minimum((entry(sizes, group) + 15) // 16, (pitch - position) // 16).to(tl.int32) * 16
    # Lines past the edge repeat the last one, and their sums are dropped.
    left = a + tl.minimum(rows, row_count - 1) * pitch + position
    right = b + tl.minimum(columns, column_count - 1) * pitch + position
    sums = tl.zeros((TILE, TILE), tl.float32)
    if INTERPRETED:  # Triton 3.6's interpreter has no `for` over a run-time count, and only `for` is pipelined.
        start = 0
        while start < depth:
            sums = add_products(sums, left, right, start, depth, DEPTH)
            start += DEPTH
    else:
        for start in range(0, depth, DEPTH):
            sums = add_products(sums, left, right, start, depth, DEPTH)
    if a_global is not None:
        sums = sums * tl.load(addresses(a_global, group, 0, 0)) * tl.load(addresses(b_global, group, 0, 0))
    places = (group.to(tl.int64) * row_count + rows[:, None]) * column_count + columns[None, :]
    mask = (rows < row_count)[:, None] & (columns < column_count)[None, :]
    tl.store(out + places, narrow(sums, out.dtype.element_ty), mask)


def _expanded(columns: Packed, groups: Groups, slots: int, align: int) -> Tensor:
    format, (line_count, column_bytes) = columns.format, columns.data.shape
    lines, height = (128, 128) if settings.device_of(columns.data).type == "cpu" else (32, 128)
    pitch, bands = round_up(column_bytes * 8 // format.element.bits, 16), band_count(groups, format.block, height)
    out = columns.data.new_empty((line_count, pitch), dtype=torch.bfloat16)
    launch(
        expand_kernel,
        divide_up(line_count, lines) * bands,
        out.device,
        LooseRows(*packed_rows(columns._replace(length=columns.scale.shape[1] * format.block))),
        *(groups, out, line_count, column_bytes, pitch, bands, codec(format), align, slots, lines, height),
    )
    return out


def outer_product(p: OuterProduct) -> Tensor:
    out = p.empty_output()
    if out.numel() == 0 or p.a.length == 0:
        return out.zero_()
    groups, slots = describe_groups(p.offsets, p.a.length)
    a, b = _expanded(p.a, groups, slots, p.align), _expanded(p.b, groups, slots, p.align)
    tile, roomy = 128, settings.device_of(out).shared_memory >= 128 * 1024
    launch(
        outer_product_kernel,
        groups.number * divide_up(len(a), tile) * divide_up(len(b), tile),
        out.device,
        *(a, b, strided(p.a.global_scale), strided(p.b.global_scale), groups, out, len(a), len(b), a.shape[1]),
        *(p.align, slots, tile, 64),
        num_warps=8,
        num_stages=3 if roomy else 2,
    )
    return out
