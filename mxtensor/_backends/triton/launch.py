"""Starts kernels on the right device, or records their arguments for compiling ahead of time."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

# The interpreter gets bfloat16 wrong and runs no assembly, so a few device functions ask for this.
INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


_recorded: list[Launch] | None = None


def launch(kernel: Any, programs: int, device: torch.device, *arguments: Any, **keywords: Any) -> None:
    """Runs `programs` instances on `device`'s current stream. Grids are flat: only their first axis is large."""
    if programs == 0:
        return
    keywords.setdefault("enable_fp_fusion", False)  # Every step rounds as it does in the interpreter.
    if _recorded is not None:
        _recorded.append(Launch(kernel, programs, arguments, keywords))
    elif INTERPRETED.value:
        import numpy

        with numpy.errstate(all="ignore"):
            kernel[(programs,)](*arguments, **keywords)
    else:
        with torch.cuda.device(device):
            kernel[(programs,)](*arguments, **keywords)


@contextmanager
def recording() -> Iterator[list[Launch]]:
    """Collects launches instead of running them."""
    global _recorded
    launches: list[Launch] = []
    previous, _recorded = _recorded, launches
    try:
        yield launches
    finally:
        _recorded = previous


def loop_count(count: int) -> Any:
    """An argument for `range` in a kernel. Triton 3.6's interpreter cannot loop over a run-time value."""
    return tl.constexpr(count) if INTERPRETED.value else count
