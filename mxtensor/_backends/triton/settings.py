"""Which product method runs, and every launch setting, by architecture and shape."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mxtensor._backends.interface import Device, Problem, describe_device
from mxtensor._backends.selection import cached_choice
from mxtensor._backends.triton import support
from mxtensor._formats import MXFP4, MXFP8, MXFP8_E5M2, NVFP4, Format
from mxtensor._layouts import divide_up

SCALED = "scaled"  # Block-scaled tensor cores.
PANELS = "panels"  # Weights decoded a panel at a time, for the platform's GEMM.
DECODED = "decoded"  # Weights decoded in registers. It runs everything.


class CastTile(NamedTuple):
    rows: int  # At most 128.
    width: int  # Values along the blocked axis; at least 32.
    warps: int = 4
    run: int = 8  # Neighbours that one thread holds; see `load_tile`.


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    splits: int = 1  # Of the depth. Grouped products ignore it.
    method: str = DECODED
    slots: int = 0  # For groups, where they need fewer. The first-use check has fewer than the call that it is for.


# For 4-bit weights and bfloat16 rows. The first entry that covers the rows is used, or else the last.
# With two warps Triton uses mma.sync even on Hopper and Blackwell, where it costs the least per weight.
_FEW_ROWS = (Tiling(16, 64, 256, 2, 3), Tiling(32, 64, 128, 2, 4))
DECODED_TILINGS = {
    "sm_80": (*_FEW_ROWS, Tiling(64, 128, 128, 4, 3)),
    "sm_90": (*_FEW_ROWS, Tiling(64, 64, 128, 4, 3), Tiling(128, 128, 128, 8, 3), Tiling(256, 128, 64, 8, 3)),
    "sm_100": (*_FEW_ROWS, Tiling(64, 128, 128, 8, 3), Tiling(128, 128, 128, 8, 3), Tiling(256, 128, 64, 8, 3)),
    "gfx": (Tiling(16, 64, 256, 4, 2), Tiling(64, 64, 128, 4, 2), Tiling(128, 128, 64, 8, 2)),
    "cpu": (Tiling(16, 64, 256, 4, 1), Tiling(128, 64, 256, 4, 1)),
}
# For 4-bit operands. Below 128 rows, sm_100 silently leaves its block-scaled instruction.
SCALED_TILINGS = {
    "sm_100": Tiling(128, 128, 256, 8, 4),
    "sm_80": Tiling(128, 128, 128, 8, 4),  # Twice the depth spills registers.
    "gfx": Tiling(128, 128, 256, 4, 2),
}
PANEL_TILING = Tiling(0, 0, 0, 0, 0, method=PANELS)  # The platform's GEMM chooses its own tiles.
# The fewest rows, in each group, for which a method is preferred to DECODED.
FEWEST_ROWS = {SCALED: 33, PANELS: 512}
FEWEST_ROWS_FOR_PANELS = {"sm_90": 2048, "sm_100": 2048, "cpu": math.inf}
PROGRAMS_PER_PROCESSOR = 4  # What splitting the depth aims at, with up to 32 rows.
MOST_SPLITS = 16


def device_of(tensor: Tensor) -> Device:
    return describe_device(tensor.device)


def slots_for(groups: int | None) -> int:
    """A vector's length, with room for one more group: the rows past the last offset."""
    return 0 if groups is None else 1 << groups.bit_length()


