"""Launches expand.cu, which writes a quantized operand as bfloat16 or E4M3 rows under one scale each."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mxtensor._backends.interface import Device, Problem, Product, address, aligned, describe_device
from mxtensor._backends.native import programs
from mxtensor._backends.native.arguments import (
    FORMAT_CODES,
    LATER,
    TYPE_CODES,
    AlignedPart,
    groups_fields,
    rows_fields,
    template,
)
from mxtensor._backends.native.driver import Geometry
from mxtensor._formats import Format
from mxtensor._layouts import Packed, divide_up, round_up

RUN_VALUES, MOST_THREADS = 16, 512
# For a thread, where there are rows enough. Dense rows are read twice, so those in progress must fit the L2 cache.
PACKED_RUNS, DENSE_RUNS, FEWEST_RUNS = 16, 4, 2
FACT_BYTES = 16  # Of a RowFacts.
PACKED = -1
RESIDENT_THREADS = 1024  # On a processor.

# Takes the rows or their codes, their scales and their global scales; then the addresses of the groups' ends, of
# the values and the facts to write, of a flag to clear, and of one without which it does nothing.
Expansion = Callable[[Tensor, Tensor | None, Tensor | None, int, int, int, int, int], None]
# Takes a product's left operand and its static scales. Gives contiguous rows, and the address of their facts or 0.
LeftOperand = Callable[[Any, Tensor | None], tuple[Tensor, int]]


def left_declines(problem: Problem) -> str | None:
    """Why a product's quantized left operand cannot be expanded."""
    if problem.dtype is not None and problem.depth % 32:
        return f"it quantizes rows of a multiple of 32 values, and these have {problem.depth}"
    return None


def program(format: Format, dtype: torch.dtype | None, to_e4m3: bool) -> programs.Program:
    source = PACKED if dtype is None else TYPE_CODES[dtype]
    return programs.Program.of("expand", format=FORMAT_CODES[format], input=source, to_e4m3=to_e4m3)


def _geometry(device: Device, lines: int, length: int, most_runs: int, is_sparing: bool) -> Geometry:
    """A sparing launch is expected to find nothing to do, so it has no more blocks than start at once."""
    runs, resident = divide_up(max(length, 1), RUN_VALUES), device.processors * RESIDENT_THREADS
    runs_each = min(max(lines * runs // resident, FEWEST_RUNS), most_runs)
    threads = min(round_up(divide_up(runs, runs_each), 32), MOST_THREADS)
    blocks = min(lines, resident // threads) if is_sparing else lines
    return Geometry((blocks, 1), threads)


def of_dense(
    x: Tensor, format: Format, global_scale: Tensor | None, pitch: int, to_e4m3: bool, is_sparing: bool = False
) -> Expansion:
    """For rows like `x`, which it quantizes first. `pitch` counts the values in a written row."""
    device, rows, length = describe_device(x.device), math.prod(x.shape[:-1]), x.shape[-1]
    source = LATER, 0, length * x.itemsize
    pack = template(1, rows, length, pitch, *source, 0, 0, 0, *rows_fields(global_scale), *[0] * 5, *[LATER] * 4)
    launch = programs.launcher(program(format, x.dtype, to_e4m3), device)
    geometry = _geometry(device, rows, length, DENSE_RUNS, is_sparing)

    def expand(x: Tensor, _: Tensor | None, global_scale: Tensor | None, ends: int, *addresses: int) -> None:
        x = aligned(x)
        launch(geometry, pack(x.data_ptr(), address(global_scale), *addresses))

    return expand


def of_packed(
    packed: Packed, pitch: int, to_e4m3: bool, is_sparing: bool = False, offsets: Tensor | None = None, align: int = 0
) -> Expansion:
    """For a canonical matrix or stack like `packed`. With `offsets`, for training's grouped columns."""
    format, device = packed.format, describe_device(packed.data.device)
    *stack, rows, row_bytes = packed.data.shape
    run_bytes = RUN_VALUES * format.element.bits // 8
    codes, global_scales = AlignedPart.like(packed.data, run_bytes), rows_fields(packed.global_scale)
    matrices, typical_length = math.prod(stack), packed.length
    if offsets is not None:
        matrices, typical_length = len(offsets), divide_up(packed.length, len(offsets))
        global_scales = *global_scales[:2], 0
    pack = template(
        *(matrices, rows, packed.length, pitch),
        *codes.fields,
        *rows_fields(packed.scale),
        *global_scales,
        *groups_fields(offsets),
        *(align, row_bytes // run_bytes, packed.scale.shape[-1]),
        *[LATER] * 4,
    )
    launch = programs.launcher(program(format, None, to_e4m3), device)
    geometry = _geometry(device, matrices * rows, typical_length, PACKED_RUNS, is_sparing)
    is_grouped = offsets is not None

    def expand(data: Tensor, scale: Tensor | None, global_scale: Tensor | None, ends: int, *addresses: int) -> None:
        data = codes.of(data)
        launch(geometry, pack(data.data_ptr(), address(scale), address(global_scale), ends * is_grouped, *addresses))

    return expand


def of_left(p: Product, pitch: int, to_e4m3: bool, is_sparing: bool = False) -> Expansion:
    if isinstance(p.a, Packed):
        return of_packed(p.a, pitch, to_e4m3, is_sparing)
    assert p.a_format is not None
    return of_dense(p.a, p.a_format, p.a_global, pitch, to_e4m3, is_sparing)


def parts_of(a: Tensor | Packed, a_global: Tensor | None) -> tuple[Tensor, Tensor | None, Tensor | None]:
    return (a.data, a.scale, a.global_scale) if isinstance(a, Packed) else (a, None, a_global)


def left_operand(p: Product, problem: Problem) -> LeftOperand:
    """For a kernel that decodes only the weight. Quantized rows become bfloat16, which holds them exactly."""
    if problem.a_format is None:
        return lambda a, a_global: (aligned(a), 0)
    expansion, has_scales = of_left(p, problem.depth, to_e4m3=False), problem.a_format.has_outer_scale
    value_bytes = 2 * problem.rows * problem.depth
    size = value_bytes + FACT_BYTES * problem.rows

    def rounded(a: Tensor | Packed, a_global: Tensor | None) -> tuple[Tensor, int]:
        parts = parts_of(a, a_global)
        room = parts[0].new_empty(size, dtype=torch.uint8)
        values = room.data_ptr()
        expansion(*parts, 0, values, values + value_bytes, 0, 0)
        return room, values + value_bytes if has_scales else 0

    return rounded
