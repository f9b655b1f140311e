"""torch.compile, torch.export and opcheck."""

import io
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mxtensor as mx
from mxtensor._backends.interface import Epilogue, Product
from mxtensor._layouts import CANONICAL, SWIZZLED
from mxtensor._ops import casts, product
from tests.support.numerics import assert_equal, assert_product, assert_same_bytes, exact, relative_error, varied


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 64)
        self.up = nn.Linear(64, 96)
        self.experts = nn.Parameter(torch.randn(3, 40, 96) / 10)

    def forward(self, x, ids, offsets):
        hidden = F.gelu(self.up(x + self.embed(ids)))
        return F.grouped_mm(hidden, self.experts.transpose(-2, -1), offs=offsets)


def inputs(rows):
    offsets = torch.tensor([rows // 3, rows // 3, rows], dtype=torch.int32)
    return torch.randn(rows, 64, requires_grad=True), torch.randint(50, (rows,)), offsets


def test_inductor_with_dynamic_shapes_forward_and_backward():
    model, arguments = Block(), [inputs(rows) for rows in (7, 12, 33)]
    unquantized = [model(*given) for given in arguments]
    mx.convert(model, {"up": "mxfp4", "*": "nvfp4"}, include="*")
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for given, dense in zip(arguments, unquantized, strict=True):
        with torch._dynamo.config.patch(error_on_recompile=True), torch.profiler.profile() as profile:
            out = compiled(*given)
        expected = model(*given)
        assert_product(out, expected)
        assert relative_error(out, dense) > 0.03
        assert_product(*(torch.autograd.grad(y.square().sum(), given[0])[0] for y in (out, expected)))
    assert sum(event.name == "mxtensor::product" for event in profile.events()) == 2


@pytest.mark.parametrize("format", ["mxfp6_e2m3", "nvfp4"])
def test_packed_tensors_enter_leave_and_are_made_inside_a_graph(format):
    def function(x, q):
        made = mx.quantize(x, format)
        return made, q[1:, :64].t(), F.linear(made, torch.cat([q, q[::2]])), q.dequantize() + q

    x, q = varied(5, 96), mx.quantize(varied(8, 96), format)
    actual, expected = torch.compile(function, backend="aot_eager", fullgraph=True)(x, q), function(x, q)
    assert_same_bytes(actual[0], expected[0])
    assert_same_bytes(actual[1], expected[1])
    assert_equal(actual[2], expected[2])
    assert_equal(actual[3], expected[3])


def test_compiled_autocast_and_quantized_activations_in_inference_mode():
    layer, x = nn.Linear(64, 32), varied(4, 64).bfloat16().float()
    mx.convert(layer, "nvfp4", activations="mxfp4")
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        out = torch.compile(layer, backend="aot_eager", fullgraph=True)(x)
    assert out.dtype == torch.bfloat16
    assert_product(out, F.linear(exact(mx.quantize(x, "mxfp4")), exact(layer.weight), exact(layer.bias)))


def test_plain_inference_alone_skips_the_second_dispatch(monkeypatch):
    x, q = varied(3, 64), mx.quantize(varied(8, 64), "nvfp4")
    expected, redispatch = F.linear(exact(x), exact(q)), Mock(wraps=product.product.redispatch)
    monkeypatch.setattr(product.product, "redispatch", redispatch)

    def multiply(rows):
        return product.product(*product.arguments_of(Product(rows, q._packed, Epilogue(torch.float32))))

    with torch.no_grad():
        assert_product(multiply(x), expected)
        assert not redispatch.called
        assert_product(multiply(torch._neg_view(x)), -expected)
        assert redispatch.called
    assert multiply(x.requires_grad_()).grad_fn is not None


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_the_weights_packed(strict):
    model = Block()
    mx.convert(model, "nvfp4")
    rows = torch.export.Dim("rows", min=2)
    program = torch.export.export(model, inputs(7), dynamic_shapes=({0: rows}, {0: rows}, None), strict=strict)
    lowered = program.run_decompositions()
    assert sum(node.target is product.product for node in lowered.graph.nodes) == 2
    file = io.BytesIO()
    torch.export.save(lowered, file)
    given = inputs(11)
    for exported in (program, lowered, torch.export.load(io.BytesIO(file.getvalue()))):
        assert_product(exported.module()(*given), model(*given))


@pytest.mark.parametrize("format", ["mxfp6_e3m2", "nvfp4"])
def test_opcheck(format):
    x, q = varied(5, 70), mx.quantize(varied(3, 9, 70), format)
    matrix, packed_x = q[0]._packed, mx.quantize(x, format)
    bias, offsets = varied(9).requires_grad_(), torch.tensor([2, 2, 5], dtype=torch.int32)
    products = [
        Product(x.clone().requires_grad_(), matrix, Epilogue(torch.float32, bias, 2.0)),
        Product(varied(5, 9).requires_grad_(), q._packed, Epilogue(torch.float32), offsets, True),
        Product(packed_x._packed, matrix, Epilogue(torch.bfloat16)),
    ]
    calls = [(product.product, product.arguments_of(p)) for p in products]
    calls += [(casts.quantize, (x, format, "even", packed_x._global_scale, layout)) for layout in (CANONICAL, SWIZZLED)]
    calls += [(casts.dequantize, (*matrix[:3], format, 70, torch.float16)), (casts.row_maxima, (x.t(),))]
    for operator, arguments in calls:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}
