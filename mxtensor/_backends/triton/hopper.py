"""MXFP4 times MXFP4 on Hopper's FP8 tensor cores.

E2M1 values run from 2^-1 to 6 and E4M3 values from 2^-9 to 448, so a row whose block scales lie
within 15 powers of two is exactly one scale times E4M3 values. Any other row gets a NaN scale.
After the FP8 GEMM, a last kernel computes the tiles that hold such a row again, from the packed
operands. The host never learns which those are.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from mxtensor._backends.interface import Product
from mxtensor._backends.triton import casts, panels, settings
from mxtensor._backends.triton.decoding import dot, load_operand
from mxtensor._backends.triton.elements import E4M3, codec, decode, encode, from_bits
from mxtensor._backends.triton.launch import INTERPRETED, launch, loop_count
from mxtensor._backends.triton.methods import FP8
from mxtensor._backends.triton.schedule import Finish, Work, finish_for, locate, run_tiles, store_results
from mxtensor._backends.triton.tiles import PackedRows, join_pairs, load_code_pairs, load_scales, packed_rows
from mxtensor._layouts import Packed, divide_up, round_up

SPAN = tl.constexpr(14)  # The largest difference between the scale codes of a row.
LIFT = tl.constexpr(6)  # Elements under a row's top scale are multiplied by 2^LIFT.
TAME = tl.constexpr(40)  # Row scales within 2^±TAME cannot overflow or underflow when the GEMM applies them.
EXPAND_ROWS, EXPAND_WIDTH = 8, 512


@triton.jit
def _load_blocks(
    packed: PackedRows, rows: tl.tensor, live: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr, F: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Element codes (rows, blocks, block), with zeros for padding, and scale codes (rows, blocks)."""
    even, odd = load_code_pairs(packed, 0, rows, live, start, WIDTH, F)
    codes = tl.reshape(join_pairs(even, odd), (rows.shape[0], WIDTH // F.block, F.block))
    return codes, load_scales(packed, 0, rows, live, start, WIDTH, F, False).to(tl.int32)


@triton.jit
def expand_kernel(
    packed: PackedRows,
    out: tl.tensor,
    row_scales: tl.tensor,
    row_count: tl.tensor,
    out_length: tl.tensor,
    steps: tl.tensor,
    F: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = rows < row_count
    highest, lowest = tl.full((ROWS, WIDTH // F.block), -1, tl.int32), tl.full((ROWS, WIDTH // F.block), 255, tl.int32)
    for step in range(steps):
        codes, scales = _load_blocks(packed, rows, live, step * WIDTH, WIDTH, F)
        counts = (tl.max(codes & 7, 2) > 0) | (scales == 255)  # A block of zeros fits under any scale.
        highest = tl.maximum(highest, tl.where(counts, scales, -1))
        lowest = tl.minimum(lowest, tl.where(counts, scales, 255))
    top = tl.max(highest, 1)
    top = tl.where(top < 0, 127, top)
    fits = (top - tl.min(lowest, 1) <= SPAN) & (tl.abs(top - 127) <= TAME)
    tl.store(row_scales + rows, from_bits(tl.where(fits, (top - LIFT) << 23, 0x7FC00000)), live)
    for step in range(steps):
        codes, scales = _load_blocks(packed, rows, live, step * WIDTH, WIDTH, F)
        shifts = tl.minimum(tl.maximum(scales - top[:, None], -SPAN), 0) + LIFT
        values = tl.reshape(decode(codes, F) * from_bits((127 + shifts) << 23)[:, :, None], (ROWS, WIDTH))
        if INTERPRETED:
            expanded = encode(values, E4M3).to(tl.uint8)
        else:
            expanded = values.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
        at = step * WIDTH + tl.arange(0, WIDTH)[None, :]
        tl.store(out + rows[:, None] * out_length + at, expanded, live[:, None] & (at < out_length))


@triton.jit
def _has_misfit(scales: tl.tensor, rows: tl.tensor, live: tl.tensor) -> tl.tensor:
    values = tl.load(scales + rows, live, other=1.0)
    return tl.max((values != values).to(tl.int32)) > 0


@triton.jit
def repair_kernel(
    work: Work,
    finish: Finish,
    a: PackedRows,
    b: PackedRows,
    a_scales: tl.tensor,
    b_scales: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SLOTS: tl.constexpr,
    F: tl.constexpr,
) -> None:
    _, _, first_row, end_row, first_column = locate(work, ROWS, COLUMNS, SLOTS)
    rows, columns = first_row + tl.arange(0, ROWS), first_column + tl.arange(0, COLUMNS)
    live_rows, live_columns = rows < end_row, columns < work.columns
    if _has_misfit(a_scales, rows, live_rows) | _has_misfit(b_scales, columns, live_columns):
        sums = tl.full((ROWS, COLUMNS), 0, tl.float32)
        for step in range(work.steps):
            x = load_operand(a, 0, rows, live_rows, step * DEPTH, DEPTH, F, False, True)
            weights = load_operand(b, 0, columns, live_columns, step * DEPTH, DEPTH, F, False, True)
            sums = dot(x, tl.trans(weights), sums)
        store_results(finish, sums, 0, 0, rows, live_rows, columns, live_columns)


def expand(packed: Packed) -> tuple[Tensor, Tensor]:
    """E4M3 values, padded with zeros to whole blocks, and a float32 scale for each row."""
    rows, length = len(packed.data), round_up(packed.length, packed.format.block)
    values, scales = packed.data.new_empty((rows, length)), packed.data.new_empty((rows, 1), dtype=torch.float32)
    launch(
        expand_kernel,
        divide_up(rows, EXPAND_ROWS),
        values.device,
        *(packed_rows(packed), values, scales, rows, length, loop_count(divide_up(length, EXPAND_WIDTH))),
        *(codec(packed.format), EXPAND_ROWS, EXPAND_WIDTH),
    )
    return values.view(torch.float8_e4m3fn), scales


def _multiply_panel(p: Product, a: Packed, a_values: Tensor, a_scales: Tensor, tiling: settings.Tiling) -> Tensor:
    b_values, b_scales = expand(p.b)
    out = torch._scaled_mm(a_values, b_values.t(), a_scales, b_scales.t(), p.bias, out_dtype=p.out_dtype)
    operands = packed_rows(a), packed_rows(p.b), a_scales, b_scales
    run_tiles(repair_kernel, tiling, a.length, None, finish_for(p, out, None, None, 1.0), *operands, F=codec(a.format))
    return out


def product(p: Product) -> Tensor:
    bias = p.bias
    plain_bias = bias is None or (bias.shape == (p.columns,) and bias.dtype == p.out_dtype and p.beta == 1)
    if p.alpha != 1 or not plain_bias:  # The FP8 GEMM could apply these only after narrowing.
        return panels.product(p)
    tiling = settings.tiling(FP8, settings.problem_of(p))._replace(splits=1)
    a = casts.packed_operand(p)
    left = (a, *expand(a))
    p = p._replace(bias=None if bias is None else bias.detach().contiguous())
    parts = [_multiply_panel(panel, *left, tiling) for _, panel in panels.column_panels(p, a.length)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)
