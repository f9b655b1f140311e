"""Tiny transformers models with random weights."""

import copy

import pytest
import torch

from tests.support.numerics import is_packed

_DECODER = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 128,
    "initializer_range": 0.1,
}
_ENCODER = {name: size for name, size in _DECODER.items() if name not in ("num_key_value_heads", "head_dim")}
_ROUTED = {**_DECODER, "num_experts_per_tok": 2}
MODELS = {
    "llama": ("AutoModelForCausalLM", {**_DECODER, "tie_word_embeddings": True}),
    "gpt2": (
        "AutoModelForCausalLM",
        {"n_embd": 64, "n_layer": 2, "n_head": 4, "vocab_size": 128, "initializer_range": 0.1},
    ),
    "bert": ("AutoModelForMaskedLM", _ENCODER),
    "vit": ("AutoModelForImageClassification", {**_ENCODER, "image_size": 16, "patch_size": 8, "num_labels": 10}),
    "qwen3_moe": ("AutoModelForCausalLM", {**_ROUTED, "num_experts": 4, "moe_intermediate_size": 48}),
    "mixtral": ("AutoModelForCausalLM", {**_ROUTED, "num_local_experts": 4}),
    "gpt_oss": ("AutoModelForCausalLM", {**_ROUTED, "num_local_experts": 4}),
}


def tiny_model(kind, **options):
    transformers = pytest.importorskip("transformers")
    factory, sizes = MODELS[kind]
    return (
        getattr(transformers, factory).from_config(transformers.AutoConfig.for_model(kind, **sizes), **options).eval()
    )


def dense_twin(model):
    """A copy of a converted model whose packed weights are decoded."""
    decoded = {
        id(p): torch.nn.Parameter(p.dequantize().contiguous(), False) for p in model.parameters() if is_packed(p)
    }
    return copy.deepcopy(model, decoded)


def save_with_tokenizer(model, folder, chat_template=None):
    """A folder that the command line can load, with one token for each ASCII character."""
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    characters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(code): code for code in range(128)}, []))
    characters.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=characters, chat_template=chat_template)
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return str(folder)
