"""The product for every card and format: weights are decoded in registers for the bfloat16 tensor cores."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from mxtensor._backends.interface import Device, Product
from mxtensor._backends.triton import casts, settings
from mxtensor._backends.triton.decoding import UPPER, awaited, dot, has_racing_assembler, load_operand
from mxtensor._backends.triton.elements import HEADROOM, bits_of, codec, from_bits, truncate, widen
from mxtensor._backends.triton.scale_words import has_words, needs_words
from mxtensor._backends.triton.schedule import (
    Finish,
    Work,
    finish_for,
    has_nothing_to_sum,
    locate,
    run_tiles,
    store_sums,
)
from mxtensor._backends.triton.settings import DECODED
from mxtensor._backends.triton.tiles import LooseRows, PackedRows, Strided, addresses, packed_rows, row_values, strided
from mxtensor._layouts import SWIZZLED

# How many bfloat16 numbers add up to a value of each type exactly.
TERMS = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}


@triton.jit
def _by_lane(tile: tl.tensor) -> tl.tensor:
    """Reorders the depth so that each of the four threads that share a row of `mma.sync` holds whole blocks.

    They then read their bytes 16 at a time and decode each scale once. Both operands move alike,
    so the sum is the same, and the compiler folds the move into its loads.
    """
    lanes = tl.reshape(tile, (tile.shape[0], tile.shape[1] // 128, 4, 4, 8))
    return tl.reshape(tl.permute(lanes, (0, 1, 3, 2, 4)), tile.shape)


@triton.jit
def accumulate(
    sums: tl.tensor, x: tl.tensor, weights: tl.tensor, TERMS: tl.constexpr, AWAIT: tl.constexpr
) -> tl.tensor:
    """Adds `weights @ x.T`, taking a wider `x` eight bits at a time. Only the left operand can stay in registers."""
    for _ in tl.static_range(TERMS):
        if TERMS == 1:
            term = x
        else:
            x = widen(x)
            term, head = truncate(x), from_bits(bits_of(x) & UPPER)
            x = tl.where(x == head, 0.0, x - head)  # An infinity leaves nothing over.
        sums = dot(weights, tl.trans(term), sums)
        if AWAIT:
            sums = awaited(sums)
    return sums


@triton.jit
def product_kernel(
    work: Work,
    finish: Finish,
    a: Strided,
    b: PackedRows,
    depth_scale: Strided,
    depth: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SLOTS: tl.constexpr,
    F: tl.constexpr,
    SWIZZLED: tl.constexpr,
    WORDS: tl.constexpr,
    ACROSS: tl.constexpr,
    TERMS: tl.constexpr,
    BY_LANE: tl.constexpr,
    PTX: tl.constexpr,
    AWAIT: tl.constexpr,
) -> None:
    split, group, first_row, end_row, first_column = locate(work, ROWS, COLUMNS, SLOTS)
    rows, columns = first_row + tl.arange(0, ROWS), first_column + tl.arange(0, COLUMNS)
    live_rows, live_columns = rows < end_row, columns < work.columns
    if work.offsets is not None:
        if has_nothing_to_sum(work, finish, group, end_row, rows, columns):
            return
    sums = tl.full((COLUMNS, ROWS), 0, tl.float32)
    for step in range(work.steps):
        start = (split * work.steps + step) * DEPTH
        along = start + tl.arange(0, DEPTH)
        inside = along < depth
        x = tl.load(addresses(a, 0, rows[:, None], along[None, :]), live_rows[:, None] & inside[None, :], other=0.0)
        if ACROSS:
            lines = along.to(tl.int64)
            weights = tl.trans(load_operand(b, group, lines, inside, first_column, COLUMNS, F, SWIZZLED, WORDS, PTX))
            if depth_scale is not None:
                x = widen(x) * (row_values(depth_scale, group, lines, inside) * HEADROOM)[None, :]
        else:
            weights = load_operand(b, group, columns, live_columns, start, DEPTH, F, SWIZZLED, WORDS, PTX)
        if BY_LANE:
            x, weights = _by_lane(x), _by_lane(weights)
        sums = accumulate(sums, x, weights, TERMS, AWAIT)
    store_sums(work, finish, tl.trans(sums), split, group, rows, live_rows, columns, live_columns)


def must_await_dots(device: Device, tiling: settings.Tiling) -> bool:
    return device.capability == 90 and not settings.uses_mma_sync(device, tiling) and has_racing_assembler()


def in_usual_order(a: Tensor) -> Tensor:
    """Rows that would need a binary of their own, and narrow loads in it, are copied."""
    like_contiguous = a.is_contiguous() or (a.stride(1) == 1 and a.stride(0) % 16 == a.shape[1] % 16 == 0)
    return a if like_contiguous and a.data_ptr() % 16 == 0 else a.clone(memory_format=torch.contiguous_format)


def product(p: Product) -> Tensor:
    a, row_scale = casts.dense_operand(p)
    a = in_usual_order(a)
    rows, depth = a.shape
    device = settings.device_of(a)
    e = p.epilogue._replace(row_scale=row_scale, column_scale=None if p.across else p.b.global_scale)
    depth_scale, terms = None, TERMS[a.dtype]
    if p.across and p.b.global_scale is not None:
        # Each row's global scale lies along the sum, so it goes on the other operand, in float32.
        # Sixteen bits of that are plenty for a 16-bit result.
        depth_scale, terms = p.b.global_scale, max(TERMS[e.out_dtype], 2)
    tiling = p.settings or settings.tiling(DECODED, p.problem())
    out = a.new_empty((rows, p.columns), dtype=e.out_dtype)
    words = device.capability > 0 and needs_words(p.b, tiling, p.across) and has_words(p.b)
    b = LooseRows(*packed_rows(p.b)) if words else packed_rows(p.b)
    run_tiles(
        product_kernel,
        *(tiling, depth, p.offsets, finish_for(e, out, HEADROOM.value)),
        *(strided(a), b, strided(depth_scale), depth),
        F=codec(p.b.format),
        SWIZZLED=p.b.layout == SWIZZLED,
        WORDS=words,
        ACROSS=p.across,
        TERMS=terms,
        BY_LANE=settings.uses_mma_sync(device, tiling) and tiling.depth >= 128 and not p.across,
        PTX=device.capability > 0,
        AWAIT=must_await_dots(device, tiling),
    )
    return out
