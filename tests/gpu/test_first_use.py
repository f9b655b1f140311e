"""A GPU kernel is trusted only after it agrees with the reference, and a bad one is survived."""

import subprocess
import sys
import threading
import warnings
from contextlib import nullcontext
from dataclasses import replace
from itertools import count

import pytest
import torch
import torch.nn.functional as F

import mxtensor as mx
from mxtensor._backends import examples, first_use, reference, selection
from mxtensor._backends.interface import EVERYTHING, Kernel, Problem
from mxtensor._backends.native import programs
from mxtensor._backends.native.compilers import CompileError
from mxtensor._formats import MXFP4, NVFP4
from mxtensor._layouts import SWIZZLED
from tests.support.ahead_of_time import CARDS
from tests.support.gpu import posing_as
from tests.support.numerics import assert_product, assert_same_bytes, exact, reference_quantize, varied

BF16 = torch.bfloat16


@pytest.fixture
def offer(monkeypatch):
    """Makes a function the only GPU kernel on a card that CPU tensors pose as."""
    monkeypatch.setattr(selection, "_faults", {})

    def offer(run, operation="product", declines=lambda problem: None, **options):
        kernel = Kernel("vendor.planted", operation, EVERYTHING, declines, run, **options)
        monkeypatch.setattr("mxtensor._backends.vendor.KERNELS", (kernel,))

    with posing_as("sm_90"), mx.use_backends("vendor", "reference"):
        yield offer


def multiply(rows=3, format="mxfp4"):
    x, q = varied(rows, 1024, dtype=BF16), reference_quantize(varied(512, 1024), format)
    assert_product(F.linear(x, q), exact(x) @ exact(q).T)
    return mx.explain(x, q)


def test_a_good_kernel_is_checked_once_for_each_kind_of_problem(offer):
    seen = []
    offer(lambda p: seen.append((len(p.a), p.columns, p.b.format)) or reference.product(p))
    assert multiply(3).kernel == multiply(4).kernel == multiply(3, "nvfp4").kernel == "vendor.planted"
    assert seen == [(4, 256, MXFP4), (3, 512, MXFP4), (4, 512, MXFP4), (4, 256, NVFP4), (3, 512, NVFP4)]


def raises(p):
    raise RuntimeError("no kernel image")


def drops_a_row(p):
    return reference.product(p).index_fill_(0, torch.tensor(0), 0)


