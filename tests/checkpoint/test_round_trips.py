"""Streaming, saving and loading all give the bytes that `convert` gives in memory."""

import itertools
import json
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st
from torch import nn

import mxtensor as mx
from mxtensor._checkpoint import entries, streaming
from mxtensor._tensor import with_activations
from tests.checkpoint.support import (
    MODELS,
    assert_same_weights,
    converted,
    dense_model,
    edit_json,
    edit_tensors,
    file_bytes,
    logits,
    plain_model,
    raw_tensors,
    safetensors,
    settings,
    write_folder,
)
from tests.support.numerics import DTYPES, FORMATS, MAIN_FORMATS, assert_equal, is_packed, relative_error, varied

LAYOUTS = ["compressed-tensors", "modelopt", "mxtensor"]


@pytest.mark.parametrize(
    ("kind", "format", "layout"),
    [
        *itertools.product(MODELS, ["nvfp4"], ["compressed-tensors", "mxtensor"]),
        *itertools.product(["llama", "granitemoe"], ["mxfp4", "mxfp8"], ["compressed-tensors"]),
        *itertools.product(["mixtral", "gpt2"], ["nvfp4", "mxfp8"], ["modelopt"]),
        ("gpt_oss", "mxfp6_e2m3", "mxtensor"),
    ],
)
def test_streamed_checkpoint_loads_as_the_converted_model(kind, format, layout, source, out, monkeypatch):
    monkeypatch.setattr(entries, "PIECE_VALUES", 1500)
    mx.quantize_checkpoint(source(kind), out, format, layout, shard_size="20kB")
    loaded, expected = mx.load(out), converted(kind, format)
    assert (out / "model.safetensors.index.json").exists()
    assert_same_weights(loaded, expected, layout == "compressed-tensors")
    assert relative_error(logits(loaded), logits(expected)) <= (0.01 if layout == "compressed-tensors" else 0)
    assert not loaded.training and not any(p.requires_grad for p in loaded.parameters() if is_packed(p))


@pytest.mark.filterwarnings("ignore:.*own loader cannot read")
@pytest.mark.parametrize("kind", MODELS)
def test_save_writes_what_streaming_does(kind, source, out, tmp_path):
    report = mx.quantize_checkpoint(source(kind), out, "nvfp4")
    assert ("own loader cannot read" in repr(report)) == (kind in ("gpt2", "granitemoe", "gpt_oss"))
    mx.save(converted(kind, "nvfp4"), tmp_path / "saved")
    assert file_bytes(tmp_path / "saved")["model.safetensors"] == file_bytes(out)["model.safetensors"]
    assert settings(tmp_path / "saved") == settings(out)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral", "granitemoe", "gpt_oss"])
def test_dense_checkpoints_load_as_in_transformers(kind, source):
    assert_equal(logits(mx.load(source(kind))), logits(dense_model(kind)))


@pytest.mark.parametrize("kind", ["gpt2", "granitemoe"])
def test_changing_layout_copies_the_bytes(kind, source, tmp_path, monkeypatch):
    mx.quantize_checkpoint(source(kind), tmp_path / "0", "nvfp4", "modelopt")
    expected = mx.load(tmp_path / "0")
    monkeypatch.setattr(streaming.casts, "pack", None)
    for step, (layout, format) in enumerate([("mxtensor", None), ("compressed-tensors", "nvfp4"), ("modelopt", None)]):
        report = mx.quantize_checkpoint(tmp_path / str(step), tmp_path / str(step + 1), format, layout)
        assert report.converted and all(layer.error is None for layer in report.converted.values())
        assert_same_weights(mx.load(tmp_path / str(step + 1)), expected, step > 0)
    assert not (tmp_path / "2" / "hf_quant_config.json").exists()


def test_gpt_oss_experts_survive_being_split_and_joined(source, tmp_path):
    mx.quantize_checkpoint(source("gpt_oss"), tmp_path / "a", "mxfp4", "gpt-oss")
    mx.quantize_checkpoint(tmp_path / "a", tmp_path / "b", "mxfp4")
    assert "model.layers.0.mlp.experts.2.up_proj.bias" in raw_tensors(tmp_path / "b")
    mx.quantize_checkpoint(tmp_path / "b", tmp_path / "c", to="gpt-oss")
    assert file_bytes(tmp_path / "c") == file_bytes(tmp_path / "a")


