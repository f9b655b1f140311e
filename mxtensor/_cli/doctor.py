"""Show what is installed, and which kernels run on each device and why."""

import argparse
import platform
import textwrap
from importlib import metadata

import torch

import mxtensor
from mxtensor._backends.cpu import core
from mxtensor._backends.interface import Problem, describe_device
from mxtensor._backends.selection import explain_problem
from mxtensor._cli.options import format_argument
from mxtensor._formats import NVFP4
from mxtensor._quantization.report import format_table

SIZE = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", type=format_argument, default=NVFP4, help="default: nvfp4")
    parser.add_argument("--verbose", action="store_true", help="also say why each other kernel declines")


def run(options: argparse.Namespace) -> None:
    rows = [("mxtensor", mxtensor.__version__), ("python", platform.python_version())]
    rows += [(name, _version(name)) for name in ("torch", "triton", "transformers")]
    print(format_table([*rows, ("CPU core", _describe_core())]))
    format = options.format
    for place in [torch.device("cpu"), *(torch.device("cuda", i) for i in range(torch.cuda.device_count()))]:
        device, dtype = describe_device(place), torch.bfloat16
        print(f"\n{device}, {format}, {SIZE}x{SIZE} weights")
        product = {"columns": SIZE, "out_dtype": dtype}
        problems = {
            "quantize": Problem("quantize", device, format, dtype, SIZE, SIZE, rule=format.default_rule),
            "dequantize": Problem("dequantize", device, format, dtype, SIZE, SIZE),
            "1 row": Problem("product", device, format, dtype, 1, SIZE, **product),  # type: ignore[arg-type]
            "512 rows": Problem("product", device, format, dtype, 512, SIZE, **product),  # type: ignore[arg-type]
            "512 quantized rows": Problem("product", device, format, dtype, 512, SIZE, a_format=format, **product),  # type: ignore[arg-type]
            "8 rows, 32 experts": Problem("product", device, format, dtype, 8, SIZE, groups=32, **product),  # type: ignore[arg-type]
        }
        for work, problem in problems.items():
            explanation = explain_problem(problem)
            is_slow = explanation.kernel is None or explanation.kernel.startswith("reference")
            lines = str(explanation) if options.verbose or is_slow else f"runs: {explanation.kernel}"
            print(f"  {work:20}{textwrap.indent(lines, ' ' * 22).lstrip()}")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _describe_core() -> str:
    loaded = core.load()
    if isinstance(loaded, str):
        return loaded
    if not loaded.threaded:
        return f"{loaded.instruction_sets[0]}, on one thread: this build of torch has no OpenMP pool"
    return f"{loaded.instruction_sets[0]}, on torch's {torch.get_num_threads()} threads"
