"""Nothing reads memory that is not there. A fault here kills the test's process, which pytest reports."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode

import mxtensor as mx
from mxtensor._layouts import CANONICAL, SWIZZLED
from mxtensor._tensor import with_activations
from tests.support.numerics import assert_equal, assert_product, exact, varied

REFUSALS = (RuntimeError, TypeError, ValueError, BufferError, AttributeError)
FREED = "has been freed|storage of size 0"  # The second is from torch, for a view.
READS = {
    "numpy's DLPack": lambda q: torch.tensor(np.from_dlpack(q)),
    "torch's DLPack": torch.from_dlpack,
    "a capsule": lambda q: torch.from_dlpack(torch.utils.dlpack.to_dlpack(q)),
    "unbound DLPack": lambda q: torch.from_dlpack(torch.Tensor.__dlpack__(q)),
    "np.asarray": lambda q: torch.tensor(np.asarray(q)),
    "unbound numpy": lambda q: torch.tensor(torch.Tensor.numpy(q)),
    "unbound tolist": lambda q: torch.tensor(torch.Tensor.tolist(q)),
    "apply_": lambda q: q.apply_(lambda value: value),
    "unbound apply_": lambda q: torch.Tensor.apply_(q, lambda value: value),
    "map_": lambda q: torch.empty(q.shape).map_(q, lambda _, value: value),
    "map2_": lambda q: torch.empty(q.shape).map2_(q, q, lambda _, value, same: value),
    "set_": lambda q: torch.empty(0).set_(q),
    "set_ a storage": lambda q: torch.empty(0).set_(q.untyped_storage(), 0, q.shape),
    "a storage's bytes": lambda q: torch.tensor(q.untyped_storage().tolist()).byte().view(q.dtype).view(q.shape),
    "a storage's clone": lambda q: torch.empty(0).set_(q.untyped_storage().clone(), 0, q.shape),
    "safetensors": lambda q: (files := pytest.importorskip("safetensors.torch")).load(files.save({"q": q}))["q"],
    "as_subclass": lambda q: q.as_subclass(torch.Tensor),
    "_make_subclass": lambda q: torch.Tensor._make_subclass(torch.Tensor, q),
    "Tensor": torch.Tensor,
    "new": lambda q: torch.empty(0).new(q),
    "asarray": lambda q: torch.asarray(q, copy=True),
    "a list of rows": lambda q: torch.tensor([list(row) for row in q]),
    "nested": lambda q: torch.nested.nested_tensor(list(q), layout=torch.jagged).values().view(q.shape),
    "sparse": lambda q: torch.sparse_coo_tensor(torch.arange(4)[None], q, check_invariants=True).to_dense(),
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("name", READS)
def test_a_way_to_memory_gives_the_values_or_raises(name, inference):
    q = mx.quantize(varied(4, 32), "nvfp4")
    with torch.inference_mode(inference):
        try:
            values = READS[name](q)
        except REFUSALS:
            return
        assert_equal(values + 0, q.dequantize())


def test_dlpack_gives_a_copy_to_those_who_ask_for_one():
    q = mx.quantize(varied(4, 32), "mxfp4")
    assert_equal(torch.from_dlpack(q, copy=True), q.dequantize())
    with pytest.raises(BufferError, match="dequantize"):
        np.from_dlpack(q)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode, torch._C.DisableTorchFunction])
def test_a_dense_tensor_refuses_packed_data_and_keeps_its_own(mode):
    weight = nn.Linear(32, 4).weight
    before, q = weight.detach().clone(), mx.quantize(weight, "nvfp4")
    with mode(), pytest.raises(TypeError, match="replace the parameter"):
        weight.data = q
    assert_equal(weight.detach(), before)


def test_other_subclasses_still_assign_their_data():
    with FakeTensorMode():
        tensor = torch.empty(2)
        tensor.data = torch.empty(3)
    assert tensor.shape == (3,)


def test_data_ptr_tells_weights_apart_and_is_no_address():
    first, second = (mx.quantize(varied(4, 32), "mxfp8") for _ in range(2))
    assert first.data_ptr() == nn.Parameter(first).data_ptr() != second.data_ptr()
    assert first.data_ptr() < 0


def offset(tensor):
    """The same values, away from the start of a storage of their own: freed, their address is still not zero."""
    return torch.cat([tensor, tensor])[len(tensor) :]


def free(tensor):
    tensor.untyped_storage().resize_(0)


def operands(layout=CANONICAL, static=False):
    experts = mx.quantize(varied(4, 32, 64), "nvfp4")
    experts = (with_activations(experts, "nvfp4", 0.01) if static else experts)._arranged(layout).clone()[2:]
    dense = {"x": varied(4, 64), "bias": varied(32), "offs": torch.tensor([1, 4], dtype=torch.int32)}
    return experts, {name: offset(tensor) for name, tensor in dense.items()}


def under_autocast(w, x, bias, **_):
    with torch.autocast("cpu", torch.bfloat16):
        return F.linear(x, w[0], bias)


PRODUCTS = {
    "linear": (lambda w, x, bias, **_: F.linear(x, w[0], bias), ["x", "bias"]),
    "autocast": (under_autocast, ["x", "bias"]),
    "with a gradient": (lambda w, x, bias, **_: F.linear(x.requires_grad_(), w[0], bias), ["x", "bias"]),
    "addmm": (lambda w, x, bias, **_: torch.addmm(bias, x, w[0].t()), ["x", "bias"]),
    "on the left": (lambda w, x, **_: w[0] @ x.t(), ["x"]),
    "grouped": (lambda w, x, offs, **_: F.grouped_mm(x, w.mT, offs=offs), ["x", "offs"]),
}


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("layout", [CANONICAL, SWIZZLED])
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_notices_each_storage_freed_since_its_last_call(name, layout, static):
    multiply, used = PRODUCTS[name]
    for victim in [*used, "_data", "_scale", "_global_scale", *["_input_scale"] * static]:
        weight, dense = operands(layout, static)
        multiply(weight, **dense)
        free(dense[victim] if victim in dense else getattr(weight, victim))
        with pytest.raises(RuntimeError, match=FREED):
            multiply(weight, **dense)


USES = [
    lambda q: q.dequantize(),
    lambda q: q.clone(),
    lambda q: q.half(),
    lambda q: q + 1,
    lambda q: torch.cat([q, q]),
    lambda q: q[torch.tensor([1, 0])],
    lambda q: q[..., 3],
    lambda q: q.transpose(0, 1).reshape(-1, 64),
    lambda q: q.copy_(torch.ones(64)),
    lambda q: q.share_memory_(),
    copy.deepcopy,
    pickle.dumps,
]


@pytest.mark.parametrize("layout", [CANONICAL, SWIZZLED])
@pytest.mark.parametrize("part", ["_data", "_scale", "_global_scale"])
def test_other_uses_notice_a_freed_part(part, layout):
    q, _ = operands(layout)
    free(getattr(q, part))
    for use in USES:
        with pytest.raises(RuntimeError, match=FREED):
            use(q)


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_casts_and_training_notice_a_freed_operand(format):
    cached = mx.training.Recipe(format, cache_weights=True)
    calls = [
        (lambda x, w, offs: mx.quantize(x, format), [0]),
        (lambda x, w, offs: mx.quantize(x, format, 0), [0]),
        (lambda x, w, offs: mx.training.linear(x, w[0], recipe=format), [0, 1]),
        (lambda x, w, offs: mx.training.grouped_mm(x, w.mT, offs, format), [0, 1, 2]),
        (torch.no_grad()(lambda x, w, offs: mx.training.grouped_mm(x, w.mT, offs, cached)), [0, 1, 2]),
    ]
    for call, victims in calls:
        for victim in victims:
            given = varied(32, 64).requires_grad_(), varied(2, 32, 64), torch.tensor([9, 32], dtype=torch.int32)
            call(*given)
            free(given[victim])
            with pytest.raises(RuntimeError, match=FREED):
                call(*given)


def test_backward_notices_a_weight_freed_since_forward():
    weight, dense = operands()
    out = F.linear(dense["x"].requires_grad_(), weight[0])
    free(weight._scale)
    with pytest.raises(RuntimeError, match=FREED):
        out.sum().backward()


STAND_INS = {
    "zeros without memory": lambda t: torch._efficientzerotensor(t.shape, dtype=t.dtype),
    "functional": torch._to_functional_tensor,
    "fake": lambda t: FakeTensorMode().from_tensor(t),
    "meta": lambda t: t.to("meta"),
    "sparse": torch.Tensor.to_sparse,
}


@pytest.mark.parametrize("kind", STAND_INS)
@pytest.mark.parametrize("name, victim", [("linear", "x"), ("linear", "bias"), ("grouped", "x"), ("grouped", "offs")])
def test_an_operand_without_memory_gives_the_product_or_raises(name, victim, kind):
    weight, dense = operands()
    multiply, _ = PRODUCTS[name]
    multiply(weight, **dense)
    stand_in = STAND_INS[kind](dense[victim])
    if kind == "zeros without memory":
        dense[victim].zero_()
    try:
        out = multiply(weight, **dense | {victim: stand_in})
    except (*REFUSALS, AssertionError):  # The last is a fake tensor's way to refuse real company.
        assert kind != "zeros without memory"
        return
    out = torch._from_functional_tensor(out) if torch._is_functional_tensor(out) else out
    assert_product(out, exact(multiply(weight, **dense)))
