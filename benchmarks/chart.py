"""The README's chart."""

from __future__ import annotations

from mxtensor._extras import require


def draw_speeds(times_by_rows: dict[int, dict[str, float]], path: str) -> None:
    """A panel for each row count, with a bar for each contender's speed and its milliseconds as the label."""
    figure = require("matplotlib.figure", "plot").Figure(figsize=(9, 2.9), layout="constrained")
    panels = figure.subplots(1, len(times_by_rows), squeeze=False)[0]
    for axes, (rows, times) in zip(panels, times_by_rows.items(), strict=True):
        names = sorted(times, key=times.__getitem__, reverse=True)
        colours = ["#1f6feb" if name.startswith("mxtensor") else "#9aa4b0" for name in names]
        bars = axes.barh(names, [1e3 / times[name] for name in names], color=colours)
        axes.bar_label(bars, [f"{times[name]:.{2 if times[name] < 10 else 0}f} ms" for name in names], padding=3)
        axes.set(title=f"{rows} row{'s' * (rows > 1)}", xlabel="products a second")
        axes.margins(x=0.22)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
