"""Tiny decoders of many families, and ways to see what ran."""

import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import mxtensor as mx
from mxtensor._backends.cpu import core

needs_core = pytest.mark.skipif(isinstance(core.find(), str), reason="needs the C++ core")

SIZES = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 96,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_experts": 4,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def dense_decoder(kind, dtype=torch.float32, **changes):
    """With no norm or bias left at a value that would hide its omission."""
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(kind, **SIZES | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1 or name.endswith("bias"):
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def decoder(kind, format="mxfp4", dtype=torch.float32, **changes):
    model = dense_decoder(kind, dtype, **changes)
    mx.convert(model, format)
    return model


def unfused():
    """A hook on every module makes each run its own code."""
    return torch.nn.modules.module.register_module_forward_hook(lambda *arguments: None)


@contextmanager
def operator_counts():
    """The profiler is the one observer that leaves a model fused."""
    counts = Counter()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield counts
    names = (event.name for event in profile.events())
    counts.update(name.removeprefix("mxtensor::") for name in names if name.startswith("mxtensor::"))


@contextmanager
def our_python_calls():
    """The functions of the package that were entered."""
    package, calls = str(Path(mx.__file__).parent), []

    def note(frame, event, argument):
        if event == "call" and frame.f_code.co_filename.startswith(package):
            calls.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        yield calls
    finally:
        sys.setprofile(None)
