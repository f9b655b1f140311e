"""FP8 in the compressed-tensors and ModelOpt layouts, alone and beside FP4."""

import json

import pytest
import torch
from torch import nn

import mxtensor as mx
from mxtensor._tensor import with_activations
from tests.checkpoint.support import (
    TOKENS,
    assert_same_weights,
    converted,
    edit_json,
    edit_tensors,
    raw_tensors,
    settings,
    write_folder,
)
from tests.support.numerics import assert_equal, is_packed, varied
from tests.support.plain import opened_by_transformers

pytestmark = pytest.mark.filterwarnings("ignore:.*(without mxtensor|vLLM|weight-only|servers that)")

LAYOUTS = ["compressed-tensors", "modelopt"]
E4M3 = torch.float8_e4m3fn
# The weights' format, the activations', their static scale, and the shape of the weights' scales in each layout.
RECIPES = [
    ("fp8", None, None, (300, 1), (300,)),
    ("fp8", "fp8", None, (300, 1), (300,)),
    ("fp8", "fp8", 0.03, (300, 1), None),
    ("fp8_tensor", None, None, (1,), (300,)),
    ("fp8_tensor", "fp8_tensor", None, (1,), (300,)),
    ("fp8_tensor", "fp8", 0.03, (1,), ()),
    ("fp8_tensor", "fp8_tensor", 0.03, (1,), ()),
    ("fp8_block", None, None, (3, 2), (3, 1, 2, 1)),
    ("fp8_block", "fp8_block", None, (3, 2), (3, 1, 2, 1)),
]
MIXED = {"*self_attn*": "fp8_tensor", "*": "nvfp4"}


def layers(*weights):
    model = nn.Sequential(*(nn.Linear(*weight.shape[::-1], bias=False) for weight in weights))
    for layer, weight in zip(model, weights, strict=True):
        layer.weight = nn.Parameter(weight, requires_grad=False)
    return model


def reloaded(folder, *shapes, **options):
    return mx.load(folder, model=layers(*map(torch.empty, shapes)), **options)


def as_another_tools(folder):
    def forget(config):
        for key in ("mxtensor_version", "mxtensor_formats"):
            config["quantization_config"].pop(key, None)

    edit_json(folder / "config.json", forget)
    return folder


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("format, activations, input_scale, ours, nvidias", RECIPES)
def test_each_recipe_comes_back_as_it_was(format, activations, input_scale, ours, nvidias, layout, out):
    q = with_activations(mx.quantize(varied(300, 200), format), activations, input_scale)
    shape = nvidias if layout == "modelopt" else ours
    if shape is None:
        with pytest.raises(ValueError, match=r"no scheme for 0.weight.*choose fp8_tensor"):
            mx.save(layers(q), out, layout)
        return
    mx.save(layers(q), out, layout)
    stored = raw_tensors(out)
    assert (stored.pop("0.weight").dtype, stored.pop("0.weight_scale").shape) == (E4M3, shape)
    assert [scale.item() for scale in stored.values()] == pytest.approx([input_scale] if input_scale else [])
    assert settings(out)["mxtensor_version"] == 2
    assert_same_weights(reloaded(out, q.shape), layers(q))
    dense = reloaded(as_another_tools(out), q.shape)[0].weight
    assert not is_packed(dense)
    assert_equal(dense.detach(), q.dequantize())


