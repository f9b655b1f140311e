"""Default exports of each family give vLLM's logits, and the comparison can fail."""

import shlex

import pytest
import torch

import mxtensor as mx
from tests.checkpoint.support import edit_tensors
from tests.servers.families import FAMILIES, tiny_family
from tests.servers.oracle import EXACT, assert_served_alike, errors, logits_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*without mxtensor")]

EXPORTS = [("nvfp4", None), ("mxfp4", None), ("nvfp4", "modelopt")]
# vLLM cannot load gpt-oss in NVFP4, which test_refusals.py covers.
DEFAULTS = [(kind, *export) for kind in FAMILIES for export in EXPORTS if (kind, export[0]) != ("gpt_oss", "nvfp4")]
PUBLISHED = ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"]
PROMPT = "The capital of France is Paris, and the river that runs through that city is the Seine."


@pytest.mark.parametrize(("kind", "format", "layout"), DEFAULTS)
def test_a_default_export_gives_the_same_logits(kind, format, layout, vllm, family, out, record_property):
    report = mx.quantize_checkpoint(family(kind), out, format, layout)
    assert shlex.split(report.command) == ["vllm", "serve", str(out)]
    record_property("error", assert_served_alike(vllm, out))


@pytest.mark.parametrize("kind", ["granitemoe", "qwen3_5", "gemma3", "deepseek_v32", "llama4", "gpt_oss"])
def test_so_does_a_model_that_was_converted_in_memory(kind, vllm, out):
    model = tiny_family(kind)
    mx.convert(model, "mxfp4" if kind == "gpt_oss" else "nvfp4", include="*.experts" if kind == "gpt_oss" else None)
    mx.save(model, out, server="vllm")
    assert_served_alike(vllm, out)


@pytest.mark.parametrize("layout", ["compressed-tensors", "modelopt"])
@pytest.mark.parametrize("kind", ["llava", "paddleocr_vl"])
def test_towers_that_vllm_names_otherwise_stay_dense(kind, layout, vllm, family, out):
    mx.quantize_checkpoint(family(kind), out, "nvfp4", layout)
    assert_served_alike(vllm, out)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model_gives_the_same_logits(name, format, vllm, out, record_property):
    transformers = pytest.importorskip("transformers")
    mx.quantize_checkpoint(name, out, format, server="vllm")
    tokens = transformers.AutoTokenizer.from_pretrained(out)(PROMPT).input_ids
    record_property("error", assert_served_alike(vllm, out, tokens))


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
def test_the_comparison_tells_an_export_from_its_source(format, vllm, family, out):
    mx.quantize_checkpoint(family("mixtral"), out, format)
    assert errors(vllm.serve(out).logits, logits_of(tiny_family("mixtral"))).median() > 10 * EXACT


@pytest.mark.parametrize(
    ("kind", "layer"),
    [
        ("llama", "model.layers.1.self_attn.k_proj"),
        ("qwen3_5", "model.language_model.layers.0.linear_attn.in_proj_z"),
        ("qwen3_moe", "model.layers.0.mlp.experts.2.up_proj"),
    ],
)
def test_the_comparison_tells_a_scale_that_vllm_drops(kind, layer, vllm, family, out):
    """The folder still means one model, which mx.load reads, but vLLM keeps one scale for a fused set."""
    mx.quantize_checkpoint(family(kind), out, "nvfp4")
    edit_tensors(out, lambda stored: stored[f"{layer}.weight_global_scale"].mul_(1.25))
    assert errors(vllm.serve(out).logits, logits_of(mx.load(out, dtype=torch.float32))).max() > 10 * EXACT
    with pytest.raises(ValueError, match="different global scales"):
        mx.quantize_checkpoint(out, out.parent / "again", server="vllm")
