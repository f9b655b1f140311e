"""Tiny models of the families that are served most, with weights among which a mix-up shows."""

import pytest
import torch

from tests.support.architectures import VOCABULARY

BASE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
HEADS = BASE | {"head_dim": 64}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
SHARED_EXPERT = {"shared_expert_intermediate_size": 128}
ROUTED_EXPERTS = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 128,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 32,
}
DEEPSEEK = BASE | LATENT | ROUTED_EXPERTS
INDEXER = {"index_n_heads": 4, "index_head_dim": 128, "index_topk": 128}
QWEN_VISION = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 128}
VISION = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 28, "patch_size": 14}
LLAMA4 = HEADS | {"num_local_experts": 4, "intermediate_size_mlp": 256, "no_rope_layers": [1, 0]}
LLAMA4_VISION = VISION | {"intermediate_size": 256, "vision_output_dim": 64}
LLAMA4_VISION |= {"projector_input_dim": 64, "projector_output_dim": 64}


def rotary(*sections, **others):
    settings = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections), "mrope_interleaved": True}
    return {"rope_parameters": settings | others}


def seeing(text, vision, **others):
    return {"text_config": text, "vision_config": vision, "tie_word_embeddings": text["tie_word_embeddings"], **others}


QWEN3_5 = HEADS | DELTA_NET | rotary(4, 2, 2, partial_rotary_factor=0.25)
QWEN3_VL = HEADS | rotary(12, 10, 10)
DEEPSTACK = QWEN_VISION | {"deepstack_visual_indexes": [0]}
FAMILIES = {
    "llama": BASE,
    "phi3": BASE,
    "mixtral": BASE | LOCAL_EXPERTS,
    "granitemoe": BASE | LOCAL_EXPERTS,
    "qwen3_moe": HEADS | QWEN_EXPERTS,
    "qwen3_next": HEADS | QWEN_EXPERTS | SHARED_EXPERT | DELTA_NET,
    "qwen3_5": seeing(QWEN3_5, QWEN_VISION),
    "qwen3_5_moe": seeing(QWEN3_5 | QWEN_EXPERTS | SHARED_EXPERT, QWEN_VISION),
    "qwen3_vl": seeing(QWEN3_VL, DEEPSTACK),
    "qwen3_vl_moe": seeing(QWEN3_VL | QWEN_EXPERTS, DEEPSTACK),
    "gemma3_text": HEADS | {"tie_word_embeddings": True},
    "gemma3": seeing(HEADS | {"tie_word_embeddings": True}, VISION, mm_tokens_per_image=4),
    "deepseek_v3": DEEPSEEK,
    "deepseek_v32": DEEPSEEK | INDEXER,
    "glm4": HEADS,
    "glm4_moe": HEADS | ROUTED_EXPERTS,
    "glm4_moe_lite": BASE | LATENT | ROUTED_EXPERTS,
    "glm_moe_dsa": DEEPSEEK | INDEXER,
    "llama4_text": LLAMA4,
    "llama4": seeing(LLAMA4, LLAMA4_VISION),
    "gpt_oss": HEADS | LOCAL_EXPERTS | {"intermediate_size": 128, "sliding_window": 8},
}


def tiny_family(kind, **changes):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(kind, **FAMILIES[kind] | changes)
    sees = "vision_config" in FAMILIES[kind]
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    return varied(auto.from_config(config, dtype=torch.float32).eval())


@torch.no_grad()
def varied(model):
    """Gives each matrix and each expert a range of its own, in which it matters to the logits."""
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.dim() in (2, 3) and "bias" not in name:
            parameter.normal_(std=0.06)
            parameter *= torch.rand(*parameter.shape[:-2], 1, 1) + 0.5
        else:
            parameter += 0.02 * torch.randn_like(parameter)
    return model
