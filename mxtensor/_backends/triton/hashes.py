"""A hash of each row, by which training tells that a weight has not changed."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from mxtensor._backends.training import PLACE_FACTOR
from mxtensor._backends.triton.dual_cast import scramble
from mxtensor._backends.triton.launch import launch, loop_count
from mxtensor._backends.triton.tiles import Strided, load_values, strided
from mxtensor._layouts import divide_up

FACTOR = tl.constexpr(PLACE_FACTOR)
TILE_ROWS = 8
TILE_WIDTH = 256


@triton.jit(do_not_specialize=["row_count", "row_tiles", "steps"])
def row_hashes_kernel(
    x: Strided,
    out: tl.tensor,
    row_count: tl.tensor,
    length: tl.tensor,
    row_tiles: tl.tensor,
    steps: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    matrix = tl.program_id(0) // row_tiles
    rows = (tl.program_id(0) % row_tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = rows < row_count
    sums = tl.full((ROWS, WIDTH), 0, tl.uint32)
    for step in range(steps):
        start = tl.cast(step, tl.int64) * WIDTH
        columns = start + tl.arange(0, WIDTH)[None, :]
        bits = load_values(x, matrix, rows, live, start, length, WIDTH).to(tl.uint32, bitcast=True)
        sums += tl.where(columns < length, scramble(bits ^ columns.to(tl.uint32) * FACTOR), 0)
    tl.store(out + matrix.to(tl.int64) * row_count + rows, tl.sum(sums, 1).to(tl.int32, bitcast=True), live)


def row_hashes(x: Tensor) -> Tensor:
    out = x.new_empty(x.shape[:-1], dtype=torch.int32)
    matrices, rows, length = (1, *x.shape)[-3:]
    row_tiles = divide_up(rows, TILE_ROWS)
    steps = loop_count(divide_up(length, TILE_WIDTH))
    arguments = strided(x), out, rows, length, row_tiles, steps, TILE_ROWS, TILE_WIDTH
    launch(row_hashes_kernel, matrices * row_tiles, x.device, *arguments, num_warps=4)
    return out
