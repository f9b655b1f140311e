"""Construction, views, moves, writes and storage."""

import copy
import io
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mxtensor as mx
from mxtensor._layouts import SWIZZLED
from mxtensor._tensor import with_activations
from tests.support.numerics import FORMATS, assert_equal, assert_same_bytes, is_packed, varied
from tests.support.spies import OperatorCalls

both_classes = pytest.mark.parametrize("format", ["mxfp6_e3m2", "nvfp4"])

STAY_PACKED = {
    "stepped rows": lambda t: t[:, 1::2],
    "whole blocks": lambda t: t[..., 32:],
    "a short last block": lambda t: t[..., 32:70],
    "select": lambda t: t[-1],
    "one row": lambda t: t[1, 2],
    "tensor index": lambda t: t[torch.tensor([2, -1, 0])],
    "two indices": lambda t: t[torch.tensor([[0], [2]]), torch.tensor([1, 3])],
    "mask": lambda t: t[torch.tensor([True, False, True])],
    "index_select": lambda t: t.index_select(1, torch.tensor([3, 3])),
    "view": lambda t: t.view(12, 96),
    "split the blocked axis": lambda t: t.view(3, 4, 3, 32),
    "join rows of one matrix": lambda t: t.reshape(3, -1),
    "permute and reshape": lambda t: t.permute(2, 1, 0).reshape(96, 12),
    "expand": lambda t: t[:1].expand(2, 5, 4, 96),
    "unsqueeze and squeeze": lambda t: t[None, :, :1].squeeze(),
    "contiguous": lambda t: t[0].t().contiguous(),
    "cat rows": lambda t: torch.cat([t[0], t[1]]),
    "cat blocks": lambda t: torch.cat([t, t[..., :40]], -1),
    "stack": lambda t: torch.stack([t[0], t[2]], -1),
    "split": lambda t: t.split([64, 32], -1)[1],
    "chunk": lambda t: t.chunk(2, 1)[1],
    "iterate": lambda t: list(t)[1],
    "narrow": lambda t: t.narrow(1, 1, 2),
    "clone": lambda t: t.mT.clone(),
    "deepcopy": copy.deepcopy,
    "pickle": lambda t: pickle.loads(pickle.dumps(t)),
    "data": lambda t: t.data,
}
DECODE = {
    "add": lambda t: t + 1,
    "multiply by itself": lambda t: t * t,
    "sum": lambda t: t.sum(-1),
    "compare": lambda t: t > 0,
    "softmax": lambda t: t.softmax(-1),
    "where": lambda t: torch.where(torch.ones(96, dtype=torch.bool), t, 0.0),
    "a column": lambda t: t[..., 5],
    "inside a block": lambda t: t[..., 3:50:2],
    "cat with dense": lambda t: torch.cat([t, torch.ones(1, 4, 96)]),
    "double": lambda t: t.double(),
    "int": lambda t: t.to(torch.int32),
    "zeros_like": torch.zeros_like,
    "new_ones": lambda t: t.new_ones(2),
    "convolution": lambda t: F.conv1d(torch.ones(1, 4, 100), t),
    "tolist": lambda t: torch.tensor(t.tolist()),
    "numpy": lambda t: torch.tensor(t.numpy()),
    "item": lambda t: torch.tensor(t[0, 0, :1].item()),
    "copy into dense": lambda t: torch.empty(3, 4, 96).copy_(t),
    "add into dense": lambda t: torch.ones(96).add_(t[0, 0]),
}


@both_classes
@pytest.mark.parametrize("name", STAY_PACKED)
def test_whole_blocks_stay_packed_and_are_never_decoded(format, name):
    q = mx.quantize(varied(3, 4, 96), format)
    with OperatorCalls() as calls:
        result = STAY_PACKED[name](q)
    expected = STAY_PACKED[name](q.dequantize())
    assert type(result) is type(q) and not calls.counts
    assert result.is_contiguous() == expected.is_contiguous()
    assert_equal(result.dequantize(), expected)


@both_classes
@pytest.mark.parametrize("name", DECODE)
def test_other_operations_see_the_decoded_values(format, name):
    q = mx.quantize(varied(3, 4, 96), format)
    result = DECODE[name](q)
    assert not is_packed(result)
    assert_equal(result, DECODE[name](q.dequantize()))


