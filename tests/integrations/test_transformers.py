"""The calls that a user of transformers types next."""

import copy
import json
import shutil

import pytest
import torch

import mxtensor as mx
from mxtensor._checkpoint.fitting import fitted
from tests.checkpoint.support import (
    TOKENS,
    assert_same_weights,
    converted,
    dense_model,
    edit_json,
    file_bytes,
    raw_tensors,
    settings,
)
from tests.support.numerics import assert_equal, is_packed, relative_error
from tests.support.plain import opened_by_transformers

transformers = pytest.importorskip("transformers")
MXTensorConfig = pytest.importorskip("mxtensor.integrations.transformers").MXTensorConfig
MARK = "mxtensor_version"


def logits(model):
    """With gradients enabled, so that no model runs fused, which rounds in another way."""
    return model(TOKENS).logits.detach()


def from_pretrained(folder, **options):
    model, facts = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(facts.values())
    return model


@pytest.mark.parametrize(
    "kind", ["llama", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("gpt2", "mixtral", "gpt_oss"))]
)
def test_save_pretrained_after_convert(kind, out):
    model = converted(kind, "nvfp4", "mxfp8", include="*" if kind == "llama" else None)
    before = set(vars(model)), model.config.to_dict().keys() - {"architectures"}
    model.save_pretrained(out, max_shard_size="30KB")
    assert before == (set(vars(model)), model.config.to_dict().keys() - {"architectures"})
    for again in (from_pretrained(out), mx.load(out)):
        assert_same_weights(again, model)
        assert_equal(logits(again), logits(model))


def test_a_model_that_shares_its_config_with_a_converted_one_stays_dense(tmp_path):
    model = converted("llama", "mxfp4")
    model.save_pretrained(tmp_path / "packed")
    type(model)(model.config).save_pretrained(tmp_path / "dense")
    assert "quantization_config" not in json.loads((tmp_path / "dense/config.json").read_text())


@pytest.mark.slow
def test_save_pretrained_writes_the_state_dict_that_it_is_given(tmp_path):
    model = converted("llama", "mxfp4", include="*")
    state = model.state_dict() | {"model.norm.weight": torch.full((64,), 3.0).bfloat16()}
    model.save_pretrained(tmp_path / "packed", state_dict=state)
    again = from_pretrained(tmp_path / "packed")
    assert (again.model.norm.weight == 3).all() and is_packed(again.lm_head.weight)
    assert not any(name.startswith("lm_head") for name in raw_tensors(tmp_path / "packed"))
    decoded = {name: t.dequantize() if is_packed(t) else t for name, t in state.items()}
    model.save_pretrained(tmp_path / "dense", state_dict=decoded)
    assert not any(map(is_packed, from_pretrained(tmp_path / "dense").parameters()))


@pytest.mark.slow
def test_a_model_with_an_adapter_saves_only_that(source, tmp_path, out):
    peft = pytest.importorskip("peft")
    mx.quantize_checkpoint(source("llama"), tmp_path / "base", "nvfp4")
    model = from_pretrained(tmp_path / "base")
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(out)
    assert len(raw_tensors(out)) == 4 and all(".lora_" in name for name in raw_tensors(out))
    assert_equal(logits(from_pretrained(out)), logits(model))  # It finds its base by itself.


def test_push_to_hub_and_load_by_revision_and_subfolder(hub, out):
    model, other = converted("mixtral", "nvfp4"), converted("llama", "mxfp4")
    first = model.push_to_hub("someone/tiny").oid
    assert {"config.json", "model.safetensors"} <= hub.files("someone/tiny").keys()
    assert_same_weights(from_pretrained("someone/tiny"), model)
    mx.save(other, out)
    hub.commit("someone/tiny", {f"small [v2]/{name}": data for name, data in file_bytes(out).items()})
    hub.commit("someone/tiny", {"model.safetensors": b"spoiled"})
    assert_same_weights(mx.load("someone/tiny", revision=first), model)
    hub.downloaded.clear()
    assert_same_weights(mx.load("someone/tiny", subfolder="small [v2]"), other)
    assert hub.downloaded and all(name.startswith("small") for name in hub.downloaded)
    with pytest.raises(FileNotFoundError, match="fetching it from the Hub failed"):
        mx.load("someone/tiny", revision="absent")
    with pytest.raises(FileNotFoundError, match="has no folder absent"):
        mx.load(out, subfolder="absent")