def _family(device: Device) -> str:
    """The key of the tables. Every NVIDIA card that has only mma.sync goes with sm_80."""
    if not device.capability:
        return "gfx" if device.arch else "cpu"
    return {9: "sm_90", 10: "sm_100", 11: "sm_100"}.get(device.capability // 10, "sm_80")


def uses_mma_sync(device: Device, tiling: Tiling) -> bool:
    return device.capability > 0 and (_family(device) == "sm_80" or tiling.warps < 4)


def _typical_rows(problem: Problem) -> int:
    """Groups are uneven, so their tiles are made for twice the mean."""
    return min(problem.rows, divide_up(2 * problem.rows, problem.groups or 1))


def _scaled_obstacle(problem: Problem, device: Device) -> str | None:
    generation = device.capability // 10
    if generation not in (10, 11, 12) and device.arch != "gfx950":
        return f"it needs the block-scaled tensor cores of Blackwell or gfx950, which {device} lacks"
    if device.arch == "sm_121" and (support.triton_version() or ()) < (3, 8):
        return "Triton uses the block-scaled tensor cores of sm_121 only from 3.8; run pip install -U triton"
    if problem.a_format is None or problem.across:
        return "it needs both operands quantized along the sum"
    formats = {problem.a_format, problem.format}
    eight_bit = formats <= {MXFP8, MXFP8_E5M2}
    if formats == {NVFP4}:
        native = generation > 0
    elif generation == 12:  # Triton emulates mixed widths there.
        native = eight_bit or formats == {MXFP4}
    else:
        native = formats <= {MXFP8, MXFP8_E5M2, MXFP4}
    if not native:
        return f"Triton has no instruction for {problem.a_format} times {problem.format} on {device.arch}"
    if problem.depth % 2 and not eight_bit:
        return "an odd depth leaves padding in the last byte of 4-bit codes"
    return None


def _panels_obstacle(problem: Problem, device: Device) -> str | None:
    if problem.groups is not None:
        return "it cannot divide the rows into groups without reading their offsets on the host"
    assert problem.format is not None
    if problem.across and problem.format.has_outer_scale:
        return "the global scale may vary along the sum"
    exact = (torch.bfloat16, torch.float16) if problem.format.scale.is_relative else (torch.bfloat16,)
    if problem.a_format is None and problem.dtype not in exact:
        return f"it has no exact tensor-core GEMM for {problem.dtype} times {problem.format}"
    return None


def obstacle(method: str, problem: Problem, device: Device) -> str | None:
    """Why `method` cannot run a product on `device`, whatever its speed."""
    obstacles = {SCALED: _scaled_obstacle, PANELS: _panels_obstacle}
    return None if method == DECODED else obstacles[method](problem, device)


def objection(method: str, problem: Problem) -> str | None:
    """Why a method other than DECODED cannot run a product, or is not the one to."""
    device = problem.device
    if reason := obstacle(method, problem, device):
        return reason
    fewest: float = FEWEST_ROWS[method]
    if method == PANELS:
        fewest = FEWEST_ROWS_FOR_PANELS.get(_family(device), fewest)
    if _typical_rows(problem) < fewest:
        return "it gains nothing in the interpreter" if fewest == math.inf else f"it pays from {fewest} rows up"
    return None


def _with_splits(base: Tiling, problem: Problem) -> Tiling:
    """Splits the depth while the card has idle processors, leaving each split four steps to pipeline."""
    if problem.groups is not None:
        return base._replace(slots=slots_for(problem.groups))
    tiles = max(divide_up(problem.rows, base.rows) * divide_up(problem.columns, base.columns), 1)
    wanted = max(problem.device.processors, 1) * (PROGRAMS_PER_PROCESSOR if base.rows <= 32 else 1)
    return base._replace(splits=max(min(wanted // tiles, problem.depth // (4 * base.depth), MOST_SPLITS), 1))


def _adapted(base: Tiling, problem: Problem) -> Tiling:
    """Shrinks an entry of DECODED_TILINGS where the operands take more registers or shared memory."""
    assert problem.format is not None
    if not problem.device.arch:
        return base
    wide_rows = problem.a_format is None and problem.dtype != torch.bfloat16
    if (
        problem.format.element.bits == 6
        and _family(problem.device) == "sm_100"
        and (support.triton_version() or ()) < (3, 9)
    ):
        return Tiling(min(base.rows, 32), 32, 64, 2, 2)  # Triton 3.6 fails to compile these for tcgen05.
    if problem.across or problem.format.element.bits == 6 or (wide_rows and base.rows > 16):
        may_be_split = wide_rows or (problem.across and problem.format.has_outer_scale)
        return Tiling(min(max(base.rows, 16), 64), 64, 32 if may_be_split and base.rows > 32 else 64, 4, 2)
    halvings = wide_rows + (problem.format.element.bits == 8)
    return base._replace(depth=max(base.depth >> halvings, 64))


@cached_choice
def tiling(method: str, problem: Problem) -> Tiling:
    family = _family(problem.device)
    if method == DECODED:
        entries = DECODED_TILINGS[family]
        base = next((entry for entry in entries if entry.rows >= _typical_rows(problem)), entries[-1])
        return _with_splits(_adapted(base, problem), problem)
    if method == SCALED:
        assert problem.format is not None and problem.a_format is not None
        base = SCALED_TILINGS[family]
        depth = max(base.depth * 4 // max(problem.format.element.bits, problem.a_format.element.bits), 128)
        return _with_splits(base._replace(depth=depth, method=SCALED), problem)
    return PANEL_TILING


def cast_tile(
    operation: str, device: Device, rows: int, length: int, transposed: bool, paired: Format | None = None
) -> CastTile:
    """`transposed` says that memory runs down the rows. `paired` is the format, if it is encoded from pairs."""
    if not device.arch:  # The interpreter's cost is mostly per program.
        return CastTile(8, 1024) if rows <= 8 else CastTile(64, 128)
    if transposed:
        return CastTile(64, 128) if paired is None else CastTile(128, 128, 4, 16)
    if operation == "row_maxima":
        return CastTile(1, 2048) if length > 512 else CastTile(16, 128)
    if rows < 16:
        return CastTile(1, 1024, 2, 16)
    if paired is None:
        return CastTile(32, 128, 4, 16)
    return CastTile(32, 256, 4, 32 if paired.element.bits == 4 else 16)


def dual_cast_tile(device: Device, dtype: torch.dtype, is_paired: bool, is_heavy: bool) -> CastTile:
    """A cast `is_heavy` if it divides, transforms or draws noise, which takes many registers for each value."""
    if not device.arch or (is_paired and not is_heavy):
        return CastTile(128, 128, 4, 16)
    return CastTile(64, 64, 8, dtype.itemsize) if is_heavy else CastTile(64, 64, 4, 2 * dtype.itemsize)


def _neighbours(base: Tiling, problem: Problem) -> list[Tiling]:
    """One step from `base` in each direction."""
    if base.method not in (DECODED, SCALED):
        return []
    steps = [
        base._replace(columns=base.columns * 2, warps=min(base.warps * 2, 8)),
        base._replace(warps=base.warps * 2 if base.warps < 8 else 4),
        base._replace(depth=base.depth // 2 if base.depth > 128 else base.depth * 2),
        base._replace(stages=base.stages + 1),
    ]
    if base.method == DECODED and base.rows > 32:
        steps.append(base._replace(rows=base.rows // 2))
    steps = [_with_splits(step, problem) for step in steps]
    if problem.groups is None and base.splits > 1:
        steps += [base._replace(splits=splits) for splits in (1, base.splits // 2, base.splits * 2)]
    return steps


def alternatives(method: str, problem: Problem) -> list[Tiling]:
    """One method's settings that are worth timing against the table's."""
    base = tiling(method, problem)
    return [step for step in dict.fromkeys(_neighbours(base, problem)) if step != base]
