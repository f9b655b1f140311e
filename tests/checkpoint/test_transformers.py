"""The registered quantizer."""

import copy

import pytest
import torch

import mxtensor as mx
from tests.checkpoint.support import MODELS, assert_same_weights, converted, dense_model, logits, settings
from tests.support.models import tiny_model
from tests.support.numerics import assert_equal, is_packed

transformers = pytest.importorskip("transformers")
MXTensorConfig = pytest.importorskip("mxtensor.integrations.transformers").MXTensorConfig


def from_pretrained(folder, auto=transformers.AutoModelForCausalLM, **options):
    model, facts = auto.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(facts.values())
    return model


@pytest.mark.parametrize("kind", MODELS)
def test_quantize_while_loading_then_save_and_load_again(kind, source, out):
    expected = converted(kind, "nvfp4", "nvfp4")
    model = from_pretrained(source(kind), quantization_config=MXTensorConfig("nvfp4", "nvfp4"))
    assert_same_weights(model, expected)
    assert not any(weight.requires_grad for weight in model.parameters() if is_packed(weight))
    model.save_pretrained(out, max_shard_size="20KB")
    assert settings(out) == {"quant_method": "mxtensor", "version": 1}
    for again in (from_pretrained(out), mx.load(out)):
        assert_same_weights(again, expected)
        assert_equal(logits(again), logits(expected))


def test_a_tied_packed_embedding_and_a_device_map(source, out):
    config = MXTensorConfig("mxfp6_e3m2", include="*", exclude=lambda name: name.endswith("o_proj"))
    from_pretrained(source("llama"), quantization_config=config, device_map="cpu").save_pretrained(out)
    model = from_pretrained(out, device_map="auto", max_memory={"cpu": "1GB"})
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same_weights(model, converted("llama", "mxfp6_e3m2", include="*", exclude="*.o_proj"))


def test_a_loaded_model_can_be_saved_either_way_and_dequantized(source, tmp_path):
    mx.quantize_checkpoint(source("mixtral"), tmp_path / "a", "mxfp4")
    model = mx.load(tmp_path / "a")
    copy.deepcopy(model).save_pretrained(tmp_path / "b")
    mx.save(from_pretrained(tmp_path / "b"), tmp_path / "c")
    assert (tmp_path / "c/model.safetensors").read_bytes() == (tmp_path / "a/model.safetensors").read_bytes()
    expected = model.model.layers[0].mlp.experts.down_proj.dequantize()
    assert_equal(model.dequantize().model.layers[0].mlp.experts.down_proj, expected)
    assert not any(map(is_packed, model.parameters()))


def test_a_state_dict_in_place_of_files():
    dense = dense_model("llama")
    options = {"config": dense.config, "state_dict": dense.state_dict(), "quantization_config": MXTensorConfig("mxfp8")}
    assert_same_weights(type(dense).from_pretrained(None, **options), converted("llama", "mxfp8"))


def nomic_bert():
    """Its checkpoints hold q, k and v as one tensor, which transformers splits."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 4}
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model("nomic_bert", vocab_size=99, **sizes))


@pytest.mark.parametrize("build", [nomic_bert, lambda: tiny_model("bert"), lambda: tiny_model("vit")])
def test_models_that_transformers_renames_or_splits(build, tmp_path):
    model = build()
    model.save_pretrained(tmp_path / "dense")
    mx.convert(model, "nvfp4")
    mx.quantize_checkpoint(tmp_path / "dense", tmp_path / "streamed", "nvfp4", "modelopt")
    mx.save(model, tmp_path / "saved", "mxtensor")
    assert_same_weights(mx.load(tmp_path / "streamed"), model)
    assert_same_weights(from_pretrained(tmp_path / "saved", type(model)), model)
    for name, buffer in mx.load(tmp_path / "saved").named_buffers():
        assert torch.equal(buffer, model.get_buffer(name))