def test_another_format_is_rounded_from_the_decoded_values(source, tmp_path):
    mx.quantize_checkpoint(source("llama"), tmp_path / "a", "mxfp8", exclude="*.o_proj")
    report = mx.quantize_checkpoint(tmp_path / "a", tmp_path / "b", "mxfp4")
    before, after = (mx.load(tmp_path / name).model.layers[0] for name in "ab")
    assert_equal(after.mlp.up_proj.weight.qdata, mx.quantize(before.mlp.up_proj.weight, "mxfp4").qdata)
    assert "left dense by the source" in report.skipped["model.layers.0.self_attn.o_proj.weight"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_fused_layers_share_a_global_scale_across_shards(layout, source, out):
    mx.quantize_checkpoint(source("llama"), out, "nvfp4", layout, method="rtn", shard_size=1)
    layer, dense = mx.load(out).model.layers[1], dense_model("llama").model.layers[1]
    for group in (["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"], ["mlp.gate_proj", "mlp.up_proj"]):
        maxima = [float(dense.get_submodule(name).weight.detach().abs().max()) for name in group]
        scales = {float(layer.get_submodule(name).weight.global_scale) for name in group}
        assert len(set(maxima)) > 1 and len(scales) == 1
        assert scales.pop() == pytest.approx(max(maxima) / 2688, rel=1e-6)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_mixed_recipes_are_honoured(layout, source, out):
    choices = {"format": {"*.self_attn": "mxfp8", "*.0.mlp": "nvfp4"}, "activations": {"*.0.self_attn": "mxfp8"}}
    mx.quantize_checkpoint(source("mixtral"), out, to=layout, **choices)
    assert_same_weights(mx.load(out), converted("mixtral", **choices), 1)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_static_input_scales_are_saved_for_each_expert(layout, out):
    model = converted("qwen3_moe", "nvfp4")
    for module in model.modules():
        for name, q in list(module.named_parameters(recurse=False)):
            if is_packed(q):
                scale = torch.rand(len(q)) + 0.01 if q.dim() == 3 else 0.003
                setattr(module, name, nn.Parameter(with_activations(q.detach(), "nvfp4", scale), False))
    mx.save(model, out, layout)
    assert_same_weights(mx.load(out), model, layout == "compressed-tensors")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_packed_embedding_stays_tied(layout, source, out):
    mx.quantize_checkpoint(source("llama"), out, "mxfp8", layout, include="*")
    model = mx.load(out)
    assert model.lm_head.weight is model.model.embed_tokens.weight and is_packed(model.lm_head.weight)
    assert not any(name.startswith("lm_head") for name in raw_tensors(out))


def test_a_head_that_differs_from_the_embedding_is_not_tied(llama):
    edit_tensors(llama, lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"] * 2}))
    model = mx.load(llama)
    assert_equal(model.lm_head.weight, model.model.embed_tokens.weight * 2)


def test_load_takes_a_dtype_and_the_generation_settings(llama, out):
    edit_json(llama / "generation_config.json", lambda config: config.update(max_new_tokens=7))
    mx.quantize_checkpoint(llama, out, "mxfp4")
    model = mx.load(out, torch.float32, "cpu")
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
    assert logits(model).dtype == torch.float32 and model.generation_config.max_new_tokens == 7


def test_unknown_tensors_and_other_files_pass_through(llama, out):
    extra = {"mtp.proj.weight": varied(32, 64), "mtp.steps": torch.arange(3), "mtp.mask": torch.tensor(-torch.inf)}
    edit_tensors(llama, lambda tensors: tensors.update(extra))
    for name in ("LICENSE", "templates/tools.jinja", "original/consolidated.pth", "original/params.json", ".git/HEAD"):
        (llama / name).parent.mkdir(exist_ok=True)
        (llama / name).write_bytes(b"text\r\n")
    before = file_bytes(llama)
    report = mx.quantize_checkpoint(llama, out, "nvfp4")
    written = file_bytes(out)
    assert file_bytes(llama) == before
    assert set(before) - set(written) == {"original/consolidated.pth", "original/params.json", ".git/HEAD"}
    assert all(written[name] == before[name] for name in set(written) - {"config.json", "model.safetensors"})
    assert sorted(report.files) == sorted(written) and "original" in report.notes[0]
    for name, tensor in extra.items():
        assert_equal(raw_tensors(out)[name], tensor)
    assert "mtp.proj" in settings(out)["ignore"]
    with pytest.warns(UserWarning, match="has no use for mtp.mask and 2 more"):
        mx.load(out)


def test_the_report_gives_true_sizes_and_errors(source, out):
    dry = mx.quantize_checkpoint(source("llama"), out, "mxfp4", exclude="*.1.mlp", dry_run=True)
    assert not out.exists()
    report = mx.quantize_checkpoint(source("llama"), out, "mxfp4", exclude="*.1.mlp")
    dense, packed = dense_model("llama").state_dict(), mx.load(out).state_dict()
    assert report.bytes_before == sum(tensor.nbytes for tensor in raw_tensors(source("llama")).values())
    assert report.bytes_after == dry.bytes_after == sum(tensor.nbytes for tensor in raw_tensors(out).values())
    assert report.converted.keys() == {name for name, tensor in packed.items() if is_packed(tensor)}
    for name, layer in report.converted.items():
        assert layer.error == pytest.approx(relative_error(packed[name].dequantize(torch.float32), dense[name]), 1e-3)
    assert report.skipped["model.layers.1.mlp.up_proj.weight"] == "matched by exclude"
    assert json.loads(json.dumps(report.to_dict()))["version"] == 1


def test_the_error_of_a_large_weight_is_estimated_closely(tmp_path, out, monkeypatch):
    monkeypatch.setattr(entries, "PIECE_VALUES", 10_000)
    weight = torch.randn(2048, 256)
    report = mx.quantize_checkpoint(write_folder(tmp_path / "in", {"fc.weight": weight}), out, "nvfp4", method="rtn")
    exact = relative_error(mx.quantize(weight, "nvfp4").dequantize(), weight)
    assert report.converted["fc.weight"].error == pytest.approx(exact, rel=0.02)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_plain_modules_save_and_load(layout, device, out):
    model, x = plain_model(), torch.randn(5, 64)
    mx.convert(model, "mxfp8", "mxfp8")
    mx.save(model, out, layout)
    empty = plain_model().to(device)
    assert mx.load(out, model=empty) is empty
    assert_same_weights(empty, model)
    assert_equal(empty(x), model(x))


@examples(max_examples=40)
@given(
    st.sampled_from(FORMATS),
    st.lists(st.integers(0, 40), min_size=1, max_size=4),
    st.integers(0, 3),
    st.sampled_from(DTYPES),
    st.sampled_from([None, *MAIN_FORMATS]),
)
def test_our_layout_holds_any_packed_tensor(tmp_path_factory, format, shape, axis, dtype, activations):
    folder, holder, empty = tmp_path_factory.mktemp("any"), nn.Module(), nn.Module()
    scales = "row" if format == "nvfp4" else None
    q = mx.quantize(varied(*shape, dtype=dtype), format, axis % len(shape), "floor", scales)
    holder.value = nn.Parameter(with_activations(q, activations), False)
    empty.value = nn.Parameter(torch.empty(shape, dtype=dtype))
    mx.save(holder, folder, "mxtensor")
    assert_same_weights(mx.load(folder / "model.safetensors", model=empty), holder)
    assert empty.value._spec.scale_rule == "floor"


def torch_opens_safely(path):
    try:
        torch.load(path, weights_only=True)
    except pickle.UnpicklingError:
        return False
    return True


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("container", ["safetensors", "zip", "legacy", "nested"])
def test_single_files(container, dtype, tmp_path, out):
    model = plain_model().to(dtype)
    tensors, path = model.state_dict(), tmp_path / "weights"
    if container == "safetensors":
        safetensors.save_file(tensors, path)
    else:
        tensors["0.weight"] = tensors["0.weight"].t().contiguous().t()
        tensors["3.weight"] = torch.cat([tensors["3.weight"] * 2, tensors["3.weight"]])[32:]
        content = {"epoch": 3, "state_dict": tensors} if container == "nested" else tensors
        torch.save(content, path, _use_new_zipfile_serialization=container != "legacy")
    if container == "legacy" and not torch_opens_safely(path):
        with pytest.raises(ValueError, match=r"format from before 1\.6.*save it again"):
            mx.quantize_checkpoint(path, out, "mxfp4")
        return
    mx.quantize_checkpoint(path, out, "mxfp4")
    mx.convert(model, "mxfp4")
    assert_same_weights(mx.load(out, model=plain_model().to(dtype)), model)


def test_a_pytorch_file_with_packed_tensors_keeps_them(tmp_path, out):
    model = plain_model()
    mx.convert(model, "nvfp4")
    torch.save(model.state_dict(), tmp_path / "packed.pt")
    mx.quantize_checkpoint(tmp_path / "packed.pt", out, to="modelopt")
    assert_same_weights(mx.load(out, model=plain_model()), model)


def test_sharded_pytorch_folders(llama, out):
    tensors = dense_model("llama").state_dict()  # With the head, which shares the embedding's storage.
    shard_of = {name: f"pytorch_model-0000{len(name) % 2 + 1}-of-00002.bin" for name in tensors}
    for shard in set(shard_of.values()):
        torch.save({name: tensor for name, tensor in tensors.items() if shard_of[name] == shard}, llama / shard)
    (llama / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shard_of}))
    (llama / "model.safetensors").unlink()
    mx.quantize_checkpoint(llama, out, "mxfp4")
    model = mx.load(out)
    assert_same_weights(model, converted("llama", "mxfp4"))
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral", "granitemoe"])
def test_layers_are_recognised_without_the_model_class(kind, source, tmp_path):
    known = mx.quantize_checkpoint(source(kind), tmp_path / "known", "nvfp4", "mxtensor")
    unknown = write_folder(tmp_path / "in", raw_tensors(source(kind)), {"model_type": "custom", "dtype": "bfloat16"})
    report = mx.quantize_checkpoint(unknown, tmp_path / "guessed", "nvfp4", "mxtensor")
    assert "recognised by their names" in report.notes[0]
    assert report.converted == known.converted
    assert file_bytes(tmp_path / "guessed")["model.safetensors"] == file_bytes(tmp_path / "known")["model.safetensors"]


