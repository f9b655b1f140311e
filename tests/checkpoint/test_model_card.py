"""The card of a quantized copy, as the Hub's client and a Markdown parser read it."""

import os
import shutil

import pytest
import yaml

import mxtensor as mx
from tests.checkpoint.support import write_folder
from tests.support.numerics import varied

ModelCard = pytest.importorskip("huggingface_hub").ModelCard
MarkdownIt = pytest.importorskip("markdown_it").MarkdownIt

BODY = "# Café\n\n© 2025 Société Générale d'Études, à Besançon.\n\n| Test | Score |\n|---|---|\n| MMLU | 70.1 |"
CARD = f"""---
license: llama3.1
language: [fr, no]
extra_gated_prompt: |
  Agree first.
  ---
tags: [chat, onnx, fp8]
base_model: [lab/pretrained, /home/ada/runs/7]
base_model_relation: finetune
new_version: lab/next
model-index:
- name: tuned
  results:
  - task: {{type: text-generation}}
    dataset: {{name: MMLU, type: cais/mmlu}}
    metrics: [{{type: accuracy, value: 70.1}}]
---
{BODY}
"""


def model(folder, card=CARD, name="README.md"):
    folder.parent.mkdir(parents=True, exist_ok=True)
    write_folder(folder, {"fc.weight": varied(8, 64)})
    if card is not None:
        (folder / name).write_bytes(card if isinstance(card, bytes) else card.encode())
    return folder


@pytest.fixture
def cached(tmp_path):
    return tmp_path / "hub/models--some-lab--tuned_v1.5/snapshots" / ("a" * 40)


def card_of(source, target, format="nvfp4", **options):
    report = mx.quantize_checkpoint(source, target, format, **options)
    assert "README.md" in report.files
    return ModelCard.load(target / "README.md"), report


def test_it_names_its_base_and_claims_none_of_its_scores(cached, out):
    for name in ("LICENSE", "USE_POLICY.md", "eval_results.json"):
        (model(cached) / name).write_text("{}")
    card, report = card_of(cached, out)
    assert (card.data.base_model, card.data["base_model_relation"]) == ("some-lab/tuned_v1.5", "quantized")
    assert card.data.eval_results is None and card.data.get("new_version") is None
    assert card.data.tags == ["chat", "nvfp4", "compressed-tensors", "mxtensor"]
    assert (card.data.license, card.data["extra_gated_prompt"]) == ("llama3.1", "Agree first.\n---\n")
    assert "language: [fr, no]\n" in (out / "README.md").read_text()
    own, _, quoted = card.text.partition("were not measured on this copy")
    assert BODY in quoted and "lab/pretrained" in quoted and "70.1" not in own
    assert all(words in own for words in ("| nvfp4 |", "Built with Llama", "(LICENSE)", "(USE_POLICY.md)"))
    assert report.notes[-1].endswith("original's scores: eval_results.json")
    assert not (out / "eval_results.json").exists()


def test_a_local_folder_gives_away_no_path_and_takes_no_parent_for_its_base(tmp_path, out):
    card, report = card_of(model(tmp_path / "secret"), out)
    assert card.data.base_model is None and "has no base_model" in report.notes[-1]
    assert not any(word in card.content for word in ("secret", tmp_path.name, "/home/ada"))


def test_only_a_model_from_the_hub_gets_a_card_without_having_one(cached, tmp_path, out):
    assert card_of(model(cached, None), out)[0].data.base_model == "some-lab/tuned_v1.5"
    assert "README.md" not in mx.quantize_checkpoint(model(tmp_path / "in", None), out, "nvfp4", overwrite=True).files
    assert not (out / "README.md").exists()


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (CARD.encode("utf-8-sig"), "README.md"),
        (CARD.encode("utf-16"), "README.md"),
        (CARD.encode("cp1252"), "README.md"),
        (CARD.replace("\n", "\r\n"), "README.md"),
        ("\n\n" + CARD.replace("---\n", "--- \n", 1), "README.md"),
        (CARD, "readme.md"),
    ],
    ids=["bom", "utf-16", "cp1252", "crlf", "spaces", "lower case"],
)
def test_how_a_card_was_saved_makes_no_difference(data, name, tmp_path, out):
    expected, plain = card_of(model(tmp_path / "plain"), tmp_path / "expected")
    _, report = card_of(model(tmp_path / "in", data, name), out)
    assert (out / "README.md").read_bytes() == (tmp_path / "expected/README.md").read_bytes()
    assert report.files == plain.files and BODY in expected.text


