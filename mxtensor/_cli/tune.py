"""Time the GPU kernels and their settings on a model's shapes, and use the winners from then on."""

import argparse
import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mxtensor._backends import trials, tuning
from mxtensor._backends.interface import Device, Problem, describe_device
from mxtensor._backends.selection import preferred_layout
from mxtensor._checkpoint.files.folders import CONFIG
from mxtensor._checkpoint.source import read_config
from mxtensor._cli.options import DTYPES, add_shared, choose_device, format_argument, positive_integer
from mxtensor._extras import require
from mxtensor._formats import NVFP4
from mxtensor._model.families import ROUTE_NAMES
from mxtensor._model.hosts.transformers import skeleton_of
from mxtensor._model.weights import Role
from mxtensor._quantization.plan import Request, plan

TOKENS = (1, 8, 16, 32, 64, 128, 512, 4096)


class Shape(NamedTuple):
    columns: int
    depth: int
    groups: int | None = None
    routes: int = 1  # Rows for each token.

    def __str__(self) -> str:
        return "x".join(str(size) for size in (self.groups, self.columns, self.depth) if size is not None)


COMMON_SHAPES = (Shape(4096, 4096), Shape(1024, 4096), Shape(14336, 4096), Shape(4096, 14336))  # Of 7B and 8B models.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", help=f"a model's folder or Hub id, of which only {CONFIG} is read (default: common shapes)")
    add("--format", type=format_argument, help="the weights' format (default: nvfp4)")
    add("--dtype", choices=DTYPES, default="bfloat16", help="that the model runs in (default: %(default)s)")
    tokens = f"in one call (default: {' '.join(map(str, TOKENS))})"
    add("--tokens", type=positive_integer, nargs="+", default=TOKENS, metavar="N", help=tokens)
    add("--device", help="the GPU to tune (default: the current one)")
    add("--verbose", action="store_true", help="print every candidate's time")
    add_shared(parser, "--activations", "--include", "--exclude")


def run(options: argparse.Namespace) -> None:
    place = _gpu(options.device)
    device = describe_device(place)
    tuning.check_writable(device)
    shapes = _shapes(options)
    print(f"Tuning {device.name or device}. Each new setting is compiled first, which takes seconds.", flush=True)
    outcomes = []
    with torch.cuda.device(place) if place.type == "cuda" else nullcontext():
        for shape, problem in _problems(shapes, device, options):
            outcomes.append(trials.tune(problem, place))
            print(_describe(shape, problem, outcomes[-1], options.verbose), flush=True)
    if not any(trial.fault is None for outcome in outcomes for trial in outcome.trials):
        raise ValueError(f"no GPU kernel runs these products on {device}; `mxtensor doctor --verbose` says why")
    wins = sum(outcome.winner is not None for outcome in outcomes)
    print(f"{wins} of {len(outcomes)} products have a winner. The table is {tuning.table_path(device)}")


def _gpu(name: str | None) -> torch.device:
    place = torch.empty(0, device=choose_device(name)).device  # With its index.
    if describe_device(place).arch:
        return place
    cause = "torch sees none" if name is None else f"{name} is not an NVIDIA or AMD card"
    raise ValueError(f"tune times kernels on a GPU, and {cause}; the CPU's kernels need no tuning")


def _shapes(options: argparse.Namespace) -> Sequence[Shape]:
    if options.model is None:
        if options.include or options.exclude:
            raise ValueError("--include and --exclude choose among a model's layers; give a model too")
        return COMMON_SHAPES
    return _model_shapes(_config_folder(options.model), options)


def _config_folder(name: str) -> Path:
    """From the Hub, this fetches no weights."""
    path = Path(name).expanduser()
    if (path / CONFIG).is_file():
        return path
    if path.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise FileNotFoundError(f"there is no {path / CONFIG}; give a model's folder or its Hub id")
    hub = require("huggingface_hub", "transformers")
    try:
        return Path(hub.hf_hub_download(name, CONFIG)).parent
    except Exception as error:  # The Hub's client raises its HTTP library's errors too.
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise FileNotFoundError(f"{name} is no local folder, and fetching it from the Hub failed: {cause}") from error


def _model_shapes(folder: Path, options: argparse.Namespace) -> list[Shape]:
    config, quantization = read_config(folder)
    if quantization and options.format is None:
        raise ValueError(f"{options.model} is quantized already; name its --format, which `mxtensor inspect` shows")
    model = skeleton_of(config, options.model, DTYPES[options.dtype])
    shapes = []
    for job in plan(
        model, Request(options.format or NVFP4, options.activations, options.include, options.exclude)
    ).jobs:
        sizes = list(job.weight.tensor.shape)
        depth = sizes.pop(job.weight.axis)
        if job.weight.role is Role.EMBEDDING or len(sizes) > 2 or math.prod(sizes) * depth == 0:
            continue
        stack = (sizes[0], _routes(model.config)) if len(sizes) == 2 else ()
        shapes.append(Shape(sizes[-1], depth, *stack))
    if not shapes:
        raise ValueError(f"{options.model} has no layer to tune; check --include and --exclude")
    return list(dict.fromkeys(shapes))


def _routes(config: Any) -> int:
    counts = (getattr(config.get_text_config(), name, None) for name in ROUTE_NAMES)
    return next((count for count in counts if isinstance(count, int) and count > 0), 1)


def _problems(shapes: Sequence[Shape], device: Device, options: argparse.Namespace) -> Iterator[tuple[Shape, Problem]]:
    """One for each shape and bucket of rows, as a converted model's calls would pose it."""
    format = options.format or NVFP4
    dtype = DTYPES[options.dtype]
    for shape in shapes:
        stored = (shape.columns, shape.depth) if shape.groups is None else (shape.groups, shape.columns, shape.depth)
        layout = preferred_layout(device, format, options.activations, stored)
        counts = sorted(tokens * shape.routes for tokens in options.tokens)
        for rows in {tuning.row_bucket(rows): rows for rows in counts}.values():
            problem = Problem("product", device, format, dtype, rows, shape.depth, layout, out_dtype=dtype)
            yield shape, replace(problem, columns=shape.columns, groups=shape.groups, a_format=options.activations)


def _name(trial: trials.Trial) -> str:
    return trial.kernel.name if trial.settings is None else f"{trial.kernel.name} {trial.settings}"


def _result(trial: trials.Trial) -> str:
    return "failed" if trial.fault else f"{trial.microseconds:.1f} us"


def _describe(shape: Shape, problem: Problem, outcome: trials.Outcome, verbose: bool) -> str:
    title = f"{shape}, {problem.rows} {'row' if problem.rows == 1 else 'rows'}"
    if not outcome.trials:
        return f"{title}: no GPU kernel accepts it"
    default, winner = outcome.trials[0], outcome.winner
    verdict = "nothing beats it" if winner is None else f"{_name(winner)} wins, {_result(winner)}"
    lines = [f"{title}: {default.kernel.name}, {_result(default)}; {verdict}"]
    for trial in sorted(outcome.trials, key=lambda trial: trial.microseconds or math.inf):
        if verbose or trial.fault:
            note = f": {' '.join(trial.fault.split())[:200]}" if trial.fault else " (default)" * (trial is default)
            lines.append(f"  {_result(trial):>12}  {_name(trial)}{note}")
    return "\n".join(lines)
