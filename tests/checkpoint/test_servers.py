"""What exports do for vLLM and SGLang, and what the report says of them. tests/servers checks that against vLLM."""

import json
import re
import shlex

import pytest
from torch import nn

import mxtensor as mx
from mxtensor._checkpoint.streaming import Quantization
from mxtensor._cli import main
from tests.checkpoint.support import TOKENS, assert_same_weights, converted, edit_json, raw_tensors, settings
from tests.servers.families import tiny_family

pytestmark = pytest.mark.filterwarnings("ignore:.*without mxtensor")


def is_matched(layer, names):
    return any(re.match(name[3:], layer) if name.startswith("re:") else name == layer for name in names)


def test_gpt_oss_takes_the_only_layout_in_which_servers_read_it(source, out):
    report = mx.quantize_checkpoint(source("gpt_oss"), out / "streamed", "mxfp4")
    assert report.layout == "gpt-oss" and report.command
    model = converted("gpt_oss", "mxfp4", include="*.experts")
    mx.save(model, out / "saved")
    assert settings(out / "saved") == settings(out / "streamed")
    assert_same_weights(mx.load(out / "streamed"), model)


@pytest.mark.parametrize(
    "options",
    [
        {"format": "nvfp4"},
        {"format": "mxfp4", "to": "compressed-tensors"},
        {"format": "mxfp4", "include": ["*.experts", "*.o_proj"]},
        {"format": "mxfp4", "activations": "mxfp4"},
    ],
)
def test_what_that_layout_cannot_hold_is_still_written_with_a_note(options, source, out):
    report = mx.quantize_checkpoint(source("gpt_oss"), out, dry_run=True, **options)
    assert report.layout == "compressed-tensors" and any("o_proj" in name for name in report.converted)
    assert report.command is None and "--to gpt-oss" in str(report)


@pytest.mark.parametrize("head", ["nvfp4", "mxfp8"])
def test_a_packed_head_is_targeted_by_name_wherever_a_server_puts_it(head, source, out):
    mx.quantize_checkpoint(source("mixtral"), out, "nvfp4", head=head, method="rtn")
    (group,) = (group for group in settings(out)["config_groups"].values() if head in group["format"])
    assert all(is_matched(name, group["targets"]) for name in ("lm_head", "language_model.lm_head"))


def test_a_tower_stays_dense_under_the_names_that_servers_know(out):
    model = tiny_family("gemma3")
    mx.convert(model, "nvfp4", method="rtn")
    mx.save(model, out, server="vllm")
    tower = [name for name in raw_tensors(out) if "vision_tower" in name]
    assert tower and all(name.startswith("vision_tower.vision_model.") and "scale" not in name for name in tower)
    assert is_matched("vision_tower.vision_model.encoder.layers.0.self_attn.qkv_proj", settings(out)["ignore"])
    assert_same_weights(mx.load(out), model, 1)


def test_routing_that_transformers_leaves_unsaid_is_written_out(tmp_path, out):
    tiny_family("deepseek_v3").save_pretrained(tmp_path / "in")
    assert "scoring_func" not in (tmp_path / "in/config.json").read_text()
    mx.quantize_checkpoint(tmp_path / "in", out, "mxfp4")
    assert json.loads((out / "config.json").read_text())["scoring_func"] == "sigmoid"
    edit_json(out / "config.json", lambda config: config.update(scoring_func="softmax"))
    assert "follows scoring_func='softmax'" in str(mx.quantize_checkpoint(out, tmp_path / "again", dry_run=True))