@pytest.mark.slow
def test_the_later_modules_of_a_sentence_transformer_come_along(hub, source, out):
    modules = [{"path": ""}, {"path": "2_Dense"}, {"path": "../elsewhere"}]
    files = {"modules.json": json.dumps(modules).encode(), "2_Dense/model.safetensors": b"a projection"}
    hub.commit("someone/embedder", file_bytes(source("llama")) | files | {"other/model.safetensors": b"an export"})
    notes = mx.quantize_checkpoint("someone/embedder", out, "nvfp4").notes
    assert files.items() <= file_bytes(out).items()
    assert notes == ["not copied, as they were not downloaded: other/model.safetensors"]
    assert "\nbase_model: someone/embedder\n" in (out / "README.md").read_text()


@pytest.mark.parametrize(
    ("kind", "format", "layout"),
    [
        ("llama", "nvfp4", "modelopt"),
        pytest.param("gpt2", "mxfp4", "compressed-tensors", marks=pytest.mark.slow),
        ("qwen3_moe", "nvfp4", "compressed-tensors"),
        pytest.param("granitemoe", "mxfp8", "modelopt", marks=pytest.mark.slow),
        pytest.param("gpt_oss", "nvfp4", "compressed-tensors", marks=pytest.mark.slow),
        pytest.param("gpt_oss", "mxfp4", "gpt-oss", marks=pytest.mark.slow),
    ],
)
def test_from_pretrained_opens_every_layout_that_we_write(kind, format, layout, source, tmp_path):
    notes = mx.quantize_checkpoint(source(kind), tmp_path / "a", format, layout, shard_size="30kB").notes
    assert any("drops the global scale" in note for note in notes) == (kind == "qwen3_moe")
    for dtype in ("auto", torch.float32):
        model, expected = from_pretrained(tmp_path / "a", dtype=dtype), mx.load(tmp_path / "a", dtype)
        assert_same_weights(model, expected)
        assert_equal(logits(model), logits(expected))
    copy.deepcopy(model).save_pretrained(tmp_path / "b")
    assert settings(tmp_path / "b") == {"quant_method": "mxtensor", "version": 1}
    assert_same_weights(from_pretrained(tmp_path / "b"), expected)


@pytest.mark.slow
def test_static_activation_scales_are_taken_over_too(source, out):
    mx.quantize_checkpoint(source("llama"), out, "nvfp4", activations="nvfp4", method="rtn", calibration=[TOKENS])
    model = from_pretrained(out)
    assert model.model.layers[0].mlp.up_proj.weight._input_scale is not None
    assert_same_weights(model, mx.load(out))


@pytest.mark.slow
def test_another_head_on_an_export(source, out):
    mx.quantize_checkpoint(source("llama"), out, "nvfp4")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(out, num_labels=3)
    assert_same_weights(model.model, mx.load(out).model)
    assert model.score.weight.shape == (3, 64) and 0 < model.score.weight.std() < 1


def test_unmarked_folders_and_explicit_settings_are_left_to_transformers(source, tmp_path):
    pytest.importorskip("compressed_tensors")
    mx.quantize_checkpoint(source("llama"), tmp_path / "marked", "mxfp4")
    unmarked = shutil.copytree(tmp_path / "marked", tmp_path / "unmarked")
    edit_json(unmarked / "config.json", lambda config: config["quantization_config"].pop(MARK))
    with pytest.warns(UserWarning, match="already has a `quantization_config`"):
        explicit = from_pretrained(
            tmp_path / "marked", quantization_config=transformers.CompressedTensorsConfig(dequantize=True)
        )
    theirs = from_pretrained(unmarked)
    assert type(theirs.hf_quantizer).__name__ == "CompressedTensorsHfQuantizer"
    assert not any(map(is_packed, [*explicit.parameters(), *theirs.parameters()]))
    assert MARK not in theirs.config.to_dict()["quantization_config"]  # So what it writes is not marked as ours.


