"""How tokens are routed to experts, where transformers has that in its code and servers read it from config.json."""

from collections.abc import Iterator, Mapping
from typing import Any

BIASED_SIGMOID = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
# By model type. Published configurations have these, but one that transformers made afresh does not.
ROUTING: dict[str, dict[str, Any]] = {
    "deepseek_v3": BIASED_SIGMOID,
    "deepseek_v32": BIASED_SIGMOID,
    "glm_moe_dsa": BIASED_SIGMOID,
    "glm4_moe_lite": {"scoring_func": "sigmoid"},
    "minimax_m2": {"scoring_func": "sigmoid"},
    "qwen3_vl_moe_text": {"norm_topk_prob": True},
}


def with_routing(config: Mapping[str, Any]) -> dict[str, Any]:
    """The configuration, with the settings that it leaves out."""
    missing = {key: value for key, value in ROUTING.get(str(config.get("model_type")), {}).items() if key not in config}
    text = config.get("text_config")
    return {**config, **missing, **({"text_config": with_routing(text)} if isinstance(text, dict) else {})}


def differences(config: Mapping[str, Any], label: str) -> Iterator[str]:
    for key, value in ROUTING.get(str(config.get("model_type")), {}).items():
        if config.get(key, value) != value:
            yield f"{label} follows {key}={config[key]!r} in config.json, but transformers computes as with {value!r}"
    if isinstance(text := config.get("text_config"), dict):
        yield from differences(text, label)
