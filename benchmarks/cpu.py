"""CPU speed against torch, torchao and ggml, through the public calls. Ratios above 1 favour mxtensor."""

from __future__ import annotations

import argparse
import shlex
import subprocess
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import mxtensor as mx
from benchmarks.timing import CACHE_BYTES, Timer, copies_past_the_cache, print_table, rotating, side_by_side, timer
from mxtensor._formats import FORMATS
from mxtensor._tensor import with_activations

SIZE = 4096
MAIN_FORMATS = ("mxfp8", "mxfp4", "nvfp4")


def random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def their_quantize(weight: Tensor, format: str) -> Tensor:
    from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor

    if format == "nvfp4":
        scale = nvfp4_tensor.per_tensor_amax_to_scale(weight.abs().max())
        return nvfp4_tensor.NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=scale)
    return mx_tensor.MXTensor.to_mx(weight, torch.float4_e2m1fn_x2 if format == "mxfp4" else torch.float8_e4m3fn)


def ggml_timer(command: str, format: str, rows: int) -> Timer:
    arguments = [*shlex.split(command), format, str(rows), str(torch.get_num_threads())]
    return lambda: float(subprocess.check_output(arguments))


def their_linear(x: Tensor, weight: Any) -> Tensor:
    """torchao's weight-only product: NVFP4 decodes the weight like this, and its MX tensors have none."""
    return F.linear(x, weight.dequantize(x.dtype))


def quantize(options: argparse.Namespace) -> None:
    """`clone` pays for fresh pages, as quantizing does. `copy_` does not, and is the floor that memory sets."""
    weight, spare = random(SIZE, SIZE), random(SIZE, SIZE)
    table: list[list[object]] = [["format", "ms", "axis 0", "w.clone()", "ratio", "copy_", "bytes over its bits"]]
    for format in MAIN_FORMATS:
        timers = {
            "ours": timer(partial(mx.quantize, weight, format)),
            "axis 0": timer(partial(mx.quantize, weight, format, 0)),
            "clone": timer(weight.clone),
            "copy": timer(partial(spare.copy_, weight)),
        }
        ms, q = side_by_side(timers), mx.quantize(weight, format)
        overhead = f"{q.nbytes * 8 / (q.format.bits_per_value * q.numel()) - 1:.2%}"
        table.append([format, ms["ours"], ms["axis 0"], ms["clone"], ms["clone"] / ms["ours"], ms["copy"], overhead])
    if find_spec("torchao"):  # Last, since the memory that it frees would spare the others their fresh pages.
        theirs = side_by_side({format: timer(partial(their_quantize, weight, format)) for format in MAIN_FORMATS}, 3)
        table = [[*row, time] for row, time in zip(table, ["torchao", *theirs.values()], strict=True)]
    print_table(f"Quantize {SIZE}x{SIZE} bf16", table)


