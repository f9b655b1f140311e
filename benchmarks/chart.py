"""Draws the README's chart from the figures that `benchmarks.decode --json` wrote."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

from mxtensor._extras import require

PHASES = {"decoding": 1, "prompt": 0}  # And the place of each among a contender's speeds.


def colour_of(name: str) -> str:
    return "#e08a1e" if name.startswith("llama.cpp") else "#9aa4b0" if name == "bfloat16" else "#1f6feb"


def draw_panel(axes: Any, speeds: dict[str, float | None], title: str) -> None:
    timed = {name: speed for name, speed in reversed(speeds.items()) if speed is not None}
    bars = axes.barh(list(timed), list(timed.values()), color=list(map(colour_of, timed)))
    axes.bar_label(bars, [f"{speed:.{0 if speed >= 100 else 1}f}" for speed in timed.values()], padding=3)
    axes.set(title=title, xticks=[])
    axes.margins(x=0.25)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    models = json.loads(options.figures.read_text())
    figure = require("matplotlib.figure", "plot").Figure(figsize=(11, 4.6), layout="constrained")
    rows = figure.subplots(len(PHASES), len(models), squeeze=False, sharey="row", height_ratios=[7, 5])
    for row, (phase, place) in zip(rows, PHASES.items(), strict=True):
        for axes, (model, results) in zip(row, models.items(), strict=True):
            draw_panel(axes, {name: speeds[place] for name, speeds in results.items()}, f"{model}: {phase}")
    figure.suptitle("Tokens a second. mxtensor is blue")
    figure.savefig(options.picture, dpi=100)


if __name__ == "__main__":
    main()
