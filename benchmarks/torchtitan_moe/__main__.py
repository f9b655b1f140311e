"""Trains torchtitan's DeepSeek-V3 debug model on a file's bytes, under FSDP2 and expert parallelism on two ranks.

    python -m benchmarks.torchtitan_moe valid.txt --recipe mxfp8

It needs torchtitan, as in the environment that `make test-torchtitan` sets up.
"""

import argparse
import json
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.torchtitan_moe import rank


def parse(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--recipe", default="mxfp8", help="or none, for torchtitan's own products")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--tokens", type=int, default=128, help="for each rank and step")
    parser.add_argument("--layers", type=int, choices=range(2, 7), default=6, help="the first is dense")
    parser.add_argument("--tensor-parallel", type=int, choices=(1, 2), default=1)
    parser.add_argument("--compile", metavar="BACKEND", help="compile each block, after the first step")
    parser.add_argument("--typecheck", action="store_true", help="turn on torchtitan's checker of placements")
    options = parser.parse_args(arguments)
    if options.steps < 2:
        parser.error("--steps must be at least 2: the first is monitored, and the last one's products are counted")
    if not options.text.is_file() or options.text.stat().st_size <= options.tokens:
        parser.error(f"{options.text} must be a file of more than {options.tokens} bytes")
    return options


def train(options: argparse.Namespace) -> list[dict[str, Any]]:
    """What each rank saw."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(rank.main, (options, Path(folder)), nprocs=2)
        return [json.loads(path.read_text()) for path in sorted(Path(folder).glob("[01].json"))]


def main() -> None:
    result = train(parse())[0]
    losses = result["losses"]
    sizes = result["sizes"]
    share = sum(sizes[name] for name in result["rounded"]) / sum(sizes.values())
    print("loss:", " ".join(f"{loss:.3f}" for loss in losses))
    print(f"mean of the last 10: {statistics.mean(losses[-10:]):.3f}")
    print(f"quantized both ways: {len(result['rounded'])} of {len(sizes)} weights, {share:.1%} of their values")
    print("operators in the last step:", result["operators"])


if __name__ == "__main__":
    main()
