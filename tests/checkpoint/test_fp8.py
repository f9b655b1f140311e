"""FP8 in our own layout, and other tools' FP8 weights kept packed."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import mxtensor as mx
from mxtensor._tensor import with_activations
from tests.checkpoint.support import (
    assert_same_weights,
    converted,
    dense_model,
    edit_tensors,
    logits,
    plain_model,
    raw_tensors,
    safetensors,
    settings,
    write_folder,
)
from tests.checkpoint.test_stored_versions import exact_values
from tests.support.numerics import FP8_FORMATS, assert_equal, is_packed, relative_error, varied

E4M3 = torch.float8_e4m3fn


def holding(**tensors):
    return nn.ParameterDict({name: nn.Parameter(tensor, requires_grad=False) for name, tensor in tensors.items()})


def versions(folder):
    with safetensors.safe_open(folder / "model.safetensors", "pt") as file:
        return json.loads(file.metadata()["mxtensor"])["version"], settings(folder)["version"]


@pytest.mark.parametrize("format", FP8_FORMATS)
def test_our_layout_holds_a_model_exactly(format, out):
    model = converted("mixtral", format, format)
    mx.save(model, out, "mxtensor")
    assert_same_weights(mx.load(out), model)
    assert versions(out) == (2, 2)


@pytest.mark.parametrize("activations, version", [(None, 1), ("fp8", 2)])
def test_only_fp8_needs_the_second_version(activations, version, out):
    mx.save(converted("llama", "nvfp4", activations), out, "mxtensor")
    assert versions(out) == (version, version)


def test_a_file_holds_one_scale_a_tile_unless_rows_were_cut_from_theirs(out):
    q = mx.quantize(varied(300, 200), "fp8_block")
    model = holding(whole=q, cut=q[5:], turned=q.t(), row=q[7], rows=mx.quantize(varied(300, 200), "fp8"))
    mx.save(model, out, "mxtensor")
    shapes = {name: tuple(part.shape) for name, part in raw_tensors(out).items() if "scale" in name}
    assert shapes == {
        "whole.block_scale": (3, 2),
        "cut.block_scale": (295, 2),
        "turned.block_scale": (3, 2),
        "row.block_scale": (2,),
        "rows.global_scale": (300, 1),
    }
    assert_same_weights(mx.load(out, model=holding(**{k: torch.empty(v.shape) for k, v in model.items()})), model)


def version_2_values():
    steps = exact_values(3, 140)
    steps[:, ::65] = 448 / 64
    return dict.fromkeys(FP8_FORMATS, steps)


def test_version_2_loads_and_is_written_the_same_way(out):
    fixture = Path(__file__).parent / "fixtures" / "version-2.safetensors"
    expected = version_2_values()
    model = mx.load(fixture, model=holding(**{name: torch.empty(3, 140) for name in expected}))
    for format, values in expected.items():
        assert (model[format].format, model[format].activations) == (format, format)
        assert_equal(model[format].dequantize(), values)
    assert model["fp8_tensor"]._input_scale.unique().tolist() == [0.125]
    mx.save(model, out, "mxtensor")
    assert (out / "model.safetensors").read_bytes() == fixture.read_bytes()


@pytest.mark.parametrize("format, leaf", [("fp8", "global_scale"), ("fp8_block", "block_scale"), ("fp8", "qdata")])
def test_damage_is_refused(format, leaf, out):
    mx.save(holding(w=mx.quantize(varied(4, 8), format)), out, "mxtensor")
    edit_tensors(out, lambda tensors: tensors[f"w.{leaf}"].fill_(255 if leaf == "qdata" else torch.nan))
    with pytest.raises(ValueError, match=r"damaged|NaN"):
        mx.load(out, model=holding(w=torch.empty(4, 8)))


@pytest.mark.parametrize("layout", ["compressed-tensors", "modelopt", "gpt-oss"])
@pytest.mark.parametrize("format, activations", [("fp8", "mxfp8"), ("nvfp4", "fp8"), ("mxfp8", "fp8_block")])
def test_other_layouts_refuse_what_they_have_no_scheme_for_and_write_nothing(format, activations, layout, out):
    model = plain_model()
    mx.convert(model, format, activations)
    with pytest.raises(ValueError, match=r"no scheme for|stores mxfp4"):
        mx.save(model, out, layout)
    assert not out.exists()


def random_codes(*shape):
    return (torch.randn(shape) * 100).clamp(-448, 448).to(E4M3)


def group(weights, inputs):
    fp8 = {"type": "float", "num_bits": 8, "symmetric": True}
    scheme = {"targets": ["Linear"], "weights": fp8 | weights, "input_activations": inputs and fp8 | inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": scheme}}


TILES, TOKENS = {"strategy": "block", "block_structure": [128, 128]}, {"strategy": "token", "dynamic": True}
# The settings, the scale's name and shape, a static input scale, and what the weight and its activations become.
SCHEMES = {
    "DeepSeek": (
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        *("weight_scale_inv", (3, 2), None, "fp8_block", "fp8_block"),
    ),
    "flat tiles": (
        {"quant_method": "fp8", "weight_block_size": [1, 128]},
        *("weight_scale_inv", (300, 2), None, "fp8_block", "fp8_block"),
    ),
    "AutoFP8": (
        {"quant_method": "fp8", "activation_scheme": "static"},
        *("weight_scale", (), 0.02, "fp8_tensor", "fp8_tensor"),
    ),
    "FP8_DYNAMIC": (group({"strategy": "channel"}, TOKENS), "weight_scale", (300, 1), None, "fp8", "fp8"),
    "FP8_BLOCK": (
        group(TILES, {"strategy": "group", "group_size": 128, "dynamic": True}),
        *("weight_scale", (3, 2), None, "fp8_block", "fp8_block"),
    ),
    "W8A16": (group({"strategy": "tensor"}, None), "weight_scale", (1,), None, "fp8_tensor", None),
    "ModelOpt": (
        {"quant_method": "modelopt", "quant_algo": "FP8"},
        *("weight_scale", (), 0.02, "fp8_tensor", "fp8_tensor"),
    ),
    "ModelOpt rows": (
        {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
        *("weight_scale", (300,), None, "fp8", "fp8"),
    ),
    "ModelOpt tiles": (
        {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"},
        *("weight_scale", (3, 1, 2, 1), None, "fp8_block", None),
    ),
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_keep_fp8_keeps_the_bits_and_the_recipe(scheme, tmp_path, out):
    config, leaf, grid, input_scale, format, activations = SCHEMES[scheme]
    codes, scale = random_codes(300, 200), torch.rand(grid) + 0.01
    tensors = {"0.weight": codes, f"0.{leaf}": scale}
    tensors |= {} if input_scale is None else {"0.input_scale": torch.tensor(input_scale)}
    folder = write_folder(tmp_path / "in", tensors, {"quantization_config": config})

    def load(folder, **options):
        return mx.load(folder, torch.float32, model=nn.Sequential(nn.Linear(200, 300, bias=False)), **options)

    dense, model = load(folder)[0].weight, load(folder, keep_fp8=True)
    q = model[0].weight
    assert not is_packed(dense) and (q.format, q.activations) == (format, activations)
    assert_equal(q.qdata.view(torch.uint8), codes.view(torch.uint8))
    assert_equal(q.scale.flatten(), scale.flatten())
    assert_equal(q.dequantize(), dense.detach())
    x = varied(3, 200)
    assert_equal(model(x), nn.functional.linear(x, with_activations(q.detach(), activations, input_scale)))
    mx.save(model, out, "mxtensor")
    assert_same_weights(load(out), model)


def test_what_no_format_holds_is_decoded_with_a_warning(tmp_path):
    tensors = {"0.weight": random_codes(96, 64), "0.weight_scale_inv": torch.rand(3, 3) + 0.01}
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [40, 24]}}
    with pytest.warns(UserWarning, match="decoded to dense"):
        model = mx.load(
            write_folder(tmp_path, tensors, config), model=nn.Sequential(nn.Linear(64, 96, False)), keep_fp8=True
        )
    assert not is_packed(model[0].weight)


def test_a_row_with_no_scale_is_zero(tmp_path):
    codes, scale = random_codes(3, 8), torch.tensor([[1.0], [0.0], [2.0]])
    write_folder(
        tmp_path, {"0.weight": codes, "0.weight_scale": scale}, {"quantization_config": {"quant_method": "fp8"}}
    )
    q = mx.load(tmp_path, model=nn.Sequential(nn.Linear(8, 3, bias=False)), keep_fp8=True)[0].weight
    assert torch.equal(q.dequantize(), codes.float() * scale)


@pytest.mark.parametrize("kind", ["mixtral", *(pytest.param(k, marks=pytest.mark.slow) for k in ("qwen3_moe", "gpt2"))])
@pytest.mark.parametrize("scheme", ["DeepSeek", "FP8_DYNAMIC", "ModelOpt"])
def test_whole_models_keep_their_weights_and_join_their_experts(kind, scheme, tmp_path):
    config, leaf, _, input_scale, format, activations = SCHEMES[scheme]
    dense_model(kind, torch.float32).save_pretrained(tmp_path)

    def pack(tensors):
        layers = [name for name in tensors if any(part in name for part in ("attn.", "experts.", "mlp.c_"))]
        for name in [name for name in layers if tensors[name].dim() == 2]:
            q, module = mx.quantize(tensors[name], format), name.removesuffix(".weight")
            tensors |= {name: q.qdata, f"{module}.{leaf}": q.scale}
            tensors |= {} if input_scale is None else {f"{module}.input_scale": torch.tensor(input_scale)}

    edit_tensors(tmp_path, pack)
    described = json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": config}
    (tmp_path / "config.json").write_text(json.dumps(described))
    dense, kept = mx.load(tmp_path), mx.load(tmp_path, keep_fp8=True)
    for name, weight in kept.named_parameters():
        if weight.dim() == 3 or ("attn." in name and weight.dim() == 2):
            assert (weight.format, weight.activations) == (format, activations), name
            assert (weight._input_scale is None) == (input_scale is None)
        assert_equal(weight.detach() + 0, dense.get_parameter(name).detach())
    assert relative_error(logits(kept), logits(dense)) < 0.2


def test_deepseek_v4s_scales_and_fp4_experts(tmp_path):
    decoder = pytest.importorskip("transformers.integrations.finegrained_fp8").Fp8Dequantize(None)

    def powers(*shape):
        return torch.randint(120, 130, shape, dtype=torch.uint8).view(torch.float8_e8m0fnu)

    tensors = {
        "0.weight": torch.randn(128, 256).to(torch.float8_e4m3fn),
        "0.scale": powers(1, 2),
        "1.weight": torch.randint(-128, 128, (8, 64), dtype=torch.int8),
        "1.scale": powers(8, 4),
    }
    config = {"dtype": "float32", "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    model = nn.Sequential(nn.Linear(256, 128, bias=False), nn.Linear(128, 8, bias=False))
    mx.quantize_checkpoint(write_folder(tmp_path / "in", tensors, config), tmp_path / "out", "mxfp4")
    mx.load(tmp_path / "out", model=model)
    wanted = [decoder._dequantize_one(tensors[f"{n}.weight"], tensors[f"{n}.scale"], torch.float32) for n in "01"]
    assert_equal(model[0].weight.data, wanted[0])
    assert_equal(model[1].weight.dequantize(), wanted[1])
