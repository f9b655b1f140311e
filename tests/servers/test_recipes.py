"""Exports beyond the defaults, in vLLM: FP8, quantized activations, KV cache scales, smoothing and drafters."""

import pytest
import torch

import mxtensor as mx
from tests.checkpoint.support import edit_json, edit_tensors, raw_tensors
from tests.servers.families import tiny_family
from tests.servers.oracle import EXACT, assert_rounded_alike, assert_served_alike, errors, logits_of

pytestmark = pytest.mark.slow

CALIBRATED = {"calibration": [torch.arange(3, 131).view(4, 32)], "method": "rtn"}
LAYOUTS = ["compressed-tensors", "modelopt"]
FP8_ATTENTION = {"*attn*": "fp8_tensor", "*": "nvfp4"}
WEIGHTS_ONLY = {
    "mxfp8": ("qwen3_moe", "mxfp8", {}),
    "mxfp8 beside experts": ("mixtral", {"*experts*": "nvfp4", "*": "mxfp8"}, {}),
    "budget": ("qwen3_moe", "nvfp4", {"bits_per_weight": 6}),
    "dense experts": ("llama4_text", "nvfp4", {"exclude": "*.1.*experts"}),
    "only experts": ("deepseek_v3", "nvfp4", {"include": "*experts*"}),
    "gpt-oss attention": ("gpt_oss", "nvfp4", {"exclude": "*experts*"}),
    "mxfp8 head": ("llama", "nvfp4", {"head": "mxfp8"}),
    **{f"{kind} head": (kind, "nvfp4", {"head": "nvfp4"}) for kind in ("llama", "qwen3_5", "qwen3_vl", "llama4")},
    **{
        f"{kind} tower": (kind, "nvfp4", {"include": ["*_proj*", "*visual.blocks*", "*merger*"]})
        for kind in ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
    },
}
ACTIVATIONS = {
    **{f"{kind} w4a4": (kind, "nvfp4", "nvfp4") for kind in ("llama", "granitemoe", "qwen3_5", "llama4_text")},
    "fp8": ("llama", "fp8", "fp8"),
    "fp8_block": ("glm4", "fp8_block", "fp8_block"),
    "fp8_tensor": ("qwen3_moe", "fp8_tensor", "fp8_tensor"),
    "fp8 beside w4a16": ("qwen3_moe", FP8_ATTENTION, {"*attn*": "fp8_tensor"}),
    "fp8 beside w4a4": ("mixtral", FP8_ATTENTION, FP8_ATTENTION),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", WEIGHTS_ONLY)
def test_a_choice_of_layers_gives_the_same_logits(case, layout, vllm, family, out):
    kind, format, options = WEIGHTS_ONLY[case]
    mx.quantize_checkpoint(family(kind), out, format, layout, server="vllm", **options)
    assert_served_alike(vllm, out)


@pytest.mark.parametrize("format", ["fp8", "fp8_tensor", {"*attn*": "fp8", "*": "mxfp4"}], ids=str)
def test_so_do_fp8_weights_alone(format, vllm, family, out):
    mx.quantize_checkpoint(family("llama"), out, format, server="vllm")
    assert_served_alike(vllm, out)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", ACTIVATIONS)
def test_activations_are_rounded_alike(case, layout, vllm, family, out):
    kind, format, activations = ACTIVATIONS[case]
    options = {} if activations in ("fp8", "fp8_block") else CALIBRATED
    mx.quantize_checkpoint(family(kind), out, format, layout, activations=activations, server="vllm", **options)
    assert_rounded_alike(vllm, out)


@pytest.mark.parametrize("format", ["fp8", "fp8_block"])
def test_so_are_those_of_experts_under_dynamic_scales(format, vllm, family, out):
    mx.quantize_checkpoint(family("qwen3_moe"), out, format, activations=format, server="vllm")
    assert_rounded_alike(vllm, out)


def test_latent_attention_differs_only_where_the_report_says(vllm, family, out):
    options = CALIBRATED | {"activations": "nvfp4", "server": "vllm", "overwrite": True}
    assert "folds kv_b_proj" in str(mx.quantize_checkpoint(family("deepseek_v3"), out, "nvfp4", **options))
    with pytest.raises(AssertionError):
        assert_rounded_alike(vllm, out)
    report = mx.quantize_checkpoint(family("deepseek_v3"), out, "nvfp4", exclude="*.kv_b_proj", **options)
    assert "folds kv_b_proj" not in str(report)
    assert_rounded_alike(vllm, out)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["llama", "phi3", "qwen3_moe", "qwen3_next", "qwen3_vl", "gemma3"])
