"""A replayed call asks the driver for just what Triton's own launch does."""

import gc
import shutil
import subprocess
import sys
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

import mxtensor as mx
from mxtensor._backends import examples, selection
from mxtensor._backends.interface import Problem
from mxtensor._formats import MXFP4, MXFP8, NVFP4
from mxtensor._ops import product
from tests.support.ahead_of_time import CARDS, uninterpreted
from tests.support.gpu import needs_gpu, no_fallback
from tests.support.numerics import assert_equal, assert_product, exact, reference_quantize, varied
from tests.support.stub_driver import stubbed

BF16 = torch.bfloat16
LOWEST_ADDRESS = 2**32

needs_stub = pytest.mark.skipif(
    torch.cuda.is_available() or shutil.which("cc") is None, reason="a stub driver needs a C compiler, and no real one"
)


def problem(operation, format, rows=20, **more):
    more = {"dtype": BF16, "rule": format.default_rule, "columns": 64, "out_dtype": BF16, **more}
    return Problem(operation, CARDS["sm_90"], format, rows=rows, depth=2048, **more)


WORK = {
    "nvfp4 twice, split": ("triton.product", problem("product", NVFP4, a_format=NVFP4, has_bias=True)),
    "experts": ("triton.product", problem("product", MXFP4, groups=4)),
    "packed rows": ("triton.product", problem("product", NVFP4, a_format=NVFP4, dtype=None)),
    "gradient": ("triton.product", problem("product", NVFP4, across=True)),
    "quantize": ("triton.quantize", problem("quantize", NVFP4)),
    "transposed": ("triton.quantize", problem("quantize", MXFP8, across=True, layout="swizzled")),
    "search": ("triton.search", problem("quantize", MXFP4, rule="search")),
    "dequantize": ("triton.dequantize", problem("dequantize", NVFP4)),
    "row_maxima": ("triton.row_maxima", problem("row_maxima", NVFP4)),
    "dual_cast": ("triton.dual_cast", problem("dual_cast", MXFP8, groups=4, options=("no rows",))),
    "outer_product": ("triton.outer_product", problem("outer_product", MXFP8, a_format=MXFP8, groups=4)),
}
QUICK = ["nvfp4 twice, split"]
EVERY_WORK = [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in WORK]


def kernel_and_arguments(name):
    kernel_name, case = WORK[name]
    kernel = next(each for each in selection.all_kernels() if each.name == kernel_name)
    return kernel, examples.MAKERS[case.operation](case)


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def hear(stub, function, *arguments):
    """The launches, with each address replaced by whose it is; and how often Triton's binder ran."""
    from triton.runtime.jit import JITFunction

    original, bindings = JITFunction.run, []

    def run(*arguments, **keywords):
        bindings.append(None)
        return original(*arguments, **keywords)

    with stub.listening() as heard, mock.patch.object(JITFunction, "run", run):
        result = function(*arguments)
    owners = {t.data_ptr(): place for place, t in enumerate(tensors_in((arguments, result))) if t.numel()}

    def named(value):
        return value if value < LOWEST_ADDRESS else f"tensor {owners.setdefault(value, len(owners) + 100)}"

    launches = [launch._replace(parameters=tuple(map(named, launch.parameters))) for launch in heard]
    return (launches, [(t.shape, t.dtype, t.stride()) for t in tensors_in(result)]), len(bindings)


def operands_of(p):
    return p.a, *p.b[:3], p.epilogue.bias, p.offsets, p.a_global


def compare_calls(name):
    kernel, arguments = kernel_and_arguments(name)
    with stubbed() as stub:
        calls = [hear(stub, kernel.run, *tree_map_only(torch.Tensor, torch.clone, arguments)) for _ in range(3)]
        if kernel.operation == "product" and isinstance(arguments[0].a, torch.Tensor):
            repeat = kernel.prepare(arguments[0])
            calls.append(hear(stub, repeat, *tree_map_only(torch.Tensor, torch.clone, operands_of(arguments[0]))))
    (first, bindings), *others = calls
    assert len(first[0]) == bindings > 0
    assert all(other == first for other, _ in others)
    assert not any(count for _, count in others[1:])


@needs_stub
@pytest.mark.parametrize("name", EVERY_WORK)
def test_later_calls_launch_the_same_without_the_binder(name):
    uninterpreted(compare_calls, name)


def off_by(tensor, count):
    """A copy that starts `count` elements into its storage."""
    return tensor.new_empty(tensor.numel() + count)[count:].view(tensor.shape).copy_(tensor)


