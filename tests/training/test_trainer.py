"""recipes/train_moe.py, as a user runs it."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "recipes" / "train_moe.py"
SMALL = "--width 32 --layers 1 --experts 3 --batch 4 --context 16 --validation-batches 2 --every 4 --device cpu".split()
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}


@pytest.fixture
def trainer(monkeypatch):
    spec = importlib.util.spec_from_file_location("train_moe", SCRIPT)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["train_moe.py", *map(str, arguments)])
        module.main()

    module.run = run
    return module


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_bytes(" ".join(f"{n} squared is {n * n}." for n in range(300)).encode("utf-16"))
    return path


def history(folder):
    return json.loads((folder / "log.json").read_text())["history"]


def assert_same_run(first, second, steps):
    assert history(first) == history(second)
    states = [torch.load(folder / f"step-{steps}" / "rank-0.pt")[0] for folder in (first, second)]
    assert all(map(torch.equal, states[0].values(), states[1].values()))


def test_it_learns_and_resumes_exactly_after_dying_in_a_save(trainer, text, tmp_path, monkeypatch, capsys):
    arguments, save = (text, *SMALL, "--steps", 12, "--recipe", "nvfp4", "--out"), torch.save
    trainer.run(*arguments, tmp_path / "whole")
    assert history(tmp_path / "whole")[-1]["validation"] < history(tmp_path / "whole")[0]["validation"] - 0.2
    assert (tmp_path / "whole" / "loss.png").exists() == (importlib.util.find_spec("matplotlib") is not None)

    def die_at_step_8(state, path):
        if path.parent.name == "step-8":
            path.write_bytes(b"half a file")
            raise KeyboardInterrupt
        save(state, path)

    monkeypatch.setattr(trainer, "plot", lambda *_: None)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch, "save", die_at_step_8)
        trainer.run(*arguments, tmp_path / "broken")
    trainer.run(*arguments, tmp_path / "broken")
    assert "resuming after step 4" in capsys.readouterr().out
    assert_same_run(tmp_path / "whole", tmp_path / "broken", 12)
    assert [path.name for path in (tmp_path / "broken").glob("step-*")] == ["step-12"]
    with pytest.raises(SystemExit, match="another seed"):
        trainer.run(*arguments, tmp_path / "broken", "--seed", 1)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["--validation", "missing.txt"], "cannot read"), (["--context", "9999"], "add text"), (["--width", "40"], "32")],
)
def test_bad_options_are_explained(trainer, text, capsys, arguments, words):
    with pytest.raises(SystemExit):
        trainer.run(text, *arguments)
    assert words in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.slow
def test_it_resumes_exactly_after_sigkill(trainer, text, tmp_path):
    command = [sys.executable, SCRIPT, text, *SMALL, "--steps", "200", "--recipe", "nvfp4", "--out"]
    with subprocess.Popen([*command, tmp_path / "killed"], stdout=subprocess.PIPE, env=ENVIRONMENT) as process:
        next(line for line in process.stdout if line.startswith(b"step 8/"))
        process.kill()
    assert history(tmp_path / "killed")[-1]["step"] < 200
    for name in ("killed", "whole"):
        subprocess.run([*command, tmp_path / name], check=True, env=ENVIRONMENT)
    assert_same_run(tmp_path / "whole", tmp_path / "killed", 200)


@pytest.mark.slow
def test_two_ranks_under_torchrun_follow_one_process(trainer, text, tmp_path):
    arguments = [text, *SMALL, "--steps", "8", "--out"]
    trainer.run(*arguments, tmp_path / "alone")
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0".split()
    command = [sys.executable, *torchrun, "--local-addr", "127.0.0.1", SCRIPT, *arguments, tmp_path / "two"]
    subprocess.run(command, check=True, env=ENVIRONMENT | {"GLOO_SOCKET_IFNAME": "lo"})
    for alone, two in zip(history(tmp_path / "alone"), history(tmp_path / "two"), strict=True):
        assert two == pytest.approx(alone, rel=2e-3)  # Each rank starts its own blocks of tokens.
