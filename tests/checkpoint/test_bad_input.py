"""Damaged checkpoints and impossible requests get one clear message, and merely untidy ones work."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import mxtensor as mx
from mxtensor._checkpoint.files import folders
from mxtensor._cli import main
from tests.checkpoint.support import (
    assert_same_weights,
    converted,
    edit_json,
    edit_tensors,
    file_bytes,
    plain_model,
    write_folder,
)
from tests.support.numerics import varied

INDEX, SHARD, UP = "model.safetensors.index.json", "model-00002-of-00003.safetensors", "model.layers.0.mlp.up_proj"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


@pytest.fixture(scope="module")
def originals(source, tmp_path_factory):
    root = tmp_path_factory.mktemp("packed")
    mx.quantize_checkpoint(source("llama"), root / "sharded", "nvfp4", shard_size="20kB")
    mx.quantize_checkpoint(source("mixtral"), root / "experts", "mxfp4")
    mx.quantize_checkpoint(source("llama"), root / "mxfp8", "mxfp8")
    for layout in ("compressed-tensors", "modelopt", "mxtensor"):
        mx.quantize_checkpoint(source("llama"), root / layout, "nvfp4", layout)
    return root


def cut(name, size):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:size])


def overwrite(name, content):
    return lambda folder: (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def point_index(shard):
    return lambda folder: edit_json(
        folder / INDEX, lambda index: index["weight_map"].update({f"{UP}.weight_scale": shard})
    )


def tensor(name, change):
    return lambda folder: edit_tensors(folder, lambda tensors: tensors.update({name: change(tensors.get(name))}))


def without(prefix):
    return lambda folder: edit_tensors(
        folder, lambda ts: [ts.pop(name) for name in list(ts) if name.startswith(prefix)]
    )


def config(**changes):
    return lambda folder: edit_json(folder / "config.json", lambda content: content.update(changes))


def scheme(**changes):
    return lambda folder: edit_json(folder / "config.json", lambda c: c["quantization_config"].update(changes))


def newer_header(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes().replace(rb"\"version\":1", rb"\"version\":3"))


INT4 = {"g": {"targets": ["Linear"], "weights": {"type": "int", "num_bits": 4, "group_size": 128}}}
FAULTS = [
    ("sharded", cut(SHARD, -1), f"{SHARD} is truncated"),
    ("sharded", cut(SHARD, 100), f"{SHARD} is truncated"),
    ("sharded", cut(SHARD, 0), f"{SHARD} is truncated"),
    ("sharded", lambda folder: (folder / SHARD).unlink(), f"{SHARD} is missing"),
    ("sharded", lambda folder: (folder / INDEX).unlink(), f"but no {INDEX}"),
    ("sharded", overwrite(SHARD, POINTER), f"{SHARD} is a Git LFS pointer"),
    ("sharded", overwrite(INDEX, POINTER), f"{INDEX} is a Git LFS pointer"),
    ("sharded", overwrite(SHARD, "<html>Not Found</html>"), f"{SHARD} is neither"),
    ("sharded", overwrite(SHARD, (10**9).to_bytes(8, "little") + b"{}"), "over the limit of 100,000,000"),
    ("sharded", cut(INDEX, 50), f"{INDEX} is not valid JSON"),
    ("sharded", overwrite("config.json", "[]"), "config.json must hold a JSON object"),
    ("sharded", point_index("../modelopt/model.safetensors"), "points outside its folder"),
    ("sharded", point_index("/model.safetensors"), "points outside its folder"),
    ("sharded", point_index("..\\model.safetensors"), "points outside its folder"),
    ("sharded", point_index("model-00003-of-00003.safetensors"), f"says that {UP}.weight_scale is in"),
    ("compressed-tensors", tensor(f"{UP}.weight_scale", lambda t: t.t()), f"{UP}.weight_scale in .* shape \\(4, 96\\)"),
    ("compressed-tensors", tensor(f"{UP}.weight_global_scale", torch.neg), f"global scale of {UP}.weight"),
    ("compressed-tensors", tensor(f"{UP}.weight_zero_point", lambda _: torch.ones(1)), f"{UP}.weight_zero_point in"),
    ("compressed-tensors", without(f"{UP}.weight_global"), f"lacks {UP}.weight_global_scale"),
    ("compressed-tensors", without(f"{UP}.weight_packed"), f"{UP}.weight_global_scale in .* belongs to"),
    ("compressed-tensors", scheme(config_groups=INT4), "cannot read .weights of type int"),
    ("compressed-tensors", scheme(config_groups=None), "description of .* is malformed"),
    ("compressed-tensors", scheme(transform_config={"config_groups": {"r": {}}}), "rotations"),
    ("compressed-tensors", scheme(quant_method="awq"), "quantized with 'awq'"),
    ("compressed-tensors", config(quantization_config=None), "with the config.json it came with"),
    ("modelopt", scheme(quant_algo="INT4_AWQ"), "INT4_AWQ"),
    ("modelopt", without(f"{UP}.weight_scale"), f"lacks {UP}.weight_scale"),
    ("modelopt", tensor(f"{UP}.weight_scale_2", lambda t: t.repeat(2)), f"{UP}.weight_scale_2 in"),
    (
        "modelopt",
        tensor(f"{UP}.weight_scale", lambda t: t.float().fill_(torch.nan).to(t.dtype)),
        f"{UP}.weight in .* NaN",
    ),
    ("mxfp8", tensor(f"{UP}.weight", lambda t: t.float().fill_(-torch.nan).to(t.dtype)), f"{UP}.weight in .* NaN"),
    ("mxtensor", newer_header, "version 3 .* upgrade mxtensor"),
    ("mxtensor", scheme(version=3), "version 3 .* upgrade mxtensor"),
    ("mxtensor", tensor(f"{UP}.weight.block_scale", lambda t: t[:, 1:]), f"{UP}.weight.block_scale in"),
]
MISFITS = [
    ("modelopt", without("model.norm"), "lacks model.norm.weight"),
    ("modelopt", config(intermediate_size=128), r"down_proj.weight has shape \(64, 96\)"),
    ("modelopt", config(model_type="custom"), "never run; build the model yourself"),
    ("experts", without("model.layers.1.block_sparse_moe.experts.1.w3"), "lacks expert 1"),
]


@pytest.mark.parametrize(
    ("original", "damage", "message"), FAULTS, ids=lambda value: value if isinstance(value, str) else ""
)
def test_damage_is_named(original, damage, message, originals, tmp_path, out):
    folder = shutil.copytree(originals / original, tmp_path / "model")
    damage(folder)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        mx.load(folder)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        mx.quantize_checkpoint(folder, out, to="mxtensor")
    assert not list(out.glob("[!.]*"))


@pytest.mark.parametrize(("original", "damage", "message"), MISFITS)
def test_weights_that_do_not_fit_the_model_are_named(original, damage, message, originals, tmp_path):
    folder = shutil.copytree(originals / original, tmp_path / "model")
    damage(folder)
    with pytest.raises(ValueError, match=message):
        mx.load(folder)


@pytest.fixture(scope="module")
def small_file(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("small"), plain_model()
    mx.convert(model, "nvfp4")
    mx.save(model, folder, "mxtensor")
    return folder / "model.safetensors", (folder / "model.safetensors").read_bytes()


@settings(max_examples=150)
@given(st.floats(0, 1), st.sampled_from(b'019-.,:"[]{}\\ xU\xff'))
@pytest.mark.filterwarnings("ignore")
def test_a_corrupt_header_never_crashes(small_file, position, byte):
    path, content = small_file[0], bytearray(small_file[1])
    content[int(position * (7 + int.from_bytes(content[:8], "little")))] = byte
    path.write_bytes(content)
    try:
        model = mx.load(path, model=plain_model())
    except ValueError as error:
        assert path.name in str(error) or "weight" in str(error)
    else:
        assert model(torch.ones(2, 64)).isfinite().all()


def test_the_number_of_tensors_is_limited(originals, monkeypatch):
    monkeypatch.setattr(folders, "MAX_TENSORS", 10)
    with pytest.raises(ValueError, match="tensors, over the limit of 10"):
        mx.load(originals / "sharded")


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickle_is_never_run(tmp_path, out):
    torch.save({"fc.weight": Touches(tmp_path / "ran")}, tmp_path / "model.bin")
    with pytest.raises(ValueError, match=r"model\.bin holds Python objects"):
        mx.quantize_checkpoint(tmp_path / "model.bin", out, "nvfp4")
    assert not (tmp_path / "ran").exists()


def test_a_truncated_pickle_is_named(tmp_path, out):
    torch.save(plain_model().state_dict(), tmp_path / "model.bin")
    cut("model.bin", -500)(tmp_path)
    with pytest.raises(ValueError, match=r"model\.bin is truncated"):
        mx.quantize_checkpoint(tmp_path / "model.bin", out, "nvfp4")


def test_a_models_own_code_is_never_run(llama, out):
    (llama / "custom.py").write_text("raise SystemExit('it ran')")
    config(auto_map={"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"})(llama)
    assert len(mx.quantize_checkpoint(llama, out, "mxfp4").converted) == 14
    assert type(mx.load(out)).__module__.startswith("transformers.")
    config(model_type="custom")(llama)
    assert len(mx.quantize_checkpoint(llama, out, "mxfp4", overwrite=True).converted) == 14


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_non_finite_weights_are_named(format, value, llama, out):
    edit_tensors(llama, lambda tensors: tensors[f"{UP}.weight"][5, 7].fill_(value))
    with pytest.raises(ValueError, match=f"{UP}.weight holds NaN or infinity"):
        mx.quantize_checkpoint(llama, out, format)
    assert f"{UP}.weight" in mx.quantize_checkpoint(llama, out, format, exclude=UP).skipped


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs a format"),
        (
            {"format": "mxfp6_e2m3", "to": "compressed-tensors"},
            "compressed-tensors stores nvfp4, mxfp4, mxfp8, fp8, .*, but .* --to mxtensor",
        ),
        ({"format": "mxfp4", "to": "modelopt"}, "modelopt stores nvfp4, mxfp8"),
        ({"format": "nvfp4", "activations": "mxfp8", "to": "modelopt"}, "modelopt has no scheme"),
        ({"format": "mxfp4", "to": "gpt-oss"}, "only for gpt-oss models"),
        ({"format": "mxfp4", "to": "quark"}, "cannot write the layout 'quark'"),
        ({"format": "nvfp4", "activations": "nvfp4", "to": "compressed-tensors"}, "needs a calibrated scale"),
        ({"format": "nvfp4", "method": "gptq"}, "needs calibration data"),
        ({"format": "nvfp4", "method": "best"}, "unknown method"),
        ({"format": "nvfp4", "exclude": "mlp"}, "matches no weight"),
        ({"format": "nvfp4", "exclude": "*"}, "no weight of .* would be packed"),
        ({"format": "nvfp4", "shard_size": "big"}, "a shard size is"),
    ],
)
def test_impossible_requests_write_nothing(options, message, source, out):
    with pytest.raises(ValueError, match=message):
        mx.quantize_checkpoint(source("llama"), out, **options)
    assert not out.exists()


@pytest.mark.parametrize(
    ("width", "arguments", "message"),
    [
        (100, ("mxfp4",), "whole blocks of 32, but 0.weight has 100 inputs"),
        (64, ("mxfp4", 0), "along their inputs"),
        (64, ("nvfp4", 1, None, "row"), "varies by row"),
    ],
)
def test_save_refuses_what_a_layout_would_change(width, arguments, message, out):
    model = plain_model(width)
    model[0].weight = nn.Parameter(mx.quantize(varied(96, width), *arguments), False)
    with pytest.raises(ValueError, match=message):
        mx.save(model, out, "compressed-tensors")
    mx.save(model, out, "mxtensor")
    assert_same_weights(mx.load(out, model=plain_model(width)), model)


def test_packing_part_of_a_fused_group_is_noted(source, out):
    report = mx.quantize_checkpoint(source("llama"), out, "mxfp8", exclude="*.0.*.k_proj")
    assert len(report.notes) == 1 and "0.self_attn.k_proj.weight and" in report.notes[0]


def test_a_missing_path_is_not_taken_for_a_hub_id(tmp_path, out):
    for path in (tmp_path / "absent", "./absent", "absent.safetensors"):
        with pytest.raises(FileNotFoundError, match="there is no file or folder"):
            mx.quantize_checkpoint(path, out, "nvfp4")
    with pytest.raises(ValueError, match="holds no tensors"):
        mx.load(write_folder(tmp_path / "empty", {}))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_hub_cache_with_accents_and_json_from_windows(encoding, originals, tmp_path, monkeypatch, capsys):
    repository, revision = tmp_path / "modèle à moi" / "models--someone--tiny", "0" * 40
    for name in ("blobs", "refs", "trees", f"snapshots/{revision}"):
        (repository / name).mkdir(parents=True)
    (repository / "refs/main").write_text(revision)
    never_fetched = {"format_version": 1, "files": {"README.md": {"size": 1, "blob_id": revision}}}
    (repository / f"trees/{revision}.json").write_text(json.dumps(never_fetched))
    for number, (name, content) in enumerate(file_bytes(originals / "sharded").items()):
        if name.endswith(".json"):
            content = json.dumps(json.loads(content), indent=1).replace("\n", "\r\n").encode(encoding)
        (repository / "blobs" / str(number)).write_bytes(content)
        (repository / "snapshots" / revision / name).symlink_to(f"../../blobs/{number}")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    target = tmp_path / "été 2"
    assert main(["quantize", "someone/tiny", str(target), "--to", "modelopt"]) == 0
    assert not any(path.is_symlink() for path in target.iterdir())
    assert json.loads((target / "tokenizer.json").read_text("utf-8"))["model"]
    assert_same_weights(mx.load(target), converted("llama", "nvfp4"), 1)
    assert main(["generate", "someone/tiny", "--prompt", "hi", "--max-new-tokens", "2"]) == 0, capsys.readouterr().err
