"""Trains the example MoE unquantized and under each recipe, over several seeds, and compares the losses.

    python -m benchmarks.convergence train.txt validation.txt --out runs/convergence

It takes about 25 minutes on one core, and resumes where it stopped. Other options go to the trainer.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

from mxtensor._extras import require

TRAINER = Path(__file__).parent.parent / "recipes" / "train_moe.py"
SCHEDULE = ("--steps", "2500", "--every", "250", "--validation-batches", "64")
BASELINE = "none"

Curves = dict[str, list[list[float]]]  # The validation losses of each recipe's seeds.


def excess(curves: Curves, recipe: str, point: int) -> list[float]:
    """How far each seed's loss is above that of the unquantized run with the same seed, in percent."""
    pairs = zip(curves[recipe], curves[BASELINE], strict=True)
    return [100 * (ours[point] / plain[point] - 1) for ours, plain in pairs]


def print_table(curves: Curves) -> None:
    print(
        "| Recipe | Final loss by seed | Mean | Standard deviation | Above unquantized | By seed |\n" + "|---" * 6 + "|"
    )
    plain = statistics.mean(run[-1] for run in curves[BASELINE])
    for recipe, runs in curves.items():
        finals = [run[-1] for run in runs]
        mean, spread = statistics.mean(finals), statistics.stdev(finals) if len(finals) > 1 else 0
        losses = ", ".join(f"{loss:.4f}" for loss in finals)
        gaps = ", ".join(f"{gap:+.2f}%" for gap in excess(curves, recipe, -1))
        print(f"| {recipe} | {losses} | {mean:.4f} | {spread:.4f} | {100 * (mean / plain - 1):+.2f}% | {gaps} |")


def plot(curves: Curves, steps: list[int], path: Path) -> None:
    figure = require("matplotlib.figure", "plot").Figure(figsize=(9, 3.6), layout="constrained")
    losses = figure.add_subplot(121, xlabel="step", ylabel="validation loss (nats a byte)")
    gaps = figure.add_subplot(122, xlabel="step", ylabel="above unquantized, same seed (%)")
    for index, (recipe, runs) in enumerate(curves.items()):
        by_step = list(zip(*runs, strict=True))
        for axes, points in ((losses, by_step), (gaps, [excess(curves, recipe, i) for i in range(len(steps))])):
            label = "unquantized" if recipe == BASELINE else recipe
            axes.plot(steps, list(map(statistics.mean, points)), color=f"C{index}", label=label)
            axes.fill_between(
                steps, list(map(min, points)), list(map(max, points)), color=f"C{index}", alpha=0.25, lw=0
            )
    losses.legend(title="mean and range of seeds")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text")
    parser.add_argument("validation")
    parser.add_argument("--out", type=Path, default=Path("runs/convergence"))
    parser.add_argument("--recipes", nargs="+", default=["mxfp8", "nvfp4"])
    parser.add_argument("--seeds", type=int, default=3)
    options, passed_on = parser.parse_known_args()
    curves: Curves = {recipe: [] for recipe in (BASELINE, *options.recipes)}
    for seed in range(options.seeds):
        for recipe, runs in curves.items():
            out = options.out / f"{recipe}-{seed}"
            run = ("--validation", options.validation, "--recipe", recipe, "--seed", str(seed), "--out", str(out))
            subprocess.run([sys.executable, str(TRAINER), options.text, *run, *SCHEDULE, *passed_on], check=True)
            history = json.loads((out / "log.json").read_text())["history"]
            runs.append([record["validation"] for record in history])
    print_table(curves)
    plot(curves, [record["step"] for record in history], options.out / "convergence.png")


if __name__ == "__main__":
    main()
