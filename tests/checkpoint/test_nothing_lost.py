"""Targets, interruptions and full disks."""

import errno
import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import mxtensor as mx
from mxtensor._checkpoint import writing
from mxtensor._checkpoint.files import staging
from mxtensor._checkpoint.files.target import Target
from tests.checkpoint.support import edit_tensors, file_bytes, plain_model, write_folder
from tests.support.numerics import varied


@pytest.fixture
def layers(tmp_path):
    """Four layers, of which each fills a shard."""
    tensors = {f"attention.{name}_proj.weight": varied(64, 64) for name in "qkvo"}
    (write_folder(tmp_path / "in", tensors) / "README.md").write_text("A model")
    return tmp_path / "in"


def quantize(source, target, format="nvfp4", **options):
    return mx.quantize_checkpoint(source, target, format, shard_size="3kB", **options)


@pytest.fixture
def whole(layers, tmp_path):
    report = quantize(layers, tmp_path / "whole")
    return file_bytes(tmp_path / "whole"), report.converted


def fail_at(monkeypatch, owner, name, count):
    """Makes a function's call of this number fail as on a full disk. Returns the list of its calls."""
    original, calls = getattr(owner, name), []

    def failing(*args, **kwargs):
        calls.append(args)
        if len(calls) == count:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, failing)
    return calls


def assert_unfinished(folder):
    assert not (folder / "config.json").exists()
    with pytest.raises(ValueError, match="is unfinished"):
        mx.load(folder)


def test_a_full_disk_keeps_finished_shards(layers, whole, out, monkeypatch):
    calls = fail_at(monkeypatch, writing, "write_safetensors", 3)
    with pytest.raises(OSError, match=r"cannot write .*model-00003-of-00004.*No space left.*run the same command"):
        quantize(layers, out)
    assert_unfinished(out)
    assert not list(out.rglob("*.safetensors"))
    assert quantize(layers, out).converted == whole[1]
    assert file_bytes(out) == whole[0] and len(calls) == 5


def test_a_failure_at_any_step_resumes_to_the_same_bytes(layers, whole, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        steps = fail_at(patch, Path, "replace", 0)
        quantize(layers, tmp_path / "counted")
    for step in range(1, len(steps) + 1):
        target = tmp_path / str(step)
        with monkeypatch.context() as patch, pytest.raises(OSError):
            fail_at(patch, Path, "replace", step)
            quantize(layers, target)
        assert_unfinished(target)
        assert quantize(layers, target).converted == whole[1]
        assert file_bytes(target) == whole[0]


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
def test_a_killed_process_resumes(layers, whole, out):
    program = """
import os, signal, sys, mxtensor
from mxtensor._checkpoint import streaming
streaming.check_finite = lambda name, q: "q_proj" in name and os.kill(os.getpid(), signal.SIGKILL)
mxtensor.quantize_checkpoint(*sys.argv[1:], "nvfp4", shard_size="3kB")
"""
    killed = subprocess.run([sys.executable, "-c", program, layers, out], cwd=Path(mx.__file__).parent.parent)
    assert killed.returncode == -signal.SIGKILL
    assert_unfinished(out)
    quantize(layers, out)
    assert file_bytes(out) == whole[0]


@pytest.mark.parametrize("change", ["source", "method"])
def test_a_different_job_starts_afresh(change, layers, out, tmp_path, monkeypatch):
    fail_at(monkeypatch, writing, "write_safetensors", 3)
    with pytest.raises(OSError):
        quantize(layers, out, method="search")
    method = "rtn" if change == "method" else "search"
    if change == "source":
        edit_tensors(layers, lambda tensors: tensors["attention.k_proj.weight"].neg_())
    quantize(layers, out, method=method)
    quantize(layers, tmp_path / "fresh", method=method)
    assert file_bytes(out) == file_bytes(tmp_path / "fresh")


def test_a_target_with_files_is_refused_unless_asked(layers, out):
    quantize(layers, out, to="modelopt")
    (out / "notes.txt").write_text("mine")
    before = file_bytes(out)
    for write in (lambda: quantize(layers, out), lambda: mx.save(plain_model(), out)):
        with pytest.raises(FileExistsError, match=r"not empty.*--overwrite"):
            write()
    assert file_bytes(out) == before
    mx.quantize_checkpoint(layers, out, "mxfp4", overwrite=True)
    assert set(file_bytes(out)) == {"README.md", "config.json", "model.safetensors", "notes.txt"}


def test_a_failed_overwrite_keeps_the_old_checkpoint(layers, whole, out):
    quantize(layers, out)
    edit_tensors(layers, lambda tensors: tensors["attention.v_proj.weight"][3].fill_(torch.nan))
    with pytest.raises(ValueError, match=r"attention\.v_proj\.weight holds NaN or infinity"):
        quantize(layers, out, "mxfp4", overwrite=True)
    assert file_bytes(out).items() >= whole[0].items()
    assert mx.quantize_checkpoint(out, out.with_name("next"), to="modelopt").converted


def test_a_failure_at_any_step_of_saving_over_a_model_leaves_it_whole(layers, monkeypatch):
    def visible_files():
        return {name: content for name, content in file_bytes(layers).items() if not name.startswith(".")}

    model, before = plain_model(), visible_files()
    mx.convert(model, "nvfp4")
    for step in itertools.count(1):
        with monkeypatch.context() as patch:
            calls = fail_at(patch, Path, "replace", step)
            try:
                mx.save(model, layers, overwrite=True, shard_size="3kB")
            except OSError:
                assert visible_files() == before
                assert mx.quantize_checkpoint(layers, layers.with_name("next"), "mxfp4", dry_run=True).converted
            else:
                break
    assert len(calls) == step - 1 > 5 and visible_files() == file_bytes(layers) != before


def test_a_target_inside_the_source_is_not_copied_into_itself(layers, whole):
    for _ in range(2):
        assert not any("copied" in note for note in quantize(layers, layers / "nvfp4", overwrite=True).notes)
    assert file_bytes(layers / "nvfp4") == whole[0]


def test_two_writers_never_share_a_target(layers, out):
    with (
        staging.staged(Target.at(out, False), None),
        pytest.raises(FileExistsError, match="another process is writing"),
    ):
        quantize(layers, out)


def test_a_faulty_checkpoint_leaves_the_model_alone(out):
    saved, model = plain_model(), plain_model()
    mx.convert(saved, "mxfp4")
    mx.save(saved, out)
    edit_tensors(out, lambda tensors: tensors["3.weight_scale"].fill_(255))
    before = [id(parameter) for parameter in model.parameters()]
    with pytest.raises(ValueError, match=r"3\.weight in .* holds NaN"):
        mx.load(out, model=model)
    assert [id(parameter) for parameter in model.parameters()] == before