def test_a_model_that_was_cast_to_float8_is_a_source(tmp_path):
    model = dense_model("llama").to(torch.float8_e4m3fn)
    model.save_pretrained(tmp_path / "float8")
    mx.quantize_checkpoint(tmp_path / "float8", tmp_path / "packed", "mxfp4")
    mx.convert(model.bfloat16(), "mxfp4")
    assert_same_weights(from_pretrained(tmp_path / "packed"), model)


def test_a_later_mark_is_refused(source, out):
    mx.quantize_checkpoint(source("llama"), out, "mxfp4")
    edit_json(out / "config.json", lambda config: config["quantization_config"].update({MARK: 99}))
    with pytest.raises(ValueError, match="upgrade mxtensor"):
        from_pretrained(out)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "format", "options"),
    [
        ("llama", "nvfp4", {}),
        ("llama", {"*.mlp": "mxfp4", "*": "mxfp8"}, {}),
        ("llama", "mxfp8", {"activations": "mxfp8"}),
        ("llama", "mxfp8", {"to": "modelopt"}),
        ("llama", "nvfp4", {"to": "mxtensor"}),
        ("llama", "nvfp4", {"include": "*"}),
        ("gpt2", "mxfp4", {}),
        ("mixtral", "mxfp4", {}),
        ("mixtral", "mxfp4", {"activations": "mxfp4"}),
        ("mixtral", "mxfp8", {}),
        ("mixtral", "nvfp4", {"exclude": "*.experts"}),
        ("mixtral", {"*.experts": "mxfp4", "*": "mxfp8"}, {}),
        ("qwen3_moe", "nvfp4", {}),
        ("granitemoe", "mxfp4", {}),
        ("mixtral", "mxfp8", {"exclude": "*.experts"}),
        ("mixtral", {"model.layers.1.*.experts": "mxfp4", "model.layers.0.self_attn": "mxfp8"}, {}),
    ],
    ids=str,
)
def test_the_report_says_when_plain_transformers_would_misread(kind, format, options, source, out):
    notes = mx.quantize_checkpoint(source(kind), out, format, **options).notes
    ours = logits(mx.load(out))
    try:
        error = relative_error(opened_by_transformers(out, TOKENS).logits, ours)
    except (ValueError, RuntimeError, KeyError, AttributeError, TypeError):
        error = torch.inf
    is_read_rightly = error < relative_error(ours, logits(dense_model(kind))) / 10
    assert any("without mxtensor" in note for note in notes) != is_read_rightly


@pytest.mark.parametrize(
    ("given", "dtype"), [("auto", torch.bfloat16), ("float16", torch.float16), ("torch.float32", torch.float32)]
)
def test_load_takes_a_dtype_by_name(given, dtype, out):
    mx.save(converted("llama", "mxfp4"), out)
    for model in (mx.load(out, given), mx.load(out, given, model=dense_model("llama", torch.float16))):
        assert {parameter.dtype for parameter in model.parameters()} == {dtype}


def test_load_takes_a_device_map_and_an_attention(out):
    expected = converted("llama", "mxfp4")
    mx.save(expected, out)
    for device_map in ("auto", "sequential", "cpu", torch.device("cpu"), {"model": "cpu", "lm_head": "cpu"}):
        assert_equal(logits(mx.load(out, device_map=device_map)), logits(expected))
    for attention in ("eager", "sdpa"):
        model = mx.load(out, attn_implementation=attention)
        assert model.model.layers[0].self_attn.config._attn_implementation == attention
    assert mx.load(out, attn_implementation="eager")(TOKENS, output_attentions=True).attentions[0].shape[-1] == 64


def test_load_reads_each_tensor_to_its_own_device(out, monkeypatch):
    mx.save(converted("llama", "mxfp4"), out)
    asked, dispatched = {}, []

    def on_the_cpu_anyway(name, tensor, wanted, dtype, device):
        asked[name] = device
        return fitted(name, tensor, wanted, dtype, "cpu")

    monkeypatch.setattr("mxtensor._checkpoint.loading.fitted", on_the_cpu_anyway)
    monkeypatch.setattr("accelerate.dispatch_model", lambda model, device_map, **_: dispatched.append(device_map))
    mx.load(out, device_map={"": 0, "model.layers.1": "cuda:1"})
    assert asked == {name: "cuda:1" if ".layers.1." in name else 0 for name in asked} and len(asked) == 20
    assert dispatched == [{"": 0, "model.layers.1": "cuda:1"}]


