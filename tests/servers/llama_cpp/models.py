"""A tiny model of each architecture that we pass to llama.cpp, with the settings that it assumes of published ones."""

import pytest
import torch

from tests.checkpoint.support import edit_tensors
from tests.servers import families
from tests.servers.families import BASE, DEEPSEEK, FAMILIES, HEADS, LOCAL_EXPERTS, QWEN_EXPERTS, SHARED_EXPERT, seeing
from tests.support.architectures import VOCABULARY

TIED = {"tie_word_embeddings": True}
GEMMA = HEADS | TIED | {"query_pre_attn_scalar": 64}
GEMMA4 = HEADS | TIED | {"global_head_dim": 128, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA4 |= {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 64}
# With a choice of experts, 8-bit activations flip enough of this model's to hide any other error.
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 4, "moe_intermediate_size": 128}
LLAMA4 = families.LLAMA4 | {"num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0]}
NEMOTRON_H = {key: value for key, value in HEADS.items() if key != "num_hidden_layers"} | {
    "layers_block_type": ["mamba", "attention", "moe"],
    "mamba_num_heads": 8,
    "mamba_head_dim": 32,
    "n_groups": 1,
    "ssm_state_size": 16,
    "chunk_size": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "moe_shared_expert_intermediate_size": 128,
}
MODELS = FAMILIES | {
    **dict.fromkeys("apertus arcee exaone4 granite mistral nemotron olmo olmo2 olmo3 qwen2".split(), BASE),
    **dict.fromkeys("smollm3 stablelm starcoder2".split(), BASE),
    **dict.fromkeys("ernie4_5 hunyuan_v1_dense ministral3 qwen3 seed_oss".split(), HEADS),
    **dict.fromkeys("gemma gemma2 gemma3_text".split(), GEMMA),
    "cohere": BASE | TIED,
    "deepseek_v2": DEEPSEEK | {"n_shared_experts": 1, "topk_method": "greedy", "scoring_func": "softmax"},
    "gemma3": seeing(GEMMA, families.VISION, mm_tokens_per_image=4),
    "gemma4": seeing(GEMMA4 | GEMMA4_EXPERTS, families.VISION | {"num_key_value_heads": 2, "head_dim": 32}),
    "gemma4_text": GEMMA4,
    "granitemoeshared": BASE | LOCAL_EXPERTS | {"shared_intermediate_size": 128},
    "lfm2": BASE | TIED | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "llama4": seeing(LLAMA4, families.LLAMA4_VISION),
    "llama4_text": LLAMA4,
    "minimax_m2": HEADS | LOCAL_EXPERTS | {"rotary_dim": 64},
    "mistral3": seeing(HEADS | {"model_type": "mistral"}, families.VISION | {"head_dim": 32}),
    "nemotron_h": NEMOTRON_H,
    "olmoe": BASE | {"num_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 4},
    "qwen2_5_vl": seeing(BASE | families.rotary(4, 6, 6, mrope_interleaved=False), families.QWEN_VISION),
    "qwen2_moe": BASE | QWEN_EXPERTS | SHARED_EXPERT,
    "qwen3_5_text": families.QWEN3_5,
    "qwen3_5_moe_text": families.QWEN3_5 | QWEN_EXPERTS | SHARED_EXPERT,
    "qwen3_moe": FAMILIES["qwen3_moe"] | {"norm_topk_prob": True},
}


def saved(kind, folder, **changes):
    transformers = pytest.importorskip("transformers")
    tokenizers = pytest.importorskip("tokenizers")
    config = transformers.AutoConfig.for_model(kind, **MODELS[kind] | changes)
    sees = "vision_config" in MODELS[kind]
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    families.varied(auto.from_config(config, dtype=torch.float32)).save_pretrained(folder)
    words = tokenizers.models.WordLevel({str(token): token for token in range(VOCABULARY)}, "0")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words)).save_pretrained(folder)
    return folder


def add_draft_layer(folder, layer, matrices, norms):
    """Repeats a model's second layer under another name, with the parts that join a token to the hidden state."""

    def add(tensors):
        own = {name.partition("layers.1.")[2]: tensor for name, tensor in tensors.items() if "layers.1." in name}
        tensors |= {f"{layer}.{name}": tensor.clone() for name, tensor in own.items()}
        tensors |= {f"{name}.weight": torch.randn(128, 256) for name in matrices}
        tensors |= {f"{name}.weight": torch.ones(128) for name in norms}

    edit_tensors(folder, add)
