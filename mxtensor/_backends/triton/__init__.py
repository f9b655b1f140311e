"""The Triton kernels, and the problems that each accepts. Triton is imported when the first one runs."""

from functools import partial

from mxtensor._backends.interface import BYTE_SCALED, Accepts, Kernel, Problem
from mxtensor._backends.training import GATED, TRAINED
from mxtensor._backends.triton import fp8_settings, settings
from mxtensor._backends.triton.support import declines, deferred, prepare, replayed
from mxtensor._formats import FP8_FORMATS

RULES = ("floor", "rceil", "even", "ceil")
LONGEST_SUM = 2**30  # Positions along a sum are 32-bit. All addresses are 64-bit.
ANY_FORMAT = Accepts((*BYTE_SCALED.formats, *FP8_FORMATS))
FP8_WEIGHTS = Accepts(FP8_FORMATS, activations=ANY_FORMAT.formats)
FP8_ROWS = BYTE_SCALED._replace(activations=FP8_FORMATS)


def _declines_rule(rules: tuple[str, ...], problem: Problem) -> str | None:
    return declines(problem) or (None if problem.rule in rules else f"it has no {problem.rule} rule")


def _declines_product(method: str, problem: Problem) -> str | None:
    if problem.depth > LONGEST_SUM:
        return f"it sums at most {LONGEST_SUM} products into a result"
    return declines(problem) or (None if method == settings.DECODED else settings.objection(method, problem))


def _product(name: str, method: str, module: str) -> Kernel:
    run = deferred(module, "product")
    return Kernel(
        name,
        "product",
        BYTE_SCALED,
        partial(_declines_product, method),
        replayed(run),
        prepare=partial(prepare, run),
        settings=lambda problem: settings.tiling(method, problem),
        candidates=partial(settings.alternatives, method),
    )


def _declines_fp8_rows(problem: Problem) -> str | None:
    return _declines_product(settings.DECODED, problem) or (None if problem.a_format else "the activations are dense")


_fp8_product = deferred("fp8_product", "product")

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
    Kernel("triton.row_maxima", "row_maxima", ANY_FORMAT, declines, replayed(deferred("casts", "row_maxima"))),
    Kernel("triton.dual_cast", "dual_cast", TRAINED, declines, replayed(deferred("dual_cast", "dual_cast"))),
    Kernel("triton.gated_cast", "gated_cast", GATED, declines, replayed(deferred("dual_cast", "dual_cast"))),
    Kernel("triton.row_hashes", "row_hashes", ANY_FORMAT, declines, replayed(deferred("hashes", "row_hashes"))),
    Kernel(
        "triton.outer_product", "outer_product", TRAINED, declines, replayed(deferred("outer_product", "outer_product"))
    ),
    _product("triton.scaled_product", settings.SCALED, "scaled"),
    _product("triton.panel_product", settings.PANELS, "panels"),
    _product("triton.product", settings.DECODED, "product"),
    Kernel("triton.fp8_quantize", "quantize", FP8_WEIGHTS, declines, replayed(deferred("fp8_casts", "quantize"))),
    Kernel("triton.fp8_dequantize", "dequantize", FP8_WEIGHTS, declines, replayed(deferred("fp8_casts", "dequantize"))),
    Kernel(
        "triton.fp8_product",
        "product",
        FP8_WEIGHTS,
        partial(_declines_product, settings.DECODED),
        replayed(_fp8_product),
        prepare=partial(prepare, _fp8_product),
        settings=fp8_settings.tiling,
        candidates=fp8_settings.alternatives,
    ),
    Kernel(
        "triton.fp8_rows_product",
        "product",
        FP8_ROWS,
        _declines_fp8_rows,
        replayed(deferred("fp8_product", "product_of_fp8_rows")),
    ),
)
