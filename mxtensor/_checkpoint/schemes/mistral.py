"""Mistral's own folders: `consolidated*.safetensors` in any layout, under names of its own, and params.json."""

import re
from collections.abc import Mapping
from typing import Any

from mxtensor._model.hosts.transformers import UnknownModel

# Each rule renames the start of a name, and the first that fits wins. vLLM and transformers agree on the results.
LAYER_NAMES = {
    "attention.wq": "self_attn.q_proj",
    "attention.wk": "self_attn.k_proj",
    "attention.wv": "self_attn.v_proj",
    "attention.wo": "self_attn.o_proj",
    "attention.wq_a": "self_attn.q_a_proj",
    "attention.wq_b": "self_attn.q_b_proj",
    "attention.q_a_norm": "self_attn.q_a_layernorm",
    "attention.wkv_a_with_mqa": "self_attn.kv_a_proj_with_mqa",
    "attention.wkv_b": "self_attn.kv_b_proj",
    "attention.kv_a_norm": "self_attn.kv_a_layernorm",
    "attention": "self_attn",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "feed_forward.gate": "block_sparse_moe.gate",
    "feed_forward.experts": "block_sparse_moe.experts",
    "feed_forward": "mlp",
    "gate": "mlp.gate",
    "experts": "mlp.experts",
    "shared_experts": "mlp.shared_experts",
}
OUTER_NAMES = {"tok_embeddings": "model.embed_tokens", "norm": "model.norm", "output": "lm_head"}
MLP_NAMES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
VISION_NAMES = {
    "vision_encoder": "model.vision_tower",
    "vision_language_adapter.w_in": "model.multi_modal_projector.linear_1",
    "vision_language_adapter.w_out": "model.multi_modal_projector.linear_2",
    "patch_merger": "model.multi_modal_projector.patch_merger",
    "pre_mm_projector_norm": "model.multi_modal_projector.norm",
}
LAYER = re.compile(r"layers\.(\d+)\.(.*)", re.DOTALL)
CACHE_SCALE = re.compile(r"\.([qkv])_fake_quantizer\.qscale_act$")

SIZES = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "hidden_dim": "intermediate_size",
    "vocab_size": "vocab_size",
}
LATENT_SIZES = ("q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim")
EXPERT_SIZES = {
    "num_experts": "n_routed_experts",
    "num_experts_per_tok": "num_experts_per_tok",
    "num_shared_experts": "n_shared_experts",
    "expert_hidden_dim": "moe_intermediate_size",
    "first_k_dense_replace": "first_k_dense_replace",
    "routed_scale": "routed_scaling_factor",
    "num_expert_groups": "n_group",
    "num_expert_groups_per_tok": "topk_group",
}
VISION_SIZES = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_channels", "image_size", "patch_size"),
)
# Settings of models that compute in ways which the classes below do not.
UNTRANSLATED = ("dsa", "multimodal", "ada_rms_norm_t_cond", "use_scaled_rope", "nope", "kv_sharing", "lora")


def take_settings(params: dict[str, Any]) -> dict[str, Any]:
    """Removes from params.json what describes the quantization, and gives it as a `quantization_config`."""
    found = [params.pop(key, None) for key in ("quantization", "quantization_config")]
    settings: Any = next(filter(None, found), {})
    if not isinstance(settings, dict):
        raise ValueError(f"the quantization in params.json must be a JSON object, not {settings!r}")
    if "qformat_weight" not in settings:
        return settings
    is_dynamic = settings.get("qscheme_act") in ("NO_SCALES", "BLOCK")
    tile = [settings.get("block_size_out"), settings.get("block_size_in")]
    return {
        "quant_method": "fp8" if settings["qformat_weight"] == "fp8_e4m3" else settings["qformat_weight"],
        "activation_scheme": "dynamic" if is_dynamic else "static",
        "weight_block_size": tile if settings.get("qscheme_weight") == "BLOCK" else None,
    }


def _renamed(name: str, rules: Mapping[str, str]) -> str:
    return next((new + name.removeprefix(old) for old, new in rules.items() if f"{name}.".startswith(f"{old}.")), name)


def _with_mlp_names(name: str) -> str:
    return ".".join(MLP_NAMES.get(part, part) for part in name.split("."))


def _text_name(name: str) -> str:
    if (layer := LAYER.fullmatch(name)) is None:
        return _renamed(name, OUTER_NAMES)
    inner = _renamed(layer[2], LAYER_NAMES)
    return f"model.layers.{layer[1]}.{_with_mlp_names(inner) if inner.startswith('mlp.') else inner}"


def served_name(name: str, params: Mapping[str, Any]) -> str:
    """vLLM's name for a tensor or a module, which is the one that the settings of the quantization use."""
    renamed = _text_name(name)
    has_senses = params.get("vision_encoder") or params.get("multimodal")
    return f"language_model.{renamed}" if has_senses and renamed != name else renamed


def transformers_name(name: str, params: Mapping[str, Any]) -> str:
    if not params.get("vision_encoder"):
        return _text_name(name)
    if (renamed := _renamed(name, VISION_NAMES)) != name:
        return re.sub(r"\.w([qkvo])\.", r".\1_proj.", _with_mlp_names(renamed))
    return _renamed(_text_name(name), {"model": "model.language_model"})


