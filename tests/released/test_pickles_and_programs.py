"""Pickles and exported programs of a release open whole, and compute what they did then."""

import pkgutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mxtensor as mx
import mxtensor.training
from tests.support.numerics import FORMATS, assert_equal, assert_product, is_packed, relative_error

FOLDER = Path(__file__).parent


def stored(name, weights_only=False):
    return torch.load(FOLDER / name, weights_only=weights_only)


def test_tensors():
    saved = stored("tensors.pt", weights_only=True)
    tensors = saved["tensors"]
    assert [q.format for q in tensors.values()] == [*FORMATS, "mxfp4", "nvfp4", "nvfp4"]
    for name, q in tensors.items():
        assert_equal(q.dequantize(), saved["values"][name])
    columns, parameter = tensors["columns"], tensors["parameter"]
    assert (columns.axis, tensors["view"].axis) == (0, 0)
    new = torch.randn(columns.shape).bfloat16()
    assert_equal(columns.copy_(new).dequantize(), mx.quantize(new, "mxfp4", 0, "floor").dequantize())
    assert isinstance(parameter, nn.Parameter) and parameter.activations == "nvfp4"
    assert_product(F.linear(saved["x"], parameter), saved["product"])


def test_reports_and_formats():
    saved = stored("reports.pt")
    converted, training, checkpoint = saved["reports"].values()
    weight = converted.converted["0.weight"]
    assert (weight.shape, weight.format, weight.activations, weight.method) == ((32, 64), "nvfp4", "mxfp8", "search")
    assert (converted.bytes_before, converted.bytes_after) == (10432, 3520)
    assert training.recipe == mx.training.Recipe("mxfp4") and training.converted == {"0.weight": (32, 64)}
    assert list(converted.skipped) == list(training.skipped) == ["2.weight"]
    assert "0.weight" in repr(converted) and "0.weight" in repr(training)
    assert checkpoint.to_dict().items() >= saved["summary"].items()
    assert "14 weights packed" in repr(checkpoint)
    assert saved["formats"] == [mx.Format.named(name) for name in FORMATS]


def test_other_records_and_the_public_members():
    saved = stored("records.pt")
    assert len(saved["members"]) == 19
    for name, member in saved["members"].items():
        assert member is pkgutil.resolve_name(name), name
    assert isinstance(saved["explanation"], mx.Explanation) and "reference" in repr(saved["explanation"])
    assert saved["element"] == mx.Format.named("nvfp4").element
    assert isinstance(saved["scale"], mx.Scale) and saved["scale"].dtype == torch.float8_e4m3fn
    dispatched = saved["dispatched"]
    assert dispatched.offs.tolist() == [1, 2]
    assert_equal(mx.training.combine(dispatched.tokens, dispatched), saved["x"])


def test_configs():
    pytest.importorskip("torchao")
    pytest.importorskip("transformers", minversion="5.27")
    for_torchao, for_transformers = stored("configs.pt").values()
    assert for_torchao == mx.integrations.torchao.MXTensorConfig("mxfp4", "mxfp8", "floor")
    assert for_transformers.format is mx.Format.named("mxfp4")
    assert (for_transformers.exclude, for_transformers.method) == ("*.up_proj", "search")


def assert_weights(saved, packed):
    weights = saved["model"].state_dict()
    assert list(weights) == list(saved["values"]) and sum(map(is_packed, weights.values())) == packed
    for name, weight in weights.items():
        assert_equal(weight + 0, saved["values"][name])


def test_a_loaded_module():
    saved = stored("loaded-module.pt")
    assert_weights(saved, packed=2)
    assert_product(saved["model"](saved["x"]), saved["out"])


def test_a_loaded_transformers_model(tmp_path):
    pytest.importorskip("transformers", minversion="5.27")  # An older one cannot read its own classes.
    saved = stored("loaded-llama.pt")
    model = saved["model"]
    assert_weights(saved, packed=7)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_product(model(saved["x"]).logits, saved["out"])
    model.save_pretrained(tmp_path)
    assert_product(mx.load(tmp_path)(saved["x"]).logits, saved["out"])


def test_a_model_converted_for_training():
    saved = stored("training-model.pt")
    model = saved["model"]
    out = model(saved["x"])
    assert_product(out, saved["out"])
    gradients = torch.autograd.grad(out.square().sum(), list(model.parameters()))
    for gradient, expected in zip(gradients, saved["gradients"], strict=True):
        assert_product(gradient, expected)
    assert mx.training.undo(model) == ["0.weight", "2.weight"]
    assert relative_error(model(saved["x"]), saved["out"]) > 0.02


def test_an_exported_program():
    saved = stored("program-results.pt", weights_only=True)
    outputs = torch.export.load(FOLDER / "program.pt2").module()(*saved["inputs"])
    for out, expected in zip(outputs, saved["outputs"], strict=True):
        assert_product(out, expected)


@pytest.mark.parametrize("text", (FOLDER / "schemas.txt").read_text().splitlines(), ids=lambda text: text.split("(")[0])
def test_operators_take_the_arguments_that_programs_give_them(text):
    released = torch._C.parse_schema(text)
    operator = getattr(torch.ops.mxtensor, released.name.removeprefix("mxtensor::")).default
    assert operator._schema.is_backward_compatible_with(released)
