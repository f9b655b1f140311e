"""The `search` scale rule, fused into the quantize kernel."""

from mxtensor._backends.interface import BYTE_SCALED, Kernel, Problem
from mxtensor._backends.triton.support import declines, deferred, replayed


def _declines(problem: Problem) -> str | None:
    return declines(problem) or (None if problem.rule == "search" else f"it has no {problem.rule} rule")


KERNELS = (
    Kernel("triton.search", "quantize", BYTE_SCALED, _declines, replayed(deferred("search_kernel", "quantize"))),
)
