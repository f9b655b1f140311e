"""The model card of a quantized copy: what it is, what it comes from, and under which licence."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import mxtensor
from mxtensor._checkpoint.files.markdown import CARD, Card, Field, code, code_block, is_unedited_card, read_card
from mxtensor._checkpoint.report import CheckpointReport
from mxtensor._quantization.report import format_bytes

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
LICENCE_FILE = re.compile(r"[^/]*(licen[sc]e|notice|copying|use_policy)[^/]*", re.IGNORECASE)
# What is true of the original alone. A widget's examples hold its answers.
NOT_INHERITED = re.compile(
    r"model[-_]index|eval[-_]results|metrics|widget|model_name|new_version|quantized_by|base_models?(_\w+)?"
)
# Tags for scores, for exports that are not copied, and for an earlier quantization.
STALE_TAG = re.compile(
    r"model-index|eval-results|onnx|gguf|openvino|coreml|transformers\.js|base_model:.*|mlx|awq|gptq|quark|torchao"
    r"|compressed-tensors|modelopt|auto-round|(mx|nv)?(fp|int)[468](_\w+)?|bf16|fp16|\d+-?bit",
    re.IGNORECASE,
)
# The words that these licences want shown with every derivative.
ATTRIBUTIONS = {"llama3": "Built with Meta Llama 3"}
ATTRIBUTIONS |= dict.fromkeys(["llama3.1", "llama3.2", "llama3.3", "llama4"], "Built with Llama")
ORIGINAL = """\
---

# The original's model card

> Everything below describes the model that this copy was made from. **Its scores, tables and examples are the
> original's, and were not measured on this copy.**

"""


@dataclass(frozen=True)
class Original:
    """What is known of the source. It holds no path, so none can reach the card."""

    card: Card
    hub_id: str | None

    @staticmethod
    def read(path: Path | None, hub_id: str | None) -> "Original":
        if path is None:
            return Original(Card({}, ""), hub_id)
        card = read_card(path.read_bytes())
        if is_unedited_card(path):  # What we said of the earlier copy no longer holds.
            card = card._replace(body=card.body.partition(ORIGINAL)[2])
        return Original(card, hub_id)

    @property
    def parents(self) -> list[str]:
        """The models on the Hub that its own card names. Trainers also write local paths there."""
        return [name for name in _texts(self.card.get("base_model")) if HUB_ID.fullmatch(name)]

    @property
    def base_model(self) -> str | None:
        """The parent of a local fine-tune is not what was quantized, but that of a local quantized copy is."""
        if self.hub_id is None and self.card.get("base_model_relation") == "quantized" and len(self.parents) == 1:
            return self.parents[0]
        return self.hub_id

    def notes(self) -> Iterator[str]:
        if self.base_model is None:
            yield f"{CARD} has no base_model, as the source's id on the Hub is not known; add it before you publish"
        if self.card.unreadable:
            yield f"the source's {CARD} has broken metadata, which the new one quotes; check its licence there"


def model_card(original: Original, report: CheckpointReport) -> bytes:
    formats = sorted({weight.format for weight in report.converted.values()})
    base = original.base_model
    name = code(base.partition("/")[2]) if base else "A model"
    subject = f"[{code(base)}](https://huggingface.co/{base})" if base else "another model"
    sections = [
        f"# {name} in {' and '.join(formats)}",
        f"This is a quantized copy of {subject}, written by mxtensor {mxtensor.__version__} in the {report.layout} "
        f"layout. Its weights take {format_bytes(report.bytes_after)}, against {format_bytes(report.bytes_before)}. "
        "Quantization changes a model's outputs, and no scores have been measured for this copy.",
        _recipes(report),
        _licence(original.card, report.files),
        _quoted(original),
    ]
    fields = _fields(original, [*formats, report.layout, "mxtensor"])
    return Card(fields, "\n\n".join(filter(None, sections))).sealed()


def _fields(original: Original, tags: list[str]) -> dict[str, Field]:
    inherited = {key: field for key, field in original.card.fields.items() if not NOT_INHERITED.fullmatch(key)}
    kept_tags = [tag for tag in _texts(original.card.get("tags")) if not STALE_TAG.fullmatch(tag)]
    own = {
        "base_model": original.base_model,
        "base_model_relation": "quantized",
        "tags": list(dict.fromkeys(kept_tags + tags)),
    }
    return inherited | {key: Field.of(value) for key, value in own.items() if value}


def _recipes(report: CheckpointReport) -> str:
    counts = Counter(
        (weight.format, weight.activations or "not quantized", weight.method or "as in the source")
        for weight in report.converted.values()
    )
    rows = [("Weights", "Activations", "Rounding", "Matrices"), ("---",) * 4]
    rows += [(*recipe, str(count)) for recipe, count in sorted(counts.items())]
    if report.skipped:
        rows.append(("not quantized", "not quantized", "none", str(len(report.skipped))))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _licence(card: Card, files: Collection[str]) -> str:
    kinds = _texts(card.get("license"))
    names = ", ".join(map(code, _texts(card.get("license_name")) or kinds))
    links = [f"[{code(name)}]({quote(name, errors='replace')})" for name in files if _is_licence(name)]
    sentences = [
        f"This copy keeps the original's licence{f' ({names})' if names else ''} and its notices.",
        f"See {', '.join(links)}." if links else "",
        "The weights, their configuration and this page were changed.",
        *(f"**{ATTRIBUTIONS[kind]}.**" for kind in kinds if kind in ATTRIBUTIONS),
    ]
    return "## Licence\n\n" + " ".join(filter(None, sentences))


def _is_licence(name: str) -> bool:
    return name.isprintable() and LICENCE_FILE.fullmatch(name) is not None


def _quoted(original: Original) -> str:
    """The whole of its text is kept, since a notice that the licence requires may stand anywhere in it."""
    parts = []
    if parents := [name for name in original.parents if name != original.base_model]:
        parts.append(f"The original derives from {', '.join(map(code, parents))}.")
    if original.card.unreadable:
        parts.append(code_block(original.card.unreadable))
    if original.card.body.strip():
        parts.append(original.card.body)
    return ORIGINAL + "\n\n".join(parts) if parts else ""


def _texts(value: Any) -> list[str]:
    """A field may hold one text or a list of them."""
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str) and each.strip()]
