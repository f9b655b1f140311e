"""`monitor`, against rounding that is written out here from the formats' definitions."""

import copy
import json
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import mxtensor as mx
from mxtensor.training import Recipe, convert, monitor
from tests.support.models import tiny_model
from tests.support.numerics import assert_equal, varied
from tests.support.spies import OperatorCalls
from tests.training.support import ends_of

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
FP8 = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).double()
FLOOR = {"scale_rule": "floor", "square_blocks": False, "hadamard": False, "stochastic_rounding": False}


def nearest(sizes, grid):
    return grid[(sizes[..., None] - grid).abs().argmin(-1)]


def expected(batches, grid, steps_of=None, block=32):
    """Error, underflow and saturation. By default, scales are those of the OCP specification."""
    sizes = torch.cat([each.detach().double().abs().reshape(-1, block) for each in batches])
    maxima = sizes.amax(1, keepdim=True)
    steps = steps_of(maxima) if steps_of else (maxima.log2().floor() - grid[-1].log2().floor()).exp2().clamp(min=1e-30)
    rounded = nearest(sizes / steps, grid) * steps
    shares = (rounded - sizes).norm() / sizes.norm(), (rounded[sizes > 0] == 0).double().mean()
    return pytest.approx([*map(float, shares), float((sizes > grid[-1] * steps).double().mean())], rel=1e-4)


def found(reading):
    return [reading.error, reading.underflow, reading.saturation]


def wide(*shape):
    """Values of so many sizes that even E4M3 loses some, among true zeros."""
    return torch.randn(shape) * torch.randn(shape).mul(4).exp() * (torch.rand(shape) > 0.1)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Parameter(wide(3, 64, 64))
        self.second = nn.Parameter(varied(3, 64, 64))

    def forward(self, x, offs):
        return F.grouped_mm(x, self.first.clone().mT, offs=offs), F.grouped_mm(x, self.second.clone().mT, offs=offs)


def network():
    return nn.Sequential(nn.Linear(64, 96), nn.ReLU(inplace=True), nn.Linear(96, 32))


@pytest.mark.parametrize(("format", "grid"), [("mxfp4", FP4), ("mxfp8", FP8)])
def test_readings_equal_the_oracles(format, grid):
    layer, inputs, grads = nn.Linear(64, 96), wide(2, 3, 7, 64), wide(2, 3, 7, 96)
    layer.weight.data = wide(96, 64)
    convert(layer, Recipe(format, **FLOOR))
    with monitor(layer) as readings:
        for x, grad in zip(inputs, grads, strict=True):
            layer(x.requires_grad_()).mul_(2).backward(grad / 2)
    layer(inputs[0]).sum().backward()
    for operand, batches in (("input", inputs), ("weight", [layer.weight] * 2), ("gradient", grads)):
        reading = readings.layers["weight"][operand]
        assert found(reading) == expected(batches, grid) and min(found(reading)) > 0
        assert (reading.format, reading.casts, reading.values) == (format, 2, 2 * batches[0].numel())
    assert json.loads(json.dumps(readings.to_dict()))["weight"]["gradient"]["underflow"] == reading.underflow
    assert f"{reading.error:.2%}" in repr(readings).splitlines()[3]


def test_experts_are_told_apart_and_tokens_past_the_last_are_left_out():
    model, x, grad = Experts(), wide(70, 64), wide(70, 64)
    x[60:] = torch.nan
    convert(model, Recipe("mxfp4", **FLOOR))
    with monitor(model) as readings:
        model(x.requires_grad_(), ends_of([21, 0, 39]))[1].backward(grad)
    first, second = readings.layers["first"], readings.layers["second"]
    assert found(first["weight"]) == expected([model.first], FP4) and "gradient" not in first
    assert found(second["weight"]) == expected([model.second], FP4)
    assert found(second["input"]) == expected([x[:60]], FP4) and not second["input"].nonfinite
    assert found(second["gradient"]) == expected([grad[:60]], FP4)


@pytest.mark.parametrize("hadamard", [False, True])
def test_operands_that_are_only_cast_for_a_gradient(hadamard):
    model, x, grad = Experts(), wide(96, 64), wide(96, 64)
    convert(model, Recipe("mxfp4", **FLOOR | {"hadamard": hadamard}, high_precision="output"))
    with monitor(model) as readings:
        model(x, ends_of([32, 0, 64]))[0].backward(grad)
    assert list(readings.layers["first"]) == ["input", "gradient"]
    for reading, tokens in zip(readings.layers["first"].values(), (x, grad), strict=True):
        assert (found(reading) == expected([tokens[:32].T, tokens[32:].T], FP4)) != hadamard
        assert reading.error < 0.3 and reading.values == tokens.numel()
    with monitor(model) as readings:
        model(x.requires_grad_(), ends_of([32, 0, 64]))
    assert found(readings.layers["first"]["weight"]) == expected([model.first.mT], FP4)


def test_a_calibrated_scale_shows_its_clipping():
    layer, x = nn.Linear(64, 32, bias=False), torch.randn(40, 64)
    mx.convert(layer, "mxfp4", "nvfp4", method="rtn", calibration=[x / 8])
    steps = layer.weight.scale.double().reshape(-1, 1)
    outer = 2 * (x / 8).abs().max().double() / (6 * 448)
    convert(layer, Recipe(quantization_aware=True))
    layer.weight.data *= 1 + torch.rand(32, 64) / 8
    plain = layer(x)
    with monitor(layer) as readings:
        assert_equal(layer(x), plain)
        checkpoint(layer, x, use_reentrant=False).sum().backward()
    inputs, weight = readings.layers["weight"].values()
    assert found(weight) == expected([layer.weight], FP4, lambda maxima: steps)
    assert found(inputs) == expected([x], FP4, lambda maxima: nearest(maxima / 6 / outer, FP8) * outer, block=16)
    assert inputs.saturation > 0.2 and inputs.casts == weight.casts == 2


