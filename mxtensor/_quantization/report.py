"""What a conversion did."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from torch import nn


@dataclass(frozen=True)
class ConvertedWeight:
    """One packed weight in a report.

    `method` is None for a weight that was packed already. `error` is the norm of the rounding error over the weight's,
    which `quantize_checkpoint` measures for each weight that it rounds.
    """

    shape: tuple[int, ...]
    format: str
    activations: str | None
    bytes_before: int
    bytes_after: int
    method: str | None = None
    error: float | None = None

    @staticmethod
    def of(packed: Any, *facts: Any) -> ConvertedWeight:
        """From a packed tensor, or the description of one, and the fields from `bytes_before` on."""
        activations = packed.activations and packed.activations.name
        return ConvertedWeight(tuple(packed.shape), packed.format.name, activations, *facts)

    @property
    def recipe(self) -> str:
        return self.format + (f" x {self.activations}" if self.activations else "")


@dataclass(repr=False)
class BaseReport:
    """Packed weights, and the reason for each other one, by name. The byte counts cover the whole model."""

    bytes_before: int
    bytes_after: int = 0
    converted: dict[str, ConvertedWeight] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    def _sizes(self) -> str:
        share = f" ({self.bytes_after / self.bytes_before:.2f}x)" if self.bytes_before else ""
        return f"{format_bytes(self.bytes_before)} -> {format_bytes(self.bytes_after)}{share}"

    def _converted_rows(self, heading: str, each: bool) -> list[Sequence[str]]:
        def kind(name: str) -> tuple[str, ...]:
            weight = self.converted[name]
            return format_shape(weight.shape), weight.recipe, weight.method or "-"

        rows: list[Sequence[str]] = [(heading, "count", "shape", "format", "method", "before", "after", "error")]
        for (label, _), names in folded(self.converted, kind, each).items():
            alike = [self.converted[name] for name in names]
            before = format_bytes(sum(weight.bytes_before for weight in alike))
            after = format_bytes(sum(weight.bytes_after for weight in alike))
            errors = sorted(weight.error for weight in alike if weight.error is not None)
            spread = " to ".join(dict.fromkeys(f"{error:.2%}" for error in errors[:1] + errors[-1:]))
            rows.append((label, str(len(names)), *kind(names[0]), before, after, spread))
        return rows if any(row[-1] for row in rows[1:]) else [row[:-1] for row in rows]


@dataclass(repr=False)
class Report(BaseReport):
    """What `mxtensor.convert` did: `converted` weights, the reason for each `skipped` one, and `notes`, by name.

    `fused` says what each module is that runs as fused operators. `bytes_before` and `bytes_after` cover the whole
    model.
    """

    notes: dict[str, str] = field(default_factory=dict)  # Such as where calibration data was lacking.
    fused: dict[str, str] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"fused": {}} | state)  # Older pickles lack it.

    def summary(self) -> str:
        """The counts and sizes, in one line."""
        return f"{len(self.converted)} weights converted, {len(self.skipped)} skipped: {self._sizes()}"

    def __repr__(self) -> str:
        skipped = [("skipped", "reason"), *self.skipped.items()]
        notes = [("weight", "note"), *self.notes.items()]
        alike = folded(self.fused, self.fused.get, each=False)
        fused = [
            ("fused", "count", "as"),
            *((label, str(len(names)), str(kind)) for (label, kind), names in alike.items()),
        ]
        return format_sections([self._converted_rows("converted", each=False), skipped, fused, notes], self.summary())


def model_bytes(model: nn.Module) -> int:
    tensors = chain(model.parameters(), model.buffers())
    return sum(tensor.nbytes for tensor in tensors if not nn.parameter.is_lazy(tensor) and not tensor.is_sparse)


def folded(names: Iterable[str], kind: Callable[[str], Hashable], each: bool) -> dict[tuple[str, Hashable], list[str]]:
    """Groups the names of one kind that differ only in their numbers, under a label for the group."""
    groups: dict[tuple[str, Hashable], list[str]] = {}
    for name in names:
        groups.setdefault((name if each else re.sub(r"(?<![^.])\d+(?=\.)", "*", name), kind(name)), []).append(name)
    return {(label if len(group) > 1 else group[0], key): group for (label, key), group in groups.items()}


def format_shape(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def format_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def format_sections(tables: Iterable[Sequence[Sequence[str]]], *texts: str) -> str:
    """The tables that have more than their headings, and then the texts that are not empty."""
    return "\n\n".join([*(format_table(rows) for rows in tables if len(rows) > 1), *filter(None, texts)])
