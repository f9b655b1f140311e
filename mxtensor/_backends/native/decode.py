"""Launches the decode product: a few rows by a packed weight, or by a stack of experts."""

from typing import NamedTuple

import torch
from torch import Tensor

from mxtensor._backends.interface import Device, Problem, Product, Repeat, address
from mxtensor._backends.native import expand, prepared, programs
from mxtensor._backends.native.arguments import (
    DECODED,
    FORMAT_CODES,
    LATER,
    TYPE_CODES,
    WIDE,
    AlignedPart,
    card_declines,
    dense_fields,
    groups_fields,
    matrix_fields,
    product_declines,
    rows_fields,
    template,
)
from mxtensor._backends.native.driver import Geometry
from mxtensor._formats import Format
from mxtensor._layouts import SWIZZLED, Packed, divide_up

MOST_ROWS = 16
ROWS_A_GROUP = 4  # On average, so that few groups need a second pass.
TILE_COLUMNS = 16
MAX_GROUPS = 65534  # One less than a grid's height.


class Settings(NamedTuple):
    tokens: int  # Rows that one pass over the weight serves: 8 or 16.
    tiles: int  # Of 16 columns, for each block. They share its loads of the activations.
    warps: int  # That split the depth.
    stages: int  # Steps of weights that a lane has asked for before it needs them.
    resident: int  # Blocks on a processor, which limits their registers.


RAGGED = Settings(8, 1, 4, 1, 3)


def declines(problem: Problem) -> str | None:
    if reason := card_declines(problem) or product_declines(problem):
        return reason
    limit = max(MOST_ROWS, ROWS_A_GROUP * (problem.groups or 0))
    if problem.rows > limit:
        return f"it is for at most {limit} rows, and there are {problem.rows}"
    if (problem.groups or 0) > MAX_GROUPS:
        return "the operands are too large for its grid"
    if problem.a_format is None:
        return None
    if not 80 <= problem.device.capability < 100:
        return "it takes quantized activations only on sm_80 to sm_90"
    return expand.left_declines(problem) if _is_aligned(problem) else "its quantized rows need a multiple of 32 values"


def _is_aligned(problem: Problem) -> bool:
    return problem.depth > 0 and problem.depth % 32 == 0


def _input_dtype(problem: Problem) -> torch.dtype:
    return problem.dtype if problem.dtype and problem.a_format is None else torch.bfloat16


def _slots(problem: Problem) -> int:
    """A block for each group and one for the rows past them; or for each row, if those are fewer."""
    return 1 if problem.groups is None else min(problem.rows, problem.groups + 1)


def _settings(problem: Problem, tiles: int, warps: int) -> Settings:
    """The deepest pipeline that stays in registers, when the processor's warps share them."""
    tokens = 16 if problem.rows > 8 and problem.groups is None else 8
    chunks = 4 if _input_dtype(problem) == torch.bfloat16 else 2  # Wider activations take the registers of the rest.
    return Settings(tokens, tiles, warps, chunks // tiles, _warp_counts(problem)[-1] // warps)


def _warp_counts(problem: Problem) -> tuple[int, ...]:
    """The last fills a processor, and the others divide it. A second batch of tokens takes a third more registers."""
    if not problem.device.capability:
        return 2, 4, 8
    return (4, 8) if problem.rows > 8 and problem.groups is None else (4, 6, 12)


def candidates(problem: Problem) -> list[Settings]:
    if not _is_aligned(problem):
        return [RAGGED]
    return [_settings(problem, tiles, warps) for tiles in (2, 1) for warps in _warp_counts(problem)]


def choose_settings(problem: Problem) -> Settings:
    """Takes the fewest warps that nearly fill the card, which keeps over 20 KB of loads in flight a processor."""
    if not _is_aligned(problem):
        return RAGGED
    processors, matrices, counts = problem.device.processors, _slots(problem), _warp_counts(problem)
    tiles = 2 if matrices * problem.columns >= 1.8 * TILE_COLUMNS * processors else 1
    blocks = matrices * divide_up(problem.columns, tiles * TILE_COLUMNS)
    warps = next((count for count in counts if blocks * count >= 0.85 * counts[-1] * processors), counts[-1])
    return _settings(problem, tiles, warps)


def lanes(device: Device) -> int:
    return 32 if device.capability else 64


def program(format: Format, dtype: torch.dtype, settings: Settings, aligned: bool) -> programs.Program:
    codes = {"format": FORMAT_CODES[format], "input": TYPE_CODES[dtype]}
    return programs.Program.of("decode", False, **codes, **settings._asdict(), aligned=aligned)


def prepare(p: Product, problem: Problem) -> Repeat:
    b, dtype, e = p.b, _input_dtype(problem), p.epilogue
    aligned, swizzled = _is_aligned(problem), b.layout == SWIZZLED
    settings = (p.settings or choose_settings(problem)) if aligned else RAGGED
    codes = AlignedPart.like(b.data, WIDE if aligned else 1)
    scales = AlignedPart.like(b.scale, 32 // b.format.block if aligned else 1)
    pack = template(
        *(problem.rows, problem.columns, problem.depth, swizzled, float(e.alpha), float(e.beta)),
        *matrix_fields(dtype, problem.depth),
        *dense_fields(e.bias),
        *matrix_fields(e.out_dtype, problem.columns),
        *codes.fields,
        *((LATER, scales.fields[-1], 0) if swizzled else scales.fields),
        LATER,
        *rows_fields(b.global_scale),
        *groups_fields(p.offsets),
    )
    grid = divide_up(problem.columns, settings.tiles * TILE_COLUMNS), _slots(problem)
    geometry = Geometry(grid, settings.warps * lanes(problem.device))
    launch = programs.launcher(program(b.format, dtype, settings, aligned), problem.device)
    left, allocate = expand.left_operand(p, problem), prepared.allocator(p)

    def repeat(
        a: Tensor | Packed,
        data: Tensor,
        scale: Tensor,
        global_scale: Tensor | None,
        bias: Tensor | None,
        offsets: Tensor | None,
        a_global: Tensor | None,
    ) -> Tensor:
        # Locals keep every temporary alive until the launch is queued.
        rows, row_facts = left(a, a_global)
        data, scale = codes.of(data), scales.of(scale)
        out = allocate(a, data)
        weight = data.data_ptr(), scale.data_ptr(), row_facts, address(global_scale)
        launch(geometry, pack(rows.data_ptr(), address(bias), out.data_ptr(), *weight, address(offsets)))
        return out

    return repeat


KERNEL = prepared.kernel("native.decode", DECODED, declines, prepare, settings=choose_settings, candidates=candidates)
