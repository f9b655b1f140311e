"""Layers of multi-token prediction pass through, and servers are told that they are dense."""

import re
from fnmatch import fnmatchcase

import pytest
import torch

import mxtensor as mx
from tests.checkpoint.support import edit_json, edit_tensors, raw_tensors, safetensors, settings, write_folder
from tests.support.numerics import assert_equal, varied

# For a model of two layers: where a family's files have the block and its projection, and vLLM's name for the block.
SPELLINGS = {
    "qwen": ("mtp.layers.0", "mtp.fc", "mtp.layers.0"),
    "deepseek_v3": ("model.layers.2", "model.layers.2.eh_proj", "model.layers.2"),
    "step": ("model.layers.2", "model.layers.2.eh_proj", "model.layers.2.mtp_block"),
    "glm_ocr": ("model.language_model.layers.2", "model.language_model.layers.2.eh_proj", "model.layers.2"),
    "deepseek_v4": ("mtp.0", "mtp.0.e_proj", "model.layers.2"),
    "mimo": ("model.mtp_layers.0", "model.mtp_layers.0.input_proj", "model.layers.2"),
    "ernie": ("model.mtp_block.0", "model.mtp_linear_proj.0", "model.layers.2"),
    "qwen4": ("model.mtp.layers.0", "model.mtp.fc", "mtp.layers.2"),
}


def draft(spelling="qwen"):
    block, projection, _ = SPELLINGS[spelling]
    shapes = {f"{projection}.weight": (64, 128), f"{block}.self_attn.q_proj.weight": (64, 64)}
    shapes[f"{block}.mlp.experts.gate_up_proj"] = (2, 128, 64)
    return {name: varied(*shape).bfloat16() for name, shape in shapes.items()}


def is_ignored(layer, folder):
    def covers(pattern):
        return re.match(pattern[3:], layer) if pattern.startswith("re:") else fnmatchcase(layer, pattern)

    return any(map(covers, settings(folder)["ignore"]))


def assert_passed_through(tensors, folder, spelling="qwen"):
    written = raw_tensors(folder)
    for name, tensor in tensors.items():
        assert_equal(written[name], tensor)
    _, projection, block = SPELLINGS[spelling]
    inside = ("self_attn.qkv_proj", "mlp.experts", "mlp.experts.0.gate_proj")
    assert all(is_ignored(layer, folder) for layer in (projection, *(f"{block}.{leaf}" for leaf in inside)))
    own = [name.removesuffix(".weight_scale") for name in written if name.endswith(".weight_scale")]
    assert len(own) == 14 and not any(is_ignored(layer, folder) for layer in own)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_is_ignored_under_the_name_that_vllm_gives_it(spelling, llama, out):
    tensors = draft(spelling)
    edit_tensors(llama, lambda stored: stored.update(tensors))
    for to in ("compressed-tensors", "modelopt"):
        report = mx.quantize_checkpoint(llama, out / to, "nvfp4", to, method="rtn")
        assert_passed_through(tensors, out / to, spelling)
    assert all("multi-token prediction" in report.skipped[name] for name in tensors)


@pytest.mark.parametrize("spelling", ["qwen", "deepseek_v3"])
def test_they_are_known_without_a_class_for_the_model(spelling, llama, out):
    tensors = draft(spelling)
    edit_tensors(llama, lambda stored: stored.update(tensors))
    (llama / "config.json").write_text('{"model_type": "unheard_of"}')
    mx.quantize_checkpoint(llama, out, "nvfp4")
    assert_passed_through(tensors, out, spelling)
    assert mx.quantize_checkpoint(llama, out / "asked", "nvfp4", include="*").converted.keys() >= tensors.keys()


def test_a_drafter_on_its_own_is_packed(tmp_path, out):
    assert (
        mx.quantize_checkpoint(write_folder(tmp_path / "in", draft()), out, "nvfp4").converted.keys() == draft().keys()
    )


def test_a_file_of_their_own_joins_the_shards(llama, out):
    tensors = draft()
    safetensors.save_file(tensors | {"lm_head.weight": torch.zeros(2, 2)}, llama / "mtp.safetensors")
    report = mx.quantize_checkpoint(llama, out, "nvfp4", shard_size="40kB")
    assert_passed_through(tensors, out)
    assert all(name in (out / "model.safetensors.index.json").read_text() for name in tensors)
    assert "lm_head.weight" not in raw_tensors(out) and not any("mtp.safetensors" in note for note in report.notes)


def test_a_file_with_names_of_its_own_is_copied_and_a_damaged_one_is_reported(llama, out):
    safetensors.save_file({"fc.weight": varied(8, 8)}, llama / "mtp.safetensors")
    (llama / "mtp-2.safetensors").write_bytes(b"cut short")
    report = mx.quantize_checkpoint(llama, out, "nvfp4")
    assert (out / "mtp.safetensors").read_bytes() == (llama / "mtp.safetensors").read_bytes()
    assert "mtp-2.safetensors" not in report.files and "cannot draft with mtp-2" in report.notes[0]


@pytest.mark.parametrize("is_apart", [False, True])
def test_fp8_ones_are_decoded(is_apart, llama, out):
    codes = varied(64, 128).clamp(-400, 400).to(torch.float8_e4m3fn)
    stored = {"mtp.fc.weight": codes, "mtp.fc.weight_scale_inv": torch.full((1, 1), 0.25)}
    if is_apart:
        safetensors.save_file(stored, llama / "model_mtp.safetensors")
    else:
        edit_tensors(llama, lambda tensors: tensors.update(stored))
    scheme = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    edit_json(llama / "config.json", lambda config: config.update(quantization_config=scheme))
    mx.quantize_checkpoint(llama, out, "nvfp4")
    assert_passed_through({"mtp.fc.weight": codes.bfloat16() / 4}, out)
    assert "mtp.fc.weight_scale_inv" not in raw_tensors(out)


def test_packed_ones_stay_so_only_beside_layers_of_their_scheme(llama, tmp_path, out):
    packed = tmp_path / "packed"
    mx.quantize_checkpoint(llama, packed, "mxfp4")
    layer = "model.layers.0.self_attn.o_proj"
    values = mx.load(packed).get_submodule(layer).weight.dequantize()
    parts = {f"mtp.fc.{part}": raw_tensors(packed)[f"{layer}.{part}"] for part in ("weight_packed", "weight_scale")}
    experts = {"mtp.layers.0.mlp.experts.down_proj": varied(2, 64, 64)}
    edit_tensors(packed, lambda tensors: tensors.update(parts | experts))
    mx.quantize_checkpoint(packed, out, "nvfp4", "modelopt")
    assert_passed_through({"mtp.fc.weight": values, **experts}, out)
    mx.quantize_checkpoint(packed, out, overwrite=True)
    assert all(torch.equal(raw_tensors(out)[name], part) for name, part in parts.items())
    assert is_ignored("mtp.layers.0.mlp.experts.0.down_proj", out) and not is_ignored("mtp.fc", out)
