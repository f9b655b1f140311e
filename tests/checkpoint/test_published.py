"""DeepSeek-V4, MiniMax's MXFP8, AutoRound and Quark's FP8, and MXFP4 that becomes NVFP4."""

import pytest
import torch

import mxtensor as mx
from tests.checkpoint.makers import assert_holds, linears, random_codes
from tests.checkpoint.support import TOKENS, raw_tensors, write_folder
from tests.support.numerics import is_packed

E4M3 = torch.float8_e4m3fn
E8M0 = torch.float8_e8m0fnu


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def folder_of(path, tensors, **settings):
    return write_folder(path, tensors, {"dtype": "float32", "quantization_config": settings})


@pytest.mark.parametrize(
    ("settings", "dtype", "activations"),
    [
        ({"quant_method": "mxfp8"}, torch.uint8, "mxfp8"),
        ({"quant_method": "fp8", "weight_block_size": [1, 32]}, E8M0, "mxfp8"),
        ({"quant_method": "mxfp8", "activation_scheme": "static"}, torch.uint8, None),
    ],
)
def test_exponents_for_32_values_are_mxfp8(settings, dtype, activations, tmp_path, out):
    codes = random_codes("mxfp8", 24, 96)
    tensors = {"0.weight": codes.data.view(E4M3), "0.weight_scale_inv": codes.scale.view(dtype)}
    (folder_of(tmp_path / "in", tensors, **settings) / "quantization_config.json").write_text("{}")
    mx.quantize_checkpoint(tmp_path / "in", out)
    assert not (out / "quantization_config.json").exists()
    for folder in (tmp_path / "in", out):
        assert_holds(mx.load(folder, model=linears((24, 96)))[0].weight, "mxfp8", codes.values, activations)


def test_exponents_in_bytes_for_square_tiles(tmp_path):
    data = torch.randn(40, 64).to(E4M3)
    scale = torch.tensor([[120, 121], [122, 123]], dtype=torch.uint8)
    values = data.float() * torch.kron(2.0 ** (scale.float() - 127), torch.ones(32, 32))[:40]
    folder = folder_of(tmp_path, {"0.weight": data, "0.scale": scale}, quant_method="fp8", weight_block_size=[32, 32])
    assert torch.equal(mx.load(folder, model=linears((40, 64)))[0].weight, values)
    assert_holds(mx.load(folder, model=linears((40, 64)), keep_fp8=True)[0].weight, "mxfp8", values, "mxfp8")


def test_nvidias_deepseek_v4_mixes_three_schemes(tmp_path):
    nvfp4 = random_codes("nvfp4", 8, 64)
    mxfp4 = random_codes("mxfp4", 8, 64)
    tiles = torch.randn(8, 64).to(E4M3)
    tensors = {
        "0.weight": nvfp4.data,
        "0.weight_scale": nvfp4.scale.view(E4M3),
        "0.weight_scale_2": torch.tensor(0.25),
        "0.input_scale": torch.tensor(0.5),
        "1.weight": mxfp4.data.view(torch.int8),
        "1.scale": mxfp4.scale.view(E8M0),
        "2.weight": tiles,
        "2.scale": torch.tensor([[125]], dtype=torch.uint8).view(E8M0),
    }
    mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"0": {"quant_algo": "NVFP4"}}}
    folder = folder_of(tmp_path, tensors, quant_method="fp8", weight_block_size=[128, 128], **mixed)
    model = mx.load(folder, model=linears(*[(8, 64)] * 3))
    assert_holds(model[0].weight, "nvfp4", nvfp4.values / 4, "nvfp4")
    assert_holds(model[1].weight, "mxfp4", mxfp4.values)
    assert torch.equal(model[2].weight, tiles.float() / 4)


@pytest.mark.parametrize("leaf", ["scale", "scale_weight", "qscale_weight"])
def test_a_file_with_no_settings_keeps_its_fp8_scale(leaf, tmp_path):
    data = torch.randn(8, 64).to(E4M3)
    folder = write_folder(tmp_path, {"0.weight": data, f"0.{leaf}": torch.tensor(0.25), "0.bias": torch.ones(8)})
    model = mx.load(folder, model=torch.nn.Sequential(torch.nn.Linear(64, 8)))
    assert torch.equal(model[0].weight, data.float() / 4)


AUTOROUND = {"quant_method": "auto-round", "data_type": "mx_fp", "bits": 4, "group_size": 32}
AUTOROUND |= {"act_data_type": "mx_fp_rceil", "act_bits": 4, "act_group_size": 32}


def test_autoround_gives_each_layer_its_own_scheme(tmp_path):
    formats = ["mxfp4", "mxfp4", "mxfp8", "nvfp4"]
    codes = [random_codes(format, 8, 64) for format in formats]
    tensors = {f"{layer}.weight_packed": each.data for layer, each in enumerate(codes)}
    tensors |= {f"{layer}.weight_scale": each.scale for layer, each in enumerate(codes)}
    tensors["2.weight"] = tensors.pop("2.weight_packed").view(E4M3)
    tensors["3.weight_scale"] = codes[3].scale.view(E4M3)
    tensors |= {"3.weight_global_scale": torch.tensor([4.0]), "3.input_global_scale": torch.tensor([8.0])}
    nvfp4 = {"data_type": "nv_fp", "group_size": 16, "act_data_type": "nv_fp4_with_static_gs", "act_group_size": 16}
    layers = {"1": {"act_bits": 16}, "3": nvfp4, ".*[23].*": {"bits": 8, "act_bits": 8}}
    model = mx.load(folder_of(tmp_path, tensors, **AUTOROUND, extra_config=layers), model=linears(*[(8, 64)] * 4))
    assert_holds(model[0].weight, "mxfp4", codes[0].values, "mxfp4")
    assert_holds(model[1].weight, "mxfp4", codes[1].values)
    assert_holds(model[2].weight, "mxfp8", codes[2].values, "mxfp8")
    assert_holds(model[3].weight, "nvfp4", codes[3].values / 4, "nvfp4")
    assert (model[3].weight._input_scale == 1 / 8).all()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"data_type": "mx_int"}, "weights of mx_int"),
        ({"data_type": "nvfp4_v2"}, "weights of nvfp4_v2"),
        ({"act_data_type": "int"}, "activations of int"),
        ({"bits": 8}, "stored as mxfp4, but config.json says mxfp8"),
        ({"rotation_config": {"block_size": 32}}, "rotations"),
    ],
)
def test_autorounds_other_schemes_in_the_same_tensors_are_refused(change, cause, tmp_path):
    codes = random_codes("mxfp4", 8, 64)
    folder = folder_of(tmp_path, {"0.weight_packed": codes.data, "0.weight_scale": codes.scale}, **AUTOROUND | change)
    with pytest.raises(ValueError, match=cause):
        mx.load(folder, model=linears((8, 64)))


