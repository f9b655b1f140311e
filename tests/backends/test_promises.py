"""No backend goes quiet: on every card, each accepts just what it promises."""

import random
from dataclasses import replace
from functools import cache

import pytest
import torch
import torch.nn.functional as F

import mxtensor as mx
from mxtensor._backends import native, selection
from mxtensor._backends.interface import BIAS_BY_ROW, Problem
from mxtensor._backends.selection import accepting
from mxtensor._formats import FORMATS
from tests.support import promised
from tests.support.ahead_of_time import CARDS, OTHER_CARDS
from tests.support.backend_gpu import BACKENDS
from tests.support.numerics import varied

EVERY_CARD = CARDS | OTHER_CARDS
DTYPES = [torch.bfloat16] * 4 + [torch.float16, torch.float32]


def random_problem(pick):
    """Mostly ordinary, so that each limit is met on its own."""
    format = pick([*FORMATS, *["mxfp8", "mxfp4", "nvfp4"] * 4])
    activations = pick([None, format, format, pick(list(FORMATS))])
    groups, options = pick([None, None, 1, 8]), pick([()] * 5 + [(BIAS_BY_ROW,)])
    problem = Problem(
        "product",
        None,
        FORMATS[format],
        pick([*DTYPES, torch.float64, *[None] * 3 * bool(activations)]),
        rows=pick([0, 1, 16, 17, 32, 33, 63, 64, 767, 768, 6144]),
        depth=pick([0, 70, 96, 192, *[256] * 6]),
        layout=pick(["canonical"] * 4 + ["swizzled"]),
        columns=pick([0, 37, 38, 40, 48, *[64] * 6]),
        out_dtype=pick(DTYPES),
        a_format=FORMATS.get(activations),
        groups=groups,
        across=pick([False] * 9 + [True]),
        has_bias=bool(options) or pick([False, False, True]),
        options=options,
    )
    if groups and activations and pick([False, True]):
        return replace(problem, operation="outer_product", dtype=None, layout="canonical", across=False)
    return problem


@cache
def problems():
    pick = random.Random(0).choice
    return [random_problem(pick) for _ in range(1500)]


@pytest.mark.parametrize("backend", ["native", "vendor"])
def test_each_card_is_served_as_promised(backend):
    promise, kernels = getattr(promised, backend), set()
    with mx.use_backends(backend):
        for number, problem in enumerate(problems()):
            for arch in ("sm_90", "sm_100", list(EVERY_CARD)[number % len(EVERY_CARD)]):
                case = replace(problem, device=EVERY_CARD[arch])
                found = accepting(case)
                assert bool(found) == promise(case), case
                kernels.update(kernel.name for kernel in found)
    offered = {kernel.name for kernel in selection.all_kernels() if kernel.backend == backend}
    assert kernels == offered - {"native.finish"}


def test_a_backend_that_goes_quiet_fails_the_shared_suite(monkeypatch):
    x, q = varied(1, 32), mx.quantize(varied(16, 32), "mxfp4")
    monkeypatch.setattr(native, "KERNELS", ())
    with pytest.raises(AssertionError, match=r"runs: reference\.product"), BACKENDS[0].active():
        F.linear(x, q)