@pytest.mark.parametrize(
    "line", ["title: a: b", "\ttabbed: 1", "date: 2024-13-01", "x: !!python/name:os.getcwd", "a: *b", "x: '```", "\x00"]
)
def test_broken_metadata_keeps_its_licence_and_is_quoted(line, tmp_path, out):
    front = f"license: other\nlicense_name:\n  own-terms\n# A remark\n{line}\nmetrics: [wer]\n"
    card, report = card_of(model(tmp_path / "in", f"---\n{front}---\nText"), out)
    assert (card.data.license, card.data.license_name, card.data.metrics) == ("other", "own-terms", None)
    fences = [token.content for token in MarkdownIt().parse(card.text) if token.type == "fence"]
    assert fences == [front.replace("\x00", "\ufffd")] and "broken metadata" in report.notes[-1]


@pytest.mark.parametrize("text", ["", "Only text", "---\n---\nText", "---\nnever closed", "---\nA rule\n---\nText"])
def test_a_card_without_metadata_loses_no_text(text, tmp_path, out):
    card, _ = card_of(model(tmp_path / "in", text), out)
    assert card.data.to_dict().keys() == {"base_model_relation", "tags"}
    assert all(line in card.text for line in text.splitlines() if line != "---")


@pytest.mark.parametrize(
    "name", ["`a` <img src=x> [b](c)", "a\n\n# b\n---\nbase_model: c/d", "*a* | b: #c", "``", "1.10"]
)
def test_names_stay_text(name, tmp_path, out):
    front = yaml.safe_dump({"license": "other", "license_name": name, "tags": [name]})
    source = model(tmp_path / "in", f"---\n{front}---\n")
    (source / "LICENSE) ![x](y) `z`").write_text("")
    card, _ = card_of(source, out)
    assert (card.data.license_name, card.data.tags[0], card.data.base_model) == (name, name, None)
    spans = [span for token in MarkdownIt().parse(card.text) for span in token.children or ()]
    assert {span.type for span in spans} == {"text", "softbreak", "code_inline", "link_open", "link_close"}
    shown = [span.content for span in spans if span.type == "code_inline"]
    assert shown == [" ".join(name.split()), "LICENSE) ![x](y) `z`"]


def test_quantizing_a_copy_again_replaces_what_was_said_of_it(cached, tmp_path, out):
    card_of(model(cached), tmp_path / "first")
    card, _ = card_of(tmp_path / "first", out, "mxfp4")
    assert card.data.base_model == "some-lab/tuned_v1.5" and "nvfp4" not in card.content
    assert card.text.count(BODY) == card.text.count("# The original's") == card.text.count("lab/pretrained") == 1


def test_overwriting_knows_our_card_without_extended_attributes_until_it_is_edited(cached, tmp_path, out, monkeypatch):
    monkeypatch.delattr(os, "setxattr", raising=False)
    card_of(model(cached), out)
    assert "mxfp4" in card_of(cached, out, "mxfp4", overwrite=True)[0].data.tags
    edited = (out / "README.md").read_text().replace("## Licence", "My own scores\n\n## Licence")
    (out / "README.md").write_text(edited)
    report = mx.quantize_checkpoint(cached, out, "nvfp4", overwrite=True)
    assert (out / "README.md").read_text() == edited and report.notes[-1].endswith("has its own: README.md")
    assert "My own scores" in card_of(out, tmp_path / "next", "mxfp4")[0].text
    shutil.copyfile(cached / "README.md", out / "README.md")  # As release 0.1.0 left it.
    assert "nvfp4" in card_of(cached, out, overwrite=True)[0].data.tags