@pytest.mark.slow
def test_an_automatic_device_map_counts_packed_bytes(out, monkeypatch):
    model = converted("llama", "mxfp4")
    mx.save(model, out)
    room = {"cpu": int(0.8 * dense_model("llama").get_memory_footprint())}
    monkeypatch.setattr("accelerate.utils.modeling.get_max_memory", lambda given=None: dict(room))
    assert_same_weights(mx.load(out, device_map="auto"), model)
    room["cpu"] = model.get_memory_footprint() // 2
    with pytest.raises(ValueError, match="cannot be offloaded to disk"):
        mx.load(out, device_map="auto")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "unknown dtype 'int8'; choose from auto"),
        ({"device": "cpu", "device_map": "cpu"}, "give only one"),
        ({"device_map": "auto-matic"}, "is no device"),
        ({"device_map": "fast"}, "is no device"),
        ({"device_map": {"model.layers": "cpu"}}, "no device for model.embed_tokens.weight"),
        ({"device_map": {"": "disk"}}, "cannot be offloaded to disk"),
        ({"attn_implementation": "quick"}, "quick"),
    ],
)
def test_load_refuses_bad_options(options, message, source):
    with pytest.raises(ValueError, match=message):
        mx.load(source("llama"), **options)


def test_the_memory_footprint_counts_packed_bytes(source):
    dense, model = dense_model("llama"), dense_model("llama")
    report = mx.convert(model, "nvfp4")
    loaded = from_pretrained(source("llama"), quantization_config=MXTensorConfig("nvfp4"))
    assert dense.get_memory_footprint() == report.bytes_before
    assert model.get_memory_footprint() == loaded.get_memory_footprint() == report.bytes_after
    assert model.get_memory_footprint(return_buffers=False) == report.bytes_after - sum(
        b.nbytes for b in model.buffers()
    )


def on_disk(folder, tmp_path):
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    return from_pretrained(folder, device_map=places | {"model.layers.1": "disk"}, offload_folder=tmp_path / "disk")


def on_the_cpu(folder, tmp_path):
    return pytest.importorskip("accelerate").cpu_offload(from_pretrained(folder), torch.device("cpu"))


def by_whole_layers(folder, tmp_path):
    model = from_pretrained(folder)
    layers = [type(model.model.layers[0]).__name__]
    return pytest.importorskip("accelerate").disk_offload(
        model, tmp_path / "disk", "cpu", preload_module_classes=layers
    )


@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")
@pytest.mark.parametrize(
    "offloaded", [on_disk, *(pytest.param(way, marks=pytest.mark.slow) for way in (on_the_cpu, by_whole_layers))]
)
@pytest.mark.parametrize("kind", ["llama", pytest.param("mixtral", marks=pytest.mark.slow)])
def test_an_offloaded_model_converts_and_saves(kind, offloaded, source, tmp_path):
    model, expected = offloaded(source(kind), tmp_path), dense_model(kind)
    logits(model)
    for each in (model, expected):  # In two steps, so that the second moves a scale that is shared with the first.
        mx.convert(each, "nvfp4", include="*.k_proj")
        mx.convert(each, "nvfp4")
    assert_equal(logits(model), logits(expected))
    weight = model.model.layers[1].self_attn.q_proj.weight
    assert is_packed(weight) and weight.is_meta
    model.save_pretrained(tmp_path / "a")
    mx.save(model, tmp_path / "b", "mxtensor")
    for folder in "ab":
        assert_same_weights(mx.load(tmp_path / folder), expected)
    assert_equal(logits(model), logits(expected))


def test_calibrating_an_offloaded_model_is_refused_and_changes_nothing(source, tmp_path):
    model = on_disk(source("llama"), tmp_path)
    with pytest.raises(ValueError, match="are offloaded; load it without"):
        mx.convert(model, "nvfp4", calibration=[TOKENS])
    assert_equal(logits(model), logits(dense_model("llama")))
