"""What is chosen, refused and said for llama.cpp. `make test-servers` holds it against llama.cpp itself."""

import shlex

import pytest
import torch

import mxtensor as mx
from mxtensor._cli import main
from tests.checkpoint.support import MODELS, edit_json, plain_model, settings

transformers = pytest.importorskip("transformers")


def saved(folder, kind="llama", like="llama", **changes):
    config = transformers.AutoConfig.for_model(kind, **MODELS[like] | {"intermediate_size": 64} | changes)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def test_the_report_ends_with_the_commands(tmp_path, capsys):
    out = tmp_path / "it's; $here"
    main(["quantize", str(saved(tmp_path / "in")), str(out), "--format", "nvfp4", "--for", "llama.cpp"])
    printed = capsys.readouterr().out
    file = str(out / "model.gguf")
    convert = ["python", "llama.cpp/convert_hf_to_gguf.py", str(out), "--outfile", file]
    assert shlex.split(printed.splitlines()[-1]) == [*convert, "&&", "llama-server", "--model", file]
    assert settings(out)["quant_algo"] == "W4A16_NVFP4"
    assert "8-bit integers" in printed and "Blackwell" not in printed


@pytest.mark.parametrize(
    ("kind", "changes", "options", "cause"),
    [
        ("llama", {}, {"format": "mxfp4", "to": "compressed-tensors"}, "only in nvfp4"),
        ("llama", {}, {"format": "fp8"}, "only in nvfp4"),
        ("llama", {}, {"format": "mxfp8"}, "only in nvfp4"),
        ("llama", {"intermediate_size": 192}, {"format": {"*.mlp": "fp8_block", "*": "nvfp4"}}, "inside a tile"),
        ("llama", {}, {"to": "mxtensor"}, "does not read the mxtensor layout"),
        ("llama", {"tie_word_embeddings": True}, {"head": "nvfp4"}, "no packed embeddings"),
        ("helium", {"head_dim": 32, "num_attention_heads": 2}, {}, "HeliumForCausalLM is not among"),
    ],
)
def test_it_is_refused_before_any_work(kind, changes, options, cause, tmp_path, out):
    source = saved(tmp_path / "in", kind, **changes)
    with pytest.raises(ValueError, match=cause):
        mx.quantize_checkpoint(source, out, **{"format": "nvfp4"} | options, server="llama.cpp")
    assert not out.exists()


def test_a_plain_module_is_refused(out):
    model = plain_model()
    mx.convert(model, "nvfp4")
    with pytest.raises(ValueError, match="needs a transformers model"):
        mx.save(model, out, server="llama.cpp")


def test_one_remedy_covers_every_layer_that_must_stay_dense(tmp_path, out):
    source = saved(tmp_path / "in", "olmo", intermediate_size=96)
    with pytest.raises(ValueError, match="in blocks of 64") as refusal:
        mx.quantize_checkpoint(source, out, "nvfp4", server="llama.cpp")
    patterns = shlex.split(str(refusal.value).partition("--exclude")[2])
    report = mx.quantize_checkpoint(source, out, "nvfp4", server="llama.cpp", exclude=patterns)
    assert {name.split(".")[-2] for name in report.converted} == {"v_proj", "o_proj", "gate_proj", "up_proj"}


def test_a_setting_that_it_overrules_is_noted(tmp_path, out):
    source = saved(tmp_path / "in", "qwen3_moe", "qwen3_moe", moe_intermediate_size=64, num_experts=2)
    for value in (False, True):
        edit_json(source / "config.json", lambda config, value=value: config.update(norm_topk_prob=value))
        notes = mx.quantize_checkpoint(source, out, "nvfp4", server="llama.cpp", dry_run=True).notes
        assert any("norm_topk_prob" in note for note in notes) != value