def test_rows_with_different_global_scales_never_share_a_packed_row():
    q = mx.quantize(varied(4, 32), "nvfp4", global_scale="row")
    for operation in (lambda t: t.view(2, 64), lambda t: torch.cat([t[:2], t[2:]], 1)):
        assert not is_packed(operation(q))
        assert_equal(operation(q), operation(q.dequantize()))


WRITES = {
    "add_": lambda q: q.add_(1),
    "+=": lambda q: q.__iadd__(q),
    "zero_": lambda q: q.zero_(),
    "init": nn.init.normal_,
    "out": lambda q: torch.add(torch.ones(4, 64), 1, out=q),
    "mm out": lambda q: torch.mm(torch.ones(4, 4), torch.ones(4, 64), out=q),
    "foreach": lambda q: torch._foreach_mul_([q], 2),
    "t_": lambda q: q.t_(),
    "one element": lambda q: q.__setitem__((0, 0), 1.0),
    "rows by tensor": lambda q: q.__setitem__(torch.tensor([0]), torch.ones(64)),
    "inside a block": lambda q: q[:, 3:9].copy_(torch.ones(4, 6)),
    "a view of that": lambda q: q[:, 3:9].t()[0].zero_(),
    "the start of a block": lambda q: q[:, :9].copy_(torch.ones(4, 9)),
    "packed values inside a block": lambda q: q[:, 3:35].copy_(q[:, :32]),
    "dense .data": lambda q: setattr(q, "data", torch.ones(4, 64)),
    "rows of swizzled scales": lambda q: q._arranged(SWIZZLED).clone()[1:].copy_(torch.ones(3, 64)),
}


@pytest.mark.parametrize("name", WRITES)
def test_writes_that_cannot_work_raise_and_change_nothing(name):
    q = mx.quantize(varied(4, 64), "nvfp4")
    before = q.clone()
    with pytest.raises((RuntimeError, TypeError), match=r"packed tensor|\.data"):
        WRITES[name](q)
    assert_same_bytes(q, before)


def test_strided_access_raises():
    with pytest.raises(RuntimeError, match="as_strided"):
        mx.quantize(varied(4, 64), "mxfp4").as_strided((2, 2), (1, 2))


@both_classes
@pytest.mark.parametrize("axis", [0, 1])
def test_copy_quantizes_by_the_tensors_own_rule(format, axis):
    q, new = mx.quantize(torch.zeros(40, 70), format, axis, "floor"), varied(40, 70) * 1000
    alias = q.t()
    assert q.copy_(new) is q
    assert_same_bytes(alias.t(), mx.quantize(new, format, axis, "floor"))


@both_classes
def test_loaders_can_fill_slices_of_an_empty_parameter(format):
    parameter = nn.Parameter(mx.quantize(torch.empty(2, 8, 64, device="meta"), format), requires_grad=False)
    module = nn.ParameterList([parameter]).to_empty(device="cpu")
    gate, up, whole = varied(3, 64) * 1e-4, varied(5, 64) * 1e4, mx.quantize(varied(8, 64), format)
    module[0].data[0].narrow(0, 0, 3).copy_(gate)
    module[0][0, 3:] = up
    module[0][1].copy_(whole)
    expected = torch.cat([mx.quantize(part, format).dequantize() for part in (gate, up)])
    assert_equal(module[0].dequantize(), torch.stack([expected, whole.dequantize()]))


@both_classes
def test_copy_into_whole_blocks_leaves_the_rest_of_each_row(format):
    q, new = mx.quantize(varied(4, 96) * 10, format), varied(4, 32)
    expected = q.dequantize()
    expected[:, 32:64] = mx.quantize(new, format, global_scale=q.global_scale).dequantize()
    q[:, 32:64] = new
    assert_equal(q.dequantize(), expected)


def test_copy_into_part_of_a_row_refuses_to_saturate():
    with pytest.raises(RuntimeError, match="global scale"):
        mx.quantize(varied(4, 64), "nvfp4")[:, :32].copy_(varied(4, 32) * 1e3)


def test_data_assignment_swaps_the_bytes_too():
    parameter, other = nn.Parameter(mx.quantize(varied(4, 64), "mxfp4")), mx.quantize(varied(2, 32), "mxfp8")
    parameter.data = other
    assert_same_bytes(parameter, other)