def transformers_config(params: Mapping[str, Any]) -> dict[str, Any]:
    """The config.json of the same model."""
    unknown = [key for key in UNTRANSLATED if params.get(key)]
    unknown += [] if params.get("model_type", "transformer") == "transformer" else ["model_type"]
    if unknown:
        raise UnknownModel(f"mxtensor knows no transformers class for a params.json with this {unknown[0]}")
    text = _text_config(params)
    return _with_vision(text, params["vision_encoder"]) if params.get("vision_encoder") else text


def _text_config(params: Mapping[str, Any]) -> dict[str, Any]:
    sizes = {"n_kv_heads": params["n_heads"], **params}
    config = {new: sizes[old] for old, new in SIZES.items()} | {
        "rms_norm_eps": params.get("norm_eps", 1e-5),
        "hidden_act": params.get("activation", "silu"),
        "tie_word_embeddings": params.get("tied_embeddings", False),
        "max_position_embeddings": params.get("max_position_embeddings") or params.get("max_seq_len") or 128_000,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": None,
    }
    if params.get("qk_nope_head_dim"):
        return config | _latent_config(params)
    config["head_dim"] = params.get("head_dim") or params["dim"] // params["n_heads"]
    window = params.get("sliding_window")
    is_scaled = params.get("yarn") or params.get("llama_4_scaling")
    if sum(map(bool, (is_scaled, params.get("moe"), isinstance(window, list)))) > 1:
        raise UnknownModel("no transformers class has this params.json's mix of experts, windows and rotary scaling")
    config |= {"sliding_window": window, "rope_parameters": _rope(params, bool(is_scaled))}
    if isinstance(window, list):
        kinds = ["sliding_attention" if size else "full_attention" for size in window]
        layers = kinds * (params["n_layers"] // len(kinds))
        return (
            config | _class("Ministral") | {"layer_types": layers, "sliding_window": next(filter(None, window), None)}
        )
    if moe := params.get("moe"):
        routing = {"num_local_experts": moe["num_experts"], "num_experts_per_tok": moe["num_experts_per_tok"]}
        return config | _class("Mixtral") | routing
    return config | _class("Ministral3" if is_scaled else "Mistral")


def _class(family: str) -> dict[str, Any]:
    return {"model_type": family.lower(), "architectures": [f"{family}ForCausalLM"]}


def _latent_config(params: Mapping[str, Any]) -> dict[str, Any]:
    moe = params.get("moe") or {"first_k_dense_replace": params["n_layers"]}
    if moe.get("route_every_n", 1) != 1 or moe.get("use_load_balancing_bias"):
        raise UnknownModel("transformers' Mistral4 cannot route as the moe in this params.json does")
    rope = _rope(params, is_scaled=True)
    if params.get("yarn") and "attention_factor" not in rope:  # Latent attention scales all of a head, as DeepSeek's.
        rope |= {"mscale": 1.0, "mscale_all_dim": 1.0}
    sizes = {key: params.get(key) for key in LATENT_SIZES}
    sizes |= {new: moe[old] for old, new in EXPERT_SIZES.items() if old in moe}
    return _class("Mistral4") | sizes | {"rope_parameters": rope}


def _rope(params: Mapping[str, Any], is_scaled: bool) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": float(params.get("rope_theta") or 10_000)}
    if not is_scaled:
        return rope
    yarn = params.get("yarn") or {}
    queries = params.get("llama_4_scaling") or {}
    start = "original_max_position_embeddings"
    starts = {each[start] for each in (yarn, queries) if each} or {1}
    if len(starts) > 1:
        raise UnknownModel(f"transformers has one {start} for both yarn and llama_4_scaling, unlike this params.json")
    rope |= {start: starts.pop(), "llama_4_scaling_beta": queries.get("beta", 0.0)}
    if yarn:
        rope |= {"rope_type": "yarn", "factor": float(yarn["factor"])}
        rope |= {"beta_fast": float(yarn.get("beta", 32)), "beta_slow": float(yarn.get("alpha", 1))}
    return rope if yarn.get("apply_scale", True) else rope | {"attention_factor": 1.0}


def _with_vision(text: dict[str, Any], vision: Mapping[str, Any]) -> dict[str, Any]:
    encoder = {key: vision[key] for key in VISION_SIZES if key in vision} | {
        "model_type": "pixtral",
        "hidden_act": "silu",
        "rope_parameters": _rope(vision, is_scaled=False),
    }
    config = {key: text[key] for key in ("tie_word_embeddings", "bos_token_id", "eos_token_id")} | {
        "text_config": text,
        "vision_config": encoder,
        "image_token_index": vision.get("image_token_id", 10),
        "multimodal_projector_bias": vision.get("adapter_bias", True),
        "vision_feature_layer": -1,
    }
    if vision.get("mm_projector_id") == "patch_merge":
        config |= {"model_type": "mistral3", "spatial_merge_size": vision["spatial_merge_size"]}
        return config | {"architectures": ["Mistral3ForConditionalGeneration"]}
    config |= {"model_type": "llava", "vision_feature_select_strategy": "full"}
    return config | {"architectures": ["LlavaForConditionalGeneration"]}
