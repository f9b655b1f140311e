import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

import mxtensor as mx
from mxtensor._cli import main
from tests.support.models import save_with_tokenizer, tiny_model


def greedy(model, text, tokens):
    ids = torch.tensor([list(text.encode())])
    return bytes(model.generate(ids, do_sample=False, max_new_tokens=tokens)[0, len(text) :].tolist()).decode()


@pytest.mark.parametrize("template, seen", [(None, "hello"), ("<{{ messages[0].content }}>", "<hello>")])
def test_generate_streams_the_converted_models_answer(template, seen, tmp_path, capsys):
    model = tiny_model("mixtral")
    folder = save_with_tokenizer(model, tmp_path / "a model", template)
    unquantized = greedy(model, seen, 12)
    mx.convert(model, "mxfp4", "mxfp4")
    expected = greedy(model, seen, 12)
    options = ["--format", "MXFP4", "--activations", "mxfp4", "--max-new-tokens", "12", "--device", "cpu"]
    assert main(["generate", folder, "--prompt", "hello", *options]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith(expected) and expected != unquantized
    assert "12 on cpu.product" in printed and re.search(r"[\d.]+ kB -> [\d.]+ kB", printed) and "tokens/s" in printed


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["./absent"], "no folder"),
        (["{empty}"], "config.json"),
        (["{model}", "--prompt", " "], "prompt is empty"),
        (["{model}", "--prompt", "x" * 3000], "shorten it"),
        (["{model}", "--device", "nowhere"], "--device cpu"),
        (["{model}", "--temperature", "-1"], "--temperature"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message, tmp_path, capsys):
    folders = {"model": save_with_tokenizer(tiny_model("llama"), tmp_path / "model"), "empty": tmp_path}
    capsys.readouterr()
    assert main(["generate", "--prompt", "hi", *(argument.format(**folders) for argument in arguments)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("mxtensor: error: ") and message in line


def test_an_unknown_format_lists_the_known_ones(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["generate", "model", "--prompt", "hi", "--format", "fp4"])
    assert "mxfp4, mxint8, nvfp4" in capsys.readouterr().err


def test_a_missing_extra_says_what_to_install(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert main(["generate", str(tmp_path), "--prompt", "hi"]) == 1
    assert ".[transformers]" in capsys.readouterr().err


def test_doctor_says_what_runs_and_why(capsys):
    assert main(["doctor"]) == 0
    assert re.search(r"1 row +runs: cpu.product", capsys.readouterr().out)
    with mx.use_backends("-cpu", "-triton"):
        main(["doctor"])
    assert re.search(r"runs: reference.product\s+not cpu.product: excluded", capsys.readouterr().out)


def test_the_conversion_recipe(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["convert_model.py", save_with_tokenizer(tiny_model("mixtral"), tmp_path)])
    runpy.run_path(str(Path(__file__).parents[1] / "recipes" / "convert_model.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert (
        "experts.gate_up_proj" in printed and "runs: cpu.product" in printed and "predictions are unchanged" in printed
    )
