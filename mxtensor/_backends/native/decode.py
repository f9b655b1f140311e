"""Launches the decode product: a few dense rows by a packed weight, or by a stack of experts."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from mxtensor._backends.interface import Device, Problem, Product, describe_device
from mxtensor._backends.native import programs
from mxtensor._backends.native.arguments import (
    DENSE,
    GROUPS,
    ROWS,
    TYPE_CODES,
    card_declines,
    dense_fields,
    groups_fields,
    rows_fields,
)
from mxtensor._formats import MXFP4, MXFP8, NVFP4, Format
from mxtensor._layouts import SWIZZLED, divide_up

FORMAT_CODES = {MXFP4: 0, NVFP4: 1, MXFP8: 2}
TOKENS = 8  # Rows that one pass over a weight serves.
ROWS_A_GROUP = 4  # On average, so that few groups need a second pass.
TILE_COLUMNS = 16
MAX_GROUPS = 65534  # One less than a grid's height.
MAX_SIZE = 2**27  # Positions along one axis are 32-bit; addresses are not.
MAX_ROW_STRIDE = 2**26  # The aligned kernel reaches a block's rows by 32-bit distances.

ARGUMENTS = struct.Struct(f"4q2d{DENSE * 3}{ROWS * 3}{GROUPS}")


class Settings(NamedTuple):
    tiles: int  # Of 16 columns, for each block. They share its loads of the activations.
    warps: int  # That split the depth.
    stages: int  # Steps of weights that a lane has asked for before it needs them.


RAGGED = Settings(1, 4, 1)
_forced: Settings | None = None


def declines(problem: Problem) -> str | None:
    if reason := card_declines(problem.device):
        return reason
    if problem.format not in FORMAT_CODES:
        return f"it decodes {', '.join(map(str, FORMAT_CODES))}, and the weight is {problem.format}"
    if problem.a_format is not None:
        return "it takes dense activations, and these are quantized"
    if problem.across:
        return "it contracts only along the blocks"
    if torch.float64 in (problem.dtype, problem.out_dtype):
        return "it sums in float32, and the operands are float64"
    limit = max(TOKENS, ROWS_A_GROUP * (problem.groups or 0))
    if problem.rows > limit:
        return f"it is for at most {limit} rows, and there are {problem.rows}"
    if (problem.groups or 0) > MAX_GROUPS or max(problem.columns, problem.depth) > MAX_SIZE:
        return "the weight is too large for its grid"
    return None


def candidates(device: Device, dtype: torch.dtype) -> list[Settings]:
    """Every setting that `choose_settings` gives, and some to try against them."""
    chunks = (2, 4) if dtype == torch.bfloat16 else (2,)
    return [
        Settings(tiles, warps, count // tiles)
        for tiles, count, warps in itertools.product((1, 2), chunks, _warp_counts(device))
    ]


@contextmanager
def forcing(settings: Settings) -> Iterator[None]:
    global _forced
    previous, _forced = _forced, settings
    try:
        yield
    finally:
        _forced = previous


@lru_cache(maxsize=4096)
def choose_settings(device: Device, dtype: torch.dtype, columns: int, matrices: int) -> Settings:
    """Takes the fewest warps that nearly fill the card, which keeps over 20 KB of loads in flight a processor."""
    tiles = 2 if matrices * columns >= 3 * TILE_COLUMNS * device.processors else 1
    blocks, counts = matrices * divide_up(columns, tiles * TILE_COLUMNS), _warp_counts(device)
    warps = next((count for count in counts if blocks * count >= 0.85 * counts[-1] * device.processors), counts[-1])
    chunks = 4 if dtype == torch.bfloat16 else 2  # Wider activations take the registers of the rest.
    return Settings(tiles, warps, chunks // tiles)


def _warp_counts(device: Device) -> tuple[int, ...]:
    """The last fills a processor, and the others divide it."""
    return (4, 6, 12) if device.capability else (2, 4, 8)


def lanes(device: Device) -> int:
    return 32 if device.capability else 64


@cache
def program(format: Format, dtype: torch.dtype, settings: Settings, aligned: bool) -> programs.Program:
    names = "FORMAT", "INPUT", "TILES", "WARPS", "STAGES", "ALIGNED"
    values = FORMAT_CODES[format], TYPE_CODES[dtype], *settings, int(aligned)
    return programs.Program("decode", tuple(zip(names, values, strict=True)))


def _is_aligned(a: Tensor, format: Format, data: tuple[int, ...], scale: tuple[int, ...]) -> bool:
    """Whether the kernel may load 16 bytes of codes or activations at once, and their scales at once."""
    depth = a.shape[1]
    if depth == 0 or depth % 32 or max(data[2], scale[2]) >= MAX_ROW_STRIDE:
        return False
    wide, narrow = a.data_ptr() | data[0] | data[1] | data[2], scale[0] | scale[1] | scale[2]
    return wide % 16 == 0 and narrow % (32 // format.block) == 0


def product(p: Product) -> Tensor:
    assert isinstance(p.a, Tensor)
    # Locals keep every temporary alive until the launch is queued.
    a, b, columns = p.a.contiguous(), p.b, p.columns
    offsets = None if p.offsets is None else p.offsets.contiguous()
    rows, depth = a.shape
    out = a.new_empty((rows, columns), dtype=p.out_dtype)
    if rows == 0 or columns == 0:
        return out
    if offsets is not None and offsets.shape[0] == 0:
        return out.zero_()
    swizzled = b.layout == SWIZZLED
    data = rows_fields(b.data)
    scale = (b.scale.data_ptr(), (0, *b.scale.stride())[-2], 0) if swizzled else rows_fields(b.scale)
    aligned = _is_aligned(a, b.format, data, scale)
    # A block for each group and one for the rows past them; or for each row, if those are fewer.
    slots = 1 if offsets is None else min(rows, offsets.shape[0] + 1)
    device = describe_device(a.device)
    settings = (_forced or choose_settings(device, a.dtype, columns, slots)) if aligned else RAGGED
    arguments = ARGUMENTS.pack(
        *(rows, columns, depth, swizzled, p.alpha, p.beta),
        *(a.data_ptr(), TYPE_CODES[a.dtype], depth, 1),
        *dense_fields(p.bias),
        *(out.data_ptr(), TYPE_CODES[p.out_dtype], columns, 1),
        *data,
        *scale,
        *rows_fields(b.global_scale),
        *groups_fields(offsets),
    )
    launch = programs.launcher(program(b.format, a.dtype, settings, aligned), device)
    launch((divide_up(columns, settings.tiles * TILE_COLUMNS), slots), settings.warps * lanes(device), arguments)
    return out
