"""Quantize a checkpoint into a new folder, one tensor at a time."""

import argparse
import json
import sys
from importlib.util import find_spec
from pathlib import Path

from mxtensor._checkpoint import quantize_checkpoint
from mxtensor._checkpoint.calibrating import Calibration, Text
from mxtensor._checkpoint.planning import DEFAULT_SHARD_SIZE
from mxtensor._checkpoint.schemes import WRITABLE
from mxtensor._checkpoint.servers import SERVERS
from mxtensor._cli.options import (
    add_shared,
    choose_device,
    format_argument,
    positive_integer,
)
from mxtensor._quantization.calibration.reading import check_readable
from mxtensor._quantization.calibration.text import SELF
from mxtensor._quantization.plan import METHODS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", help="a model's folder, a safetensors or PyTorch file, or an id on the Hugging Face Hub")
    add("target", help="a new or empty folder")
    add("--format", type=format_argument, help="the weights' format; without it a packed source only changes layout")
    add("--to", metavar="LAYOUT", help=f"{', '.join(WRITABLE)} (default: the first, if it holds the model)")
    add("--for", dest="server", metavar="SERVER", help=f"{', '.join(SERVERS)}: write only what it can load")
    add("--method", type=str.lower, choices=METHODS, help="how to round; gptq needs --calibration")
    add("--kv-cache", type=str.lower, choices=["fp8"], help="have servers keep it so; needs --calibration")
    add("--calibration", metavar="FILE|self", help="text to run the model on, a block at a time; self loads all of it")
    add_shared(parser, "--smooth")
    add("--windows", type=positive_integer, default=32, metavar="N", help="of calibration text (default: %(default)s)")
    add("--shard-size", default=DEFAULT_SHARD_SIZE, metavar="SIZE", help="of each file (default: %(default)s)")
    add("--overwrite", action="store_true", help="replace a checkpoint that the target already holds")
    add("--dry-run", action="store_true", help="report what would be written, and write nothing")
    add_shared(parser, "--length", "--seed", "--encoding", "--device")
    add_shared(parser, "--activations", "--head", "--include", "--exclude", "--bits-per-weight", "--all", "--json")


def run(options: argparse.Namespace) -> None:
    passed = "activations", "include", "exclude", "method", "bits_per_weight", "shard_size", "overwrite", "dry_run"
    report = quantize_checkpoint(
        options.source,
        options.target,
        options.format,
        options.to,
        server=options.server,
        head=options.head,
        smooth=options.smooth,
        kv_cache=options.kv_cache,
        calibration=_calibration(options),
        device=choose_device(options.device) if options.calibration else None,
        progress=(sys.stderr.isatty() or options.calibration is not None) and find_spec("tqdm") is not None,
        **{name: getattr(options, name) for name in passed},
    )
    print(json.dumps(report.to_dict(), indent=2) if options.json else report.table(options.all))


def _calibration(options: argparse.Namespace) -> Calibration | None:
    if options.calibration is None:
        return None
    if options.calibration != SELF and not Path(options.calibration).expanduser().exists():
        raise FileNotFoundError(f"there is no file {options.calibration}; give calibration text, or the word {SELF}")
    if options.calibration != SELF:
        check_readable(options.calibration, options.encoding)
    window = {name: getattr(options, name) for name in ("windows", "length", "seed", "encoding")}
    return Text(options.calibration, **window)
