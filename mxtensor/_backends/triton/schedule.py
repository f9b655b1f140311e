"""What all product kernels share: which tile a program computes, and how its sums become results."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mxtensor._backends.interface import Epilogue
from mxtensor._backends.triton.elements import narrow, widen
from mxtensor._backends.triton.launch import launch, loop_count, varying
from mxtensor._backends.triton.settings import Tiling, device_of, slots_for
from mxtensor._backends.triton.tiles import Strided, strided
from mxtensor._layouts import divide_up

BAND = tl.constexpr(8)  # Row tiles that run side by side, and so share each weight tile in the L2 cache.
SUM_WIDTH = 1024


@varying("rows", "row_tiles", "column_tiles", "steps", "splits", "offset_stride", "groups")
class Work(NamedTuple):
    rows: Any
    columns: Any
    row_tiles: Any  # With groups, an upper bound.
    column_tiles: Any
    steps: Any  # Along the depth, for each split.
    splits: Any
    partial: Any  # Room for float32 (splits, rows, columns), typed as the results are. Unsplit, they stand in for it.
    offsets: Any = None
    offset_stride: Any = None
    groups: Any = None


@varying("row_scale_stride", "column_scale_group_stride", "column_scale_stride")
class Finish(NamedTuple):
    """An `Epilogue` and the result, as a kernel takes them. Each scale counts `unit` times.

    It holds no `Strided`, because Triton 3.6 loses the constants of a tuple inside a tuple.
    """

    out: Any  # Contiguous along its rows.
    out_row_stride: Any
    row_scale: Any = None
    row_scale_stride: Any = 0
    column_scale: Any = None
    column_scale_group_stride: Any = 0
    column_scale_stride: Any = 0
    bias: Any = None
    bias_row_stride: Any = 0
    bias_column_stride: Any = 0
    unit: Any = 1.0
    alpha: Any = 1.0
    beta: Any = 1.0


@triton.jit
def _larger(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.maximum(first, second)


@triton.jit
def _find_group(
    work: Work, row_tile: tl.tensor, ROWS: tl.constexpr, SLOTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The group that owns a row tile, the tile's first row and the group's end.

    Rows past the last offset form one more group. Offsets are first clamped and made to rise, so
    whatever they hold, the groups divide the rows among them.
    """
    slots = tl.arange(0, SLOTS)
    before = tl.load(work.offsets + (slots - 1) * work.offset_stride, (slots > 0) & (slots <= work.groups), other=0)
    own = tl.load(work.offsets + slots * work.offset_stride, slots < work.groups, other=0x7FFFFFFF)
    begins = tl.associative_scan(tl.where(slots <= work.groups, before, 0x7FFFFFFF), 0, _larger)
    begins, ends = tl.minimum(begins, work.rows), tl.minimum(tl.maximum(begins, own), work.rows)
    tiles = (ends - begins + ROWS - 1) // ROWS
    place = row_tile - (tl.cumsum(tiles, 0) - tiles)
    mine = (place >= 0) & (place < tiles)
    first = tl.sum(tl.where(mine, begins + place * ROWS, 0))
    return tl.sum(tl.where(mine, slots, 0)), first.to(tl.int64), tl.sum(tl.where(mine, ends, 0))


