"""Products with FP8 weights or activations. Elements are multiplied exactly, and their scales meet float32 sums.

Two FP8 operands use FP8 tensor cores only where those add in full precision. Elsewhere they become bfloat16.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from mxtensor._backends.interface import Device, Product
from mxtensor._backends.triton import casts, fp8_casts, fp8_settings
from mxtensor._backends.triton import product as decoded
from mxtensor._backends.triton.elements import E4M3, HEADROOM, decode, truncate, widen
from mxtensor._backends.triton.fp8_casts import BLOCK, UNIT
from mxtensor._backends.triton.launch import INTERPRETED
from mxtensor._backends.triton.product import TERMS, accumulate, in_usual_order, must_await_dots
from mxtensor._backends.triton.schedule import (
    Finish,
    Work,
    finish_for,
    has_nothing_to_sum,
    locate,
    run_tiles,
    store_sums,
)
from mxtensor._backends.triton.tiles import Strided, addresses, strided
from mxtensor._formats import FP8_FORMATS
from mxtensor._layouts import Packed


@triton.jit
def _load(
    tensor: Strided, matrix: tl.tensor, rows: tl.tensor, live: tl.tensor, columns: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    return tl.load(addresses(tensor, matrix, rows[:, None], columns[None, :]), live[:, None] & inside[None, :], other=0)


@triton.jit
def _in_units(codes: tl.tensor, CONVERTS: tl.constexpr) -> tl.tensor:
    """The elements over UNIT, in bfloat16."""
    if CONVERTS and not INTERPRETED:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.bfloat16) * tl.full((1, 1), 1 / UNIT, tl.bfloat16)
    else:
        values = truncate(decode(codes.to(tl.int32), E4M3) * (1 / UNIT))
    return values


@triton.jit
def _block_scales(scales: Strided, matrix: tl.tensor, rows: tl.tensor, live: tl.tensor, start: tl.tensor) -> tl.tensor:
    return tl.load(addresses(scales, matrix, rows, start // BLOCK), live, other=0.0) * UNIT


@triton.jit
def fp8_product_kernel(
    work: Work,
    finish: Finish,
    a: Strided,
    a_scales: Strided,
    b: Strided,
    b_scales: Strided,
    depth: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SLOTS: tl.constexpr,
    ACROSS: tl.constexpr,
    TERMS: tl.constexpr,
    CONVERTS: tl.constexpr,
    FP8_CORES: tl.constexpr,
    AWAIT: tl.constexpr,
) -> None:
    """`a` holds values, or codes for `FP8_CORES`. Where there are block scales, a step lies within a block."""
    split, group, first_row, end_row, first_column = locate(work, ROWS, COLUMNS, SLOTS)
    rows, columns = first_row + tl.arange(0, ROWS), first_column + tl.arange(0, COLUMNS)
    live_rows, live_columns = rows < end_row, columns < work.columns
    if work.offsets is not None:
        if has_nothing_to_sum(work, finish, group, end_row, rows, columns):
            return
    BY_BLOCK: tl.constexpr = not ACROSS and (a_scales is not None or b_scales is not None)
    sums = tl.full((COLUMNS, ROWS), 0, tl.float32)
    for step in range(work.steps):
        start = (split * work.steps + step) * DEPTH
        along = start + tl.arange(0, DEPTH)
        inside = along < depth
        x = _load(a, 0, rows, live_rows, along, inside)
        if ACROSS:  # The scales lie along the sum, so they go on the other operand.
            codes = tl.trans(_load(b, group, along, inside, columns, live_columns))
            x = widen(x) * _block_scales(b_scales, group, along, inside, first_column)[None, :]
        else:
            codes = _load(b, group, columns, live_columns, along, inside)
        part = tl.full(sums.shape, 0, tl.float32) if BY_BLOCK else sums
        if FP8_CORES:
            part = tl.dot(codes.to(tl.float8e4nv, bitcast=True), tl.trans(x.to(tl.float8e4nv, bitcast=True)), part)
        else:
            part = accumulate(part, x, _in_units(codes, CONVERTS), TERMS, AWAIT)
        if BY_BLOCK:
            place = tl.minimum(start, depth - 1)  # The last split may reach past the end, where its sums are zero.
            if FP8_CORES:
                part *= 1 / (UNIT * UNIT)
            if a_scales is not None:
                part *= _block_scales(a_scales, 0, rows, live_rows, place)[None, :]
            if b_scales is not None:
                part *= _block_scales(b_scales, group, columns, live_columns, place)[:, None]
            part += sums
        sums = part
    if FP8_CORES and not BY_BLOCK:
        sums *= 1 / (UNIT * UNIT)
    store_sums(work, finish, tl.trans(sums), split, group, rows, live_rows, columns, live_columns)


def _has_exact_fp8_cores(device: Device) -> bool:
    """Those of sm_89 and sm_90 drop a sum's small terms, and gfx942's take another kind of E4M3."""
    return device.capability >= 100 or device.arch == "gfx950"


def _packed_rows(p: Product) -> Packed:
    assert isinstance(p.a, Packed) or p.a_format is not None
    return p.a if isinstance(p.a, Packed) else fp8_casts.quantize_activations(p.a, p.a_format, p.a_global)  # type: ignore[arg-type]


def _decoded_rows(p: Product) -> Product:
    """The same product, with its quantized left operand as the float32 values that it stands for."""
    if p.problem().a_format in FP8_FORMATS:
        a = fp8_casts.dequantize(_packed_rows(p), torch.float32)
    else:
        a = casts.dequantize(casts.packed_operand(p), torch.float32)
    return p._replace(a=a, a_format=None, a_global=None)


def product_of_fp8_rows(p: Product) -> Tensor:
    """For a weight with scale bytes, whose kernel takes any float32 rows exactly."""
    return decoded.product(_decoded_rows(p))


def product(p: Product) -> Tensor:
    problem, e = p.problem(), p.epilogue
    tiling = fp8_settings.fitted(p.settings, problem) if p.settings else fp8_settings.tiling(problem)
    a_format = None if p.across else problem.a_format
    device = problem.device
    a_scales = None
    if a_format in FP8_FORMATS:
        a, a_scales, row_scale, _, _, _ = _packed_rows(p)
        a_scales = a_scales if row_scale is None else None
        a = a if _has_exact_fp8_cores(device) else fp8_casts.elements_in_units(a)
    else:
        a, row_scale = casts.dense_operand(_decoded_rows(p) if p.across and problem.a_format else p)
        a = in_usual_order(a)
        if row_scale is not None:  # Those rows come divided by another unit.
            e = e._replace(alpha=e.alpha * HEADROOM.value / UNIT.value)
    b_scales, column_scale = (p.b.scale, None) if p.b.global_scale is None else (None, p.b.global_scale)
    terms = TERMS.get(a.dtype, 1)
    if p.across:  # Sixteen bits of a scaled value are plenty for a 16-bit result.
        b_scales, column_scale = b_scales if column_scale is None else column_scale, None
        terms = max(TERMS[e.out_dtype], 2)
    out = a.new_empty((problem.rows, p.columns), dtype=e.out_dtype)
    finish = finish_for(e._replace(row_scale=row_scale, column_scale=column_scale), out, UNIT.value)
    run_tiles(
        fp8_product_kernel,
        *(tiling, problem.depth, p.offsets, finish),
        *(*map(strided, (a, a_scales, p.b.data, b_scales)), problem.depth),
        ACROSS=p.across,
        TERMS=terms,
        CONVERTS=device.capability >= 89,
        FP8_CORES=a.dtype == torch.uint8,
        AWAIT=must_await_dots(device, tiling),
    )
    return out
