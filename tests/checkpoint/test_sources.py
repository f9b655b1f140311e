"""Sources that are incomplete, at odds with their configuration, changing or absurd, and their side files."""

import json
import os
import shutil

import pytest
import torch

import mxtensor as mx
from mxtensor._checkpoint import streaming
from mxtensor._checkpoint.files import containers
from mxtensor._cli import main
from tests.checkpoint.support import TOKENS, edit_json, edit_tensors, file_bytes, plain_model, write_folder
from tests.checkpoint.test_bad_input import POINTER, UP, config, overwrite, tensor, without
from tests.support.numerics import varied

MISFITS = [
    ("llama", config(num_hidden_layers=3), "lacks model.layers.2"),
    ("llama", config(num_hidden_layers=1), "holds model.layers.1, which the model in its config.json does not have"),
    ("llama", config(vocab_size=64), r"embed_tokens.weight has shape \(128, 64\)"),
    ("llama", config(num_key_value_heads=4), r"k_proj.weight has shape \(32, 64\)"),
    ("llama", config(tie_word_embeddings=False), "lacks lm_head.weight"),
    ("llama", config(mlp_bias=True), "lacks model.layers.0.mlp.down_proj.bias"),
    ("llama", config(hidden_act="none"), "cannot build a LlamaForCausalLM"),
    ("llama", tensor(f"{UP}.bias", lambda _: torch.ones(96)), f"holds {UP}.bias, which"),
    ("llama", tensor("model.norm.weight", lambda t: t.int()), "stored as torch.int32"),
    ("llama", without("model.norm"), "lacks model.norm.weight"),
    ("llama", overwrite("generation_config.json", "{"), "generation_config.json is not valid JSON"),
    ("llama", overwrite("generation_config.json", POINTER), "generation_config.json is a Git LFS pointer"),
    ("llama", overwrite("generation_config.json", '{"max_new_tokens": -1}'), "rejects .*generation_config.json"),
    ("mixtral", without("model.layers.1.block_sparse_moe.experts.2"), "lacks expert 2"),
    ("mixtral", config(num_local_experts=2), "the model has 2 experts"),
    ("granitemoe", config(num_local_experts=4), r"has shape \(3, "),
    ("gpt2", config(n_positions=8), "wpe.weight has shape"),
]


@pytest.mark.parametrize(("kind", "damage", "message"), MISFITS, ids=lambda v: v if isinstance(v, str) else "")
def test_a_source_at_odds_with_its_configuration_is_refused(kind, damage, message, source, tmp_path, out):
    folder = shutil.copytree(source(kind), tmp_path / "in")
    damage(folder)
    for dry_run in (True, False):
        with pytest.raises(ValueError, match=message):
            mx.quantize_checkpoint(folder, out, "nvfp4", dry_run=dry_run)
    assert not out.exists()


def test_a_layer_for_predicting_further_tokens_is_no_contradiction(llama, out):
    config(num_hidden_layers=1)(llama)
    tensor("model.layers.1.eh_proj.weight", lambda _: varied(64, 128))(llama)
    assert "model.layers.1.eh_proj.weight" in mx.quantize_checkpoint(llama, out, "nvfp4").skipped


def test_missing_layers_of_an_unknown_class_are_noted(llama, out):
    config(model_type="custom", num_hidden_layers=3)(llama)
    assert "to 3, but the weights hold 2" in mx.quantize_checkpoint(llama, out, "nvfp4").notes[1]


def test_generate_never_fills_a_missing_weight_with_random_numbers(llama, capsys):
    without(UP)(llama)
    assert main(["generate", str(llama), "--prompt", "hi", "--max-new-tokens", "1"]) == 1
    assert f"lacks {UP}.weight" in capsys.readouterr().err


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e4m3fn])
def test_a_result_that_would_not_load_is_not_written(dtype, tmp_path, out):
    model = plain_model()
    model[2].register_buffer("weight", torch.ones(4, 4).to(dtype))  # Readers would take it for packed codes.
    model[2].register_buffer("weightscale", torch.ones(()))  # Without scales, float8 values would be a source.
    with pytest.raises(ValueError, match=r"would not load.*2\.weight"):
        mx.quantize_checkpoint(write_folder(tmp_path / "in", model.state_dict()), out, "mxfp4", "compressed-tensors")
    mx.convert(model, "mxfp4")
    with pytest.raises(ValueError, match=r"would not load.*2\.weight"):
        mx.save(model, out, "compressed-tensors")
    assert not out.exists()