def test_weights_that_a_layout_has_no_names_for_stay_dense(tmp_path, out):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 4}
    transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**sizes)).save_pretrained(tmp_path / "in")
    reasons = mx.quantize_checkpoint(tmp_path / "in", out, "mxfp8", "compressed-tensors").skipped
    assert any(name.endswith("in_proj_weight") and "named layers" in reason for name, reason in reasons.items())
    assert is_packed(mx.load(out).head.mlp.fc1.weight)


def test_files_whose_tensors_are_not_aligned(tmp_path, out):
    weight = varied(8, 64)
    content = safetensors.save({"fc.weight": weight})
    end = 8 + int.from_bytes(content[:8], "little")
    (tmp_path / "odd").write_bytes((end - 7).to_bytes(8, "little") + content[8:end] + b" " + content[end:])
    mx.quantize_checkpoint(tmp_path / "odd", out, "mxfp4")
    assert_equal(raw_tensors(out)["fc.weight_packed"], mx.quantize(weight, "mxfp4").qdata)


def test_no_packed_weight_is_ever_dense_in_memory(source, out, monkeypatch):
    sizes, pack = [], streaming.casts.pack
    monkeypatch.setattr(entries, "PIECE_VALUES", 1024)
    monkeypatch.setattr(streaming.casts, "pack", lambda x, *rest: sizes.append(x.numel()) or pack(x, *rest))
    report = mx.quantize_checkpoint(source("mixtral"), out, "nvfp4")
    assert max(sizes) <= 1024 and len(sizes) > len(report.converted)
    monkeypatch.setattr(streaming.casts, "unpack", None)
    assert is_packed(mx.load(out).model.layers[0].mlp.experts.gate_up_proj)


def test_experts_that_are_not_packed_alike_are_decoded_with_a_warning(source, out):
    mx.quantize_checkpoint(source("mixtral"), out, "mxfp4")
    expected, layer = (
        mx.load(out).model.layers[0].mlp.experts.down_proj.dequantize(),
        "model.layers.0.block_sparse_moe.experts.1.w2",
    )

    def decode_one(tensors):
        del tensors[f"{layer}.weight_packed"], tensors[f"{layer}.weight_scale"]
        tensors[f"{layer}.weight"] = expected[1]

    edit_tensors(out, decode_one)
    with pytest.warns(UserWarning, match="experts.down_proj are not all packed alike"):
        assert_equal(mx.load(out).model.layers[0].mlp.experts.down_proj, expected)