def test_each_cache_gets_its_own_scales(kind, layout, vllm, family, out):
    mx.quantize_checkpoint(family(kind), out, "nvfp4", layout, kv_cache="fp8", server="vllm", **CALIBRATED)
    stored = sorted(raw_tensors(out).items())
    keys, values = ([float(scale) for name, scale in stored if name.endswith(f".{role}_scale")] for role in "kv")
    served = vllm.serve(out)
    assert keys and served.cache_scales == [list(pair) for pair in zip(keys, values, strict=True)]
    assert EXACT < errors(served.logits, logits_of(mx.load(out, dtype=torch.float32))).median() < 0.06


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "granitemoe", "gemma3_text", "qwen3_next", "deepseek_v3"])
def test_a_smoothed_export_gives_the_same_logits(kind, vllm, family, out):
    mx.quantize_checkpoint(family(kind), out, "nvfp4", smooth=True, server="vllm", **CALIBRATED)
    before, after = raw_tensors(family(kind)), raw_tensors(out)
    assert any(not torch.equal(after[name], before[name]) for name in before if name.endswith("layernorm.weight"))
    assert_served_alike(vllm, out)


def test_so_does_one_with_quantized_activations(vllm, family, out):
    mx.quantize_checkpoint(family("qwen3_moe"), out, "nvfp4", activations="nvfp4", smooth=True, **CALIBRATED)
    assert_rounded_alike(vllm, out)


def with_drafter(kind, folder):
    """Saves a model with one layer of multi-token prediction, a copy of its last."""
    tiny_family(kind).save_pretrained(folder)
    stored = raw_tensors(folder)
    if kind == "qwen3_next":
        block = "mtp.layers.0"
        parts = {"mtp.fc.weight": torch.randn(128, 256)}
        parts |= {f"mtp.{norm}.weight": torch.randn(128) for norm in ("norm", "pre_fc_norm_hidden")}
        parts["mtp.pre_fc_norm_embedding.weight"] = torch.randn(128)
    else:
        block = "model.layers.2"
        parts = {f"{block}.eh_proj.weight": torch.randn(128, 256)}
        parts |= {f"{block}.{norm}.weight": torch.randn(128) for norm in ("enorm", "hnorm", "shared_head.norm")}
        parts[f"{block}.shared_head.head.weight"] = stored["lm_head.weight"].clone()
        parts[f"{block}.embed_tokens.weight"] = stored["model.embed_tokens.weight"].clone()
    last = {name: tensor for name, tensor in stored.items() if name.startswith("model.layers.1.")}
    parts |= {name.replace("model.layers.1", block): tensor.clone() for name, tensor in last.items()}
    edit_tensors(folder, lambda tensors: tensors.update(parts))
    edit_json(folder / "config.json", lambda config: config.update(num_nextn_predict_layers=1))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["deepseek_v3", "glm4_moe", "qwen3_next"])
def test_a_drafter_loads_dense_and_leaves_the_model_alone(kind, layout, vllm, tmp_path, out):
    with_drafter(kind, tmp_path / "in")
    mx.quantize_checkpoint(tmp_path / "in", out, "nvfp4", layout, server="vllm")
    assert_served_alike(vllm, out)
    edit_json(tmp_path / "in/config.json", lambda config: config.update(topk_method="noaux_tc"))
    original, drafter = (vllm.serve(folder, drafter=True) for folder in (tmp_path / "in", out))
    assert (original.refusal, drafter.refusal, drafter.packed_values) == (None, None, 0)
    assert drafter.dense_squares == original.dense_squares > 0