FAULTS = {
    "no kernel image": raises,
    "relative norm": drops_a_row,
    "by nan": lambda p: reference.product(p) * torch.nan,
    "by 0.03": lambda p: reference.product(p) * 1.035,
    "of shape": lambda p: reference.product(p).T,
    "not torch.bfloat16": lambda p: reference.product(p).float(),
    "differs": lambda p: reference.product(p._replace(b=p.b._replace(scale=p.b.scale.roll(1, -1)))),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_kernel_gives_way_with_one_warning(offer, message):
    offer(FAULTS[message])
    with pytest.warns(RuntimeWarning, match=rf"vendor\.planted failed on cpu:0 \(sm_90\).*{message}") as caught:
        explanation, _ = multiply(), multiply(40)
    assert len(caught) == 1
    assert explanation.kernel == "reference.product" and message in explanation.declined["vendor.planted"]


def test_a_fault_in_one_format_leaves_the_others_alone(offer):
    offer(lambda p: raises(p) if p.b.format == NVFP4 else reference.product(p))
    with pytest.warns(RuntimeWarning):
        assert multiply(format="nvfp4").kernel == "reference.product"
    assert multiply(format="mxfp4").kernel == "vendor.planted"


def test_one_wrong_code_fails_a_quantizer_even_if_only_for_transposed_input(offer):
    def quantize(x, *arguments):
        data, scale = reference.quantize(x, *arguments)
        data[-1, -1] ^= not x.is_contiguous()
        return data, scale

    offer(quantize, "quantize")
    x = varied(64, 64)
    with pytest.warns(RuntimeWarning, match="1 of its 2048 codes"):
        assert_same_bytes(mx.quantize(x, "mxfp4", axis=0), reference_quantize(x, "mxfp4", axis=0))


@pytest.mark.parametrize("takes_any_rank", [False, True])
def test_a_kernel_that_fails_only_on_the_real_shape_hands_it_over(offer, takes_any_rank):
    attempts = []
    offer(
        lambda p: reference.product(p) if p.columns == 256 else raises(attempts.append(1)),
        takes_any_rank=takes_any_rank,
    )
    x, q = varied(2, 3, 64), reference_quantize(varied(512, 64), "mxfp4")
    with pytest.warns(RuntimeWarning, match="no kernel image"):
        for _ in range(2):
            assert_product(F.linear(x, q), exact(x) @ exact(q).T)
    assert attempts == [1]


@pytest.mark.parametrize("full_at", [256, 512], ids=["check", "call"])
def test_running_out_of_memory_is_not_held_against_a_kernel(offer, full_at):
    errors = [torch.OutOfMemoryError("full")]

    def run(p):
        if errors and p.columns == full_at:
            raise errors.pop()
        return reference.product(p)

    offer(run)
    with pytest.raises(torch.OutOfMemoryError):
        multiply()
    assert multiply().kernel == "vendor.planted"


def test_a_forced_kernel_that_fails_is_an_error(offer):
    offer(raises)
    x, q = varied(1, 64), reference_quantize(varied(16, 64), "mxfp4")
    with mx.use_backends("vendor"), pytest.warns(RuntimeWarning), pytest.raises(RuntimeError, match="no kernel image"):
        F.linear(x, q)


def test_a_missing_compiler_is_survived(offer, monkeypatch):
    def launcher(program, device):
        raise CompileError("there is no compiler")

    monkeypatch.setattr(programs, "launcher", launcher)
    with mx.use_backends("native", "reference"), pytest.warns(RuntimeWarning, match="no compiler") as caught:
        assert multiply().kernel == "reference.product"
    assert [str(each.message).split()[0] for each in caught] == ["native.decode", "native.mixed_product"]


def test_the_check_neither_feels_nor_changes_the_callers_state(offer):
    states = []
    offer(lambda p: states.append((torch.is_autocast_enabled("cpu"), threading.get_ident())) or reference.product(p))
    problem = Problem("product", replace(CARDS["sm_90"], type="cpu"), NVFP4, BF16, 2, 64, columns=16, out_dtype=BF16)
    seed = torch.get_rng_state()
    with torch.autocast("cpu"), torch.device("meta"), torch.inference_mode(), warnings.catch_warnings(action="error"):
        assert selection.select(problem).name == "vendor.planted"
    ((autocast, thread),) = states
    assert not autocast and thread != threading.get_ident()
    assert torch.equal(torch.get_rng_state(), seed)


def test_an_operation_without_an_example_never_runs_unchecked(offer):
    offer(raises, "novel")
    problem = Problem("novel", CARDS["sm_90"], None, BF16, 1, 1)
    assert "no example" in selection.explain_problem(problem).declined["vendor.planted"]


def test_every_gpu_kernel_has_an_example_and_a_reference():
    kernels = selection.all_kernels()
    on_gpus = {kernel.operation for kernel in kernels if kernel.backend in ("native", "vendor", "triton")}
    assert on_gpus >= {"product", "quantize", "finish"}
    assert on_gpus <= examples.MAKERS.keys()
    assert on_gpus <= {kernel.operation for kernel in kernels if kernel.backend == "reference"}


def test_the_small_problem_is_of_the_same_kind():
    kernel = Kernel("vendor.planted", "product", EVERYTHING, lambda problem: None, raises)
    problem = Problem("product", CARDS["sm_100"], NVFP4, BF16, 5000, 2880, SWIZZLED, columns=7169, groups=32)
    small = replace(problem, rows=253, depth=1088, columns=257, groups=4)
    assert first_use.shrunk(kernel, problem) == small
    picky = replace(kernel, limits=lambda problem: "too few rows" if problem.rows < 1000 else None)
    assert first_use.shrunk(picky, problem) == replace(small, rows=1021)
    assert first_use.shrunk(replace(picky, settings=lambda problem: "wide"), problem) == small


def test_a_kernel_that_takes_only_large_problems_is_still_checked_on_a_small_one():
    kernel = Kernel(
        "vendor.planted", "product", EVERYTHING, lambda problem: "narrow" if problem.columns < 9000 else None, raises
    )
    problem = Problem("product", CARDS["sm_90"], NVFP4, BF16, 2**16, 2**14, columns=2**14)
    assert first_use.shrunk(kernel, problem) == replace(problem, rows=256, depth=1024, columns=256)


def test_the_check_the_preparation_and_the_call_share_the_real_problems_settings(offer):
    seen = []
    offer(
        lambda p: seen.append(("run", p.columns, p.settings)) or reference.product(p),
        prepare=lambda p: seen.append(("prepare", p.columns, p.settings)),
        settings=lambda problem: (problem.columns, problem.rows % 2),
    )
    multiply(3), multiply(4)  # One small problem, under two settings.
    steps = [("run", 256), ("prepare", 512), ("run", 512)]
    assert seen == [(*step, (512, parity)) for parity in (1, 0) for step in steps]


def test_a_fault_under_some_settings_leaves_the_others_alone(offer):
    offer(lambda p: drops_a_row(p) if p.settings else reference.product(p), settings=lambda problem: problem.rows % 2)
    with pytest.warns(RuntimeWarning):
        assert multiply(3).kernel == "reference.product"
    assert multiply(4).kernel == "vendor.planted"


def test_a_kernel_that_fails_to_prepare_is_run_unprepared(offer):
    offer(reference.product, prepare=raises)
    assert multiply().kernel == "vendor.planted"


def test_a_check_that_would_end_a_capture_comes_after_it(offer, monkeypatch):
    columns = []
    offer(lambda p: columns.append(p.columns) or (raises(p) if p.columns == 256 else reference.product(p)))
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="without its first-use check"):
        patch.setattr(first_use, "must_wait", lambda device: True)
        multiply()
    with pytest.warns(RuntimeWarning, match="no kernel image"):
        assert multiply().kernel == "reference.product"
    assert columns == [512, 256]


