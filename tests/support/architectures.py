"""Any transformers architecture, made tiny by shrinking its default configuration, with inputs for it."""

import inspect
import re
from pathlib import Path

import pytest
import torch

VOCABULARY = 160
TASKS = {
    "causal": "AutoModelForCausalLM",
    "masked": "AutoModelForMaskedLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "image": "AutoModelForImageClassification",
    "audio": "AutoModelForAudioClassification",
    "ctc": "AutoModelForCTC",
    "speech": "AutoModelForSpeechSeq2Seq",
    "vision-language": "AutoModelForImageTextToText",
}
# The first pattern to match a setting's name gives its largest value.
CEILINGS = (
    (r"feat_extract_layers|feature_layer|_layer$|_indexes$", None),
    (r"vocab", VOCABULARY),
    (r"^n_groups?$|topk_group|first_k_dense|dense_layers|shared_experts?$|mamba_n_?groups", 1),
    (r"per_tok|experts_per|moe_top_?k|moe_k$|top_k|selected_experts", 2),
    (r"experts$", 4),
    (r"mamba_(n|num)_heads", 4),
    (r"heads?$(?<!d_head)(?<!dim_head)", 2),
    (r"state_size|d_state", 16),
    (r"head_(dim|size)|d_head|d_kv|kv_channels|dim_head|rotary_dim", 32),
    (r"(^|_)(layers?|depths?|blocks)$", 2),
    (r"mamba_d_ssm", 128),
    (r"intermediate|ffn|d_ff|d_inner|n_inner|^dff$|mlp_dim|feed_?forward", 96),
    (r"(hidden|embed(ding)?|emb|proj(ection)?|output|pooler|input)_(size|dim)|d_model|n_embd|^dim$|width$|_rank$", 64),
    (r"conv_dim|tdnn_dim|d_embed", 64),
    (r"^(mamba_)?chunk_size$", 16),
    (r"max_(position_embeddings|seq_len)|n_positions", 512),
)
# What some default configurations leave unset, although their models need it.
UNSET = {
    "head_dim": 32,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
}
DERIVED = ("out_features", "out_indices", "stage_names", "per_layer_config")
LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")
TOKEN = re.compile(r"token_(id|index|ids)$|_index$")


def listed():
    """The task and model type of each architecture that has linear layers, and still runs once it is shrunk."""
    text = Path(__file__).with_suffix(".txt").read_text()
    return [(task, kind) for task, kinds in re.findall(r"(\S+):\n((?: .*\n)+)", text) for kind in kinds.split()]


def shrunk(settings):
    """The settings of a configuration, and of those inside it."""
    small = {name: _shrunk_value(str(name), value) for name, value in settings.items() if name not in DERIVED}
    small |= _fewer_layers(settings, small)
    if "depths" in small and isinstance(small.get("embed_dim"), int):  # Its width doubles at each stage.
        small["embed_dim"] = 16
    if re.match(r"(qwen2.*(vl|omni)|glm(4v|_ocr)|paddleocr).*_text", small.get("model_type", "")):
        half = int(16 * small["rope_parameters"].get("partial_rotary_factor", 1))
        small["rope_parameters"]["mrope_section"] = [half // 2, half // 4, half // 4]
    return small


def _fewer_layers(settings, small):
    """One layer of each kind stays, so that a hybrid remains one."""
    count = next((name for name in LAYER_COUNTS if isinstance(settings.get(name), int)), None)
    by_layer = {
        name: value
        for name, value in settings.items()
        if name in small and isinstance(value, (list, tuple)) and count and len(value) == settings[count] > 4
    }
    if not by_layer:
        return {}
    kinds = [str(kind) for kind in zip(*by_layer.values(), strict=True)]
    kept = sorted({0, 1, *(kinds.index(kind) for kind in kinds)})[:4]
    return {name: [small[name][layer] for layer in kept] for name in by_layer} | {count: len(kept)}


def _shrunk_value(name, value):
    if isinstance(value, dict):
        return shrunk(value)
    if name == "mrope_section" and value:
        return [4, 6, 6]
    if isinstance(value, (list, tuple)):
        return [_shrunk_value(name, each) for each in value]
    if type(value) is not int:
        return UNSET.get(name) if value is None else value
    if TOKEN.search(name):
        return value if value < VOCABULARY else 100 + value % 59
    return min(value, next((ceiling for pattern, ceiling in CEILINGS if re.search(pattern, name)), None) or value)


def tiny_config(kind):
    transformers = pytest.importorskip("transformers")
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {kind}")
    default = transformers.AutoConfig.for_model(kind)
    return type(default).from_dict(shrunk(default.to_dict()))


def tiny(task, kind):
    config = tiny_config(kind)
    return getattr(pytest.importorskip("transformers"), TASKS[task]).from_config(config, dtype=torch.float32).eval()


def inputs_for(model):
    config = model.config
    accepted = inspect.signature(model.forward).parameters
    tokens = torch.arange(5, 21).reshape(2, 8)
    inputs = {"decoder_input_ids": tokens} if "decoder_input_ids" in accepted else {}
    inputs |= {"use_cache": False} if "use_cache" in accepted else {}
    main = model.main_input_name
    if main == "pixel_values" and "input_ids" not in accepted:
        size = getattr(getattr(config, "vision_config", config), "image_size", 224)
        size = (size, size) if isinstance(size, int) else size
        return inputs | {main: torch.randn(1, getattr(config, "num_channels", 3), *size[-2:])}
    if main == "input_values" and hasattr(config, "num_mel_bins"):
        return inputs | {main: torch.randn(2, config.max_length, config.num_mel_bins)}
    if main == "input_values":
        return inputs | {main: torch.randn(2, 4000)}
    if main == "input_features" and hasattr(config, "num_mel_bins"):
        return inputs | {main: torch.randn(2, config.num_mel_bins, 2 * config.max_source_positions)}
    if main == "input_features":
        width = getattr(config, "feature_projection_input_dim", getattr(config, "input_feat_per_channel", 80))
        return inputs | {main: torch.randn(2, 40, width)}
    if main == "pixel_values":
        size = getattr(config, "vision_config", getattr(config, "encoder", config)).image_size
        inputs[main] = torch.randn(2, 3, size, size)
    return inputs | {"input_ids": tokens}
