"""Mistral's own folders: consolidated.safetensors and params.json."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F

import mxtensor as mx
from mxtensor._cli import main
from tests.checkpoint.makers import random_codes
from tests.checkpoint.support import logits, raw_tensors, safetensors, settings
from tests.support.numerics import is_packed

pytest.importorskip("transformers")

DENSE = {"dim": 64, "n_layers": 1, "n_heads": 4, "n_kv_heads": 2, "head_dim": 16, "hidden_dim": 96, "vocab_size": 128}
DENSE |= {"norm_eps": 1e-5, "rope_theta": 100.0}
SCALED = {
    "yarn": {"original_max_position_embeddings": 8, "factor": 16, "apply_scale": False, "beta": 32, "alpha": 1},
    "llama_4_scaling": {"original_max_position_embeddings": 8, "beta": 0.5},
    "max_position_embeddings": 128,
}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32}
ROUTED = {"num_experts": 2, "num_experts_per_tok": 2}
SHARED = {"num_shared_experts": 1, "expert_hidden_dim": 32, "first_k_dense_replace": 0, "routed_scale": 1.0}
SHARED |= {"num_expert_groups": 1, "num_expert_groups_per_tok": 1, "route_every_n": 1}
VISION = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"num_channels": 3, "image_size": 16, "patch_size": 4, "rope_theta": 10000.0, "adapter_bias": False}
VISION |= {"image_token_id": 10}
MERGING = {"mm_projector_id": "patch_merge", "spatial_merge_size": 2, "add_pre_mm_projector_layer_norm": True}
FAMILIES = {
    "MistralForCausalLM": DENSE,
    "Ministral3ForCausalLM": DENSE | SCALED,
    "MinistralForCausalLM": DENSE | {"sliding_window": [256]},
    "MixtralForCausalLM": DENSE | {"moe": ROUTED},
    "Mistral4ForCausalLM": DENSE | SCALED | LATENT | {"n_kv_heads": 4, "moe": ROUTED | SHARED},
    "Mistral3ForConditionalGeneration": DENSE | {"vision_encoder": VISION | MERGING},
    "LlavaForConditionalGeneration": DENSE | {"vision_encoder": VISION},
}


def mlp(prefix, width=96):
    return {f"{prefix}.w1": (width, 64), f"{prefix}.w2": (64, width), f"{prefix}.w3": (width, 64)}


def layer_shapes(params):
    shapes = {"attention_norm": (64,), "ffn_norm": (64,)}
    if "kv_lora_rank" in params:
        attention = {"wq_a": (32, 64), "q_a_norm": (32,), "wq_b": (128, 32), "wo": (64, 128)}
        attention |= {"wkv_a_with_mqa": (48, 64), "kv_a_norm": (32,), "wkv_b": (192, 32)}
        shapes |= {"gate": (2, 64)} | mlp("shared_experts", 32) | mlp("experts.0", 32) | mlp("experts.1", 32)
    else:
        keys = 16 * params.get("n_kv_heads", 4), 64
        attention = {"wq": (64, 64), "wk": keys, "wv": keys, "wo": (64, 64)}
        routed = {"feed_forward.gate": (2, 64)} | mlp("feed_forward.experts.0") | mlp("feed_forward.experts.1")
        shapes |= routed if "moe" in params else mlp("feed_forward")
    return {f"layers.0.{name}": s for name, s in (shapes | {f"attention.{n}": s for n, s in attention.items()}).items()}


def random_weights(params):
    torch.manual_seed(0)
    shapes = {"tok_embeddings": (128, 64), "output": (128, 64), "norm": (64,)} | layer_shapes(params)
    if vision := params.get("vision_encoder"):
        shapes |= {f"vision_encoder.transformer.{name}": shape for name, shape in layer_shapes({}).items()}
        shapes |= {"vision_encoder.ln_pre": (64,), "vision_encoder.patch_conv": (64, 3, 4, 4)}
        shapes |= {"vision_language_adapter.w_in": (64, 64), "vision_language_adapter.w_out": (64, 64)}
        if "spatial_merge_size" in vision:
            shapes |= {"patch_merger.merging_layer": (64, 256), "pre_mm_projector_norm": (64,)}
    return {f"{name}.weight": torch.randn(shape) / 6 + (len(shape) == 1) for name, shape in shapes.items()}


def write(folder, tensors, params):
    folder.mkdir()
    safetensors.save_file(tensors, folder / "consolidated.safetensors")
    (folder / "params.json").write_text(json.dumps(params))
    return folder


def mistrals_logits(weights, tokens):
    """The dense model as Mistral defines it, where a head's neighbouring values are rotated as complex numbers."""

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T

    def norm(x, name):
        return F.rms_norm(x, (64,), weights[f"{name}.weight"], 1e-5)

    def heads(x, name):
        return linear(x, f"layers.0.attention.{name}").unflatten(-1, (-1, 16)).transpose(0, 1)

    def rotated(x):
        angles = torch.arange(len(tokens))[:, None] * 100.0 ** -(torch.arange(8) / 8)
        return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (8, 2))) * (1j * angles).exp()).flatten(-2)

    x = weights["tok_embeddings.weight"][tokens]
    h = norm(x, "layers.0.attention_norm")
    operands = rotated(heads(h, "wq")), rotated(heads(h, "wk")), heads(h, "wv")
    mixed = F.scaled_dot_product_attention(*operands, is_causal=True, enable_gqa=True)
    x = x + linear(mixed.transpose(0, 1).flatten(1), "layers.0.attention.wo")
    h = norm(x, "layers.0.ffn_norm")
    gated = F.silu(linear(h, "layers.0.feed_forward.w1")) * linear(h, "layers.0.feed_forward.w3")
    return linear(norm(x + linear(gated, "layers.0.feed_forward.w2"), "norm"), "output")


