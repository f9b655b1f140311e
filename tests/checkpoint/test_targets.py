"""Which folders may be written, by whom, and what becomes of the files in them."""

import os
import shutil
import threading
from pathlib import Path

import pytest

import mxtensor as mx
from mxtensor._checkpoint import streaming
from tests.checkpoint.support import assert_same_weights, edit_json, file_bytes, plain_model, write_folder
from tests.support.numerics import varied


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def model_folder(folder, files=None):
    return write_files(write_folder(folder, {"fc.weight": varied(8, 64)}), files or {})


def everything(folder):
    return sorted(folder.rglob("*")), file_bytes(folder)


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A model, and many ways to it."""
    (tmp_path / "models").mkdir()
    model_folder(tmp_path / "models/a", {"README.md": "a"})
    links = {
        "alias": "models/a",
        "shelf/a": "../models/a",
        "linked/model.safetensors": "../models/a/model.safetensors",
        "relinked/model.safetensors": "../linked/model.safetensors",
        "models/a/tokenizer.json": "../../shared/tokenizer.json",
    }
    write_files(tmp_path, {"shared/tokenizer.json": "{}"})
    for name, destination in links.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).symlink_to(destination)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    ("source", "target"),
    [
        *(("models/a", target) for target in ("models/a", "~/models/a/.", "alias", "new/../models/a", "models", ".")),
        *(
            ("models/a", target)
            for target in ("new/er/../../alias", "models/a/new/..", "alias/../a", "alias/new/../..")
        ),
        ("models/a/model.safetensors", "new/../alias"),
        ("alias", "models"),
        ("shelf/a", "shelf"),
        ("linked", "new/../models/a"),
        ("relinked", "linked"),
        ("models/a", "shared"),
    ],
)
def test_a_target_that_holds_the_source_is_refused_however_it_is_spelled(source, target, overwrite, home):
    before = everything(home)
    with pytest.raises(ValueError, match="holds the source's"):
        mx.quantize_checkpoint(source, target, "nvfp4", overwrite=overwrite)
    assert everything(home) == before


def test_any_other_target_is_judged_by_where_it_leads(home):
    mx.quantize_checkpoint("models/a", "new/../out", "nvfp4")
    before = file_bytes(home / "out")
    assert "model.safetensors" in before and file_bytes(Path("new/../out")) == before
    with pytest.raises(FileExistsError, match="not empty"):
        mx.quantize_checkpoint("models/a", "newer/../out", "mxfp4")
    with pytest.raises(FileExistsError, match="not empty"):
        mx.save(plain_model(), "newer/../out")
    assert file_bytes(home / "out") == before


def test_a_run_that_finishes_during_anothers_planning_is_not_replaced(tmp_path, out):
    source, first = model_folder(tmp_path / "in"), []

    def meanwhile(name):
        if not first:
            mx.save(plain_model(), out)
            first.append(everything(out))
        return False

    with pytest.raises(FileExistsError, match="not empty"):
        mx.quantize_checkpoint(source, out, "nvfp4", exclude=meanwhile)
    assert everything(out) == first[0]


def test_files_that_another_program_writes_meanwhile_are_not_replaced(tmp_path, out, monkeypatch):
    source = model_folder(tmp_path / "in")
    with monkeypatch.context() as patch, pytest.raises(FileExistsError, match="not empty"):
        patch.setattr(streaming, "check_finite", lambda *_: (out / "model.safetensors").write_text("theirs"))
        mx.quantize_checkpoint(source, out, "nvfp4")
    assert (out / "model.safetensors").read_text() == "theirs"
    monkeypatch.setattr(streaming.casts, "pack", None)  # The finished work was kept.
    assert mx.quantize_checkpoint(source, out, "nvfp4", overwrite=True).converted


def test_of_several_runs_at_once_exactly_one_succeeds(tmp_path):
    source, formats = model_folder(tmp_path / "in"), ["nvfp4", "mxfp4", "mxfp8"]
    for format in formats:
        mx.quantize_checkpoint(source, tmp_path / format, format)

    def run(format, target, all_checked, outcomes):
        try:
            mx.quantize_checkpoint(source, target, format, exclude=lambda name: all_checked.wait(60) < 0)
            outcomes[format] = "won"
        except FileExistsError:
            outcomes[format] = "refused"

    for attempt in range(10):
        shared = target, _, outcomes = tmp_path / str(attempt), threading.Barrier(len(formats)), {}
        threads = [threading.Thread(target=run, args=(format, *shared)) for format in formats]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
        assert sorted(outcomes.values()) == ["refused", "refused", "won"]
        assert file_bytes(target) == file_bytes(tmp_path / max(outcomes, key=outcomes.get))


OLD_SETTINGS = (
    "tokenizer.json tokenizer_config.json tokenizer.model tokenizer.model.v3 special_tokens_map.json added_tokens.json "
    "vocab.json vocab.txt merges.txt spiece.model sentencepiece.bpe.model tekken.json qwen.tiktoken "
    "chat_template.jinja chat_template.json additional_chat_templates/tools.jinja generation_config.json "
    "preprocessor_config.json processor_config.json pytorch_model.bin model.safetensors-00001-of-00002.safetensors"
).split()
USERS_OWN = (
    "notes.txt results.json tokenizer_notes.md vocab_study.txt my.model train.py .gitattributes runs/tokenizer.json "
    "model-copy-of-mine.safetensors"
).split()


def test_overwriting_leaves_nothing_of_the_old_model_and_all_of_the_users(tmp_path, out):
    source = model_folder(tmp_path / "in", {"tokenizer_config.json": "new", "modeling_x.py": "new"})
    mx.quantize_checkpoint(source, tmp_path / "fresh", "nvfp4")
    own = dict.fromkeys(USERS_OWN, "mine")
    model_folder(out, dict.fromkeys([*OLD_SETTINGS, "modeling_x.py"], "old") | own)
    before = everything(out)
    dry = mx.quantize_checkpoint(source, out, "nvfp4", overwrite=True, dry_run=True)
    assert everything(out) == before
    report = mx.quantize_checkpoint(source, out, "nvfp4", overwrite=True)
    assert file_bytes(out) == file_bytes(write_files(tmp_path / "fresh", own))
    assert not (out / "additional_chat_templates").exists()
    assert dry.notes == report.notes and "chat_template.jinja" in report.notes[-2] and "notes.txt" in report.notes[-1]


def test_a_users_file_of_a_side_files_name_stays_and_is_reported(tmp_path, out):
    source = model_folder(tmp_path / "in", {"README.md": "theirs", "LICENSE": "same"})
    write_files(out, {"README.md": "mine", "LICENSE": "same"})
    report = mx.quantize_checkpoint(source, out, "nvfp4", overwrite=True)
    assert (out / "README.md").read_text() == "mine" and "README.md" not in report.files
    assert report.notes[-1] == "not copied, as the target has its own: README.md"


def test_earlier_copies_go_unless_the_user_has_edited_them(tmp_path, out):
    files = ["README.md", "LICENSE", "NOTICE", "tokenizer/words.dat"]
    old = model_folder(tmp_path / "old", dict.fromkeys(files, "old"))
    try:
        os.setxattr(old, "user.test", b"")
    except (AttributeError, OSError):
        pytest.skip("needs extended attributes")
    mx.quantize_checkpoint(old, out, "nvfp4")
    (out / "NOTICE").write_text("own")
    shutil.copy2(out / "LICENSE", out / "LICENSE.saved")
    mx.quantize_checkpoint(model_folder(tmp_path / "new", {"README.md": "new"}), out, "nvfp4", overwrite=True)
    found = {path.name: path.read_text() for path in out.iterdir() if path.suffix not in (".json", ".safetensors")}
    assert "\nnew\n" in found.pop("README.md")
    assert found == {"NOTICE": "own", "LICENSE.saved": "old"}


@pytest.mark.parametrize("name", ["assets", "additional_chat_templates", ".mxtensor-unfinished"])
def test_nothing_is_changed_through_a_link_in_the_target(name, tmp_path, out):
    source = model_folder(tmp_path / "in", {f"{name}/tools.jinja": "new"})
    elsewhere = write_files(tmp_path / "elsewhere", {"tools.jinja": "mine", "other.jinja": "mine"})
    (model_folder(out) / name).symlink_to(elsewhere)
    before, old = everything(elsewhere), (out / "model.safetensors").read_bytes()
    if name == "additional_chat_templates":
        mx.quantize_checkpoint(source, out, "nvfp4", overwrite=True)
        assert file_bytes(out / name) == {"tools.jinja": b"new"}
    else:
        with pytest.raises(FileExistsError, match=f"{name} is"):
            mx.quantize_checkpoint(source, out, "nvfp4", overwrite=True)
        assert (out / "model.safetensors").read_bytes() == old
    assert everything(elsewhere) == before


def test_save_may_replace_the_folder_that_the_model_came_from(llama):
    transformers = pytest.importorskip("transformers")
    write_files(llama, {"chat_template.jinja": "mine", "README.md": "mine"})
    edit_json(llama / "generation_config.json", lambda settings: settings.update(max_new_tokens=7))
    before, model = file_bytes(llama), transformers.AutoModelForCausalLM.from_pretrained(llama)
    mx.convert(model, "mxfp4")
    mx.save(model, llama, overwrite=True)
    after, loaded = file_bytes(llama), mx.load(llama)
    assert after.keys() == before.keys()
    assert all(after[name] == before[name] for name in after if name.startswith(("tokenizer", "chat", "README")))
    assert_same_weights(loaded, model)
    assert loaded.generation_config.max_new_tokens == 7
