"""Which kernel each card gets, from a description of it; and how users override that."""

import os
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import permutations

import pytest
import torch
import torch.nn.functional as F

import mxtensor as mx
from mxtensor._backends import first_use, selection
from mxtensor._backends.interface import BIAS_BY_ROW, Device, Problem
from mxtensor._backends.selection import NoKernelError, explain_problem, preferred_layout
from mxtensor._backends.triton.support import triton_version
from mxtensor._formats import FLOAT_DTYPES, FORMATS, MXFP4, MXFP8, NVFP4
from mxtensor._layouts import CANONICAL, SWIZZLED
from tests.support import interpreter
from tests.support.ahead_of_time import CARDS

BF16 = torch.bfloat16

needs_triton = pytest.mark.skipif(triton_version() is None, reason="Triton is not installed")


def product(arch, format, rows, activations=None, **more):
    problem = Problem("product", CARDS[arch], format, BF16, rows, 4096, columns=4096, out_dtype=BF16)
    return replace(problem, a_format=activations, **more)


def backend_of(problem):
    explanation = explain_problem(problem)
    assert all(explanation.declined.values())
    return explanation.kernel.partition(".")[0]


BLACKWELL = {"sm_100", "sm_120"}
EVERY = set(CARDS)
DECODE, FP8, MIXED, EXPANDED = "native.decode", "native.fp8_product", "native.mixed_product", "native.expanded_product"
VENDOR, GROUPED = "vendor.product", "vendor.grouped_product"
WITH_FP8, HOPPER, BEFORE_BLACKWELL = {"sm_89", "sm_90"}, {"sm_90"}, {"sm_80", "sm_89", "sm_90"}
PACKED_EXPERTS = {"groups": 8, "dtype": None}
# The kernels that are ahead of Triton's, and on which cards.
CHOICES = {
    "one row": ({DECODE: EVERY}, (MXFP4, 1), {}),
    "eight rows": ({DECODE: EVERY}, (NVFP4, 8), {"dtype": torch.float16, "out_dtype": torch.float16}),
    "sixteen rows": ({DECODE: EVERY}, (MXFP8, 16), {}),
    "seventeen rows": ({MIXED: HOPPER}, (MXFP8, 17), {}),
    "seventeen float16 rows": ({}, (MXFP8, 17), {"dtype": torch.float16, "out_dtype": torch.float16}),
    "decoding experts": ({DECODE: EVERY}, (MXFP4, 64), {"groups": 32}),
    "one row of mxfp6": ({}, (FORMATS["mxfp6_e2m3"], 1), {}),
    "an input gradient": ({}, (MXFP4, 1), {"across": True}),
    "weight-only prefill": ({MIXED: HOPPER}, (NVFP4, 4096), {}),
    "prefill of experts": ({MIXED: HOPPER}, (MXFP4, 4096), {"groups": 32, "depth": 2880}),
    "mxfp8 twice": ({VENDOR: BLACKWELL | {"gfx950"}, FP8: WITH_FP8}, (MXFP8, 4096, MXFP8), {}),
    "mxfp8 twice, with a bias": ({VENDOR: BLACKWELL, FP8: WITH_FP8}, (MXFP8, 4096, MXFP8), {"has_bias": True}),
    "mxfp8 twice, 2880 deep": ({VENDOR: BLACKWELL, FP8: WITH_FP8}, (MXFP8, 4096, MXFP8), {"depth": 2880}),
    "mxfp8 twice, ragged": ({}, (MXFP8, 4096, MXFP8), {"columns": 50257}),
    "mxfp8 twice, few rows": ({VENDOR: BLACKWELL | {"gfx950"}, MIXED: HOPPER}, (MXFP8, 128, MXFP8), {}),
    "a float32 gradient": (
        {EXPANDED: HOPPER},
        (MXFP8, 4096, MXFP8),
        {"dtype": None, "out_dtype": torch.float32, "depth": 5001},
    ),
    "mxfp4 twice": ({VENDOR: {"sm_100", "gfx950"}, FP8: WITH_FP8}, (MXFP4, 4096, MXFP4), {}),
    "mxfp4 twice, with a bias": ({FP8: WITH_FP8}, (MXFP4, 4096, MXFP4), {"has_bias": True}),
    "nvfp4 twice": ({VENDOR: BLACKWELL, DECODE: BEFORE_BLACKWELL}, (NVFP4, 1, NVFP4), {}),
    "mxfp4 twice, with a bias for each row": (
        {MIXED: HOPPER},
        (MXFP4, 4096, MXFP4),
        {"has_bias": True, "options": (BIAS_BY_ROW,)},
    ),
    "mixed widths": ({FP8: WITH_FP8}, (MXFP4, 4096, MXFP8), {}),
    "training experts": ({GROUPED: {"sm_100"}, FP8: WITH_FP8}, (MXFP8, 8192, MXFP8), PACKED_EXPERTS),
    "nvfp4 experts": ({GROUPED: {"sm_100"}, MIXED: HOPPER}, (NVFP4, 4096, NVFP4), {"groups": 8}),
    "fewer rows than experts": ({DECODE: BEFORE_BLACKWELL}, (MXFP8, 4, MXFP8), {"groups": 8}),
    "weight gradients": (
        {"vendor.outer_product": {"sm_100"}, "native.fp8_outer_product": WITH_FP8},
        (MXFP8, 4096, MXFP8),
        PACKED_EXPERTS | {"operation": "outer_product"},
    ),
}


