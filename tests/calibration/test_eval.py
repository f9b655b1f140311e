"""`mxtensor eval`, checked against figures worked out directly."""

import json

import pytest
import torch
from torch.distributions import Categorical, kl_divergence

import mxtensor as mx
from mxtensor._cli import main
from tests.calibration.test_gptq import converted
from tests.support.models import save_with_tokenizer, tiny_model

TEXT = " ".join(f"{number * number} is a square." for number in range(100))
SMALL = ["--windows", "2", "--length", "48", "--calibration-windows", "8", "--device", "cpu"]


@pytest.fixture
def saved(tmp_path):
    model = tiny_model("llama")
    (tmp_path / "text.txt").write_text(TEXT)
    return model, save_with_tokenizer(model, tmp_path / "model"), str(tmp_path / "text.txt")


def results_of(capsys, *arguments):
    assert main(["eval", *arguments, *SMALL, "--json", "-"]) == 0
    return {row["name"]: row for row in json.loads(capsys.readouterr().out)["results"]}


@torch.no_grad()
def test_its_figures_match_a_direct_computation(saved, capsys):
    original, folder, text = saved
    results = results_of(capsys, folder, "--format", "mxfp4", "--format", "NVFP4", "--text", text)
    assert list(results) == ["original", "mxfp4 rtn", "nvfp4 search"]
    ids = torch.tensor(list(TEXT[:96].encode())).view(2, 48)
    expected = original(ids, labels=ids, output_hidden_states=True)
    assert results["original"]["perplexity"] == pytest.approx(expected.loss.exp().item(), rel=1e-4)
    for name in ("mxfp4 rtn", "nvfp4 search"):
        (model, report), row = converted(original, name.split()[0]), results[name]
        actual = model(ids, labels=ids, output_hidden_states=True)
        divergence = kl_divergence(Categorical(logits=expected.logits), Categorical(logits=actual.logits))
        agreement = (actual.logits.argmax(2) == expected.logits.argmax(2)).float().mean()
        first, wanted = actual.hidden_states[1], expected.hidden_states[1]
        assert row["bytes"] == report.bytes_after < results["original"]["bytes"]
        assert row["perplexity"] == pytest.approx(actual.loss.exp().item(), rel=1e-3)
        assert row["kl_divergence"] == pytest.approx(divergence.mean().item(), rel=1e-2)
        by_window = divergence.mean(1)
        assert row["worst_window"] == by_window.argmax()
        assert row["worst_window_kl"] == pytest.approx(by_window.max().item(), rel=1e-2)
        assert row["kl_standard_error"] == pytest.approx(by_window.diff().abs().item() / 2, rel=2e-2)
        assert row["top1_agreement"] == pytest.approx(agreement.item(), abs=0.011)
        assert len(row["layer_errors"]) == 2
        error = ((first - wanted).norm(dim=2) / wanted.norm(dim=2)).mean()
        assert row["layer_errors"][0] == pytest.approx(error.item(), rel=1e-2)


def test_with_no_options_it_needs_no_data_and_writes_a_table_json_and_a_plot(saved, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    files = ["--json", str(tmp_path / "out.json"), "--plot", str(tmp_path / "errors.svg")]
    assert main(["eval", saved[1], *SMALL, *files]) == 0
    table, document = capsys.readouterr().out, json.loads((tmp_path / "out.json").read_text())
    assert document["version"] == 1 and "the model's own text" in table
    assert [row["name"] for row in document["results"]] == ["original", "mxfp8 rtn", "nvfp4 search", "mxfp4 rtn"]
    for row, line in zip(document["results"][1:], table.splitlines()[2:], strict=False):
        assert line.startswith(row["name"]) and f"{row['kl_divergence']:.4f}" in line
        assert line.split()[-2:] == [f"{row[key]:.4f}" for key in ("kl_standard_error", "worst_window_kl")]
        assert row["name"] in (tmp_path / "errors.svg").read_text()


def test_methods_compare_side_by_side(saved, capsys):
    _, folder, text = saved
    options = ["--format", "mxfp4", "--method", "gptq", "rtn", "--calibration", text, "--text", text]
    results = results_of(capsys, folder, *options)
    assert results["mxfp4 gptq"]["kl_divergence"] < 0.7 * results["mxfp4 rtn"]["kl_divergence"]


def test_one_smoothed_row_leaves_no_trace_in_the_next(saved, capsys):
    _, folder, text = saved
    options = [folder, "--method", "rtn", "--calibration", text, "--text", text, "--smooth", "--format"]
    second = results_of(capsys, *options, "mxfp4", "mxfp8")["mxfp8 rtn, smoothed"]
    assert second == results_of(capsys, *options, "mxfp8")["mxfp8 rtn, smoothed"]
    plain = results_of(capsys, folder, "--text", text, "--format", "mxfp8")["mxfp8 rtn"]
    assert second["kl_divergence"] != plain["kl_divergence"]


@pytest.mark.parametrize("activations", [None, "nvfp4"])
def test_a_saved_checkpoint_scores_as_it_did_in_memory(activations, saved, tmp_path, capsys):
    from mxtensor._cli.options import load_language_model
    from mxtensor._quantization.calibration.text import calibration_batches

    _, folder, text = saved
    model, tokenizer = load_language_model(folder, None)
    mx.convert(
        model, "nvfp4", activations, calibration=calibration_batches(text, model, tokenizer, windows=8, length=48)
    )
    mx.save(model, target := str(tmp_path / "packed"))
    tokenizer.save_pretrained(target)
    options = [
        "--text",
        text,
        "--calibration",
        text,
        "--format",
        "nvfp4",
        *(["--activations", activations] * bool(activations)),
    ]
    _, loaded, direct = results_of(capsys, folder, "--checkpoint", target, *options).values()
    assert loaded["kl_divergence"] == pytest.approx(direct["kl_divergence"], rel=0.02)
    (alone,) = results_of(capsys, target, "--text", text).values()
    assert alone["perplexity"] == pytest.approx(loaded["perplexity"]) and alone["kl_divergence"] is None
    assert main(["eval", target, "--format", "mxfp4"]) == 1
    assert "already quantized" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--text", "absent.txt"], "no file absent.txt"),
        (["--method", "gptq"], "--calibration self"),
        (["--method", "rtn", "--calibration", "self"], "nothing here uses"),
        (["--smooth"], "smoothing measures the activations"),
        (["--json", "absent/out.json"], "folder that exists"),
        (["--length", "1"], "at least two tokens"),
        (["--format", "nvfp4", "--bits-per-weight", "3", *SMALL], "need 4.5 bits"),
    ],
)
def test_bad_options_name_the_cause(arguments, message, saved, capsys):
    assert main(["eval", saved[1], *arguments]) == 1
    assert message in capsys.readouterr().err


def test_results_are_never_written_over_an_input(saved, capsys):
    _, folder, text = saved
    for path in (text, f"{folder}/../model/config.json"):
        assert main(["eval", folder, *SMALL, "--text", text, "--json", path]) == 1
        assert "is one of this command's inputs" in capsys.readouterr().err