@pytest.mark.parametrize("format, activations, input_scale", [recipe[:3] for recipe in RECIPES])
def test_compressed_tensors_takes_the_scheme_and_decodes_the_same_values(format, activations, input_scale, out):
    library = pytest.importorskip("compressed_tensors")
    q = with_activations(mx.quantize(varied(300, 200), format), activations, input_scale)
    mx.save(layers(q), out)
    (scheme,) = library.QuantizationConfig.model_validate(settings(out)).config_groups.values()
    compressor = library.BaseCompressor.get_value_from_registry(scheme.format)
    assert compressor.can_compress(nn.Linear, scheme)
    parts = {name.removeprefix("0."): part for name, part in raw_tensors(out).items()}
    assert_equal(compressor.decompress(parts, scheme)["weight"], q.dequantize())
    inputs = scheme.input_activations
    assert (inputs and inputs.dynamic) == (activations and not input_scale)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layers_that_differ_only_in_having_a_static_scale_are_told_apart(layout, out):
    q = mx.quantize(varied(8, 8), "fp8_tensor")
    model = layers(with_activations(q, "fp8", 0.5), with_activations(q, "fp8"))
    mx.save(model, out, layout)
    groups = settings(out)["config_groups"].values()
    assert [(group["targets"], group["input_activations"]["dynamic"]) for group in groups] == [
        (["0"], False),
        (["1"], True),
    ]
    assert_same_weights(reloaded(out, q.shape, q.shape), model)


@pytest.mark.slow
@pytest.mark.parametrize("kind, format", [("llama", "fp8"), ("mixtral", "fp8"), ("qwen3_moe", "fp8_tensor")])
def test_transformers_reads_them_without_mxtensor(kind, format, source, out):
    report = mx.quantize_checkpoint(source(kind), out, format, method="rtn", calibration=[TOKENS], kv_cache="fp8")
    assert not opened_by_transformers(out, TOKENS).faults and "without mxtensor" not in str(report)
    theirs = opened_by_transformers(out, TOKENS, "CompressedTensorsConfig")
    assert all(name.endswith(("k_scale", "v_scale")) for name in theirs.faults)  # A dense model has no use for them.
    packed = {name: q for name, q in mx.load(out).state_dict().items() if is_packed(q)}
    assert len(packed) >= 12
    for name, q in packed.items():  # It rounds the scales to bfloat16, and then their products.
        torch.testing.assert_close(theirs.state[name].float(), q.dequantize(torch.float32), rtol=2**-7, atol=0)


