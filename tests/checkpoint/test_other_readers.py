"""What we write, decoded by the packages that define each layout; and what they write, read by us."""

import json

import pytest
import torch
from torch import nn

import mxtensor as mx
from tests.checkpoint.support import (
    TOKENS,
    assert_decodes_to,
    assert_same_weights,
    dense_model,
    logits,
    plain_model,
    raw_tensors,
    settings,
    write_folder,
)
from tests.support.numerics import MAIN_FORMATS, assert_equal, is_packed, relative_error, varied
from tests.support.plain import opened_by_transformers


def decoded_by_transformers(folder, decoder="CompressedTensorsConfig"):
    opened = opened_by_transformers(folder, TOKENS, decoder)
    assert not opened.faults
    return opened


def assert_weights_agree(ours, theirs, count):
    expected = theirs.state
    packed = {name: q for name, q in ours.state_dict().items() if is_packed(q)}
    assert len(packed) == count
    for name, q in packed.items():
        assert_decodes_to(q, expected[name])


@pytest.mark.parametrize(
    ("kind", "format", "count"),
    [*(("llama", format, 14) for format in MAIN_FORMATS), *((kind, "mxfp4", 12) for kind in ("qwen3_moe", "mixtral"))],
)
def test_transformers_reads_our_compressed_tensors(kind, format, count, source, out):
    mx.quantize_checkpoint(source(kind), out, format, shard_size="30kB")
    ours, theirs = mx.load(out), decoded_by_transformers(out)
    assert_weights_agree(ours, theirs, count)
    rounding = relative_error(logits(ours), logits(dense_model(kind)))
    assert relative_error(logits(ours), theirs.logits) < rounding / 2


@pytest.mark.parametrize("format", MAIN_FORMATS)
def test_our_schemes_are_the_presets_of_compressed_tensors(format, source, out):
    quantization = pytest.importorskip("compressed_tensors.quantization")
    calibration = [TOKENS] if format == "nvfp4" else None
    mx.quantize_checkpoint(source("llama"), out, format, activations=format, method="rtn", calibration=calibration)
    ours = quantization.QuantizationConfig.model_validate(settings(out)).config_groups["group_0"]
    preset = quantization.preset_name_to_scheme(format.upper(), ["Linear"])
    for role in ("weights", "input_activations"):
        facts = {"type", "num_bits", "symmetric", "strategy", "group_size", "scale_dtype", "dynamic"}
        assert getattr(ours, role).model_dump(include=facts) == getattr(preset, role).model_dump(include=facts)
    assert settings(out)["ignore"] == ["model.embed_tokens", "lm_head"]


def test_transformers_quantizes_activations_with_our_static_scales(source, out):
    pytest.importorskip("compressed_tensors")
    mx.quantize_checkpoint(source("llama"), out, "nvfp4", activations="nvfp4", method="rtn", calibration=[TOKENS])
    ours, x = mx.load(out).model.layers[0].mlp.up_proj, torch.randn(64, 64).bfloat16()
    rounding = relative_error(ours(x), x @ ours.weight.dequantize().T)
    theirs = opened_by_transformers(out, TOKENS, layer=("model.layers.0.mlp.up_proj", x))
    assert relative_error(ours(x), theirs.layer_output) < rounding / 2


def test_compressed_tensors_decodes_our_nvfp4_experts(source, out):
    # transformers drops the global scale of NVFP4 experts, so each goes through the package's own decoder.
    compressors = pytest.importorskip("compressed_tensors.compressors")
    scheme = pytest.importorskip("compressed_tensors.quantization").preset_name_to_scheme("NVFP4A16", ["Linear"])
    mx.quantize_checkpoint(source("granitemoe"), out, "nvfp4")
    stored, experts = raw_tensors(out), mx.load(out).model.layers[1].block_sparse_moe.experts
    for expert in range(3):
        for layer, q in zip(
            ["gate_proj", "up_proj", "down_proj"],
            [*experts.gate_up_proj[expert].chunk(2), experts.down_proj[expert]],
            strict=True,
        ):
            prefix = f"model.layers.1.block_sparse_moe.experts.{expert}.{layer}."
            parts = {name.removeprefix(prefix): tensor for name, tensor in stored.items() if name.startswith(prefix)}
            assert_decodes_to(q, compressors.NVFP4PackedCompressor.decompress(parts, scheme)["weight"])


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
def test_the_modelopt_converter_of_compressed_tensors_reads_ours(format, source, out, tmp_path):
    convert = pytest.importorskip("compressed_tensors.entrypoints.convert")
    mx.quantize_checkpoint(source("llama"), out, format, "modelopt")
    convert.convert_checkpoint(out, tmp_path / "converted", converter=convert.ModelOptConverter.from_pretrained(out))
    ours = mx.load(out)
    assert_weights_agree(ours, decoded_by_transformers(tmp_path / "converted"), 14)
    assert_weights_agree(mx.load(tmp_path / "converted"), decoded_by_transformers(tmp_path / "converted"), 14)