@triton.jit
def locate(
    work: Work, ROWS: tl.constexpr, COLUMNS: tl.constexpr, SLOTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's split, group, first row, end of rows and first column. A spare program's rows end at 0."""
    split = tl.program_id(0) // (work.row_tiles * work.column_tiles)
    tile = tl.program_id(0) % (work.row_tiles * work.column_tiles)
    top = tile // (BAND * work.column_tiles) * BAND
    height = tl.minimum(work.row_tiles - top, BAND)
    within = tile - top * work.column_tiles
    row_tile = top + within % height
    if work.offsets is None:
        group, first_row, end_row = 0, row_tile.to(tl.int64) * ROWS, work.rows
    else:
        group, first_row, end_row = _find_group(work, row_tile, ROWS, SLOTS)
    return split, group, first_row, end_row, (within // height).to(tl.int64) * COLUMNS


@triton.jit
def _store(finish: Finish, values: tl.tensor, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> None:
    lines = finish.out + rows * finish.out_row_stride
    tl.store(lines[:, None] + columns[None, :], narrow(values, finish.out.dtype.element_ty), mask)


@triton.jit
def _store_results(
    finish: Finish,
    sums: tl.tensor,
    group: tl.tensor,
    rows: tl.tensor,
    live_rows: tl.tensor,
    columns: tl.tensor,
    live_columns: tl.tensor,
) -> None:
    mask = live_rows[:, None] & live_columns[None, :]
    if finish.row_scale is not None:
        scales = tl.load(finish.row_scale + rows * finish.row_scale_stride, live_rows, other=1.0)
        sums *= (scales * finish.unit)[:, None]
    if finish.column_scale is not None:
        at = tl.cast(group, tl.int64) * finish.column_scale_group_stride + columns * finish.column_scale_stride
        sums *= (tl.load(finish.column_scale + at, live_columns, other=1.0) * finish.unit)[None, :]
    sums *= finish.alpha
    if finish.bias is not None:
        bias = finish.bias + rows[:, None] * finish.bias_row_stride + columns[None, :] * finish.bias_column_stride
        sums += widen(tl.load(bias, mask, other=0.0)) * finish.beta
    _store(finish, sums, rows, columns, mask)


@triton.jit
def store_sums(
    work: Work,
    finish: Finish,
    sums: tl.tensor,
    split: tl.tensor,
    group: tl.tensor,
    rows: tl.tensor,
    live_rows: tl.tensor,
    columns: tl.tensor,
    live_columns: tl.tensor,
) -> None:
    """Whether the depth is split is decided at run time, so that one binary serves both."""
    if work.partial is None:
        _store_results(finish, sums, group, rows, live_rows, columns, live_columns)
    elif work.splits == 1:
        _store_results(finish, sums, group, rows, live_rows, columns, live_columns)
    else:
        lines = work.partial.to(tl.pointer_type(tl.float32)) + (split.to(tl.int64) * work.rows + rows) * work.columns
        tl.store(lines[:, None] + columns[None, :], sums, live_rows[:, None] & live_columns[None, :])


@triton.jit
def has_nothing_to_sum(
    work: Work,
    finish: Finish,
    group: tl.tensor,
    end_row: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
) -> tl.tensor:
    """Whether a grouped program is spare, or lies past the last offset. There it stores the zeros."""
    if group == work.groups:
        mask = (rows < end_row)[:, None] & (columns < work.columns)[None, :]
        _store(finish, tl.full(mask.shape, 0, tl.float32), rows, columns, mask)
    return (group == work.groups) | (end_row == 0)


@triton.jit(do_not_specialize=["row_count", "column_count", "splits"])
def sum_splits_kernel(
    partial: tl.tensor,
    finish: Finish,
    row_count: tl.tensor,
    column_count: tl.tensor,
    splits: tl.tensor,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Adds the splits in a fixed order. Atomics would make the result vary from run to run."""
    column_count = column_count // STEP * STEP  # Tells the compiler that STEP divides it.
    tiles = (column_count + WIDTH - 1) // WIDTH
    rows = (tl.program_id(0) // tiles).to(tl.int64) + tl.arange(0, 1)
    columns = (tl.program_id(0) % tiles).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)
    live = columns < column_count
    sums = tl.full((1, WIDTH), 0, tl.float32)
    for split in range(splits):
        lines = partial + (tl.cast(split, tl.int64) * row_count + rows) * column_count
        sums += tl.load(lines[:, None] + columns[None, :], live[None, :], other=0.0)
    _store_results(finish, sums, 0, rows, rows >= 0, columns, live)


def finish_for(e: Epilogue, out: Tensor, unit: float) -> Finish:
    absent = Strided(None, 0, 0, 0)
    rows, columns, bias = (strided(part) or absent for part in (e.row_scale, e.column_scale, e.bias))
    return Finish(
        *(out, out.stride(0)),
        *(rows.pointer, rows.row_stride),
        *(columns.pointer, columns.matrix_stride, columns.row_stride),
        *(bias.pointer, bias.row_stride, bias.column_stride),
        *(unit, float(e.alpha), float(e.beta)),
    )


def finish_sums(partial: Tensor, finish: Finish) -> None:
    """Turns contiguous float32 sums, (splits, rows, columns), into results."""
    splits, rows, columns = partial.shape
    programs = rows * divide_up(columns, SUM_WIDTH)
    step = 16 if columns % 16 == finish.out_row_stride % 16 == 0 else 1  # All panels of a result share one binary.
    arguments = partial, finish, rows, columns, loop_count(splits), SUM_WIDTH, step
    options = {"maxnreg": 128} if device_of(partial).capability else {}  # Left alone, ptxas may spill to stay at 32.
    launch(sum_splits_kernel, programs, partial.device, *arguments, **options)


def _grouped_work(out: Tensor, tiling: Tiling, steps: int, offsets: Tensor) -> Work:
    rows, columns = out.shape
    groups = len(offsets)
    # Each group, and the rows after the last, may end in a tile that holds one row.
    row_tiles = min(rows, (rows + (groups + 1) * (tiling.rows - 1)) // tiling.rows)
    column_tiles = divide_up(columns, tiling.columns)
    return Work(rows, columns, row_tiles, column_tiles, loop_count(steps), 1, None, offsets, offsets.stride(0), groups)


def _dense_work(out: Tensor, tiling: Tiling, steps: int) -> Work:
    rows, columns = out.shape
    splits = max(min(tiling.splits, steps), 1)
    partial = out if splits == 1 else out.new_empty((splits, rows, columns), dtype=torch.float32).view(out.dtype)
    tiles = divide_up(rows, tiling.rows), divide_up(columns, tiling.columns)
    return Work(rows, columns, *tiles, loop_count(divide_up(steps, splits)), splits, partial)


def run_tiles(
    kernel: Any, tiling: Tiling, depth: int, offsets: Tensor | None, finish: Finish, *operands: Any, **constants: Any
) -> None:
    """Launches `kernel(work, finish, *operands, ROWS, COLUMNS, DEPTH, SLOTS, **constants)` over the result."""
    out = finish.out
    if out.numel() == 0:
        return
    steps = divide_up(depth, tiling.depth)
    work = _dense_work(out, tiling, steps) if offsets is None else _grouped_work(out, tiling, steps, offsets)
    slots = 0 if offsets is None else max(tiling.slots, slots_for(work.groups))
    constants.update(ROWS=tiling.rows, COLUMNS=tiling.columns, DEPTH=tiling.depth, SLOTS=slots)
    constants.update(num_warps=tiling.warps, num_stages=tiling.stages)
    if tiling.warps < 4 and device_of(out).capability:
        constants.update(maxnreg=255)  # Left alone, ptxas spills to fit more of these small blocks than we launch.
    launch(kernel, work.splits * work.row_tiles * work.column_tiles, out.device, work, finish, *operands, **constants)
    if work.splits > 1:
        finish_sums(work.partial.view(torch.float32), finish)
