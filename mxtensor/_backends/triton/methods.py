"""The three ways to compute a product, and what each is able to run."""

from __future__ import annotations

import torch

from mxtensor._backends.interface import Device, Problem
from mxtensor._backends.triton import support
from mxtensor._formats import MXFP4, MXFP8, MXFP8_E5M2, NVFP4

SCALED = "scaled"  # Block-scaled tensor cores.
PANELS = "panels"  # Weights decoded a panel at a time, for the platform's GEMM.
DECODED = "decoded"  # Weights decoded in registers. It runs everything.


def _scaled_obstacle(problem: Problem, device: Device) -> str | None:
    generation = device.capability // 10
    if generation not in (10, 11, 12) and device.arch != "gfx950":
        return f"it needs the block-scaled tensor cores of Blackwell or gfx950, which {device} lacks"
    if device.arch == "sm_121" and (support.triton_version() or ()) < (3, 8):
        return "Triton uses the block-scaled tensor cores of sm_121 only from 3.8; run pip install -U triton"
    if problem.a_format is None or problem.across:
        return "it needs both operands quantized along the sum"
    formats = {problem.a_format, problem.format}
    eight_bit = formats <= {MXFP8, MXFP8_E5M2}
    if formats == {NVFP4}:
        native = generation > 0
    elif generation == 12:  # Triton emulates mixed widths there.
        native = eight_bit or formats == {MXFP4}
    else:
        native = formats <= {MXFP8, MXFP8_E5M2, MXFP4}
    if not native:
        return f"Triton has no instruction for {problem.a_format} times {problem.format} on {device.arch}"
    if problem.depth % 2 and not eight_bit:
        return "an odd depth leaves padding in the last byte of 4-bit codes"
    return None


def _panels_obstacle(problem: Problem, device: Device) -> str | None:
    if problem.groups is not None:
        return "it cannot divide the rows into groups without reading their offsets on the host"
    assert problem.format is not None
    if problem.across and problem.format.has_outer_scale:
        return "the global scale may vary along the sum"
    exact = (torch.bfloat16, torch.float16) if problem.format.scale.is_relative else (torch.bfloat16,)
    if problem.a_format is None and problem.dtype not in exact:
        return f"it has no exact tensor-core GEMM for {problem.dtype} times {problem.format}"
    return None


def obstacle(method: str, problem: Problem, device: Device) -> str | None:
    """Why `method` cannot run a product on `device`, whatever its speed."""
    obstacles = {SCALED: _scaled_obstacle, PANELS: _panels_obstacle}
    return None if method == DECODED else obstacles[method](problem, device)
