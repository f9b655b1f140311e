"""The tilings of the FP8 product: those of the decoded product, cut to what one block's scales cover."""

from mxtensor._backends.interface import Problem
from mxtensor._backends.triton import settings
from mxtensor._backends.triton.settings import DECODED, Tiling
from mxtensor._formats import FP8_BLOCK


def fitted(base: Tiling, problem: Problem) -> Tiling:
    if problem.across:  # Rows are split into terms, which takes registers.
        if base.rows > 32 and problem.device.arch:
            base = base._replace(depth=min(base.depth, 32), warps=8)
        return base._replace(columns=min(base.columns, FP8_BLOCK.block))
    if problem.device.capability in (80, 86, 87, 90):  # These cards need more of them to make bfloat16 of an element.
        base = base._replace(rows=min(base.rows, 128), columns=32 if base.warps < 4 else base.columns)
    if FP8_BLOCK not in (problem.format, problem.a_format):
        return base
    # A block's sums need registers of their own.
    warps = 8 if base.rows >= 64 and base.columns >= 128 else base.warps
    return base._replace(rows=min(base.rows, 64), depth=min(base.depth, FP8_BLOCK.block), warps=warps)


def tiling(problem: Problem) -> Tiling:
    return fitted(settings.tiling(DECODED, problem), problem)


def alternatives(problem: Problem) -> list[Tiling]:
    steps = dict.fromkeys(fitted(step, problem) for step in settings.alternatives(DECODED, problem))
    return [step for step in steps if step != tiling(problem)]
