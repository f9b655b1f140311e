"""ComfyUI's single files, and those that ModelOpt prepares for it."""

import json

import pytest
import torch
import torch.nn.functional as F

import mxtensor as mx
from tests.checkpoint.makers import assert_holds, in_tiles, linears, random_codes
from tests.checkpoint.support import raw_tensors, safetensors, write_folder

E4M3 = torch.float8_e4m3fn
MODELOPT = {"quantization_config": json.dumps({"quant_method": "modelopt", "quant_algo": "NVFP4"})}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def listing(**settings):
    return {"_quantization_metadata": json.dumps({"layers": {"0": settings}})}


def nvfp4_layer(codes, swapped=True, tiled=True):
    return {
        "0.weight": codes.data // 16 + codes.data % 16 * 16 if swapped else codes.data,
        "0.weight_scale": (in_tiles(codes.scale) if tiled else codes.scale).view(E4M3),
        "0.weight_scale_2": torch.tensor(0.5),
    }


def loaded(folder, tensors, metadata, shape, **options):
    file = write_folder(folder, tensors, metadata=metadata) / "model.safetensors"
    return mx.load(file, model=linears(shape), **options)[0].weight


@pytest.mark.parametrize(("stored", "shape"), [((128, 64), (128, 64)), ((144, 80), (144, 80)), ((48, 48), (40, 36))])
def test_nvfp4_is_unswizzled_and_cut_to_the_models_shape(stored, shape, tmp_path):
    codes = random_codes("nvfp4", *stored)
    weight = loaded(tmp_path, nvfp4_layer(codes), listing(format="nvfp4"), shape)
    assert_holds(weight, "nvfp4", codes.values[: shape[0], : shape[1]] / 2, "nvfp4")


def test_a_layer_may_carry_its_own_settings(tmp_path):
    codes = random_codes("mxfp8", 32, 96)
    mark = json.dumps({"format": "mxfp8", "full_precision_matrix_mult": True}).encode()
    tensors = {"0.weight": codes.data.view(E4M3), "0.weight_scale": in_tiles(codes.scale)}
    tensors["0.comfy_quant"] = torch.tensor(list(mark), dtype=torch.uint8)
    assert_holds(loaded(tmp_path, tensors, None, (32, 96)), "mxfp8", codes.values)


def test_a_header_may_leave_out_the_models_prefix(tmp_path):
    codes = random_codes("nvfp4", 128, 64)
    tensors = {f"net.{name}": tensor for name, tensor in nvfp4_layer(codes).items()}
    folder = write_folder(tmp_path, tensors | {"net.0.input_scale": torch.tensor(3.0)}, None, listing(format="nvfp4"))
    weight = mx.load(folder, model=torch.nn.ModuleDict({"net": linears((128, 64))}))["net"][0].weight
    assert_holds(weight, "nvfp4", codes.values / 2, "nvfp4")
    assert (weight._input_scale == 3).all()


def test_a_header_that_outlived_its_layers_is_harmless(tmp_path):
    weight = torch.randn(8, 64)
    assert torch.equal(loaded(tmp_path, {"0.weight": weight}, listing(format="nvfp4"), (8, 64)), weight)


@pytest.mark.parametrize(("marks", "activations"), [(0, "fp8_tensor"), (2, None)])
def test_older_fp8_files_mix_scaled_and_plain_layers(marks, activations, tmp_path):
    data = torch.randn(8, 64).to(E4M3)
    tensors = {"0.weight": data, "0.scale_weight": torch.tensor(0.25), "0.scale_input": torch.tensor(2.0)}
    tensors |= {"1.weight": data.clone(), "scaled_fp8": torch.zeros(marks).to(E4M3)}
    model = mx.load(write_folder(tmp_path, tensors), model=linears((8, 64), (8, 64)), keep_fp8=True)
    assert_holds(model[0].weight, "fp8_tensor", data.float() / 4, activations)
    assert torch.equal(model[1].weight, data.float())