@needs_triton
@pytest.mark.parametrize("work", CHOICES)
def test_each_card_gets_its_kernel(work):
    kernels, arguments, more = CHOICES[work]
    for arch in CARDS:
        problem = product(arch, *arguments, **more)
        wanted = next((name for name, cards in kernels.items() if arch in cards), None)
        assert explain_problem(problem).kernel == wanted if wanted else backend_of(problem) == "triton", arch


@needs_triton
@pytest.mark.parametrize("arch", CARDS)
def test_no_format_falls_to_the_reference(arch):
    for format in FORMATS.values():
        for dtype in FLOAT_DTYPES:
            casts = [
                Problem(operation, CARDS[arch], format, dtype, 64, 100, rule=format.default_rule)
                for operation in ("quantize", "dequantize", "row_maxima")
            ]
            products = [
                product(arch, format, rows, activations, dtype=dtype, out_dtype=dtype, groups=groups)
                for rows in (1, 5000)
                for activations in (None, format)
                for groups in (None, 8)
            ]
            assert "reference" not in map(backend_of, casts + products)


@pytest.mark.parametrize("arch", ["sm_75", "gfx1100"])
def test_a_card_outside_the_table_is_told_why(arch):
    declined = explain_problem(replace(product("sm_90", MXFP8, 1), device=Device("cuda", 0, arch))).declined
    assert arch in declined["native.decode"] and arch in declined["vendor.product"]


@pytest.mark.parametrize("arch", CARDS)
def test_scales_are_swizzled_only_for_a_kernel_that_wants_it(arch):
    card = CARDS[arch]
    assert preferred_layout(card, NVFP4, NVFP4, (4096, 4096)) == (SWIZZLED if arch in BLACKWELL else CANONICAL)
    assert preferred_layout(card, NVFP4, None, (4096, 4096)) == CANONICAL
    assert preferred_layout(card, NVFP4, NVFP4, (4096,)) == CANONICAL
    with mx.use_backends("-triton"):
        assert (preferred_layout(card, MXFP8, MXFP8, (8, 4096, 4096)) == SWIZZLED) == (arch == "sm_100")
    with mx.use_backends("native", "reference"):
        assert preferred_layout(card, NVFP4, NVFP4, (4096, 4096)) == CANONICAL


def test_backends_can_be_forced_and_forbidden():
    problem = product("sm_90", MXFP4, 1)
    with mx.use_backends("reference"):
        assert backend_of(problem) == "reference"
        with mx.use_backends("-native", "-triton"):
            assert "use_backends" in explain_problem(problem).declined["native.decode"]
        with mx.use_backends("reference", "native"):
            assert backend_of(problem) == "native"
        assert backend_of(problem) == "reference"
    assert backend_of(problem) == "native"


@pytest.mark.parametrize("order", list(permutations(range(3))), ids=str)
def test_blocks_hold_in_every_thread_and_may_end_in_any_order(order):
    names = ["reference", "-vendor", "native"]
    blocks = {place: mx.use_backends(name) for place, name in enumerate(names)}
    with ThreadPoolExecutor(1) as other:
        for block in blocks.values():
            other.submit(block.__enter__).result()
        for place in order:
            assert selection.requested_backends() == (names[max(blocks)],)
            other.submit(blocks.pop(place).__exit__, None, None, None).result()
    assert selection.requested_backends() == ()


def test_a_choice_that_was_being_made_when_a_block_ended_is_not_kept():
    started, ended = threading.Event(), threading.Event()

    @selection.cached_choice
    def choose():
        names = selection.requested_backends()
        started.set()
        ended.wait()
        return names

    with ThreadPoolExecutor(1) as other:
        with mx.use_backends("reference"):
            late = other.submit(choose)
            started.wait()
        ended.set()
        assert late.result() == ("reference",)
    assert choose() == ()


