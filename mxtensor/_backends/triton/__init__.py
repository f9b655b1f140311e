"""The Triton kernels, and the problems that each accepts. Triton is imported when the first one runs."""

from __future__ import annotations

from functools import partial

from mxtensor._backends.interface import BYTE_SCALED, Kernel, Problem
from mxtensor._backends.training import TRAINED
from mxtensor._backends.triton import methods, settings
from mxtensor._backends.triton.support import declines, deferred, prepare, replayed, triton_version

__all__ = ["KERNELS", "triton_version"]

RULES = ("floor", "rceil", "even", "ceil")
LONGEST_SUM = 2**30  # Positions along a sum are 32-bit. All addresses are 64-bit.


def _declines_rule(rules: tuple[str, ...], problem: Problem) -> str | None:
    return declines(problem) or (None if problem.rule in rules else f"it has no {problem.rule} rule")


def _product(name: str, method: str, module: str) -> Kernel:
    def declines_product(problem: Problem) -> str | None:
        if problem.depth > LONGEST_SUM:
            return f"it sums at most {LONGEST_SUM} products into a result"
        return declines(problem) or (None if method == methods.DECODED else settings.objection(method, problem))

    run = deferred(module, "product")
    return Kernel(
        name,
        "product",
        BYTE_SCALED,
        declines_product,
        replayed(run),
        prepare=partial(prepare, run),
        settings=lambda problem: settings.tiling(method, problem),
        candidates=partial(settings.alternatives, method),
    )


KERNELS = (
    Kernel(
        "triton.search",
        "quantize",
        BYTE_SCALED,
        partial(_declines_rule, ("search",)),
        replayed(deferred("search_kernel", "quantize")),
    ),
    Kernel(
        "triton.quantize",
        "quantize",
        BYTE_SCALED,
        partial(_declines_rule, RULES),
        replayed(deferred("casts", "quantize")),
    ),
    Kernel("triton.dequantize", "dequantize", BYTE_SCALED, declines, replayed(deferred("casts", "dequantize"))),
    Kernel("triton.row_maxima", "row_maxima", BYTE_SCALED, declines, replayed(deferred("casts", "row_maxima"))),
    Kernel("triton.dual_cast", "dual_cast", TRAINED, declines, replayed(deferred("dual_cast", "dual_cast"))),
    Kernel(
        "triton.outer_product", "outer_product", TRAINED, declines, replayed(deferred("outer_product", "outer_product"))
    ),
    _product("triton.scaled_product", methods.SCALED, "scaled"),
    _product("triton.panel_product", methods.PANELS, "panels"),
    _product("triton.product", methods.DECODED, "product"),
)