@pytest.mark.parametrize("hip, capturing, waits", [("7.0", True, True), ("7.0", False, False), (None, True, False)])
def test_only_a_capture_on_rocm_puts_a_check_off(monkeypatch, hip, capturing, waits):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing)
    assert first_use.must_wait(CARDS["gfx942"]) == waits


def test_checks_share_a_thread_even_when_one_needs_another(offer):
    threads = []

    def run(p):
        threads.append(threading.current_thread())
        if p.b.format == MXFP4:
            selection.select(replace(p.problem(), format=NVFP4))
        return reference.product(p)

    offer(run)
    multiply(3), multiply(40)
    checking = [thread for thread in threads if thread is not threading.current_thread()]
    assert len(checking) == 4 and len(set(checking)) == 1


def test_checks_keep_one_stream_a_device_unless_it_is_captured(monkeypatch):
    numbers, current, captured = count(), [], set()
    monkeypatch.setattr(first_use, "_streams", {})
    monkeypatch.setattr(torch.cuda, "Stream", lambda priority: next(numbers))
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: nullcontext(current.append(stream)))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: current[-1] in captured)
    assert [first_use._idle_stream(index) for index in (0, 1, 0, 1)] == [0, 1, 0, 1]
    captured.add(0)
    assert [first_use._idle_stream(0) for _ in range(2)] == [2, 2]
    captured.clear()
    assert first_use._idle_stream(0) == 0


LATE_CHECK = """
import threading, torch
from mxtensor._backends import first_use, reference
from mxtensor._backends.interface import Device, Problem

def late():
    threading.main_thread().join()
    (kernel,) = (each for each in reference.KERNELS if each.operation == "row_maxima")
    print(first_use.find_fault(kernel, kernel, Problem("row_maxima", Device("cpu"), None, torch.float32, 2, 8)))

threading.Thread(target=late).start()
"""


def test_a_thread_that_outlives_the_main_one_gets_its_check_and_the_process_ends():
    done = subprocess.run([sys.executable, "-c", LATE_CHECK], capture_output=True, text=True, timeout=300)
    assert (done.stdout, done.returncode) == ("None\n", 0), done.stderr


def test_the_check_runs_in_place_where_no_thread_can_start(offer, monkeypatch):
    offer(drops_a_row)
    monkeypatch.setattr(first_use, "_checker", first_use._Checker())
    monkeypatch.setattr(threading.Thread, "start", raises)
    with pytest.warns(RuntimeWarning, match="relative norm"):
        assert multiply().kernel == "reference.product"


def test_a_kernel_that_needs_rows_in_its_first_group_is_caught(offer):
    offer(lambda p: reference.product(p) * bool(p.offsets[0]))
    card = replace(CARDS["sm_90"], type="cpu")
    for groups in (2, 3, 128):
        problem = Problem("product", card, MXFP4, BF16, 64, 64, columns=16, out_dtype=BF16, groups=groups)
        with warnings.catch_warnings(action="ignore"):
            assert selection.select(problem).name == "reference.product"
