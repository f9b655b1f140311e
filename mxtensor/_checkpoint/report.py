"""What quantizing a checkpoint did."""

from dataclasses import asdict, dataclass
from typing import Any

from mxtensor._quantization.report import BaseReport, folded, format_sections


@dataclass(repr=False, kw_only=True)
class CheckpointReport(BaseReport):
    """What `mxtensor.quantize_checkpoint` did: `converted` weights, and the reason for each `skipped` one.

    They go by their names in the source. `bytes_before` and `bytes_after` cover every tensor. `command` is the shell
    command that serves the folder, or None if the server cannot load it.
    """

    target: str
    layout: str
    dry_run: bool
    files: list[str]
    notes: list[str]
    command: str | None = None  # Older pickles lack it.

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON."""
        converted = {name: dict(vars(weight)) for name, weight in self.converted.items()}
        return {"version": 1, **asdict(self), "converted": converted}

    def summary(self) -> str:
        """The counts, the sizes and the target, in one line."""
        outcome = f"{'would write' if self.dry_run else 'wrote'} {len(self.files)} files to {self.target}"
        counts = f"{len(self.converted)} weights packed, {len(self.skipped)} dense"
        return f"{counts}: {self._sizes()}; {outcome} ({self.layout})"

    def table(self, each: bool = False) -> str:
        """Layers that differ only in their number share a line, unless `each`."""
        groups = folded(self.skipped, self.skipped.__getitem__, each)
        dense = [("dense", "count", "reason"), *((label, str(len(n)), str(why)) for (label, why), n in groups.items())]
        notes = "\n".join(f"note: {note}" for note in self.notes)
        serving = f"to serve it:\n{self.command}" if self.command else ""
        return format_sections([self._converted_rows("packed", each), dense], notes, self.summary(), serving)

    def __repr__(self) -> str:
        return self.table()
