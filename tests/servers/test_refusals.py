"""What we say that vLLM cannot serve, it does refuse or misread."""

import pytest
import torch

import mxtensor as mx
from tests.servers.oracle import errors, logits_of

pytestmark = pytest.mark.slow

MODELOPT = {"to": "modelopt"}
UNSERVABLE = {
    "gpt-oss in nvfp4": ("gpt_oss", "nvfp4", {}, "only in the gpt-oss layout"),
    "gpt-oss split": ("gpt_oss", "mxfp4", {"to": "compressed-tensors"}, "only in the gpt-oss layout"),
    "gpt-oss in part": ("gpt_oss", "mxfp4", {"to": "gpt-oss", "exclude": "*.1.*"}, "all of the experts"),
    "embedding": ("llama", "nvfp4", {"include": ["*_proj", "*embed_tokens"]}, "packed embedding"),
    "tied head": ("gemma3_text", "nvfp4", {"head": "nvfp4"}, "tied"),
    "dense head": ("qwen3_next", "nvfp4", {"head": "nvfp4"}, "output head dense"),
    "tiled head": ("llama", "nvfp4", {"head": "fp8_block"} | MODELOPT, "head in fp8_block"),
    "router": ("qwen3_next", "nvfp4", {"include": ["*_proj*", "*.shared_expert_gate"]}, "routers"),
    "tower": ("llama4", "nvfp4", {"include": ["*_proj", "*vision_model.model*"]}, "towers"),
    "indexer": ("deepseek_v32", "nvfp4", {"include": ["*.o_proj", "*.indexer.*"]}, "indexer"),
    "half of a set": ("llama", "nvfp4", {"exclude": "*.k_proj"}, "not packed alike"),
    "half of an expert": ("qwen3_moe", "nvfp4", {"exclude": "*.down_proj"}, "experts in"),
    "conv1d in modelopt": ("gpt2", "nvfp4", MODELOPT, "Conv1D"),
    "square conv1d": ("gpt2", "mxfp8", {"include": "*.attn.c_proj"}, "Conv1D"),
    "bloom": ("bloom", "nvfp4", {}, "query_key_value"),
    "zaya": ("zaya", "nvfp4", {}, "experts"),
    "other activations": ("llama", "nvfp4", {"activations": "mxfp8"}, "mxfp8 activations"),
    "weight-only tiles": ("glm4", "fp8_block", {}, "dense activations"),
    "part of a tile": ("llama", "fp8_block", {"activations": "fp8_block"}, "no multiple of 128"),
    "weight-only fp8 experts": ("qwen3_moe", "fp8", {}, "FP8 experts"),
    "fp8 experts in modelopt": ("qwen3_moe", "fp8", {"activations": "fp8"} | MODELOPT, "FP8 experts"),
}


@pytest.mark.parametrize("case", UNSERVABLE)
def test_what_vllm_cannot_serve_is_refused_for_it_and_otherwise_flagged(case, vllm, family, out):
    kind, format, options, words = UNSERVABLE[case]
    with pytest.raises(ValueError, match=f"vllm could not serve.*{words}"):
        mx.quantize_checkpoint(family(kind), out, format, server="vllm", **{"to": "compressed-tensors"} | options)
    assert not out.exists()
    report = mx.quantize_checkpoint(family(kind), out, format, **options)
    assert report.command is None and any(words in note for note in report.notes)
    served = vllm.serve(out)
    assert served.refusal or errors(served.logits, logits_of(mx.load(out, dtype=torch.float32))).median() > 0.5