@pytest.mark.parametrize(
    ("server", "kind", "options", "words"),
    [
        ("vllm", "gpt_oss", {"format": "nvfp4"}, "only in the gpt-oss layout"),
        ("vllm", "llama", {"format": "nvfp4", "activations": "mxfp8"}, "with mxfp8 activations"),
        ("vllm", "gpt2", {"format": "mxfp8"}, "Conv1D"),
        ("vllm", "llama", {"format": "nvfp4", "include": "*"}, "embedding"),
        ("vllm", "mixtral", {"format": "nvfp4", "exclude": "*.down_proj"}, "experts in"),
        ("vllm", "llama", {"format": "nvfp4", "activations": "mxfp8"}, "nvfp4 weights with mxfp8 activations"),
        ("sglang", "llama", {"format": "mxfp8", "to": "compressed-tensors"}, "give --activations mxfp8"),
        ("sglang", "llama", {"format": "mxfp4", "bits_per_weight": 6}, "give --activations mxfp8"),
        ("sglang", "llama", {"format": "fp8", "to": "modelopt"}, "no FP8_PER_CHANNEL_PER_TOKEN"),
        ("sglang", "mixtral", {"format": "mxfp4"}, "MXFP4 experts, which it would skip"),
        ("sglang", "mixtral", {"format": "nvfp4", "head": "nvfp4"}, "output head dense"),
        ("sglang", "mixtral", {"format": "nvfp4", "exclude": "*.experts"}, "Mixtral's names"),
        ("sglang", "mixtral", {"format": "fp8"}, "experts"),
    ],
)
def test_a_server_refuses_before_any_work_and_nobody_else_does(server, kind, options, words, source, out, monkeypatch):
    monkeypatch.setattr(Quantization, "_pieces", lambda *given: pytest.fail("a weight was read"))
    monkeypatch.setattr("mxtensor._checkpoint.calibrating.promote", lambda *given: pytest.fail("layers were ranked"))
    with pytest.raises(ValueError, match=f"{server} could not serve.*{words}"):
        mx.quantize_checkpoint(source(kind), out, server=server, **options)
    assert not out.exists()
    report = mx.quantize_checkpoint(source(kind), out, dry_run=True, **options)
    assert report.converted and (server != "vllm" or (report.command is None and words in str(report)))


def test_a_refusal_names_the_exclusion_that_mends_it(source, out):
    options = {"include": ["*_proj", "*.gate", "*.experts"], "server": "vllm", "dry_run": True}
    with pytest.raises(ValueError, match="routers") as refusal:
        mx.quantize_checkpoint(source("qwen3_moe"), out, "nvfp4", **options)
    patterns = shlex.split(str(refusal.value).partition("--exclude")[2])
    assert mx.quantize_checkpoint(source("qwen3_moe"), out, "nvfp4", exclude=patterns, **options).command


def test_a_server_gets_the_first_layout_that_it_can_load(source, out):
    assert mx.quantize_checkpoint(source("llama"), out, "mxfp8", server="sglang", dry_run=True).layout == "modelopt"


def test_fused_layers_that_came_with_scales_of_their_own_are_refused(out):
    model = converted("llama", "nvfp4", method="rtn")
    layer = model.model.layers[0].self_attn.k_proj
    layer.weight = nn.Parameter(mx.quantize(layer.weight.dequantize() * 3, "nvfp4"), requires_grad=False)
    with pytest.raises(ValueError, match=r"k_proj.* have different global scales"):
        mx.save(model, out, server="sglang")
    assert not out.exists()


def test_a_model_that_is_no_language_model_is_refused(out):
    model = nn.Sequential(nn.Linear(32, 32))
    mx.convert(model, "nvfp4")
    with pytest.raises(ValueError, match="serves language models"):
        mx.save(model, out, server="vllm")


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
def test_the_report_says_that_weight_only_mx_is_not_served_so(format, source, out):
    notes = mx.quantize_checkpoint(source("llama"), out, format, dry_run=True).notes
    assert any(f"vLLM has no weight-only {format}" in note for note in notes)


@pytest.mark.parametrize(
    ("server", "start"), [("vllm", ["vllm", "serve"]), ("SGLang", ["sglang", "serve", "--model-path"])]
)
def test_the_report_ends_with_a_command_in_which_the_folder_stays_text(server, start, source, tmp_path, capsys):
    folder = str(tmp_path / "it's $(a); `b` c")
    main(["quantize", str(source("llama")), folder, "--format", "nvfp4", "--for", server, "--dry-run"])
    assert shlex.split(capsys.readouterr().out.splitlines()[-1]) == [*start, folder]


@pytest.mark.slow
def test_the_command_asks_for_the_cache_that_was_calibrated(source, out):
    options = {"kv_cache": "fp8", "calibration": [TOKENS], "method": "rtn"}
    report = mx.quantize_checkpoint(source("llama"), out, "nvfp4", server="sglang", **options)
    assert report.command.endswith("--kv-cache-dtype fp8_e4m3")