@pytest.mark.parametrize(("format", "key"), [("nvfp4", "quantization_config"), ("mxfp4", "quantization")])
def test_packed_files_compute_what_mistral_defines(format, key, tmp_path):
    weights = random_weights(DENSE)
    tensors = dict(weights)
    for name in [name for name in weights if name.startswith("layers") and weights[name].dim() == 2]:
        codes = random_codes(format, *tensors.pop(name).shape)
        weights[name] = codes.values
        tensors |= {f"{name}_packed": codes.data, f"{name}_scale": codes.scale}
        tensors |= {f"{name}_global_scale": torch.ones(1)} if format == "nvfp4" else {}
    arguments = {"type": "float", "num_bits": 4, "group_size": 16 if format == "nvfp4" else 32}
    groups = {"all": {"targets": ["Linear"], "weights": arguments}}
    described = {key: {"quant_method": "compressed-tensors", "config_groups": groups}}
    model = mx.load(write(tmp_path / "in", tensors, DENSE | described))
    assert model.model.layers[0].self_attn.k_proj.weight.format.name == format
    torch.testing.assert_close(logits(model)[0], mistrals_logits(weights, torch.arange(64)), atol=1e-3, rtol=1e-3)
    groups["down"] = {"targets": ["re:.*down_proj"], "weights": arguments, "input_activations": arguments}
    layers = mx.load(write(tmp_path / "targeted", tensors, DENSE | described)).model.layers[0].mlp
    assert (layers.up_proj.weight.activations, layers.down_proj.weight.activations.name) == (None, format)


def test_fp8_scales_follow_their_rows(tmp_path):
    weights = random_weights(DENSE)
    name = "layers.0.attention.wk"
    codes = weights[f"{name}.weight"].to(torch.float8_e4m3fn)
    scale = torch.rand(32, 1) + 0.5
    tensors = weights | {f"{name}.weight": codes, f"{name}.qscale_weight": scale, f"{name}.qscale_act": torch.ones(())}
    folder = write(tmp_path / "in", tensors, DENSE | {"quantization": {"qformat_weight": "fp8_e4m3"}})
    wanted = mistrals_logits(weights | {f"{name}.weight": codes.float() * scale}, torch.arange(64))
    torch.testing.assert_close(logits(mx.load(folder))[0], wanted, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if "Mistral4" in name else pytest.mark.slow) for name in FAMILIES]
)
def test_a_quantized_copy_stays_in_mistrals_form(family, tmp_path, out):
    params = FAMILIES[family]
    source = write(tmp_path / "in", random_weights(params), params)
    notes = mx.quantize_checkpoint(source, out, "nvfp4", shard_size=40_000).notes
    assert any("cannot load Mixtral" in note for note in notes) == family.startswith("Mixtral")
    assert {path.name.partition("-")[0].partition(".")[0] for path in out.iterdir()} <= {
        "consolidated",
        "params",
        "README",
    }
    written = json.loads((out / "params.json").read_text())
    ignored = written.pop("quantization_config")["ignore"]
    assert written == params
    assert ("language_model.lm_head" if "vision_encoder" in params else "lm_head") in ignored
    model = mx.load(out)
    assert type(model).__name__ == family
    packed = [name for name, weight in model.named_parameters() if is_packed(weight)]
    assert packed and not any(
        "vision" in name or "projector" in name or name.endswith("gate.weight") for name in packed
    )
    dense = logits(mx.load(source))
    assert 0 < (logits(model) - dense).norm() / dense.norm() < 0.4


