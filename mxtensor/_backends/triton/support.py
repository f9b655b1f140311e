"""Where Triton can run, and how a kernel is listed without importing it."""

import os
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module, metadata
from typing import Any

from mxtensor._backends.interface import Problem

OLDEST_TRITON = (3, 6)
AMD_TARGETS = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx103", "gfx11", "gfx120")
# torch's own builds bring Triton under several names.
DISTRIBUTIONS = ("triton", "triton-rocm", "pytorch-triton", "pytorch-triton-rocm", "triton-windows")


@cache
def triton_version() -> tuple[int, ...] | None:
    for name in DISTRIBUTIONS:
        try:
            return tuple(map(int, metadata.version(name).split(".")[:2]))
        except metadata.PackageNotFoundError:
            continue
    return None


def declines(problem: Problem) -> str | None:
    """What stops every Triton kernel."""
    device = problem.device
    if device.type == "cpu":
        if os.environ.get("TRITON_INTERPRET") != "1":
            return "the tensors are on the CPU, where Triton runs only under TRITON_INTERPRET=1"
    elif device.type != "cuda":
        return f"the tensors are on {device}"
    elif device.arch.startswith("sm_") and device.capability < 80:
        return f"it needs sm_80 or later, and the card is {device.arch}"
    version = triton_version()
    if version is None or version < OLDEST_TRITON:
        return "it needs Triton 3.6 or later; run pip install -U triton"
    return _target_declines(device.arch, version)


def _target_declines(arch: str, version: tuple[int, ...]) -> str | None:
    if arch == "sm_110" and version < (3, 7):
        return "the assembler of Triton 3.6 does not know sm_110; run pip install -U triton"
    if arch.startswith("gfx103") and version >= (3, 9):
        return f"Triton compiles for {arch} only up to 3.8"
    if arch.startswith("gfx") and not arch.startswith(AMD_TARGETS):
        return f"it needs a CDNA card or RDNA 2 to 4, and the card is {arch}"
    return None


def deferred(module: str, function: str) -> Callable[..., Any]:
    """A function of one of this package's modules, which is imported at the first call."""
    load = cache(lambda: getattr(import_module(f"{__package__}.{module}"), function))
    return lambda *arguments: load()(*arguments)


_call = deferred("replay", "call")
prepare = deferred("replay", "prepare")


def replayed(launcher: Callable[..., Any]) -> Callable[..., Any]:
    """Spares calls like an earlier one the launcher's work, if all it does is allocate and launch."""
    return partial(_call, launcher)
