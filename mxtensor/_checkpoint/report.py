"""What a checkpoint holds, and what quantizing one did."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable
from dataclasses import asdict, dataclass
from typing import Any

from mxtensor._checkpoint.entries import Form, name_of
from mxtensor._quantization.report import format_bytes, format_table


def folded(names: Iterable[str], kind: Callable[[str], Hashable], each: bool) -> dict[tuple[str, Hashable], list[str]]:
    """Groups the names of one kind that differ only in their numbers, under a label for the group."""
    groups: dict[tuple[str, Hashable], list[str]] = {}
    for name in names:
        groups.setdefault((name if each else re.sub(r"(?<![^.])\d+(?=\.)", "*", name), kind(name)), []).append(name)
    return {(label if len(group) > 1 else group[0], key): group for (label, key), group in groups.items()}


def format_shape(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


@dataclass(frozen=True)
class Layer:
    shape: tuple[int, ...]
    format: str
    activations: str | None
    bytes_before: int
    bytes_after: int
    error: float | None  # Relative, by norm. None where nothing was rounded, or in a dry run.

    @staticmethod
    def of(form: Form, bytes_before: int, bytes_after: int, error: float | None) -> Layer:
        activations = name_of(form.activations)
        return Layer(form.shape, str(form.format), activations, bytes_before, bytes_after, error)

    @property
    def recipe(self) -> str:
        return self.format + (f" x {self.activations}" if self.activations else "")


@dataclass(repr=False)
class CheckpointReport:
    """Packed weights, and the reason for each that stayed dense, by their names in the source."""

    target: str
    layout: str
    dry_run: bool
    bytes_before: int
    bytes_after: int
    converted: dict[str, Layer]
    skipped: dict[str, str]
    files: list[str]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return {"version": 1, **asdict(self)}

    def summary(self) -> str:
        sizes = f"{format_bytes(self.bytes_before)} -> {format_bytes(self.bytes_after)}"
        share = f"({self.bytes_after / max(self.bytes_before, 1):.2f}x)"
        outcome = f"{'would write' if self.dry_run else 'wrote'} {len(self.files)} files to {self.target}"
        counts = f"{len(self.converted)} weights packed, {len(self.skipped)} dense"
        return f"{counts}: {sizes} {share}; {outcome} ({self.layout})"

    def table(self, each: bool = False) -> str:
        """Layers that differ only in their number share a line, unless `each`."""
        layers, packed = self.converted, [("packed", "count", "shape", "format", "before", "after", "error")]
        for (label, _), names in folded(layers, lambda n: (layers[n].shape, layers[n].recipe), each).items():
            alike = [layers[name] for name in names]
            errors = sorted(layer.error for layer in alike if layer.error is not None)
            spread = " to ".join(dict.fromkeys(f"{error:.2%}" for error in errors[:1] + errors[-1:])) or "-"
            before, after = sum(layer.bytes_before for layer in alike), sum(layer.bytes_after for layer in alike)
            facts = format_shape(alike[0].shape), alike[0].recipe, format_bytes(before), format_bytes(after)
            packed.append((label, str(len(names)), *facts, spread))
        groups = folded(self.skipped, self.skipped.__getitem__, each)
        dense = [("dense", "count", "reason"), *((label, str(len(n)), str(why)) for (label, why), n in groups.items())]
        tables = [format_table(rows) for rows in (packed, dense) if len(rows) > 1]
        notes = "\n".join(f"note: {note}" for note in self.notes)
        return "\n\n".join(filter(None, [*tables, notes, self.summary()]))

    def __repr__(self) -> str:
        return self.table()