def test_transformers_reads_our_gpt_oss(source, out):
    report = mx.quantize_checkpoint(source("gpt_oss"), out, "mxfp4", "gpt-oss")
    theirs = decoded_by_transformers(out, "Mxfp4Config")
    ours, expected = mx.load(out), dense_model("gpt_oss")
    mx.convert(expected, "mxfp4", include="*.experts")
    assert_weights_agree(ours, theirs, 4)
    assert_same_weights(ours, expected)
    assert report.skipped["model.layers.0.self_attn.q_proj.weight"] == "this layout packs only experts"


def torchao_weights():
    mx_tensor = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    nvfp4 = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    x = varied(130, 96, dtype=torch.bfloat16)
    scale = nvfp4.per_tensor_amax_to_scale(x.abs().max())
    for swizzled in (False, True):
        for element in (torch.float8_e4m3fn, torch.float8_e5m2, torch.float4_e2m1fn_x2, "fp6_e2m3", "fp6_e3m2"):
            yield mx_tensor.MXTensor.to_mx(x, element, 32, is_swizzled_scales=swizzled), None
        yield nvfp4.NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale, is_swizzled_scales=swizzled), None
    yield nvfp4.NVFP4Tensor.to_nvfp4(x), None
    yield (
        mx_tensor.MXTensor.to_mx(x, torch.float4_e2m1fn_x2, act_quant_kwargs=mx_tensor.QuantizeTensorToMXKwargs()),
        "mxfp8",
    )
    dynamic = nvfp4.QuantizeTensorToNVFP4Kwargs(use_dynamic_per_tensor_scale=True)
    yield nvfp4.NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale, act_quant_kwargs=dynamic), "nvfp4"


def test_we_read_torchao(tmp_path):
    flatten = pytest.importorskip("torchao.prototype.safetensors.safetensors_support").flatten_tensor_state_dict
    for theirs, activations in torchao_weights():
        tensors, metadata = flatten({"0.weight": theirs, "0.bias": torch.ones(130)})
        model = mx.load(write_folder(tmp_path, tensors, metadata=metadata), model=nn.Sequential(nn.Linear(96, 130)))
        assert_decodes_to(model[0].weight.detach(), theirs.dequantize(torch.float32))
        assert model[0].weight.activations == activations


# The rest are written out by hand from each layout's definition.
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
NVFP4 = {"type": "float", "num_bits": 4, "group_size": 16}
CONFIGS = {
    "compressed-tensors": {
        "config_groups": {"g": {"targets": ["Linear"], "weights": NVFP4, "input_activations": NVFP4}}
    },
    "modelopt": {"quant_algo": "NVFP4"},
}


def random_fp4(rows, length):
    codes = torch.randint(16, (rows, length))
    return (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8), E2M1[codes]


def nvfp4_layer(layout, name, multiplier, input_multiplier=0.25):
    data, elements = random_fp4(16, 32)
    scale = (torch.rand(16, 2) * 400).to(torch.float8_e4m3fn)
    scalars = torch.tensor([multiplier, input_multiplier])
    if layout == "modelopt":
        tensors = {"weight": data, "weight_scale_2": scalars[0].clone(), "input_scale": scalars[1].clone()}
    else:
        tensors = {"weight_packed": data, "weight_global_scale": 1 / scalars[:1], "input_global_scale": 1 / scalars[1:]}
    values = elements * scale.float().repeat_interleave(16, 1) * multiplier
    return {f"{name}.{part}": tensor for part, tensor in {**tensors, "weight_scale": scale}.items()}, values


def nvfp4_folder(folder, layout, layers):
    tensors = {name: tensor for stored, _ in layers for name, tensor in stored.items()}
    return write_folder(folder, tensors, {"quantization_config": {"quant_method": layout, **CONFIGS[layout]}})


