"""With no layout given, whatever was converted is written. A model comes back with its class and its head."""

import pytest
import torch
from torch import nn

import mxtensor as mx
from mxtensor._cli import main
from tests.checkpoint.support import assert_same_weights, dense_model, edit_json, settings
from tests.support.architectures import tiny, tiny_config

transformers = pytest.importorskip("transformers")


@pytest.mark.parametrize(
    ("build", "format", "activations", "reason"),
    [
        (lambda: nn.TransformerEncoderLayer(64, 2, 64), "nvfp4", None, "named layers"),
        (lambda: nn.Sequential(nn.Linear(40, 8)), "mxfp4", None, "40 inputs"),
        (lambda: nn.Sequential(nn.Linear(64, 8)), "mxfp6_e2m3", None, "is mxfp6_e2m3"),
        (lambda: nn.Sequential(nn.Linear(64, 8)), "nvfp4", "nvfp4", "give calibration data"),
    ],
)
def test_save_falls_back_to_our_layout(build, format, activations, reason, tmp_path):
    model = build()
    mx.convert(model, format, activations)
    with pytest.raises(ValueError, match=reason):
        mx.save(model, tmp_path, "compressed-tensors")
    with pytest.warns(UserWarning, match=f"takes the mxtensor layout.*{reason}"):
        mx.save(model, tmp_path)
    assert settings(tmp_path)["quant_method"] == "mxtensor"
    assert_same_weights(mx.load(tmp_path, model=build()), model)


def test_save_falls_back_for_what_only_the_values_show(tmp_path):
    model = nn.Sequential(nn.Linear(64, 8, bias=False))
    halves = [mx.quantize(scale * torch.randn(4, 64), "nvfp4") for scale in (1, 100)]
    model[0].weight = nn.Parameter(torch.cat(halves), requires_grad=False)
    with pytest.warns(UserWarning, match="varies by row"):
        mx.save(model, tmp_path)
    assert_same_weights(mx.load(tmp_path, model=nn.Sequential(nn.Linear(64, 8, bias=False))), model)


@pytest.mark.parametrize(("format", "layout"), [("nvfp4", "compressed-tensors"), ("mxfp6_e2m3", "mxtensor")])
def test_the_command_needs_only_a_format(format, layout, tmp_path, capsys):
    dense_model("llama").save_pretrained(tmp_path / "dense")
    assert not main(["quantize", str(tmp_path / "dense"), str(tmp_path / "packed"), "--format", format])
    assert settings(tmp_path / "packed")["quant_method"] == layout
    assert ("note: this takes the mxtensor layout" in capsys.readouterr().out) == (layout == "mxtensor")


def test_streaming_packs_the_attention_that_convert_packs(tmp_path):
    model = tiny("image", "siglip")
    model.save_pretrained(tmp_path / "dense")
    assert mx.quantize_checkpoint(tmp_path / "dense", tmp_path / "packed", "nvfp4").layout == "mxtensor"
    assert any(name.endswith("in_proj_weight") for name in mx.convert(model, "nvfp4").converted)
    assert_same_weights(mx.load(tmp_path / "packed"), model)


@pytest.mark.parametrize(
    ("kind", "task", "named"),
    [
        ("llava", "ImageTextToText", ["NewLlavaForCausalLM"]),
        ("llama", "CausalLM", None),
        ("llama", "SequenceClassification", ["RewardModel"]),
        ("bert", "TokenClassification", ["MyBertForTokenClassification"]),
        ("t5", "Seq2SeqLM", ["T5WithLMHeadModel"]),
        ("vit", "ImageClassification", ["Classifier"]),
    ],
)
def test_a_class_that_transformers_lacks_is_found_from_the_weights(kind, task, named, tmp_path):
    model = getattr(transformers, f"AutoModelFor{task}").from_config(tiny_config(kind))
    model.save_pretrained(tmp_path / "dense")
    edit_json(tmp_path / "dense/config.json", lambda config: config.update(architectures=named))
    mx.quantize_checkpoint(tmp_path / "dense", tmp_path / "packed", "mxfp8")
    loaded = mx.load(tmp_path / "packed")
    mx.convert(model, "mxfp8")
    assert type(loaded) is type(model)
    assert_same_weights(loaded, model)


def test_a_subclass_loads_as_the_class_that_it_derives_from(tmp_path):
    class Chooser(transformers.BertForMultipleChoice):  # Its tensors have the names of a classifier's.
        pass

    mx.save(Chooser(tiny_config("bert")), tmp_path)
    assert type(mx.load(tmp_path)) is transformers.BertForMultipleChoice


def test_loading_runs_no_initializer_on_a_loaded_tensor(tmp_path):
    model = tiny("causal", "youtu")  # Its initializer clears the padding token's row through `.data`.
    model.model.embed_tokens.weight.data.normal_()
    mx.convert(model, "mxfp8")
    mx.save(model, tmp_path)
    assert_same_weights(mx.load(tmp_path), model)


def test_layers_that_are_stored_as_one_tensor_share_a_scale(tmp_path):
    model = tiny("causal", "lara_mini")
    model.save_pretrained(tmp_path / "dense")
    mx.quantize_checkpoint(tmp_path / "dense", tmp_path / "packed", "nvfp4", "mxtensor")
    mx.convert(model, "nvfp4")
    assert_same_weights(mx.load(tmp_path / "packed"), model)
