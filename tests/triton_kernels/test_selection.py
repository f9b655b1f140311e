"""Which Triton kernel takes a problem, and under what settings, judged from descriptions of cards."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import mxtensor as mx
from mxtensor._backends.interface import Device, Problem
from mxtensor._backends.selection import explain_problem
from mxtensor._backends.triton import settings, support
from mxtensor._formats import FORMATS, MXFP4
from tests.support.gpu import CARDS
from tests.support.numerics import assert_product, exact, reference_quantize, varied
from tests.triton_kernels.harness import BY_NAME, DEVICE, PRODUCTS, candidates, forcing, on_card

pytestmark = pytest.mark.skipif(support.triton_version() is None, reason="Triton is not installed")


def problem(arch, format="mxfp4", activations=None, rows=4096, **changes):
    sizes = rows, 8192
    base = Problem("product", CARDS[arch], FORMATS[format], torch.bfloat16, *sizes, columns=8192)
    return replace(base, **{"out_dtype": torch.bfloat16, "a_format": FORMATS.get(activations), **changes})


def explain(problem):
    with mx.use_backends("triton"):
        return explain_problem(problem)


@pytest.mark.parametrize(
    "method, case",
    [
        *(("decoded", problem(arch, "nvfp4", "nvfp4", rows=16)) for arch in CARDS),
        *(("decoded", problem(arch, groups=8)) for arch in CARDS),
        *(("panels", problem(arch)) for arch in CARDS),
        *(("scaled", problem(arch, "mxfp8", "mxfp8", groups=8)) for arch in ("sm_100", "sm_120", "gfx950")),
        ("scaled", problem("sm_100", "mxfp4", "mxfp8")),
        ("scaled", problem("sm_120", "nvfp4", "nvfp4")),
        ("scaled", problem("sm_100", "mxfp8", "mxfp8", depth=33)),
        ("panels", problem("sm_100", "mxfp4", "mxfp4", depth=33)),
        ("panels", problem("sm_100", "mxfp4", "mxfp4", across=True)),
        ("panels", problem("sm_100", "nvfp4", "mxfp8")),
        ("panels", problem("sm_100", "mxfp6_e2m3", "mxfp8")),
        ("panels", problem("sm_120", "mxfp4", "mxfp8")),
        ("panels", problem("gfx950", "nvfp4", "nvfp4")),
        ("decoded", problem("sm_100", "mxfp4", "mxfp4", rows=256, groups=128)),
        ("panels", problem("sm_90", "mxfp4", "mxfp4")),
        ("panels", problem("sm_89", "mxfp4", "mxfp4")),
        ("panels", problem("sm_80", "nvfp4", dtype=torch.float16)),
        ("decoded", problem("sm_80", "mxfp4", dtype=torch.float16)),
        ("decoded", problem("sm_80", "nvfp4", across=True)),
        ("decoded", problem("sm_90", rows=512)),
    ],
)
def test_each_card_gets_its_method(method, case):
    assert explain(case).kernel == PRODUCTS[method]
    assert candidates(case)[0] == settings.tiling(method, case)


@pytest.mark.parametrize(
    "changes, reason",
    [
        ({"device": Device("cuda", 0, "sm_75", 40, 65536)}, "sm_80 or later"),
        ({"device": Device("mps")}, "on mps"),
        ({"device": Device("cpu")}, "TRITON_INTERPRET=1"),
        ({"dtype": torch.float64}, "float64"),
        ({"out_dtype": torch.float64}, "float64"),
    ],
)
def test_every_kernel_declines_with_the_reason(changes, reason, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    for kernel in BY_NAME.values():
        case = problem(
            "sm_90", operation=kernel.operation, rule="search" if "search" in kernel.name else "even", **changes
        )
        activations = kernel.accepts.activations and kernel.accepts.activations[0]
        assert reason in kernel.declines(replace(case, format=kernel.accepts.formats[0], a_format=activations))


@pytest.mark.parametrize("version", [None, (3, 5)])
def test_a_missing_or_old_triton_is_named(version, monkeypatch):
    monkeypatch.setattr(support, "triton_version", lambda: version)
    assert "Triton 3.6 or later" in BY_NAME["triton.product"].declines(problem("sm_90"))


def test_other_rules_and_endless_sums_are_declined():
    assert "no search rule" in BY_NAME["triton.quantize"].declines(problem("sm_90", rule="search"))
    assert "at most" in BY_NAME["triton.product"].declines(problem("sm_90", depth=2**31))


def test_selection_does_not_import_triton():
    code = (
        "import sys; from mxtensor._backends.triton import KERNELS; from mxtensor._backends.interface import *;"
        "KERNELS[-1].declines(Problem('product', Device('cuda', 0, 'sm_90'), None, None, 1, 1));"
        "assert 'triton' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("arch", CARDS)
def test_few_rows_split_the_depth_to_fill_the_card(arch):
    tiling = settings.tiling("decoded", problem(arch, rows=1))
    assert 8192 // tiling.columns * tiling.splits >= 2 * CARDS[arch].processors
    for enough in {"rows": 4096}, {"rows": 1, "columns": 2**17}, {"rows": 1, "depth": 256}, {"rows": 1, "groups": 2}:
        assert settings.tiling("decoded", problem(arch, **enough)).splits == 1


def test_a_forced_setting_picks_the_kernel_and_the_tiles_until_it_ends():
    case = problem("sm_90", "mxfp4", "mxfp4")
    every = candidates(case)
    assert {candidate.method for candidate in every} == {"panels", "decoded"}
    for candidate in every:
        with forcing(candidate):
            assert explain(case).kernel == PRODUCTS[candidate.method]
            assert BY_NAME[PRODUCTS[candidate.method]].settings(case) == candidate
    assert settings.tiling("decoded", case) == every[1] != every[-1]
    with forcing(every[0]):
        assert explain(problem("sm_90", groups=4)).kernel == "triton.product"


@pytest.mark.parametrize("arch, method", [("sm_100", "scaled"), ("sm_80", "panels")])
def test_each_method_runs_from_linear(arch, method, recwarn):
    x, q = (reference_quantize(varied(rows, 64, dtype=torch.bfloat16), MXFP4) for rows in (8, 16))
    with on_card(arch, candidates(problem(arch, "mxfp4", "mxfp4"))[0]), mx.use_backends("triton"):
        out = F.linear(x.to(DEVICE), q.to(DEVICE))
        assert mx.explain(x.to(DEVICE), q.to(DEVICE)).kernel == PRODUCTS[method]
    assert_product(out, exact(x) @ exact(q).T)
    assert not [warning for warning in recwarn if "failed on" in str(warning.message)]