def products(options: argparse.Namespace) -> None:
    weight, memory = random(SIZE, SIZE), torch.ones(CACHE_BYTES // 4)
    dense = {"bf16": copies_past_the_cache(weight), "float32": copies_past_the_cache(weight.float())}
    table: list[list[object]] = [
        ["format", "rows", "ms", "ggml", "ratio", "bf16", "float32", "torchao", "of bandwidth"]
    ]
    for format in MAIN_FORMATS:
        packed = copies_past_the_cache(mx.quantize(weight, format))
        for rows, both in ((1, False), (512, False), (512, True)):
            x = random(rows, SIZE)
            weights = [with_activations(q, format if both else None) for q in packed]  # type: ignore[arg-type]
            timers = {"ours": rotating(partial(F.linear, x), weights), "read": timer(memory.sum)}  # type: ignore[arg-type]
            timers["float32"] = rotating(partial(F.linear, x.float()), dense["float32"])
            if options.ggml and format != "mxfp8":
                timers["ggml"] = ggml_timer(options.ggml, format, rows)
            if not both:
                timers["bf16"] = rotating(partial(F.linear, x), dense["bf16"])
            if not both and find_spec("torchao"):
                timers["torchao"] = timer(partial(their_linear, x, their_quantize(weight, format)))
            ms = side_by_side(timers, 15 if rows == 1 else 7)
            share = packed[0].nbytes / ms["ours"] / (memory.nbytes / ms["read"])
            table.append(
                [
                    f"{format} x {format}" if both else format,
                    rows,
                    ms["ours"],
                    *((ms["ggml"], ms["ggml"] / ms["ours"]) if "ggml" in ms else "--"),
                    *(ms.get(peer, "-") for peer in ("bf16", "float32", "torchao")),
                    f"{share:.0%} of {memory.nbytes / ms['read'] / 1e6:.0f} GB/s" if rows == 1 else "",
                ]
            )
    print_table(f"F.linear with a {SIZE}x{SIZE} weight and bf16 activations, in ms", table)


def cliffs(options: argparse.Namespace) -> None:
    """The worst ratio to the faster dense product, over row counts, for real layer shapes."""
    table: list[list[object]] = [["weight", "activations", *FORMATS]]
    for shape in options.shapes:
        columns, depth = map(int, shape.split("x"))
        weight = random(columns, depth)
        copies = {format: copies_past_the_cache(mx.quantize(weight, format)) for format in FORMATS}
        bf16, float32 = copies_past_the_cache(weight), copies_past_the_cache(weight.float())
        for dtype in options.dtypes:
            ratios: dict[str, list[tuple[float, int]]] = {format: [] for format in FORMATS}
            for rows in options.rows:
                x = random(rows, depth) if dtype == "bfloat16" else torch.randn(rows, depth)
                timers = {format: rotating(partial(F.linear, x), copies[format]) for format in FORMATS}
                timers["float32"] = rotating(partial(F.linear, x.float()), float32)
                if rows <= options.bf16_rows:
                    timers["bf16"] = rotating(partial(F.linear, x.bfloat16()), bf16)
                ms = side_by_side(timers, 3)
                for format in FORMATS:
                    ratios[format].append((min(ms["float32"], ms.get("bf16", ms["float32"])) / ms[format], rows))
            table.append([shape, dtype, *("{:.2f} at {}".format(*min(found)) for found in ratios.values())])
    print_table("The worst ratio to the faster of bf16 and float32, and its row count", table)


def grouped(options: argparse.Namespace) -> None:
    def loop(x: Tensor, experts: list[Tensor], ends: list[int]) -> Tensor:
        return torch.cat(
            [F.linear(x[a:b], w) for w, (a, b) in zip(experts, pairwise([0, *ends]), strict=True) if a < b]
        )

    table: list[list[object]] = [["experts", "tokens", "grouped ms", "loop ms", "ratio"]]
    for count in (8, 128):
        stacks = copies_past_the_cache(mx.quantize(random(count, 1024, 1024), "nvfp4"))
        transposed, unbound = [stack.mT for stack in stacks], [list(stack) for stack in stacks]
        for tokens in (1, 8, 64, 512, 4096):
            x = random(tokens, 1024)
            offsets = torch.randint(count, (tokens,)).bincount(minlength=count).cumsum(0, dtype=torch.int32)
            ms = side_by_side(
                {
                    "grouped": rotating(partial(F.grouped_mm, x, offs=offsets), transposed),
                    "loop": rotating(partial(loop, x, ends=offsets.tolist()), unbound),  # type: ignore[arg-type]
                }
            )
            table.append([count, tokens, ms["grouped"], ms["loop"], ms["loop"] / ms["grouped"]])
    print_table("F.grouped_mm against a loop of F.linear, nvfp4 experts of 1024x1024", table)


def overhead(options: argparse.Namespace) -> None:
    table: list[list[object]] = [["dtype", "packed us", "dense us", "times the dense call"]]
    for dtype in (torch.float32, torch.bfloat16):
        x, weight = random(1, 64).to(dtype), random(64, 64).to(dtype)
        q = mx.quantize(weight, "nvfp4")
        ms = side_by_side({"ours": timer(partial(F.linear, x, q)), "dense": timer(partial(F.linear, x, weight))})
        table.append([dtype, ms["ours"] * 1e3, ms["dense"] * 1e3, ms["ours"] / ms["dense"]])
    print_table("A tiny F.linear, 1 row by 64x64", table)


def main() -> None:
    sections = {section.__name__: section for section in (quantize, products, grouped, overhead, cliffs)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=sections, default=list(sections)[:-1], help="default: all but cliffs"
    )
    parser.add_argument("--ggml", metavar="COMMAND", help="given FORMAT ROWS THREADS, it prints ggml's milliseconds")
    parser.add_argument("--shapes", nargs="+", default=["576x1536", "2880x2880", "4096x14336"], help="for cliffs")
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 2, 3, 4, 5, 8, 9, 13, 16, 32, 49, 128, 513, 2048])
    parser.add_argument("--dtypes", nargs="+", choices=["bfloat16", "float32"], default=["bfloat16"])
    parser.add_argument("--bf16-rows", type=int, default=2048, help="time dense bf16 up to this many rows")
    options = parser.parse_args()
    print(f"torch {torch.__version__}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads")
    for name in options.only:
        sections[name](options)


if __name__ == "__main__":
    main()
