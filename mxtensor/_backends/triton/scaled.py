"""The product of two quantized operands on the block-scaled tensor cores of Blackwell and gfx950."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from mxtensor._backends.interface import Product
from mxtensor._backends.triton import casts, settings
from mxtensor._backends.triton.elements import codec
from mxtensor._backends.triton.schedule import (
    Finish,
    Work,
    finish_for,
    has_nothing_to_sum,
    locate,
    run_tiles,
    store_sums,
)
from mxtensor._backends.triton.settings import SCALED
from mxtensor._backends.triton.tiles import PackedRows, load_bytes, load_scales, packed_rows
from mxtensor._layouts import SWIZZLED


@triton.jit
def _load_blocks(
    packed: PackedRows,
    matrix: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    DEPTH: tl.constexpr,
    F: tl.constexpr,
    SWIZZLED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    scales = load_scales(packed, matrix, rows, live, start, DEPTH, F, SWIZZLED)
    if F.has_relative_scales:
        scales = scales.to(tl.float8e4nv, bitcast=True)
    return load_bytes(packed, matrix, rows, live, start, DEPTH, F), scales


@triton.jit
def scaled_product_kernel(
    work: Work,
    finish: Finish,
    a: PackedRows,
    b: PackedRows,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SLOTS: tl.constexpr,
    A: tl.constexpr,
    B: tl.constexpr,
    SWIZZLED: tl.constexpr,
) -> None:
    split, group, first_row, end_row, first_column = locate(work, ROWS, COLUMNS, SLOTS)
    rows, columns = first_row + tl.arange(0, ROWS), first_column + tl.arange(0, COLUMNS)
    live_rows, live_columns = rows < end_row, columns < work.columns
    if work.offsets is not None:
        if has_nothing_to_sum(work, finish, group, end_row, rows, columns):
            return
    A_TYPE: tl.constexpr = A.element
    B_TYPE: tl.constexpr = B.element
    sums = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for step in range(work.steps):
        start = (split * work.steps + step) * DEPTH
        x, x_scales = _load_blocks(a, 0, rows, live_rows, start, DEPTH, A, False)
        weights, scales = _load_blocks(b, group, columns, live_columns, start, DEPTH, B, SWIZZLED)
        sums = tl.dot_scaled(x, x_scales, A_TYPE, tl.trans(weights), scales, B_TYPE, sums)
    store_sums(work, finish, sums, split, group, rows, live_rows, columns, live_columns)


def product(p: Product) -> Tensor:
    a = casts.packed_operand(p)
    e = p.epilogue._replace(row_scale=a.global_scale, column_scale=p.b.global_scale)
    out = a.data.new_empty((len(a.data), p.columns), dtype=e.out_dtype)
    run_tiles(
        scaled_product_kernel,
        p.settings or settings.tiling(SCALED, p.problem()),
        *(a.length, p.offsets, finish_for(e, out, 1.0)),
        *(packed_rows(a), packed_rows(p.b)),
        A=codec(a.format),
        B=codec(p.b.format),
        SWIZZLED=p.b.layout == SWIZZLED,
    )
    return out
