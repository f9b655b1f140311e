"""Measure what formats, or quantized checkpoints, cost a language model in accuracy."""

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import mxtensor
from mxtensor._checkpoint.files.side_files import is_part_of_a_model
from mxtensor._cli.options import (
    add_shared,
    choose_device,
    format_argument,
    load_language_model,
    positive_integer,
)
from mxtensor._evaluation.metrics import Baseline, Scores, restoring_weights
from mxtensor._extras import require
from mxtensor._formats import MXFP4, MXFP8, NVFP4
from mxtensor._quantization.calibration.calibrate import uses_data
from mxtensor._quantization.calibration.reading import check_readable
from mxtensor._quantization.calibration.text import calibration_batches, evaluation_windows
from mxtensor._quantization.plan import METHODS
from mxtensor._quantization.report import format_bytes, format_table, model_bytes
from mxtensor._tensor import BlockScaledTensor

JSON_VERSION = 1
DEFAULT_FORMATS = (MXFP8, NVFP4, MXFP4)


class Result(NamedTuple):
    name: str
    bytes: int
    scores: Scores


def add_arguments(parser: argparse.ArgumentParser) -> None:
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    parser.add_argument("model", help="the original model's folder, or its id on the Hugging Face Hub")
    parser.add_argument("--format", type=format_argument, **several, help="default: mxfp8, nvfp4 and mxfp4")
    parser.add_argument("--checkpoint", metavar="FOLDER", **several, help="quantized copies of the model to measure")
    parser.add_argument("--method", type=str.lower, choices=METHODS, **several, help="each is tried with each format")
    parser.add_argument("--calibration", metavar="FILE|self", help="text to calibrate on; gptq becomes the default")
    parser.add_argument("--calibration-windows", type=positive_integer, default=32, metavar="N", help="default: 32")
    parser.add_argument("--text", default="self", metavar="FILE|self", help="to measure on (default: the model's own)")
    parser.add_argument("--windows", type=positive_integer, default=8, metavar="N", help="to measure on (default: 8)")
    parser.add_argument(
        "--json", metavar="FILE", help="also write the results here; - prints them in the table's place"
    )
    parser.add_argument("--plot", metavar="FILE", help="draw the error by layer, as .png, .svg or .pdf")
    add_shared(parser, "--length", "--seed", "--encoding", "--dtype", "--device")
    add_shared(parser, "--activations", "--head", "--bits-per-weight", "--smooth")


def run(options: argparse.Namespace) -> None:
    _check_options(options)
    device = choose_device(options.device)
    model, tokenizer = load_language_model(options.model, options.dtype)
    model.to(device)
    is_packed = any(isinstance(parameter, BlockScaledTensor) for parameter in model.parameters())
    if is_packed and (options.format or options.method or options.checkpoint or options.calibration or options.plot):
        raise ValueError(f"{options.model} is already quantized; name its original, and pass it as --checkpoint")
    reading = {"length": options.length, "encoding": options.encoding}
    seed, batches = options.seed, None
    windows = evaluation_windows(options.text, model, tokenizer, windows=options.windows, seed=seed + 1, **reading)
    if options.calibration:
        count = options.calibration_windows
        batches = calibration_batches(options.calibration, model, tokenizer, windows=count, seed=seed, **reading)

    with closing(Baseline(model, windows)) as baseline:
        results = [Result(options.model if is_packed else "original", model_bytes(model), baseline.scores)]
        for folder in options.checkpoint:
            results.append(_measure_checkpoint(folder, model, baseline))
        if not is_packed:
            results += _measure_formats(model, baseline, batches, options)
    if is_packed:
        print(f"For KL divergence, run: mxtensor eval ORIGINAL --checkpoint {options.model}", file=sys.stderr)
    _publish(results, {"windows": len(windows), "length": windows.shape[1]}, options)


def _check_options(options: argparse.Namespace) -> None:
    """Whatever can be refused before the slow work begins."""
    if "gptq" in options.method and not options.calibration:
        raise ValueError("the gptq method needs data; add --calibration FILE, or --calibration self")
    if options.smooth and not options.calibration:
        raise ValueError("smoothing measures the activations; add --calibration FILE, or --calibration self")
    if options.calibration and not any(_needs_data(method, options) for method in options.method or ["gptq"]):
        raise ValueError("nothing here uses --calibration; leave it out, or add --method gptq")
    for source in {options.text, options.calibration} - {None, "self"}:
        check_readable(source, options.encoding)
    if options.text == options.calibration != "self":
        print("Measuring on the calibration text flatters the result; give --text another file.", file=sys.stderr)
    for path in (Path(name).expanduser() for name in (options.json, options.plot) if name not in (None, "-")):
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"cannot write {path}; name a file in a folder that exists")
        if path.exists() and any(map(path.samefile, _input_files(options))):
            raise ValueError(f"{path} is one of this command's inputs; write the results to another file")
    if options.plot:
        kinds = require("matplotlib.backend_bases", "plot").FigureCanvasBase.get_supported_filetypes()
        if Path(options.plot).suffix.lower()[1:] not in kinds:
            raise ValueError(f"cannot tell what kind of picture {options.plot} is; end it in .png, .svg or .pdf")