@pytest.mark.parametrize("layout", ["compressed-tensors", pytest.param("modelopt", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "kind, format",
    [("gpt2", "fp8"), ("mixtral", "fp8_tensor"), pytest.param("qwen3_moe", "fp8_block", marks=pytest.mark.slow)],
)
def test_whole_models_come_back(kind, format, layout, source, out, tmp_path):
    model = converted(kind, format, format)
    assert mx.quantize_checkpoint(source(kind), out, format, layout, activations=format).layout == layout
    assert_same_weights(mx.load(out), model)
    mx.save(model, tmp_path / "saved", layout)
    assert_same_weights(mx.load(tmp_path / "saved"), model)


def test_experts_that_start_inside_a_tile_take_our_layout(source, out):
    report = mx.quantize_checkpoint(source("mixtral"), out, "fp8_block")
    assert report.layout == "mxtensor" and "starts inside a tile" in str(report)
    assert_same_weights(mx.load(out), converted("mixtral", "fp8_block"))


@pytest.fixture(scope="module")
def mixed():
    return converted("llama", MIXED, MIXED, method="rtn", calibration=[TOKENS])


def test_modelopt_lists_each_layers_algorithm(mixed, out):
    mx.save(mixed, out, "modelopt")
    for described in (settings(out), json.loads((out / "hf_quant_config.json").read_text())["quantization"]):
        assert described["quant_algo"] == "MIXED_PRECISION"
        assert described["quantized_layers"]["model.layers.1.self_attn.o_proj"] == {"quant_algo": "FP8"}
        assert described["quantized_layers"]["model.layers.1.mlp.up_proj"] == {"quant_algo": "NVFP4", "group_size": 16}
    assert_same_weights(mx.load(out), mixed)


@pytest.mark.parametrize("format", [None, pytest.param("nvfp4", marks=pytest.mark.slow)])
@pytest.mark.parametrize("first, second", [LAYOUTS, LAYOUTS[::-1], ["modelopt", "mxtensor"]])
def test_a_change_of_layout_keeps_another_tools_fp8_layers(first, second, format, mixed, tmp_path, out):
    mx.save(mixed, tmp_path / "in", first)
    report = mx.quantize_checkpoint(as_another_tools(tmp_path / "in"), out, format, second)
    assert len(report.converted) == 14
    assert_same_weights(mx.load(out), mixed, global_scale_steps=2)


def test_fp8_that_a_layout_cannot_hold_is_decoded_with_a_note(tmp_path, out):
    fp4 = mx.quantize(varied(32, 256), "nvfp4")
    mx.save(layers(fp4), tmp_path / "in", "modelopt")
    codes, scale = torch.randn(8, 256).to(E4M3), torch.rand(8, 2) + 0.5
    edit_tensors(tmp_path / "in", lambda tensors: tensors.update({"1.weight": codes, "1.weight_scale": scale}))
    edit_json(tmp_path / "in/config.json", lambda c: c["quantization_config"].update(weight_block_size=[1, 128]))
    report = mx.quantize_checkpoint(tmp_path / "in", out)
    assert (report.layout, list(report.converted)) == ("compressed-tensors", ["0.weight"])
    assert "FP8 weights became dense" in str(report)
    expected = codes.float() * scale.repeat_interleave(128, 1)
    assert_equal(raw_tensors(out)["1.weight"], expected.to(raw_tensors(out)["1.weight"].dtype))


@pytest.mark.parametrize("layout, static", [("compressed-tensors", 8), ("modelopt", 0)])
def test_an_input_scale_that_no_server_takes_gives_way_to_dynamic_ones(layout, static, source, out):
    report = mx.quantize_checkpoint(
        source("mixtral"), out, "fp8", layout, activations="fp8", method="rtn", calibration=[TOKENS]
    )
    assert "take a dynamic scale for each token" in str(report)
    assert sum(name.endswith("input_scale") for name in raw_tensors(out)) == static
    assert mx.load(out).model.layers[0].mlp.experts.down_proj.activations == "fp8"


@pytest.mark.parametrize(
    "kind, format, activations, layout, words",
    [
        ("mixtral", "fp8", None, "compressed-tensors", "experts with dense activations"),
        ("mixtral", "fp8_tensor", "fp8", "compressed-tensors", "experts scaled in this way"),
        ("mixtral", "fp8", "fp8", "modelopt", "ModelOpt's FP8 experts"),
        ("llama", "fp8_block", "fp8_block", "compressed-tensors", "fused fp8_block layers"),
    ],
)
def test_what_vllm_cannot_load_is_refused_for_it(kind, format, activations, layout, words, source, out):
    with pytest.raises(ValueError, match=words):
        mx.quantize_checkpoint(source(kind), out, format, layout, activations=activations, server="vllm")


def test_a_scale_under_an_unknown_name_is_refused(tmp_path):
    write_folder(tmp_path, {"0.weight": torch.randn(8, 8).to(E4M3), "0.w_dequant_scale": torch.tensor(0.01)})
    with pytest.raises(ValueError, match=r"would not load with their scales.*0\.w_dequant_scale"):
        reloaded(tmp_path, (8, 8))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_stray_input_scale_does_not_change_a_layers_scheme(layout, tmp_path, out):
    dynamic = with_activations(mx.quantize(varied(32, 32), "fp8"), "fp8")
    model = layers(dynamic, mx.quantize(varied(32, 32), "nvfp4"))
    mx.save(model, tmp_path / "in", layout)
    strays = {f"{layer}.input_scale": torch.tensor(0.5) for layer in "01"}
    edit_tensors(as_another_tools(tmp_path / "in"), lambda tensors: tensors.update(strays))
    assert_same_weights(reloaded(tmp_path / "in", (32, 32), (32, 32), keep_fp8=True), model, global_scale_steps=1)
    mx.quantize_checkpoint(tmp_path / "in", out)
    assert not [name for name in raw_tensors(out) if "input" in name]
