"""ModelOpt's stacked experts and mixed precision, in files that are put together here."""

import json

import pytest
import torch

import mxtensor as mx
from tests.checkpoint.support import (
    TOKENS,
    assert_same_weights,
    converted,
    dense_model,
    edit_json,
    edit_tensors,
    logits,
    raw_tensors,
)
from tests.support.numerics import assert_equal, is_packed

pytestmark = pytest.mark.filterwarnings("ignore:.*(without mxtensor|vLLM|weight-only)")

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
EXPERTS = "model.layers.0.mlp.experts"


def nvfp4_stack(experts, inputs, outputs):
    codes = torch.randint(16, (experts, inputs, outputs))
    scale = (torch.rand(experts, inputs // 16, outputs) + 0.5).to(E4M3)
    stored = {"": (codes[:, ::2] + 16 * codes[:, 1::2]).byte(), "_weight_scale": scale}
    stored["_weight_scale_2"] = torch.tensor(2.0**-5)
    return stored, E2M1[codes] * scale.float().repeat_interleave(16, 1) / 32


def fp8_stack(shape, scale):
    codes = torch.randn(shape).to(E4M3)
    return {"": codes, "_weight_scale": scale}, codes.float() * (scale[:, None] if scale.dim() else scale)


# What makes a stack, and the formats that it should get.
STACKS = {
    "NVFP4": (nvfp4_stack, "nvfp4", "nvfp4"),
    "W4A16_NVFP4": (nvfp4_stack, "nvfp4", None),
    "FP8": (lambda *shape: fp8_stack(shape, torch.tensor(0.05)), "fp8_tensor", "fp8_tensor"),
    "FP8_PER_CHANNEL_PER_TOKEN": (lambda *shape: fp8_stack(shape, torch.rand(shape[::2]) / 9 + 0.01), "fp8", "fp8"),
}


def with_stacks(folder, algorithm):
    """The experts' values. Their algorithm is listed under the module that holds them."""
    dense_model("gpt_oss", torch.float32).save_pretrained(folder)
    values = {}

    def pack(tensors):
        for name in [name for name, tensor in tensors.items() if tensor.dim() == 3]:
            stored, values[name] = STACKS[algorithm][0](*tensors[name].shape)
            tensors |= {name + suffix: part for suffix, part in stored.items()}
            tensors[f"{name}_input_scale"] = torch.tensor(0.25)

    edit_tensors(folder, pack)
    layers = {name.rpartition(".")[0]: {"quant_algo": algorithm} for name in values}
    described = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    (folder / "hf_quant_config.json").write_text(json.dumps(described))
    return values


@pytest.mark.parametrize("algorithm", STACKS)
def test_stacks_load_and_change_layout(algorithm, tmp_path, out):
    values = with_stacks(tmp_path / "in", algorithm)
    mx.quantize_checkpoint(tmp_path / "in", out, to="modelopt")
    _, format, activations = STACKS[algorithm]
    for model in (mx.load(tmp_path / "in", keep_fp8=True), mx.load(out)):
        for name, expected in values.items():
            q = model.get_parameter(name)
            assert (q.format, q.activations, q.axis) == (format, activations, 1)
            assert_equal(q.dequantize(), expected)
            scales = None if q._input_scale is None else q._input_scale.unique().tolist()
            assert scales == ([0.25] if algorithm in ("NVFP4", "FP8") else None)
        assert logits(model).isfinite().all()


@pytest.mark.parametrize("algorithm", ["FP8", "FP8_PER_CHANNEL_PER_TOKEN"])
def test_fp8_stacks_are_dense_by_default_and_leave_no_scale_behind(algorithm, tmp_path, out):
    values = with_stacks(tmp_path / "in", algorithm)
    model = mx.load(tmp_path / "in")
    for name, expected in values.items():
        assert not is_packed(model.get_parameter(name))
        assert_equal(model.get_parameter(name).detach(), expected)
    mx.quantize_checkpoint(tmp_path / "in", out, "mxfp4", "mxtensor")
    assert not [name for name in raw_tensors(out) if name.endswith(("input_scale", "weight_scale"))]


@pytest.mark.parametrize("suffix", ["_weight_scale", "_weight_scale_2"])
def test_a_stack_that_lacks_a_scale_is_refused(suffix, tmp_path):
    with_stacks(tmp_path, "NVFP4")
    edit_tensors(tmp_path, lambda tensors: tensors.pop(f"{EXPERTS}.down_proj{suffix}"))
    with pytest.raises(ValueError, match="down_proj_weight_scale"):
        mx.load(tmp_path)


def test_an_expert_without_an_input_scale_takes_that_of_its_like(out):
    mx.save(
        converted("qwen3_moe", "nvfp4", "nvfp4", method="rtn", calibration=[torch.arange(64)[None]]), out, "modelopt"
    )
    edit_tensors(out, lambda tensors: tensors.pop(f"{EXPERTS}.3.down_proj.input_scale"))
    with pytest.warns(UserWarning, match="3.down_proj no usable input scale"):
        q = mx.load(out).get_parameter(f"{EXPERTS}.down_proj")
    assert q.activations == "nvfp4" and len(q._input_scale.unique()) == 1


def test_a_group_needs_no_targets(out):
    mx.save(converted("llama", "mxfp8"), out, "modelopt")
    edit_json(out / "config.json", lambda c: c["quantization_config"]["config_groups"]["group_0"].pop("targets"))
    assert mx.load(out).model.layers[0].mlp.up_proj.weight.activations is None


def test_older_settings_name_no_method(source, out):
    mx.quantize_checkpoint(source("llama"), out, "nvfp4", "modelopt")
    expected = mx.load(out)
    (out / "hf_quant_config.json").unlink()
    edit_json(out / "config.json", lambda config: config["quantization_config"].pop("quant_method"))
    assert_same_weights(mx.load(out), expected)


def test_new_calibration_replaces_a_sources_input_scales(source, tmp_path, out):
    options = {"to": "modelopt", "activations": "nvfp4", "method": "rtn", "calibration": [TOKENS]}
    mx.quantize_checkpoint(source("llama"), tmp_path / "in", "nvfp4", **options)
    before = {name: tensor.clone() for name, tensor in raw_tensors(tmp_path / "in").items()}
    stale = {name: scale * 100 for name, scale in before.items() if name.endswith("input_scale")}
    edit_tensors(tmp_path / "in", lambda tensors: tensors.update(stale))
    mx.quantize_checkpoint(tmp_path / "in", out, "nvfp4", **options)
    after = raw_tensors(out)
    assert stale and after.keys() == before.keys()
    for name, tensor in before.items():
        if name in stale:  # These are measured on the rounded weights.
            assert 0.5 < after[name] / tensor < 2
        else:
            assert_equal(after[name], tensor)


def test_a_head_that_the_source_left_dense_is_packed_on_request(source, tmp_path, out):
    mx.quantize_checkpoint(source("llama"), tmp_path / "in", "nvfp4", "modelopt", exclude="*.o_proj")
    mx.quantize_checkpoint(tmp_path / "in", out, "nvfp4", "mxtensor", head="mxfp8")
    model = mx.load(out)
    assert model.lm_head.weight.format == "mxfp8" and not is_packed(model.model.layers[0].self_attn.o_proj.weight)


@pytest.mark.parametrize("leaf", ["pre_quant_scale", "input_quantizer._pre_quant_scale"])
def test_a_scale_for_input_channels_is_refused(leaf, source, out):
    mx.quantize_checkpoint(source("llama"), out, "nvfp4", "modelopt")
    edit_tensors(out, lambda tensors: tensors.update({f"model.layers.0.mlp.up_proj.{leaf}": torch.ones(64)}))
    with pytest.raises(ValueError, match="pre_quant_scale"):
        mx.load(out)


def test_a_scale_that_nothing_explains_is_named(source, tmp_path, out):
    name = "model.layers.0.mlp.up_proj.smooth_scale"
    mx.quantize_checkpoint(source("llama"), tmp_path / "in", "nvfp4", "modelopt")
    edit_tensors(tmp_path / "in", lambda tensors: tensors.update({name: torch.ones(64)}))
    assert any(name in note for note in mx.quantize_checkpoint(tmp_path / "in", out).notes)
    with pytest.warns(UserWarning, match=name):
        mx.load(out)


def test_experts_with_scales_of_their_own_get_one_note(source, tmp_path, out):
    mx.quantize_checkpoint(source("mixtral"), tmp_path / "in", "nvfp4", "modelopt")
    ups = [name for name in raw_tensors(tmp_path / "in") if name.endswith("w3.weight_scale_2")]
    edit_tensors(tmp_path / "in", lambda tensors: tensors.update({name: tensors[name] * 3 for name in ups}))
    (note,) = [note for note in mx.quantize_checkpoint(tmp_path / "in", out).notes if "different global" in note]
    assert f"like {len(ups) - 1} more such sets" in note