def test_queries_and_keys_that_vllm_would_misread_stay_dense_unless_asked_for(tmp_path, out):
    source = write(tmp_path / "in", random_weights(DENSE), DENSE)
    report = mx.quantize_checkpoint(source, out, "mxfp4")
    assert [name for name, reason in report.skipped.items() if "vLLM" in reason] == [
        f"layers.0.attention.w{kind}.weight" for kind in "kqv"
    ]
    assert (
        "model.layers.0.self_attn.v_proj"
        in json.loads((out / "params.json").read_text())["quantization_config"]["ignore"]
    )
    with pytest.raises(ValueError, match=r"vLLM will misread layers\.0\.attention\.wk"):
        mx.quantize_checkpoint(source, out, "mxfp4", include="layers.*", server="vllm", overwrite=True)
    notes = mx.quantize_checkpoint(source, out, "mxfp4", include="layers.*", overwrite=True).notes
    assert any("vLLM will misread" in note for note in notes)
    assert "layers.0.attention.wq.weight_packed" in raw_tensors(out)


@pytest.mark.slow
def test_calibration_gives_a_transformers_folder_in_the_place_of_an_older_copy(tmp_path, out):
    source = write(tmp_path / "in", random_weights(DENSE), DENSE)
    mx.quantize_checkpoint(source, out, "nvfp4")
    batches = [torch.arange(64)[None]]
    mx.quantize_checkpoint(source, out, "nvfp4", activations="nvfp4", calibration=batches, overwrite=True)
    assert settings(out)["quant_method"] == "compressed-tensors" and not list(out.glob("consolidated*"))
    assert mx.load(out).model.layers[0].self_attn.q_proj.weight._input_scale is not None


def test_the_command_generates_from_mistrals_files(llama, tmp_path):
    source = write(tmp_path / "in", random_weights(DENSE), DENSE)
    for path in llama.glob("tokenizer*"):
        shutil.copy(path, source)
    assert main(["generate", str(source), "--prompt", "hi", "--max-new-tokens", "2"]) == 0


def test_the_vision_towers_rows_are_reordered_by_its_own_heads(tmp_path):
    params = FAMILIES["Mistral3ForConditionalGeneration"]
    weights = random_weights(params)
    tower = mx.load(write(tmp_path / "in", weights, params)).model.vision_tower
    stored = weights["vision_encoder.transformer.layers.0.attention.wk.weight"]
    halves = [stored[:32:2], stored[1:32:2], stored[32::2], stored[33::2]]
    assert torch.equal(tower.transformer.layers[0].attention.k_proj.weight, torch.cat(halves))


def test_a_model_that_transformers_lacks_loads_under_mistrals_names(tmp_path):
    weight = torch.randn(8, 64)
    source = write(tmp_path / "in", {"output.weight": weight}, DENSE | {"dsa": {"topk": 2}})
    with pytest.raises(ValueError, match=r"this dsa.*model=model"):
        mx.load(source)
    model = torch.nn.ModuleDict({"output": torch.nn.Linear(64, 8, bias=False)})
    assert torch.equal(mx.load(source, model=model)["output"].weight, weight)


def test_consolidated_files_are_fetched_only_if_there_are_no_others(tmp_path, monkeypatch):
    remote = write(tmp_path / "remote", random_weights(DENSE), DENSE)
    hub = pytest.importorskip("huggingface_hub")

    def download(name, revision, **patterns):
        (tmp_path / "cache").mkdir(exist_ok=True)
        for file in hub.utils.filter_repo_objects([path.name for path in remote.iterdir()], **patterns):
            shutil.copy(remote / file, tmp_path / "cache")
        return str(tmp_path / "cache")

    monkeypatch.setattr(hub, "snapshot_download", download)
    mx.load("someone/tiny").save_pretrained(remote)
    shutil.rmtree(tmp_path / "cache")
    mx.load("someone/tiny")
    assert not list((tmp_path / "cache").glob("consolidated*"))
