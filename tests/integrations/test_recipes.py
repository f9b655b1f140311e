"""The recipes for Hugging Face's libraries, as a user runs them."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

import mxtensor as mx
from tests.checkpoint.support import assert_same_weights
from tests.support.models import save_with_tokenizer, tiny_model

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow


@pytest.fixture
def run(monkeypatch, capsys):
    def run(recipe, *arguments):
        monkeypatch.setattr(sys, "argv", [recipe, *map(str, arguments)])
        runpy.run_path(str(Path(__file__).parents[2] / "recipes" / recipe), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_lora_on_nvfp4_with_trainer(run, tmp_path, out):
    peft = pytest.importorskip("peft")
    model, text = tiny_model("llama"), "the quick brown fox jumps over a lazy dog. " * 15
    folder = save_with_tokenizer(model, tmp_path / "dense")
    (tmp_path / "text.txt").write_text(text)
    options = "--model", folder, "--steps", 20, "--length", 43, "--learning-rate", 0.01
    printed = run("finetune_lora.py", tmp_path / "text.txt", "--out", out, *options)
    before, after = map(float, re.search(r"held-out loss: (\S+) before, (\S+) after", printed).groups())
    assert after < before / 2
    base = transformers.AutoModelForCausalLM.from_pretrained(out / "base")
    mx.convert(model, "nvfp4")
    assert_same_weights(base, model)
    ids = torch.tensor([list(text[:43].encode())])
    assert model(ids, labels=ids).loss.item() == pytest.approx(before, abs=1e-3)
    adapted = peft.PeftModel.from_pretrained(base, out / "adapter")
    assert adapted(ids, labels=ids).loss.item() == pytest.approx(after, abs=1e-3)


@pytest.mark.parametrize("activations", [(), ("--activations", "nvfp4")])
def test_distilling_brings_the_packed_model_closer(run, tmp_path, out, activations):
    text = "the quick brown fox jumps over a lazy dog. " * 12
    folder = save_with_tokenizer(tiny_model("qwen3_moe").bfloat16(), tmp_path / "dense")
    (tmp_path / "text.txt").write_text(text)
    arguments = tmp_path / "text.txt", "--out", out, "--model", folder, "--length", 43, "--learning-rate", 0.005
    printed = run("distill.py", *arguments, *activations)
    before, after = map(float, re.search(r"divergence: (\S+) before, (\S+) after", printed).groups())
    assert after < before * 0.8
    served, original = mx.load(out, torch.float32), mx.load(folder, torch.float32)
    ids = torch.tensor([list(text[:43].encode())])
    predicted, wanted = (model(ids).logits[0].log_softmax(1) for model in (served, original))
    assert (wanted.exp() * (wanted - predicted)).sum(1).mean().item() == pytest.approx(after, abs=1e-3)
    config = json.loads((out / "config.json").read_text())
    assert (config["dtype"], config["quantization_config"]["quant_method"]) == ("bfloat16", "compressed-tensors")
    with pytest.raises(SystemExit):
        run("distill.py", *arguments)


def test_the_harness_scores_the_packed_model(run, tmp_path, monkeypatch):
    pytest.importorskip("lm_eval")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    model = tiny_model("llama")
    folder = save_with_tokenizer(model, tmp_path / "dense")
    transformers.AutoTokenizer.from_pretrained(folder, eos_token="~").save_pretrained(folder)
    pairs = [("one two", "three"), ("red green", "blue"), ("a b c", "d")]
    (tmp_path / "pairs.jsonl").write_text("\n".join(json.dumps({"start": a, "end": b}) for a, b in pairs))
    task = {
        "task": "pairs",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "pairs.jsonl")}, "cache_dir": str(tmp_path / "cache")},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "{{start}}",
        "doc_to_target": " {{end}}",
        "metric_list": [{"metric": "perplexity", "aggregation": "perplexity", "higher_is_better": False}],
    }
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks/pairs.yaml").write_text(json.dumps(task))

    @torch.no_grad()
    def perplexity():
        losses = []
        for start, end in pairs:
            ids = torch.tensor(list(f"{start} {end}".encode()))
            surprise = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
            losses.append(surprise[len(start) - 1 :].sum())
        return float(torch.stack(losses).mean().exp())

    def reported(*arguments):
        printed = run("evaluate_harness.py", *arguments, "--tasks", "pairs", "--task-folder", tmp_path / "tasks")
        return list(map(float, re.findall(r"\d+\.\d{4}", re.search(r"^pairs perplexity(.*)", printed, re.M)[1])))

    dense = perplexity()
    mx.convert(model, "nvfp4")
    packed = perplexity()
    assert packed != pytest.approx(dense, rel=1e-2)
    assert reported(folder, "--format", "nvfp4") == pytest.approx([dense, packed], rel=1e-3)
    mx.quantize_checkpoint(folder, tmp_path / "packed", "nvfp4")
    assert reported(tmp_path / "packed") == pytest.approx([packed], rel=1e-3)