def test_fine_tuning_from_a_dense_model_rounds_no_gradient():
    layer, x = nn.Linear(64, 32), wide(9, 64)
    convert(layer, Recipe("fp8", quantization_aware=True, activations="fp8_tensor"))
    with monitor(layer) as readings:
        layer(x).sum().backward()
    for reading, values in zip(readings.layers["weight"].values(), (x, layer.weight), strict=True):
        assert found(reading) == expected([values], FP8, lambda maxima: maxima / 448 * (1 + 1e-12), block=64)


def test_stochastic_rounding_is_measured_as_it_ran():
    layer, x, grad = nn.Linear(32, 32, bias=False), torch.ones(50, 32, requires_grad=True), varied(50, 32)
    layer.weight.data = torch.eye(32)  # So the input's gradient is the rounded gradient.
    convert(layer, "mxfp4")
    with monitor(layer) as readings:
        layer(x).backward(grad)
    reading = readings.layers["weight"]["gradient"]
    assert reading.error == pytest.approx(float((x.grad - grad).norm() / grad.norm()), rel=1e-5)
    assert reading.underflow == pytest.approx(float((x.grad == 0).float().mean()))


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_it_changes_no_result_and_counts_each_pass_once(reentrant):
    model, x = network(), varied(40, 64)
    convert(model, "nvfp4")
    run = model if reentrant is None else partial(checkpoint, model, use_reentrant=reentrant)

    def steps(context):
        torch.manual_seed(1)
        model.zero_grad()
        with OperatorCalls() as calls, context as readings:
            for _ in range(2):
                run(x.clone().requires_grad_()).square().sum().backward()
        return [torch.rand(1), *(each.grad for each in model.parameters())], calls.counts, readings

    plain, watched = steps(nullcontext()), steps(monitor(model))
    for ours, theirs in zip(watched[0], plain[0], strict=True):
        assert_equal(ours, theirs)
    assert watched[1]["dual_cast"] == plain[1]["dual_cast"] > 0 == watched[1]["dequantize"]
    assert [each.casts for layer in watched[2].layers.values() for each in layer.values()] == [2] * 6


def test_it_keeps_no_activation_alive_and_ends_with_its_block():
    layer, x = nn.Linear(32, 32), varied(8, 32)
    convert(layer)
    with monitor(layer) as readings:
        out = layer(x)
    gone = weakref.ref(x)
    del x
    assert gone() is None
    out.sum().backward()
    assert list(readings.layers["weight"]) == ["input", "weight"]


def test_nonfinite_values_are_counted_apart():
    layer, x = nn.Linear(64, 32), varied(4, 64)
    x[0, 0] = torch.inf
    convert(layer, Recipe("mxfp4", **FLOOR))
    with monitor(layer) as readings, torch.inference_mode():
        layer(x)
        layer(x[:0])
    reading = readings.layers["weight"]["input"]
    assert reading.nonfinite == 1 / 8 and found(reading) == expected([x.flatten()[32:]], FP4)


def test_direct_calls_are_found_and_other_models_are_not():
    model, other, x = Experts(), network(), varied(8, 64)
    convert(other)
    with monitor(model) as readings, monitor(other) as others:
        mx.training.linear(x, model.first[1].bfloat16())
        with torch.no_grad():
            mx.training.grouped_mm(x, model.second.mT, ends_of([8, 0, 0]), "nvfp4")
        other[0](x)
    formats = {name: layer["weight"].format for name, layer in readings.layers.items()}
    assert formats == {"first": "mxfp8", "second": "nvfp4"}
    assert list(others.layers) == ["0.weight"] and others.unseen == ["2.weight"] and "2.weight" in repr(others)
    with pytest.raises(TypeError, match="takes an nn"):
        monitor(x)


def test_compiled_code_is_left_alone_and_the_user_is_told():
    model, x, graphs = network(), varied(8, 64), []
    convert(model)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    plain = compiled(x)
    with pytest.warns(UserWarning, match="force_eager"), monitor(compiled) as readings:
        assert_equal(compiled(x), plain)
    assert len(graphs) == 1 and readings.unseen == ["0.weight", "2.weight"]
    with monitor(compiled) as readings, torch.compiler.set_stance("force_eager"):
        compiled(x)
    assert list(readings.layers) == ["0.weight", "2.weight"]


@pytest.mark.parametrize(
    "way", ["grouped_mm", *(pytest.param(w, marks=pytest.mark.slow) for w in ("eager", "batched_mm"))]
)
@pytest.mark.parametrize("from_packed", [False, True])
def test_every_layer_of_a_transformer_is_seen(way, from_packed):
    model, tokens = tiny_model("qwen3_moe", experts_implementation=way), torch.randint(128, (2, 16))
    if from_packed:
        mx.convert(model, "nvfp4", "nvfp4", method="rtn", calibration=[tokens])
    report = convert(model, Recipe("nvfp4", quantization_aware=from_packed))
    twin = copy.deepcopy(model)
    with monitor(model) as readings:
        loss = model(tokens, labels=tokens).loss
        loss.backward()
    assert_equal(loss, twin(tokens, labels=tokens).loss)
    assert list(readings.layers) == list(report.converted)
    for layer in readings.layers.values():
        assert len(layer) == 3 - from_packed and 0.05 < layer["input"].error < 0.15
