"""KL divergence from the original model, for each method beside its peers, weight-only and with FP4 activations.

python -m benchmarks.accuracy MODEL --calibration valid.txt --text test.txt python-topics
python -m benchmarks.accuracy MODEL --calibration valid.txt --method llm-compressor --llm-compressor VENV/bin/python
python -m benchmarks.accuracy MODEL --calibration valid.txt --cost
"""

from __future__ import annotations

import argparse
import math
import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

import mxtensor as mx
from benchmarks.sinks import Sinks
from mxtensor._cli.options import add_shared, load_language_model
from mxtensor._evaluation.metrics import Baseline, restoring_weights
from mxtensor._model.weights import find_weights
from mxtensor._quantization.calibration.text import calibration_batches, evaluation_windows
from mxtensor._quantization.plan import Request, plan
from mxtensor._tensor import BlockScaledTensor, with_activations

# English of another kind than Wikipedia's, which every Python carries.
PYTHON_TOPICS = "python-topics"
OWN_METHODS = ("rtn", "search", "gptq", "rtn+smooth", "search+smooth", "gptq+smooth")
SINK_WINDOWS = 32
PEER_SCRIPTS = {"llm-compressor": "llm_compressor_gptq.py", "model-optimizer": "model_optimizer.py"}


def torchao_cast(matrices: Tensor, format: str) -> BlockScaledTensor:
    """torchao's bytes, under its best rule, in one of our tensors: it has no FP4 product for a CPU."""
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

    if matrices.dim() == 3:
        return torch.stack([torchao_cast(matrix, format) for matrix in matrices])  # type: ignore[return-value]
    if format == "nvfp4":
        theirs = NVFP4Tensor.to_nvfp4(matrices, per_tensor_scale=per_tensor_amax_to_scale(matrices.abs().max()))
        return mx.NVFP4Tensor.from_parts(theirs.qdata, theirs.scale, theirs.per_tensor_scale)
    theirs = MXTensor.to_mx(matrices, torch.float4_e2m1fn_x2, 32, ScaleCalculationMode.EVEN)
    return mx.MXTensor.from_parts(theirs.qdata, theirs.scale.view(len(matrices), -1), format)


def peer_weights(
    method: str, format: str, batches: list[Tensor], options: argparse.Namespace
) -> dict[str, BlockScaledTensor]:
    """The packed weights of the checkpoint that another tool writes from the same batches."""
    peer, _, variant = method.partition(":")
    script = Path(__file__).with_name(PEER_SCRIPTS[peer])
    with TemporaryDirectory() as root:
        data, folder = Path(root) / "batches.pt", Path(root) / "checkpoint"
        torch.save(batches, data)
        command = [vars(options)[peer], script, options.model, data, folder, format, *filter(None, [variant])]
        subprocess.run(command, stdout=sys.stderr, check=True)
        model, their_loss = mx.load(folder, torch.float32), float((folder / "loss.txt").read_text())
    with torch.no_grad():
        our_loss = model(input_ids=batches[0], labels=batches[0]).loss.item()
    print(f"loss on one batch: {their_loss:.5f} in {peer}, {our_loss:.5f} as read here", file=sys.stderr)
    if not math.isclose(our_loss, their_loss, rel_tol=1e-3):
        raise RuntimeError(f"the checkpoint, as read here, is not the model that {peer} made")
    return {name: tensor for name, tensor in model.named_parameters() if isinstance(tensor, BlockScaledTensor)}


def convert(model: Any, format: str, method: str, batches: list[Tensor], options: argparse.Namespace) -> None:
    if method in OWN_METHODS:
        method, _, smooth = method.partition("+")
        data = batches if method == "gptq" or smooth else None
        report = mx.convert(model, format, format, method=method, calibration=data, smooth=bool(smooth))
        for name, note in report.notes.items():
            print(f"{name}: {note}", file=sys.stderr)
        return
    weights = [job.weight for job in plan(model, Request(format)).jobs]
    if method == "torchao":
        for weight in weights:
            packed = torchao_cast(weight.tensor.detach().movedim(weight.axis, -1).contiguous(), format)
            weight.replace(with_activations(packed.movedim(-1, weight.axis), format))
        return
    theirs = peer_weights(method, format, batches, options)
    if unlike := theirs.keys() ^ {weight.name for weight in weights}:
        raise RuntimeError(f"only one of the two tools packs {sorted(unlike)}, so their figures would not compare")
    for weight in weights:
        weight.replace(with_activations(theirs[weight.name], format))


