"""The docs' examples run, and their links lead somewhere."""

import re
from functools import partial
from pathlib import Path

import pytest
import torch

import mxtensor as mx
from scripts import api_reference
from tests.support.diffusion import ABSENT, flux_pipeline
from tests.support.models import save_with_tokenizer, tiny_model

ROOT = Path(__file__).parents[1]
PAGES = {page.stem: page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def examples(page):
    return re.findall(r"```python\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "page", ["README", "formats", "operations", "conversion", "accuracy", "training", "finetuning", "torchao"]
)
def test_self_contained_examples(page):
    pytest.importorskip({"conversion": "peft", "torchao": "torchao"}.get(page, "torch"))
    assert examples(page)
    exec("\n".join(examples(page)), {})


def test_checkpoint_examples(tmp_path, monkeypatch):
    gguf = pytest.importorskip("gguf")
    monkeypatch.chdir(tmp_path)
    name = save_with_tokenizer(tiny_model("llama"), tmp_path / "original")
    model_examples = [text.replace(HUB_MODEL, name) for text in examples("checkpoints")]
    (gguf_example,) = examples("layouts")
    net, q, writer = (
        torch.nn.Linear(32, 4),
        mx.quantize(torch.randn(4, 64), "mxfp4"),
        gguf.GGUFWriter("model.gguf", "llama"),
    )
    mx.convert(net, "mxfp4")

    def finish_file():
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    names = {"torch": torch, "net": net, "Net": lambda: torch.nn.Linear(32, 4)}
    names |= {"q": q, "writer": writer, "finish": finish_file}
    exec("\n".join([*model_examples, gguf_example.replace("tensors = ", "finish(); tensors = ")]), names)
    assert torch.equal(names["net"].weight, net.weight) and torch.equal(names["tensors"]["blk.0.ffn_up.weight"], q)
    assert isinstance(names["model"].model.layers[0].mlp.up_proj.weight, mx.NVFP4Tensor)


@pytest.mark.slow
def test_hugging_face_examples(tmp_path, monkeypatch):
    flux = pytest.importorskip("diffusers").FluxPipeline
    monkeypatch.setattr(flux, "from_pretrained", partial(flux.from_pretrained, **ABSENT))
    monkeypatch.chdir(tmp_path)
    flux_pipeline().save_pretrained(tmp_path / "pipeline")
    text = "\n".join(examples("huggingface")).replace("black-forest-labs/FLUX.1-schnell", "pipeline")
    names = {}
    exec(text.replace(HUB_MODEL, save_with_tokenizer(tiny_model("llama"), tmp_path / "original")), names)
    for model in (names["model"], names["transformer"], names["pipeline"].text_encoder):
        assert any(isinstance(weight, mx.NVFP4Tensor) for weight in model.parameters())


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        assert not heading or heading in anchors(path), (target, heading)


def test_the_api_reference_is_current():
    for library in ("diffusers", "gguf", "peft", "torchao", "transformers"):
        pytest.importorskip(library)
    assert api_reference.PAGE.read_text() == api_reference.render(), "run `make docs`"
