"""What a conversion did."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain

from torch import nn


@dataclass(frozen=True)
class ConvertedWeight:
    shape: tuple[int, ...]
    format: str
    activations: str | None
    bytes_before: int
    bytes_after: int
    method: str = "rtn"


@dataclass(repr=False)
class Report:
    """Converted weights, and the reason for each skipped one, by name. The byte counts cover the whole model."""

    bytes_before: int
    bytes_after: int = 0
    converted: dict[str, ConvertedWeight] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)  # Where calibration data was lacking.

    def summary(self) -> str:
        share = f" ({self.bytes_after / self.bytes_before:.2f}x)" if self.bytes_before else ""
        sizes = f"{format_bytes(self.bytes_before)} -> {format_bytes(self.bytes_after)}{share}"
        return f"{len(self.converted)} weights converted, {len(self.skipped)} skipped: {sizes}"

    def __repr__(self) -> str:
        # Layers that differ only in their number share a line.
        alike: dict[tuple[str, ConvertedWeight], list[str]] = {}
        for name, weight in self.converted.items():
            alike.setdefault((re.sub(r"(?<=\.)\d+(?=\.)", "*", name), weight), []).append(name)
        rows = [("converted", "count", "shape", "format", "method", "before", "after")]
        for (pattern, weight), names in alike.items():
            recipe = weight.format + (f" x {weight.activations}" if weight.activations else "")
            sizes = (format_bytes(len(names) * size) for size in (weight.bytes_before, weight.bytes_after))
            name = pattern if len(names) > 1 else names[0]
            rows.append((name, str(len(names)), "x".join(map(str, weight.shape)), recipe, weight.method, *sizes))  # type: ignore[arg-type]
        tables = [rows, [("skipped", "reason"), *self.skipped.items()], [("weight", "note"), *self.notes.items()]]
        return "\n\n".join([*(format_table(table) for table in tables if len(table) > 1), self.summary()])  # type: ignore[arg-type]


def model_bytes(model: nn.Module) -> int:
    tensors = chain(model.parameters(), model.buffers())
    return sum(tensor.nbytes for tensor in tensors if not nn.parameter.is_lazy(tensor) and not tensor.is_sparse)


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def format_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
