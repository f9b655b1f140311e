"""Launches the mixed product of sm_90: many bfloat16 rows by a packed weight that is decoded in registers."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from mxtensor._backends.interface import Device, Problem, Product, Repeat, address
from mxtensor._backends.native import driver, expand, prepared, programs
from mxtensor._backends.native.arguments import (
    CANONICAL_DECODED,
    FORMAT_CODES,
    LATER,
    TENSOR_MAP,
    WIDE,
    AlignedPart,
    dense_fields,
    free_processors,
    groups_fields,
    matrix_fields,
    product_declines,
    rows_fields,
    template,
)
from mxtensor._backends.native.driver import Boxes, Geometry
from mxtensor._formats import Format
from mxtensor._layouts import Packed, divide_up

TILE_COLUMNS = 128
DEPTH_STEP = 64
WIDEST_BOX = 128  # Bytes.
RESERVED_BYTES = 1024  # Of shared memory, which the driver takes for each block.
BARRIER_BYTES = 16  # For each stage.
MOST_STAGES = 8
SPLITS = (1, 2, 3, 4, 8)
CLUSTERED_SHARE = 0.9  # Of the processors. A cluster stays within one GPC, so those of over two blocks leave some idle.


class Settings(NamedTuple):
    tokens: int  # Rows of a tile.
    depth: int  # Of a stage. 8-bit weights take at most 128.
    resident: int  # Blocks on a processor.
    reorders: bool = False  # The tokens, which makes 4-bit weights cheaper to decode. It needs a depth of 256.
    splits: int = 1  # Of the depth, among the blocks of a cluster.


TILES = (Settings(32, 256, 2, True), Settings(64, 128, 2), Settings(128, 128, 1), Settings(256, 64, 1))


def declines(problem: Problem) -> str | None:
    if problem.device.capability != 90:
        return f"it is for sm_90, and the tensors are on {problem.device}"
    if reason := product_declines(problem):
        return reason
    if problem.depth == 0 or problem.depth % DEPTH_STEP or problem.columns % 2:
        return (
            f"it needs an even number of outputs and a multiple of {DEPTH_STEP} inputs, "
            f"and the weight has {problem.columns} and {problem.depth}"
        )
    if problem.a_format is not None:
        return expand.left_declines(problem)
    return None if problem.dtype == torch.bfloat16 else f"it takes bfloat16 rows, and these are {problem.dtype}"


def tile_count(problem: Problem, height: int, width: int) -> int:
    """With groups, an upper bound: each, and the rows after the last, may end in a tile that holds one row."""
    parts = 1 if problem.groups is None else problem.groups + 1
    return min(problem.rows, (problem.rows + parts * (height - 1)) // height) * divide_up(problem.columns, width)


def _expected_time(problem: Problem, settings: Settings) -> float:
    """In microseconds, from counts of instructions and bytes. Groups are uneven, which takes more tiles."""
    groups = min(problem.groups or 1, max(problem.rows, 1))
    rows = divide_up(problem.rows * (4 if problem.groups is None else 5), 4 * groups)
    blocks = groups * divide_up(rows, settings.tokens) * divide_up(problem.columns, TILE_COLUMNS) * settings.splits
    processors = problem.device.processors
    slots = int(processors * (1 if settings.splits <= 2 else CLUSTERED_SHARE)) * settings.resident
    waves = divide_up(blocks, processors) if blocks <= slots else divide_up(blocks * settings.resident, slots)
    summing = problem.depth / DEPTH_STEP / settings.splits * (0.15 + 0.002 * settings.tokens)
    return waves * (summing + 2 + 0.02 * settings.tokens * (settings.splits > 1))


def candidates(problem: Problem) -> list[Settings]:
    """The likeliest first."""
    splits = SPLITS if problem.groups is None else (1,)
    every = [tile._replace(splits=count) for tile in TILES for count in splits]
    return sorted(every, key=lambda settings: _expected_time(problem, settings))[:8]


def choose_settings(problem: Problem) -> Settings:
    return candidates(problem)[0]


class Pipeline(NamedTuple):
    depth: int
    stages: int
    shared_memory: int
    reorders: bool


def pipeline(format: Format, settings: Settings, device: Device) -> Pipeline:
    depth = min(settings.depth, WIDEST_BOX * 8 // format.element.bits)
    stage_bytes = depth * (2 * settings.tokens + TILE_COLUMNS * format.element.bits // 8) + BARRIER_BYTES
    room = (device.shared_memory + RESERVED_BYTES) // settings.resident - RESERVED_BYTES
    stages = min(room // stage_bytes, MOST_STAGES)
    return Pipeline(depth, stages, stages * stage_bytes, settings.reorders and format.element.bits == 4)


def program(format: Format, settings: Settings, device: Device) -> programs.Program:
    depth, stages, _, reorders = pipeline(format, settings, device)
    tile = {"tokens": settings.tokens, "depth": depth, "stages": stages, "resident": settings.resident}
    return programs.Program.of("mixed", True, format=FORMAT_CODES[format], reorders=reorders, **tile)


def _geometry(problem: Problem, settings: Settings, stages: Pipeline, processors: int) -> Geometry:
    tiles, slots = tile_count(problem, settings.tokens, TILE_COLUMNS), processors * settings.resident
    splits = settings.splits if processors == problem.device.processors else min(settings.splits, slots // tiles or 1)
    blocks = tiles * splits if splits > 1 else min(tiles, slots)
    other_warps = 4 if settings.tokens == 256 else 1 + stages.reorders
    return Geometry((blocks, 1), 256 + 32 * other_warps, stages.shared_memory, splits)


def _boxes(problem: Problem, settings: Settings, codes: AlignedPart, stage_depth: int) -> tuple[Boxes, Boxes]:
    """Of the rows, and of the weight's codes."""
    assert problem.format is not None
    row_bytes, bits = 2 * problem.depth, problem.format.element.bits
    rows = Boxes((row_bytes, problem.rows, 1), (row_bytes, row_bytes * problem.rows), (WIDEST_BOX, settings.tokens))
    sizes = problem.depth * bits // 8, problem.columns, problem.groups or 1
    strides = codes.strides[-2], codes.strides[0] * (1 if problem.groups else problem.columns)
    return rows, Boxes(sizes, strides, (stage_depth * bits // 8, TILE_COLUMNS))


def prepare(p: Product, problem: Problem) -> Repeat:
    b, device, e = p.b, problem.device, p.epilogue
    settings = p.settings or choose_settings(problem)
    stages = pipeline(b.format, settings, device)
    codes, scales = AlignedPart.like(b.data, WIDE), AlignedPart.like(b.scale, 2)
    row_boxes, code_boxes = _boxes(problem, settings, codes, stages.depth)
    pack = template(
        *(TENSOR_MAP, TENSOR_MAP, problem.rows, problem.columns, problem.depth),
        *(tile_count(problem, settings.tokens, TILE_COLUMNS), LATER, float(e.alpha), float(e.beta), LATER),
        *dense_fields(e.bias),
        *matrix_fields(e.out_dtype, problem.columns),
        *scales.fields,
        LATER,
        *rows_fields(b.global_scale),
        *groups_fields(p.offsets),
    )
    geometry_for = cache(lambda processors: _geometry(problem, settings, stages, processors))
    launch = programs.launcher(program(b.format, settings, device), device)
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
        rows, row_facts = left(a, a_global)
        data, scale = codes.of(data), scales.of(scale)
        out, geometry = allocate(a, data), geometry_for(free_processors(device))
        row_map = driver.tensor_map(rows.data_ptr(), row_boxes, device.index)
        code_map = driver.tensor_map(data.data_ptr(), code_boxes, device.index)
        factors = scale.data_ptr(), row_facts, address(global_scale)
        launch(
            geometry,
            pack(
                row_map,
                code_map,
                geometry.cluster,
                rows.data_ptr(),
                address(bias),
                out.data_ptr(),
                *factors,
                address(offsets),
            ),
        )
        return out

    return repeat


KERNEL = prepared.kernel(
    "native.mixed_product", CANONICAL_DECODED, declines, prepare, settings=choose_settings, candidates=candidates
)