@both_classes
def test_moves_keep_it_packed_and_make_copies(format):
    q = mx.quantize(varied(4, 64, dtype=torch.bfloat16), format)
    wide = q.to(torch.float32)
    assert (type(wide), wide.dtype, wide.dequantize().dtype) == (type(q), torch.float32, torch.float32)
    assert_same_bytes(wide, q)
    wide.copy_(torch.zeros(4, 64))
    assert q.dequantize().any()
    meta = q.to("meta")
    assert is_packed(meta) and meta.qdata.is_meta and meta.nbytes == q.nbytes
    assert F.linear(torch.empty(3, 64, device="meta"), meta).shape == (3, 4)


@pytest.mark.parametrize("real", [False, True], ids=["stand-in", "cuda"])
def test_pinning_pins_every_part(real, monkeypatch):
    if real and not torch.cuda.is_available():
        pytest.skip("pinned memory needs a GPU")
    q = mx.quantize(varied(4, 64), "nvfp4")
    if not real:  # Shared memory stands in: it is also a copy whose kind can be asked for.
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda t: t.clone().share_memory_())
        monkeypatch.setattr(torch.Tensor, "is_pinned", lambda t: t.is_shared())
    pinned = torch.ops.aten.pin_memory(q)
    assert torch.ops.aten.is_pinned(pinned) and not torch.ops.aten.is_pinned(q)
    assert_same_bytes(pinned, q)