@pytest.mark.parametrize(
    ("settings", "tiled", "cause"),
    [
        ({"format": "int8_tensorwise"}, True, "ComfyUI's int8_tensorwise"),
        ({"format": "nvfp4", "convrot": True}, True, "rotations"),
        ({"format": "nvfp4"}, False, r"swizzled scales .* shape \(128, 4\)"),
    ],
)
def test_what_would_be_misread_is_refused(settings, tiled, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        loaded(tmp_path, nvfp4_layer(random_codes("nvfp4", 16, 64), tiled=tiled), listing(**settings), (16, 64))


def with_uneven_rows(codes):
    steps = torch.randint(4, (len(codes.scale), 1), dtype=torch.uint8)
    return codes._replace(scale=codes.scale + 8 * steps, values=codes.values * 2.0**steps)


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize("marks", [MODELOPT, MODELOPT | listing(format="nvfp4")])
@pytest.mark.parametrize("shape", [(48, 64), (128, 256)])
def test_modelopt_swizzles_or_not_under_the_same_marks(tiled, marks, shape, tmp_path):
    codes = with_uneven_rows(random_codes("nvfp4", *shape))
    assert_holds(loaded(tmp_path, nvfp4_layer(codes, False, tiled), marks, shape), "nvfp4", codes.values / 2)


def test_scales_that_show_no_order_follow_the_mark_or_are_refused(tmp_path):
    codes = random_codes("nvfp4", 128, 64)
    tensors = nvfp4_layer(codes, swapped=False)
    assert_holds(loaded(tmp_path, tensors, MODELOPT | listing(format="nvfp4"), (128, 64)), "nvfp4", codes.values / 2)
    with pytest.raises(ValueError, match="nothing tells whether it swizzled"):
        loaded(tmp_path, tensors, MODELOPT, (128, 64))


def exported(folder, format, activations=None):
    model = linears((40, 96), (256, 64))
    source = write_folder(folder / "in", model.state_dict(), metadata={"config": "{}", "other": "stale"})
    mx.quantize_checkpoint(source, folder / "out", format, "comfyui", activations=activations, shard_size=100)
    mx.convert(model, format, activations=activations)
    with safetensors.safe_open(folder / "out/model.safetensors", "pt") as file:
        return model, file.metadata()


@pytest.mark.parametrize("activations", [None, "nvfp4"])
def test_an_export_is_one_padded_and_swizzled_file(activations, tmp_path):
    model, metadata = exported(tmp_path, "nvfp4", activations)
    assert metadata.keys() == {"format", "config", "_quantization_metadata"}
    settings = json.loads(metadata["_quantization_metadata"])["layers"]["0"]
    assert settings == {"format": "nvfp4"} | ({} if activations else {"full_precision_matrix_mult": True})
    mx.save(model, tmp_path / "plain", "mxtensor")
    plain = raw_tensors(tmp_path / "plain")
    stored = raw_tensors(tmp_path / "out")
    data = plain["0.weight.qdata"]
    assert torch.equal(stored["0.weight"], F.pad(data // 16 + data % 16 * 16, (0, 0, 0, 8)))
    assert torch.equal(stored["0.weight_scale"].view(torch.uint8), in_tiles(plain["0.weight.block_scale"]))
    again = mx.load(tmp_path / "out/model.safetensors", model=linears((40, 96), (256, 64)))
    assert_holds(again[0].weight, "nvfp4", model[0].weight.dequantize(), activations)


def test_a_mixed_file_changes_layout_and_keeps_its_values(tmp_path):
    codes = random_codes("nvfp4", 128, 64)
    data = torch.randn(8, 64).to(E4M3)
    tensors = nvfp4_layer(codes) | {
        "1.weight": data,
        "1.weight_scale": torch.tensor(0.25),
        "1.input_scale": torch.ones(()),
    }
    marks = {"_quantization_metadata": json.dumps({"layers": {"0": "nvfp4", "1": "float8_e4m3fn"}})}
    source = write_folder(tmp_path / "in", tensors, metadata=marks)
    for layout, activations in (("comfyui", "nvfp4"), ("mxtensor", "nvfp4"), ("modelopt", None)):
        notes = mx.quantize_checkpoint(source, tmp_path / layout, to=layout).notes
        assert any("0.weight stay dense" in note for note in notes) == (activations is None)
        model = mx.load(tmp_path / layout, model=linears((128, 64), (8, 64)), keep_fp8=True)
        assert_holds(model[0].weight, "nvfp4", codes.values / 2, activations)
        assert_holds(model[1].weight, "fp8_tensor", data.float() / 4, "fp8_tensor")


@pytest.mark.slow
@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
def test_comfy_kitchen_agrees_in_both_directions(format, tmp_path):
    kitchen = pytest.importorskip("comfy_kitchen.tensor")
    layout = kitchen.TensorCoreNVFP4Layout if format == "nvfp4" else kitchen.TensorCoreMXFP8Layout
    model, _ = exported(tmp_path, format)
    stored = raw_tensors(tmp_path / "out")
    for name, weight in model.named_parameters():
        scales = {"scale": stored[f"{name}_scale"].view(torch.float8_e8m0fnu)}
        if format == "nvfp4":
            scales = {"scale": stored[f"{name}_scale_2"], "block_scale": stored[f"{name}_scale"]}
        params = layout.Params(**scales, orig_dtype=torch.float32, orig_shape=tuple(weight.shape))
        assert stored[name].shape == layout.get_storage_shape(tuple(weight.shape))
        decoded = kitchen.QuantizedTensor(stored[name], layout.__name__, params).dequantize()
        torch.testing.assert_close(decoded, weight.dequantize(), rtol=2.0**-21, atol=0)
    theirs = kitchen.QuantizedTensor.from_float(torch.randn(200, 72), layout.__name__)
    weight = loaded(tmp_path / "theirs", theirs.state_dict("0.weight"), listing(format=format), (200, 72))
    torch.testing.assert_close(weight.dequantize(), theirs.dequantize(), rtol=2.0**-21, atol=0)