def _input_files(options: argparse.Namespace) -> list[Path]:
    folders = [Path(name).expanduser() for name in (options.model, *options.checkpoint)]
    files = [path for folder in folders for path in folder.glob("*") if is_part_of_a_model(path.name)]
    files += [Path(name).expanduser() for name in (options.text, options.calibration) if name not in (None, "self")]
    return [path for path in files if path.exists()]


def _needs_data(method: str, options: argparse.Namespace) -> bool:
    return uses_data(method, options.activations) or options.bits_per_weight is not None or options.smooth


def _measure_checkpoint(folder: str, original: Any, baseline: Baseline) -> Result:
    model, _ = load_language_model(folder, str(original.dtype).removeprefix("torch."))
    return Result(folder, model_bytes(model), baseline.compare(model.to(original.device)))


def _measure_formats(model: Any, baseline: Baseline, batches: Any, options: argparse.Namespace) -> Iterator[Result]:
    bits = options.bits_per_weight
    converts = options.method or options.calibration or options.activations or options.head or bits
    only_checkpoints = options.checkpoint and not converts
    defaults = [format for format in DEFAULT_FORMATS if not only_checkpoints and (bits is None or format != MXFP8)]
    for format, method in dict.fromkeys(product(options.format or defaults, options.method or [None])):
        method = method or ("gptq" if batches else format.default_method)
        data = batches if _needs_data(method, options) else None
        name = f"{format}{f' x {options.activations}' if options.activations else ''} {method}"
        name += ", smoothed" * options.smooth
        name += f", {options.head} head" if options.head else ""
        with restoring_weights(model):
            choices = {"method": method, "calibration": data, "bits_per_weight": bits, "head": options.head}
            report = mxtensor.convert(model, format, options.activations, smooth=options.smooth, **choices)
            result = Result(name + (f" in {bits:g} bits" if bits else ""), report.bytes_after, baseline.compare(model))
        for weight, note in report.notes.items():
            print(f"{result.name}: {weight}: {note}", file=sys.stderr)
        yield result


def _publish(results: list[Result], sizes: dict[str, int], options: argparse.Namespace) -> None:
    rows = [{"name": result.name, "bytes": result.bytes, **asdict(result.scores)} for result in results]
    settings = {name: getattr(options, name) for name in ("model", "text", "calibration", "seed")}
    loose = json.dumps({"version": JSON_VERSION, **settings, **sizes, "results": rows})
    document = json.dumps(json.loads(loose, parse_constant=lambda name: None), indent=2)  # JSON has no NaN or infinity.
    if options.json == "-":
        print(document)
    else:
        source = "the model's own text" if options.text == "self" else options.text
        print(f"{_table(results)}\n\nMeasured on {sizes['windows']} windows of {sizes['length']} tokens of {source}.")
        if options.json:
            Path(options.json).expanduser().write_text(document + "\n", encoding="utf-8")
    if options.plot:
        _plot(results[1:], options.model, Path(options.plot).expanduser())


def _table(results: list[Result]) -> str:
    rows = [["model", "size", "perplexity", "KL divergence", "top-1 agreement", "KL's standard error", "worst window"]]
    for name, size, scores in results:
        figures = [
            (scores.perplexity, ".3f"),
            (scores.kl_divergence, ".4f"),
            (scores.top1_agreement, ".1%"),
            (scores.kl_standard_error, ".4f"),
            (scores.worst_window_kl, ".4f"),
        ]
        rows.append(
            [name, format_bytes(size), *("-" if value is None else f"{value:{spec}}" for value, spec in figures)]
        )
    return format_table(rows)


def _plot(results: list[Result], title: str, path: Path) -> None:
    figure = require("matplotlib.figure", "plot").Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for name, _, scores in results:
        axes.plot([100 * error for error in scores.layer_errors], marker=".", label=name)
    axes.set(title=title, xlabel="block", ylabel="error in the hidden state after it (%)")
    axes.set_ylim(bottom=0)
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=150)