@both_classes
def test_modules_move_copy_save_and_load(format):
    layer, x = nn.Linear(64, 8), varied(3, 64)
    layer.weight = nn.Parameter(with_activations(mx.quantize(layer.weight, format), "nvfp4", 0.01))
    expected = layer(x)
    twin = copy.deepcopy(layer)
    assert isinstance(twin.weight, nn.Parameter) and is_packed(twin.weight)
    assert_equal(twin(x), expected)
    assert twin.half()(x.half()).dtype == torch.float16 and is_packed(twin.weight)
    assert_equal(twin.double().weight, layer.weight.dequantize().half().double())

    file = io.BytesIO()
    torch.save(layer.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    fresh = nn.Linear(64, 8)
    fresh.load_state_dict(state)
    assert_equal(fresh.weight, layer.weight.dequantize())
    fresh.load_state_dict(state, assign=True)
    assert_equal(fresh(x), expected)

    converted = nn.Linear(64, 8)
    mx.convert(converted, format, "nvfp4")
    converted.load_state_dict(state)
    assert_equal(converted(x), expected)
    assert is_packed(torch.load(io.BytesIO(file.getvalue()), map_location="meta")["weight"])


def test_a_pickle_of_version_1_still_loads():
    stored = torch.load(Path(__file__).parent / "pickle_v1.pt", weights_only=True)
    assert set(stored) == set(FORMATS)
    for format, (q, values) in stored.items():
        assert q.format == format
        assert_equal(q.dequantize(), values)
    assert stored["nvfp4"][0].activations == "nvfp4"


def test_newer_and_damaged_pickles_are_refused():
    rebuild, (version, state) = mx.quantize(varied(4, 64), "mxfp4").__reduce_ex__(2)
    with pytest.raises(ValueError, match="upgrade mxtensor"):
        rebuild(version + 1, state)
    with pytest.raises(ValueError, match="shape"):
        rebuild(version, {**state, "shape": [4, 640]})


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("format", FORMATS)
def test_parts_round_trip_typed_or_as_bytes(format, axis):
    q = mx.quantize(varied(40, 70), format, axis)
    cls, third = (mx.NVFP4Tensor, q.global_scale) if format == "nvfp4" else (mx.MXTensor, format.upper())
    assert type(q) is cls
    for qdata, scale in ((q.qdata, q.scale), (q.qdata.view(torch.uint8).contiguous(), q.scale.view(torch.uint8))):
        assert_same_bytes(cls.from_parts(qdata, scale, third, axis=axis, length=q.shape[axis]), q)


def test_the_global_scale_is_per_matrix_unless_rows_differ():
    x = varied(3, 4, 32)
    assert_equal(mx.quantize(x[0], "nvfp4").global_scale, x[0].abs().max() / 2688)
    experts = mx.quantize(x, "nvfp4")
    assert_equal(experts.global_scale, x.abs().amax((1, 2), keepdim=True) / 2688)
    assert torch.cat(list(experts)).global_scale.shape == (12, 1)
    assert_same_bytes(mx.NVFP4Tensor.from_parts(experts.qdata, experts.scale, experts.global_scale.flatten()), experts)


def test_repr_is_short():
    q = mx.quantize(varied(4, 64, dtype=torch.bfloat16), mx.Format.named("MXFP4"))
    assert f"{q}" == repr(nn.Parameter(q)) == "MXTensor(mxfp4, shape=(4, 64), axis=1, dtype=torch.bfloat16)"


def test_embedding_decodes_only_the_rows_asked_for():
    table, ids = mx.quantize(varied(1000, 40), "nvfp4"), torch.tensor([[3, 999], [3, 0]])
    with OperatorCalls() as calls:
        rows = F.embedding(ids, table, padding_idx=0)
    assert calls.decoded == 4 * 40
    assert_equal(rows, table.dequantize()[ids])
    with pytest.raises(IndexError):
        F.embedding(torch.tensor([1000]), table)


X, Q = torch.ones(2, 64), mx.quantize(torch.ones(4, 64), "nvfp4")
MISTAKES = [
    (lambda: mx.quantize(X, "fp4"), ValueError, "unknown format 'fp4'.*mxfp4"),
    (lambda: mx.quantize(X, "mxfp4", scale_rule="up"), ValueError, "unknown scale rule.*rceil"),
    (lambda: mx.quantize(X.int(), "mxfp4"), TypeError, "not torch.int32"),
    (lambda: mx.quantize([1.0], "mxfp4"), TypeError, "takes a tensor"),
    (lambda: mx.quantize(X[0, 0], "mxfp4"), ValueError, "0-dimensional"),
    (lambda: mx.quantize(X, "mxfp4", axis=2), IndexError, "axis 2"),
    (lambda: mx.quantize(X, "mxfp4", global_scale=2.0), ValueError, "no global scale"),
    (lambda: mx.quantize(X, "nvfp4", global_scale=0.0), ValueError, "positive and finite"),
    (lambda: mx.quantize(X, "nvfp4", global_scale=X), ValueError, "blocked axis"),
    (lambda: mx.MXTensor(X), TypeError, "from_parts"),
    (lambda: mx.MXTensor.from_parts(Q.qdata, Q.scale, "nvfp4"), ValueError, "NVFP4Tensor"),
    (lambda: mx.MXTensor.from_parts(Q.qdata, Q.scale, "mxfp4"), TypeError, "float8_e8m0fnu"),
    (lambda: mx.NVFP4Tensor.from_parts(Q.qdata, Q.scale[:, :3]), ValueError, r"scale of shape \(4, 4\)"),
    (lambda: F.linear(X[:, :60], Q), RuntimeError, "60 columns meet 64 rows"),
    (lambda: torch.mm(Q, X), RuntimeError, r"\(4, 64\) and \(2, 64\)"),
    (lambda: F.linear(X.long(), Q), TypeError, "not torch.int64"),
    (lambda: F.linear(X, Q, torch.ones(5)), RuntimeError, "bias of shape"),
    (lambda: F.linear(X, Q.to("meta")), RuntimeError, "different devices, cpu and meta"),
    (lambda: F.linear(X, Q, torch.ones(4, device="meta")), RuntimeError, "different devices"),
    (lambda: torch.ops.mxtensor.dequantize(Q._data, Q._scale, None, "mxfp8", 64, X.dtype), ValueError, "shape"),
    (lambda: mx.explain(X, X), TypeError, "packed matrix"),
]


@pytest.mark.parametrize("mistake, error, message", MISTAKES, ids=[message for *_, message in MISTAKES])
def test_mistakes_name_their_cause(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


def test_the_import_is_light_and_survives_a_missing_core():
    program = """
import ctypes, sys, warnings, torch
class WithoutCore(ctypes.CDLL):
    def __init__(self, path, *others):
        super().__init__(str(path).replace("libmxtensor_core", "absent"), *others)
ctypes.CDLL = WithoutCore
before = set(sys.modules)
import mxtensor as mx
heavy = {"transformers", "triton", "torchao", "safetensors", "torch._dynamo"} & (set(sys.modules) - before)
assert not heavy, heavy
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    x = torch.ones(2, 32)
    q = mx.quantize(x, "mxfp4")
    assert (x @ q.t() == 32).all() and mx.explain(x, q).kernel == "reference.product"
assert ["C++17 compiler" in str(warning.message) for warning in caught] == [True], caught
"""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    subprocess.run([sys.executable, "-c", program], check=True, env=environment, cwd=Path(mx.__file__).parents[1])