@pytest.mark.parametrize("device", [Device("cuda", 0, "sm_75", 40, 65536), Device("mps"), Device("xpu")], ids=str)
def test_a_device_that_only_the_reference_serves_warns_once(device, monkeypatch):
    monkeypatch.setattr(selection, "_slow_devices", set())
    problem = replace(product("sm_90", MXFP4, 1), device=device)
    with mx.use_backends("reference"), warnings.catch_warnings(action="error"):
        selection.select(problem)
    with pytest.warns(RuntimeWarning, match=rf"run slowly on {device.type}.*because") as caught:
        for case in (replace(problem, operation="dequantize"), problem, replace(problem, rows=99)):
            assert selection.select(case).backend == "reference"
    assert len(caught) == 1


def test_a_served_card_does_not_warn_of_one_problem_that_the_reference_takes():
    with warnings.catch_warnings(action="error"):
        assert selection.select(product("sm_90", MXFP4, 1, dtype=torch.float64)).backend == "reference"


@pytest.mark.parametrize("operation", ["product", "outer_product"])
def test_the_vendor_takes_at_most_1024_groups(operation):
    problem = product("sm_100", MXFP8, 2**16, MXFP8, operation=operation, groups=1024)
    name = explain_problem(problem).kernel
    assert name.startswith("vendor")
    assert "at most 1024 groups" in explain_problem(replace(problem, groups=1025)).declined[name]


@pytest.mark.parametrize(
    "value, backend",
    [("reference", "reference"), ("-native,-triton", "reference"), ("-vendor", "native"), ("", "native")],
)
def test_the_environment_chooses_unless_the_program_does(monkeypatch, value, backend):
    monkeypatch.setenv("MXTENSOR_BACKENDS", value)
    assert backend_of(product("sm_90", MXFP4, 1)) == backend
    with mx.use_backends("native"):
        assert backend_of(product("sm_90", MXFP4, 1)) == "native"


def test_a_misspelt_backend_is_an_error(monkeypatch):
    with pytest.raises(ValueError, match=r"unknown backend 'cuda'; choose from"), mx.use_backends("cuda"):
        pass
    monkeypatch.setenv("MXTENSOR_BACKENDS", "-tritn")
    with pytest.raises(ValueError, match="-tritn"):
        explain_problem(product("sm_90", MXFP4, 1))


def test_a_forced_backend_never_falls_back_and_the_choice_ends_with_its_block():
    x, q = torch.randn(1, 32), mx.quantize(torch.randn(16, 32), "mxfp4")
    expected = F.linear(x, q)
    with pytest.raises(NoKernelError, match=r"not native\.decode: it needs sm_80"), mx.use_backends("native"):
        F.linear(x, q)
    assert torch.equal(F.linear(x, q), expected)


@needs_triton
@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="on a card, the check itself runs")
@pytest.mark.parametrize("format", [MXFP8, NVFP4], ids=str)
@pytest.mark.parametrize(
    "operation, more",
    [
        ("quantize", {"layout": SWIZZLED}),
        ("quantize", {"rule": "search"}),
        ("dequantize", {}),
        ("row_maxima", {}),
        ("product", {"has_bias": True}),
        ("product", {"groups": 4, "across": True}),
        ("product", {"groups": 4, "a_format": MXFP8, "dtype": None}),
        ("dual_cast", {"groups": 4}),
        ("outer_product", {"groups": 4, "a_format": "same"}),
    ],
    ids=str,
)
def test_tritons_kernels_pass_their_first_use_check(operation, more, format):
    interpreter.speed_up()
    more = {key: format if value == "same" else value for key, value in more.items()}
    problem = Problem(operation, Device("cpu"), format, BF16, 13, 70, CANONICAL, format.default_rule, 21, BF16)
    problem = replace(problem, **more)
    kernels = {}
    for backend in ("triton", "reference"):
        with mx.use_backends(backend):
            kernels[backend] = selection.select(problem)
    assert first_use.find_fault(kernels["triton"], kernels["reference"], problem) is None


@pytest.mark.parametrize("field", ["format", "a_format", "layout"])
def test_what_a_kernel_does_not_list_is_declined(field):
    unheard_of = "tiled" if field == "layout" else replace(MXFP4, name="tiled")
    for kernel in selection.all_kernels():
        problem = Problem(kernel.operation, CARDS["sm_100"], kernel.accepts.formats[0], BF16, 64, 64)
        assert "is tiled, and it takes" in kernel.declines(replace(problem, **{field: unheard_of}))