def rewrite_keeping_size_and_time(path):
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(b"  ")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


CHANGES = {
    "rewritten": lambda folder: rewrite_keeping_size_and_time(folder / "model.safetensors"),
    "replaced": lambda folder: edit_tensors(folder, lambda tensors: tensors[f"{UP}.weight"].neg_()),
    "emptied": lambda folder: os.truncate(folder / "model.safetensors", 0),
    "removed": lambda folder: (folder / "model.safetensors").unlink(),
    "configured": config(rms_norm_eps=0.1),
    "retokenized": overwrite("tokenizer.json", "{}"),
}


def before_call(monkeypatch, owner, name, number, action):
    original, calls = getattr(owner, name), []

    def wrapper(*args):
        calls.append(None)
        if len(calls) == number:
            action()
        return original(*args)

    monkeypatch.setattr(owner, name, wrapper)


@pytest.mark.parametrize("change", CHANGES)
def test_a_source_that_changes_while_it_is_read_is_refused(change, llama, out, monkeypatch):
    # At this point a piece of the file has been taken, and its values are about to be used.
    before_call(monkeypatch, streaming.casts, "pack", 3, lambda: CHANGES[change](llama))
    with pytest.raises(ValueError, match="changed while it was read"):
        mx.quantize_checkpoint(llama, out, "mxfp4")
    assert not list(out.glob("[!.]*"))


def test_a_change_during_calibration_or_loading_is_refused(llama, out, monkeypatch):
    def batches(model, tokenizer):
        CHANGES["replaced"](llama)
        return [TOKENS]

    with pytest.raises(ValueError, match="changed while it was read"):
        mx.quantize_checkpoint(llama, out, "mxfp4", calibration=batches)
    before_call(monkeypatch, containers.Extent, "read", 3, lambda: CHANGES["rewritten"](llama))
    with pytest.raises(ValueError, match="changed while it was read"):
        mx.load(llama)


def test_a_log_beside_the_source_may_grow(llama, out, monkeypatch):
    (llama / "nohup.out").write_text("")
    before_call(monkeypatch, streaming.casts, "pack", 3, lambda: (llama / "nohup.out").write_text("running"))
    assert "nohup.out" in mx.quantize_checkpoint(llama, out, "mxfp4").files