def test_quarks_fp8_layers_have_their_own_activations(tmp_path):
    data = torch.randn(8, 64).to(E4M3)
    tensors = {f"{layer}.weight": data.clone() for layer in "01"}
    tensors |= {f"{layer}.weight_scale": torch.full((8,), 0.25) for layer in "01"}
    weights = {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_channel"}}
    inputs = {"input_tensors": {"dtype": "fp8_e4m3", "qscheme": "per_channel", "is_dynamic": True}}
    schemes = {"global_quant_config": weights, "layer_quant_config": {"1": weights | inputs}}
    folder = folder_of(tmp_path, tensors, quant_method="quark", export={"weight_format": "real_quantized"}, **schemes)
    model = mx.load(folder, model=linears((8, 64), (8, 64)), keep_fp8=True)
    assert_holds(model[0].weight, "fp8", data.float() / 4)
    assert_holds(model[1].weight, "fp8", data.float() / 4, "fp8")


def attention(width, **weights):
    layers = torch.nn.ModuleDict({name: torch.nn.Linear(width, 18, bias=False) for name in weights})
    layers.load_state_dict({f"{name}.weight": weight for name, weight in weights.items()})
    return layers


def mxfp4_rows(width, exponents):
    """Each row's blocks have one scale, and use the largest element."""
    elements = torch.tensor([6, -0.5, 1.5, 0, 4, -3, 2, 1]).repeat(len(exponents), width // 8)
    return elements * 2.0 ** torch.tensor(exponents)[:, None]


@pytest.mark.parametrize(
    ("method", "layout", "width"), [(None, "compressed-tensors", 64), ("rtn", "modelopt", 64), (None, "mxtensor", 40)]
)
def test_mxfp4_becomes_nvfp4_exactly_under_one_scale(method, layout, width, tmp_path, out):
    weights = {
        "q_proj": mxfp4_rows(width, range(-20, -2)),  # The 18 powers of two that E4M3 has.
        "k_proj": mxfp4_rows(width, [-9] * 18) * (torch.arange(18)[:, None] % 2),
        "v_proj": torch.zeros(18, width),
    }
    model = attention(width, **weights)
    mx.convert(model, "mxfp4", method="rtn")
    mx.save(model, tmp_path / "in", "mxtensor")
    report = mx.quantize_checkpoint(tmp_path / "in", out, "nvfp4", layout, method=method)
    assert not any("rounded again" in note for note in report.notes)
    mx.load(out, model=model)
    for name, values in weights.items():
        assert_holds(model[name].weight, "nvfp4", values)
    assert len({float(layer.weight._global_scale.max()) for layer in model.values()}) == 1


def test_only_mxfp4_blocks_beyond_nvfp4s_range_are_rounded_again(tmp_path, out):
    weights = {"gate_proj": mxfp4_rows(32, [0] * 18), "up_proj": mxfp4_rows(32, range(-19, -1))}
    model = attention(32, **weights)
    mx.convert(model, "mxfp4", method="rtn")
    mx.save(model, tmp_path / "in", "mxtensor")
    notes = mx.quantize_checkpoint(tmp_path / "in", out, "nvfp4", "modelopt").notes
    assert any(note.startswith("4 blocks, such as in up_proj.weight, were rounded again") for note in notes)
    stored = raw_tensors(out)
    assert stored["gate_proj.weight_scale_2"] == stored["up_proj.weight_scale_2"] == 2.0**-8
    up = mx.load(out, model=model)["up_proj"].weight.dequantize()
    assert torch.equal(up[2:], weights["up_proj"][2:])
    assert 0 < (up[:2] - weights["up_proj"][:2]).abs().max() <= 2.0**-18  # Half a step under the least scale.


@pytest.mark.parametrize("kind", ["llama", pytest.param("gpt_oss", marks=pytest.mark.slow)])
def test_mxfp4_stays_exact_when_its_activations_are_calibrated(kind, source, tmp_path, out):
    mx.quantize_checkpoint(source(kind), tmp_path / "in", "mxfp4")
    report = mx.quantize_checkpoint(tmp_path / "in", out, "nvfp4", activations="nvfp4", calibration=[TOKENS])
    assert {weight.method for weight in report.converted.values()} == {"rtn"}
    model = mx.load(out)
    packed = {name: q for name, q in mx.load(tmp_path / "in").named_parameters() if is_packed(q)}
    assert len(packed) >= 4
    for name, q in packed.items():
        assert_holds(model.get_parameter(name), "nvfp4", q.dequantize(torch.float32), "nvfp4")
        assert model.get_parameter(name)._input_scale is not None
