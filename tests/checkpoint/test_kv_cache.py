"""The scales of an FP8 KV cache: measured, written, carried to other layouts, and dropped when they are stale."""

import json
import shutil

import pytest
import torch

import mxtensor as mx
from mxtensor._cli import main
from tests.checkpoint.support import TOKENS, assert_same_weights, edit_json, edit_tensors, raw_tensors, settings

pytestmark = pytest.mark.filterwarnings("ignore:.*(without mxtensor|vLLM)")

LAYOUTS = ["compressed-tensors", "modelopt", "mxtensor"]
ATTENTION = "model.layers.0.self_attn"


def cache_tensors(folder):
    return {name: t for name, t in raw_tensors(folder).items() if name.endswith((".k_scale", ".v_scale"))}


def scales(folder):
    """Without the projection's name, which only ModelOpt has."""
    tensors = cache_tensors(folder).items()
    return {name.replace("k_proj.", "").replace("v_proj.", ""): t.flatten().tolist() for name, t in tensors}


def is_declared(folder):
    return bool(settings(folder).get("kv_cache_scheme") or settings(folder).get("kv_cache"))


@pytest.fixture(scope="module")
def calibrated(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kv") / "model"
    batches = iter(TOKENS.split(1))
    mx.quantize_checkpoint(source("llama"), folder, "mxfp8", method="rtn", calibration=batches, kv_cache="fp8")
    return folder


@pytest.fixture
def copy(calibrated, tmp_path):
    return shutil.copytree(calibrated, tmp_path / "in")


def test_the_scales_fit_the_cache_of_the_packed_model(calibrated):
    outputs = mx.load(calibrated).generate(TOKENS, max_new_tokens=1, return_dict_in_generate=True)
    found = scales(calibrated)
    assert len(found) == 4
    for number, layer in enumerate(outputs.past_key_values.layers):
        for role, held in (("k", layer.keys), ("v", layer.values)):
            expected = 2 * held.abs().max().item() / 448
            assert found[f"model.layers.{number}.self_attn.{role}_scale"] == pytest.approx([expected], rel=0.02)


def test_compressed_tensors_takes_the_scheme(calibrated):
    scheme = pytest.importorskip("compressed_tensors").QuantizationConfig.model_validate(settings(calibrated))
    cache = scheme.kv_cache_scheme
    assert (cache.type, cache.num_bits, cache.strategy, cache.dynamic) == ("float", 8, "tensor", False)


def test_modelopt_has_them_below_the_projections(calibrated, out):
    mx.quantize_checkpoint(calibrated, out, to="modelopt")
    assert cache_tensors(out)[f"{ATTENTION}.v_proj.v_scale"].shape == ()
    assert json.loads((out / "hf_quant_config.json").read_text())["quantization"]["kv_cache_quant_algo"] == "FP8"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_they_survive_a_change_of_layout_and_loading(layout, calibrated, tmp_path):
    mx.quantize_checkpoint(calibrated, tmp_path / "changed", to=layout)
    model = mx.load(tmp_path / "changed")
    assert_same_weights(model, mx.load(calibrated))
    mx.save(model, tmp_path / "saved")
    for folder in (tmp_path / "changed", tmp_path / "saved"):
        assert is_declared(folder) and scales(folder) == scales(calibrated)


def test_they_survive_from_pretrained_and_save_pretrained(calibrated, tmp_path, out):
    transformers = pytest.importorskip("transformers")
    import mxtensor.integrations.transformers  # noqa: F401

    folder = calibrated
    for step in ("first", "second"):
        model, info = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not info["unexpected_keys"]
        model.save_pretrained(folder := tmp_path / step)
    mx.quantize_checkpoint(folder, out)
    assert is_declared(out) and scales(out) == scales(calibrated)


@pytest.mark.parametrize("is_loose", [False, True])
@pytest.mark.parametrize("options", [{"format": "nvfp4"}, {"format": "mxfp8", "activations": "mxfp8"}])
def test_a_new_quantization_drops_them(options, is_loose, copy, out):
    if is_loose:
        edit_json(copy / "config.json", lambda config: config["quantization_config"].pop("kv_cache_scheme"))
    report = mx.quantize_checkpoint(copy, out, **options)
    assert not is_declared(out) and not scales(out)
    assert ("k_scale and 3 more" if is_loose else "KV cache is not carried over") in str(report)


def test_converting_any_part_of_a_loaded_model_drops_them(source, tmp_path, out):
    options = {"include": "*.mlp", "method": "rtn", "calibration": [TOKENS], "kv_cache": "fp8"}
    mx.quantize_checkpoint(source("llama"), tmp_path / "in", "nvfp4", **options)
    model = mx.load(tmp_path / "in")
    assert "KV cache" in mx.convert(model.model.layers[1], "nvfp4").notes
    mx.save(model, out)
    assert not is_declared(out) and not scales(out)


def test_training_drops_them(calibrated, out):
    model = mx.load(calibrated)
    mx.training.convert(model, mx.training.Recipe("mxfp8", quantization_aware=True))
    assert "KV cache" in mx.training.pack(model).notes
    mx.save(model, out)
    assert not is_declared(out) and not scales(out)


def test_they_can_be_added_to_a_packed_source(source, calibrated, tmp_path, out):
    mx.quantize_checkpoint(source("llama"), tmp_path / "in", "mxfp8")
    mx.quantize_checkpoint(tmp_path / "in", out, calibration=TOKENS.split(1), kv_cache="FP8")
    assert_same_weights(mx.load(out), mx.load(calibrated))
    assert scales(out) == {name: pytest.approx(scale, rel=0.02) for name, scale in scales(calibrated).items()}


def test_gpt2s_lie_in_the_child_that_vllm_has(source, tmp_path, out):
    report = mx.quantize_checkpoint(
        source("gpt2"), tmp_path / "in", "nvfp4", method="rtn", calibration=[TOKENS], kv_cache="fp8"
    )
    assert report.command.endswith("--kv-cache-dtype fp8")
    mx.save(mx.load(tmp_path / "in"), out, "modelopt")
    assert "transformer.h.1.attn.attn.v_scale" in scales(out) and scales(out) == scales(tmp_path / "in")


def test_the_command_takes_it(source, tmp_path, out):
    (tmp_path / "text").write_text("".join(map(chr, range(32, 127))) * 3)
    text = ["--calibration", str(tmp_path / "text"), "--length", "64", "--windows", "2", "--method", "rtn"]
    main(["quantize", str(source("llama")), str(out), "--format", "nvfp4", "--kv-cache", "fp8", *text])
    assert is_declared(out) and len(scales(out)) == 4


def test_a_cache_with_no_scales_stays_declared(copy, tmp_path, out):
    edit_tensors(copy, lambda tensors: [tensors.pop(name) for name in cache_tensors(copy)])
    mx.quantize_checkpoint(copy, tmp_path / "changed", to="modelopt")
    mx.save(mx.load(tmp_path / "changed"), out)
    assert is_declared(out) and not scales(out)


def test_scales_for_each_head_are_kept_where_a_layout_has_them(copy, tmp_path, out):
    heads = {name: torch.tensor([0.25, 0.5]).view(2, 1, 1) for name in cache_tensors(copy)}
    edit_tensors(copy, lambda tensors: tensors.update(heads))
    mx.quantize_checkpoint(copy, out)
    assert settings(out)["kv_cache_scheme"]["strategy"] == "attn_head"
    torch.testing.assert_close(cache_tensors(out), heads)
    assert "takes the largest" in str(mx.quantize_checkpoint(copy, tmp_path / "largest", to="modelopt"))
    assert list(scales(tmp_path / "largest").values()) == [[0.5]] * 4


def test_another_kind_of_cache_is_dropped_with_a_note(copy, out):
    edit_json(copy / "config.json", lambda config: config["quantization_config"]["kv_cache_scheme"].update(num_bits=4))
    assert "not FP8" in str(mx.quantize_checkpoint(copy, out))
    assert not is_declared(out) and not scales(out)


@pytest.mark.parametrize(
    "kind, options, words",
    [
        ("llama", {"kv_cache": "fp8"}, "needs calibration data"),
        ("llama", {"kv_cache": "int8", "calibration": [TOKENS]}, "unknown KV cache format"),
        ("gpt_oss", {"kv_cache": "fp8", "calibration": [TOKENS], "to": "gpt-oss"}, "no place for a KV cache"),
    ],
)
def test_bad_requests_are_refused(kind, options, words, source, out):
    with pytest.raises(ValueError, match=words):
        mx.quantize_checkpoint(source(kind), out, "mxfp4", **options)
    assert not out.exists()