@pytest.mark.parametrize("layout", CONFIGS)
def test_each_fused_layer_keeps_its_own_global_scale_on_import(layout, tmp_path, out):
    multipliers = {"q_proj": 0.003, "k_proj": 7.0, "v_proj": 0.0}  # Zero is what an all-zero weight gets.
    layers = {name: nvfp4_layer(layout, name, multiplier) for name, multiplier in multipliers.items()}
    folder = nvfp4_folder(tmp_path / "in", layout, layers.values())
    report = mx.quantize_checkpoint(folder, out, to="modelopt")
    assert any("different global scales" in note for note in report.notes)
    for path in (folder, out):
        model = mx.load(path, model=nn.ModuleDict({name: nn.Linear(32, 16, bias=False) for name in layers}))
        for name, (_, values) in layers.items():
            assert_decodes_to(model[name].weight.detach(), values)
            assert model[name].weight.activations == "nvfp4" and (model[name].weight._input_scale == 0.25).all()


@pytest.mark.parametrize("layout", CONFIGS)
@pytest.mark.parametrize("unreached", [0.0, torch.inf, torch.nan])
def test_an_expert_that_calibration_never_reached_gets_a_usable_scale(layout, unreached, tmp_path, out):
    scales = {"experts.0.w2": 0.5, "experts.1.w2": unreached, "experts.2.w2": 0.25, "o_proj": 8.0}
    folder = nvfp4_folder(tmp_path / "in", layout, [nvfp4_layer(layout, name, 0.01, s) for name, s in scales.items()])
    report = mx.quantize_checkpoint(folder, out, to="modelopt")
    assert raw_tensors(out)["experts.1.w2.input_scale"] == 0.5
    assert "experts.1.w2 no usable input scale" in repr(report)


def test_older_modelopt_exports_have_only_their_own_file(tmp_path):
    tensors, values = nvfp4_layer("modelopt", "0", 0.02)
    write_folder(tmp_path, tensors, {})
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    assert_decodes_to(mx.load(tmp_path, model=nn.Sequential(nn.Linear(32, 16, bias=False)))[0].weight.detach(), values)


def test_we_read_quark(tmp_path):
    fp4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
    config = {
        "quant_method": "quark",
        "export": {"weight_format": "real_quantized", "pack_method": "reorder"},
        "global_quant_config": {"weight": fp4, "input_tensors": fp4},
        "layer_quant_config": {"1*": {"weight": fp4, "input_tensors": None}},
    }
    (data, elements), scale = random_fp4(64, 64), torch.randint(120, 130, (64, 2), dtype=torch.uint8)
    tensors = {f"{i}.{part}": t.clone() for i in "01" for part, t in (("weight", data), ("weight_scale", scale))}
    write_folder(tmp_path, tensors, {"quantization_config": config})
    model = mx.load(tmp_path, model=nn.Sequential(nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False)))
    assert_decodes_to(model[0].weight.detach(), elements * (scale - 127.0).exp2().repeat_interleave(32, 1))
    assert [layer.weight.activations for layer in model] == ["mxfp4", None]


@pytest.mark.parametrize(
    ("name", "tile", "grid"),
    [("weight_scale_inv", (40, 24), (3, 3)), ("weight_scale", (1, 64), (96, 1)), ("weight_scale", (96, 64), ())],
)
def test_fp8_sources_are_decoded_with_their_scales(name, tile, grid, tmp_path, out, monkeypatch):
    monkeypatch.setattr("mxtensor._checkpoint.entries.PIECE_VALUES", 7 * 64)
    codes, scale = (torch.randn(96, 64) * 100).clamp(-448, 448).to(torch.float8_e4m3fn), torch.rand(grid) + 0.01
    spread = torch.kron(scale.reshape(grid or (1, 1)), torch.ones(tile))[:96, :64]
    tensors = plain_model().state_dict() | {"0.weight": codes, f"0.{name}": scale}
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [40, 24]}}
    folder = write_folder(tmp_path / "in", tensors, config)
    assert_equal(mx.load(folder, model=plain_model())[0].weight, codes.float() * spread)
    mx.quantize_checkpoint(folder, out, "mxfp4")
    q = mx.load(out, model=plain_model())[0].weight
    assert_equal(q.dequantize(), mx.quantize(codes.float() * spread, "mxfp4").dequantize())