def test_every_side_file_is_copied_or_named(llama, tmp_path, out):
    copied = {"fingerprint": "a", "docs/deep/page.md": "b"}
    reasons = {
        "tokenizer.model": "Git LFS pointer",
        "docs/figure.png": "Git LFS pointer",
        ".gitattributes": "hidden",
        "docs/.keep": "hidden",
        "pytorch_model.bin": "other weights",
        "training_args.bin": "other weights",
    }
    for name in [*copied, *reasons, "docs/onnx/model.onnx"]:
        (llama / name).parent.mkdir(parents=True, exist_ok=True)
        (llama / name).write_text(POINTER if "LFS" in reasons.get(name, "") else copied.get(name, "c"))
    for name, destination in {
        "linked": tmp_path,
        "dangling": "absent",
        "loop": "loop",
        "LICENSE": "fingerprint",
    }.items():
        (llama / name).symlink_to(destination)
    os.mkfifo(llama / "pipe")
    reasons |= {"docs/onnx": "other weights", "linked": "links to folders", "pipe": "not regular"}
    reasons |= dict.fromkeys(["dangling", "loop"], "missing")
    notes = mx.quantize_checkpoint(llama, out, "nvfp4").notes
    named = {name: why for why, _, names in (note.rpartition(": ") for note in notes) for name in names.split(", ")}
    assert named.keys() == reasons.keys() and all(reasons[name] in named[name] for name in reasons)
    assert not any(os.path.lexists(out / name) for name in reasons)
    assert (
        file_bytes(out).items() >= {name: text.encode() for name, text in (copied | {"LICENSE": "a"}).items()}.items()
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_json_side_files_become_plain_utf8(encoding, llama, out):
    (llama / "added_tokens.json").write_bytes('{"é": 1}'.encode(encoding))
    mx.quantize_checkpoint(llama, out, "mxfp4")
    assert (out / "added_tokens.json").read_bytes() == '{"é": 1}'.encode()


@pytest.mark.parametrize("name", ["tokenizer.json", "chat_template.jinja"])
def test_a_tokenizer_that_is_a_pointer_is_named_as_one(name, llama, capsys):
    (llama / name).write_text(POINTER)
    assert main(["generate", str(llama), "--prompt", "hi", "--max-new-tokens", "1"]) == 1
    assert f"{name} is a Git LFS pointer" in capsys.readouterr().err


def test_files_that_stay_on_the_hub_are_named(llama, out, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    monkeypatch.setattr(hub, "snapshot_download", lambda *_, **__: str(llama))
    monkeypatch.setattr(hub, "list_repo_files", lambda *_, **__: [*os.listdir(llama), "2_Dense/model.safetensors"])
    notes = mx.quantize_checkpoint("someone/tiny", out, "nvfp4").notes
    assert notes == ["not copied, as they were not downloaded: 2_Dense/model.safetensors"]


# Each is only just past its limit, so that a release without the limit fails the test and spares the machine.
ABSURD = [
    ({"num_hidden_layers": 10_001}, "sets num_hidden_layers to 10,001, over the limit of 10,000"),
    ({"vision_config": {"depths": [2, 1e5]}}, "sets depths to 100,000"),
    ({"num_local_experts": 100_001}, "limit of 100,000"),
    ({"num_labels": 1_000_001}, "limit of 1,000,000"),
    ({"max_position_embeddings": 10**9 + 1}, "limit of 1,000,000,000"),
    ({"notes": [0] * 1_000_001}, "more values than the limit"),
    ({"notes": json.loads("[" * 60 + "]" * 60)}, "nested deeper than the limit"),
]


@pytest.mark.parametrize(("changes", "message"), ABSURD, ids=lambda v: v if isinstance(v, str) else "")
def test_a_configuration_past_the_limits_is_refused_before_it_is_parsed(changes, message, llama, out, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("transformers").AutoConfig, "from_pretrained", None)
    config(**changes)(llama)
    for attempt in (lambda: mx.load(llama), lambda: mx.quantize_checkpoint(llama, out, "nvfp4")):
        with pytest.raises(ValueError, match=message):
            attempt()


def test_a_model_is_not_built_far_past_what_its_weights_could_fill(llama, monkeypatch):
    monkeypatch.setattr("mxtensor._model.limits.SPARE_PARTS", 100)
    assert mx.load(llama)
    config(num_hidden_layers=100)(llama)
    with pytest.raises(ValueError, match="more modules and parameters than the limit of 300;"):
        mx.load(llama)
    assert len(torch.nn.ModuleList(torch.nn.ReLU() for _ in range(400))) == 400


def test_tables_that_a_model_computes_are_limited(tmp_path, out):
    transformers = pytest.importorskip("transformers")
    sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "vocab_size": 8, "rotary_dim": 16}
    transformers.GPTJForCausalLM(transformers.GPTJConfig(**sizes)).save_pretrained(tmp_path / "in")
    edit_json(tmp_path / "in/config.json", lambda content: content.update(n_positions=10**8))
    with pytest.raises(ValueError, match=r"6,400,000,000 bytes of tables such as .*embed_positions, over the limit"):
        mx.quantize_checkpoint(tmp_path / "in", out, "mxfp4")


def test_large_numbers_that_size_nothing_are_accepted(llama, out):
    config(num_parameters=10**12, num_train_tokens=10**13, layer_rope_theta=[1e12], label2id={"layers": 10**5})(llama)
    assert mx.quantize_checkpoint(llama, out, "mxfp4").converted