@contextmanager
def weights_only(model: Any) -> Iterator[None]:
    with restoring_weights(model):
        for weight in find_weights(model):
            if isinstance(weight.tensor, BlockScaledTensor):
                weight.replace(with_activations(weight.tensor, None))
        yield


def windows_of(text: str, model: Any, tokenizer: Any, count: int, encoding: str | None) -> Tensor:
    with TemporaryDirectory() as folder:
        path = Path(folder) / "topics.txt" if text == PYTHON_TOPICS else Path(text)
        if text == PYTHON_TOPICS:
            encoding = "utf-8"
            path.write_text("\n".join(topics.values()), encoding=encoding)
        return evaluation_windows(path, model, tokenizer, windows=count, length=512, encoding=encoding)


def describe(model: Any, baselines: list[Baseline], sinks: list[Sinks]) -> str:
    scores = [baseline.compare(model) for baseline in baselines]
    cells = [f"{score.kl_divergence:.4f} ({score.perplexity:.2f}, {score.worst_window_kl:.2f})" for score in scores]
    return " | ".join(cells + [f"sinks after block {one.block}: {one.describe(model)}" for one in sinks])


def compare_methods(model: Any, tokenizer: Any, batches: list[Tensor], options: argparse.Namespace) -> None:
    with ExitStack() as stack:
        texts = [windows_of(text, model, tokenizer, options.windows, options.encoding) for text in options.text]
        baselines = [stack.enter_context(closing(Baseline(model, windows))) for windows in texts]
        sinks = [
            Sinks(model, windows_of(text, model, tokenizer, SINK_WINDOWS, options.encoding))
            for text in options.text
            if options.sinks
        ]
        print("KL divergence (perplexity, worst window) on", " | ".join(Path(text).name for text in options.text))
        print("original:", " | ".join(f"({baseline.scores.perplexity:.2f})" for baseline in baselines), flush=True)
        for format in options.format:
            for method in options.method:
                with restoring_weights(model):
                    start = time.perf_counter()
                    convert(model, format, method, batches, options)
                    print(f"{format} {method} took {time.perf_counter() - start:.0f} s", file=sys.stderr)
                    with weights_only(model):
                        print(f"{format} {method}, weight-only:", describe(model, baselines, sinks), flush=True)
                    if not options.weight_only:
                        print(f"{format} {method}, W4A4:", describe(model, baselines, sinks), flush=True)


def measure_gptq(model: Any, batches: list[Tensor]) -> None:
    start, cpu_start = time.perf_counter(), time.process_time()
    mx.convert(model, "nvfp4", method="gptq", calibration=batches)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(
        f"gptq on {torch.get_num_threads()} threads: {time.perf_counter() - start:.0f} s, "
        f"{time.process_time() - cpu_start:.0f} CPU seconds, peak memory {peak / 1e9:.2f} GB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--calibration", required=True, metavar="FILE|self")
    parser.add_argument("--calibration-windows", type=int, default=32)
    parser.add_argument("--text", nargs="+", default=[PYTHON_TOPICS])
    add_shared(parser, "--encoding")
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--format", nargs="+", choices=("nvfp4", "mxfp4"), default=["nvfp4", "mxfp4"])
    parser.add_argument(
        "--method",
        nargs="+",
        default=["torchao", "search", "gptq", "gptq+smooth"],
        help=f"or another of {', '.join(OWN_METHODS)}, llm-compressor[:OBSERVER] or model-optimizer[:ALGORITHM]",
    )
    for peer in PEER_SCRIPTS:
        parser.add_argument(f"--{peer}", dest=peer, metavar="PYTHON", help="an interpreter that has it")
    parser.add_argument("--weight-only", action="store_true")
    parser.add_argument("--sinks", action="store_true", help="also count the first tokens that lose their sink")
    parser.add_argument("--cost", action="store_true", help="only measure gptq's time and memory")
    options = parser.parse_args()
    for method in (method for method in options.method if method not in (*OWN_METHODS, "torchao")):
        if (peer := method.partition(":")[0]) not in PEER_SCRIPTS:
            parser.error(f"unknown method {method}")
        if vars(options)[peer] is None:
            parser.error(f"{method} needs --{peer} PYTHON")
    model, tokenizer = load_language_model(options.model, "float32")
    batches = calibration_batches(
        options.calibration, model, tokenizer, windows=options.calibration_windows, encoding=options.encoding
    )
    if options.cost:
        measure_gptq(model, batches)
    else:
        compare_methods(model, tokenizer, batches, options)


if __name__ == "__main__":
    main()