def change_what_a_plan_cannot_see():
    kernel, (p,) = kernel_and_arguments(QUICK[0])
    with stubbed() as stub:
        repeat = kernel.prepare(p)
        for changed in (p._replace(a=p.a.T.contiguous().T), p._replace(a=off_by(p.a, 1))):
            assert hear(stub, repeat, *operands_of(changed)) == hear(stub, kernel.run, changed)
            assert kernel.prepare(changed._replace(a=off_by(p.a, 1))) is None


@needs_stub
@pytest.mark.slow
def test_other_strides_and_misaligned_addresses_are_launched_afresh():
    uninterpreted(change_what_a_plan_cannot_see)


def move_between_streams_and_devices():
    kernel, (p,) = kernel_and_arguments(QUICK[0])
    with stubbed() as stub:
        repeat = kernel.prepare(p._replace(a=p.a.view(4, 5, -1)))
        stub.stream, stub.device = 99, 1
        devices = []
        spy = mock.patch("mxtensor._compat.current_stream", lambda index: devices.append(stub.device) or stub.stream)
        with stub.listening() as heard, spy:
            out = repeat(p.a.view(4, 5, -1), *operands_of(p)[1:])
    assert {launch.stream for launch in heard} == {99}
    assert (devices, stub.device, out.shape) == ([0], 1, (4, 5, 64))


@needs_stub
def test_a_replay_takes_the_current_stream_of_its_own_device():
    uninterpreted(move_between_streams_and_devices)


def drop_the_operands():
    _, (p,) = kernel_and_arguments(QUICK[0])
    with stubbed() as stub, mx.use_backends("triton"):
        assert hear(stub, product.run, *product.arguments_of(p))[1] == 4
        assert hear(stub, product.run, *product.arguments_of(p))[1] == 0
        references = list(map(weakref.ref, tensors_in(p)))
        del p
        gc.collect()
        assert not any(reference() is not None for reference in references)


@needs_stub
def test_the_operator_replays_and_keeps_no_tensor_alive():
    uninterpreted(drop_the_operands)


def record_other_launchers():
    from mxtensor._backends.triton import casts, replay

    x, y = varied(20, 2048, dtype=BF16), varied(20, 2048, dtype=BF16)
    maxima = partial(casts.row_maxima, as_global_scale=True)
    with stubbed() as stub:
        before = stub.launches
        computing = lambda: maxima(x * 2), lambda: maxima(x).zero_()
        for launcher in (*computing, lambda: maxima(x[1:]), lambda: maxima(y), lambda: x):
            assert replay.record(launcher, [x]) is None
        twice = replay.record(lambda: maxima(x), [x, x])
        assert twice([x, y]) is None and stub.launches == before
        assert twice([y, y]).shape == (20, 1) and stub.launches == before + 1


@needs_stub
def test_only_allocations_and_launches_on_known_tensors_are_replayed():
    uninterpreted(record_other_launchers)


@needs_stub
@pytest.mark.slow
def test_the_host_benchmark_runs_and_imports_no_dynamo(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    code = "import sys; from benchmarks import host; host.main(); assert 'torch._dynamo' not in sys.modules"
    out = subprocess.run([sys.executable, "-c", code, "--rounds", "1"], check=True, capture_output=True, text=True)
    assert "on a stub driver" in out.stdout and "triton" in out.stdout


@needs_gpu
@pytest.mark.parametrize("name", WORK)
def test_replays_give_the_first_calls_bytes_on_cuda(name):
    kernel, arguments = kernel_and_arguments(name)
    selection.forget_choices()
    copies = [tree_map_only(torch.Tensor, torch.Tensor.cuda, arguments) for _ in range(3)]
    first, *others = [tensors_in(kernel.run(*copy)) for copy in copies]
    for other in others:
        for actual, wanted in zip(other, first, strict=True):
            assert_equal(actual, wanted)


@needs_gpu
def test_a_prepared_product_follows_new_operands_on_cuda():
    cases = [(varied(2, 9, 2048, dtype=BF16), reference_quantize(varied(64, 2048), "nvfp4")) for _ in range(3)]
    with mx.use_backends("triton"), no_fallback():
        results = [F.linear(x.cuda(), q.cuda()).cpu() for x, q in cases]
    for (x, q), out in zip(cases, results, strict=True):
        assert_product(out, exact(x) @ exact(q).T)
