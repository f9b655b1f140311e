"""Checkpoints to start from, and ways to look at the results that do not go through mxtensor."""

import json

import pytest
import torch
from torch import nn

import mxtensor as mx
from tests.support import models
from tests.support.numerics import assert_equal, is_packed

safetensors = pytest.importorskip("safetensors.torch")

SIZES = {kind: sizes for kind, (_, sizes) in models.MODELS.items()}
MODELS = {
    "llama": SIZES["llama"],
    "gpt2": SIZES["gpt2"],
    "qwen3_moe": {**SIZES["qwen3_moe"], "num_experts": 12, "moe_intermediate_size": 32},  # Expert 10 must follow 9.
    "mixtral": {**SIZES["mixtral"], "num_local_experts": 3},
    "granitemoe": {**SIZES["mixtral"], "num_local_experts": 3},
    "gpt_oss": {**SIZES["gpt_oss"], "intermediate_size": 64},  # Square, so that no shape can hide a mistake.
}
TOKENS = torch.arange(128).view(2, 64)


def dense_model(kind, dtype=torch.bfloat16):
    """A tiny model whose layers have different ranges, so that a misplaced global scale shows."""
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **MODELS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "bias" in name:
                parameter.normal_(std=0.1)
            parameter *= torch.rand(*parameter.shape[:-2], *[1] * min(parameter.dim(), 2)) + 0.5
    return model


def converted(kind, *args, **kwargs):
    model = dense_model(kind)
    mx.convert(model, *args, **kwargs)
    return model


def plain_model(width=64):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(width, 96), nn.BatchNorm1d(96), nn.ReLU(), nn.Linear(96, 32, bias=False)).eval()


def logits(model):
    with torch.no_grad():
        return model(TOKENS).logits


def raw_tensors(folder):
    return {name: t for path in sorted(folder.glob("*.safetensors")) for name, t in safetensors.load_file(path).items()}


def write_folder(folder, tensors, config=None, metadata=None):
    folder.mkdir(exist_ok=True)
    safetensors.save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors", metadata)
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = {name: tensor.clone() for name, tensor in safetensors.load_file(path).items()}
    change(tensors)
    write_folder(folder, tensors, metadata=metadata)


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def settings(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def file_bytes(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same_weights(actual, expected, global_scale_steps=0):
    """The same bytes. A global scale that was stored as its reciprocal may be off by a step of float32."""
    actual, expected = actual.state_dict(), expected.state_dict()
    assert actual.keys() == expected.keys()
    assert any(map(is_packed, expected.values()))
    for name, wanted in expected.items():
        found = actual[name]
        assert (type(found), found.dtype, found.shape) == (type(wanted), wanted.dtype, wanted.shape), name
        if not is_packed(wanted):
            assert_equal(found, wanted)
            continue
        assert (found.format, found.axis, found.activations) == (wanted.format, wanted.axis, wanted.activations), name
        assert_equal(found._data, wanted._data)
        assert_equal(found._scale, wanted._scale)
        for ours, theirs in zip(found._parts[2:], wanted._parts[2:], strict=True):
            torch.testing.assert_close(ours, theirs, rtol=global_scale_steps * 2.0**-23, atol=0)


def assert_decodes_to(q, expected):
    """Equal to what another reader decoded, which for NVFP4 may have multiplied in another order."""
    assert is_packed(q)
    step = 0 if q.global_scale is None else max(torch.finfo(expected.dtype).eps, 2.0**-21)
    torch.testing.assert_close(q.dequantize(expected.dtype), expected, rtol=step, atol=0)
