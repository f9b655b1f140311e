"""Compares a GPU kernel with the reference on a small problem, before it is trusted with a real one."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mxtensor._backends.examples import MAKERS
from mxtensor._backends.interface import Device, Kernel, Problem
from mxtensor._backends.native.driver import relaxed_capture
from mxtensor._layouts import divide_up

SMALL_SIZE = 256
SMALL_GROUPS = 4
# By relative norm. The kernel and the reference are each within 4e-3 of the exact result.
TOLERANCE = 8e-3


def _small_size(size: int) -> int:
    """Keeps the size's alignment up to 128, on which kernels specialize."""
    return size if size <= SMALL_SIZE else SMALL_SIZE + (size & -size) % 128


def _small_rows(rows: int, limit: int) -> int:
    """Row counts vary from call to call, so they share a few checks."""
    bucket = min(1 << (rows - 1).bit_length(), limit) if rows else 0
    return bucket - 3 if rows > 16 and rows % 16 else bucket


def shrunk(kernel: Kernel, problem: Problem) -> Problem:
    """The smallest problem of the same kind that the kernel still accepts."""
    groups = problem.groups and min(problem.groups, SMALL_GROUPS)
    rows = divide_up(problem.rows * groups, problem.groups) if groups and problem.groups else problem.rows
    narrow = replace(problem, depth=_small_size(problem.depth), columns=_small_size(problem.columns), groups=groups)
    limits = [SMALL_SIZE << step for step in range((rows // SMALL_SIZE).bit_length() + 1)]
    candidates = (
        replace(base, rows=_small_rows(rows, limit))
        for base in (narrow, replace(problem, groups=groups))
        for limit in limits
    )
    return next((candidate for candidate in candidates if kernel.declines(candidate) is None), problem)


def find_fault(kernel: Kernel, reference: Kernel, problem: Problem) -> str | None:
    """What is wrong with the kernel's answer to the problem, if anything."""
    # A new thread has none of the caller's autocast, modes, default device or graph capture.
    with ThreadPoolExecutor(1, "mxtensor-check") as pool:
        return pool.submit(_compare, kernel, reference, problem).result()


def _compare(kernel: Kernel, reference: Kernel, problem: Problem) -> str | None:
    examples = MAKERS[problem.operation](problem)
    place = torch.device(problem.device.type, problem.device.index)
    for arguments in examples if isinstance(examples, list) else [examples]:
        try:
            with _aside(problem.device):
                actual = _copied(kernel.run(*_copied(arguments, place)), torch.device("cpu"))
        except torch.OutOfMemoryError:
            raise  # It says nothing about the kernel.
        except Exception as error:
            return describe_error(error)
        if fault := _difference(actual, reference.run(*arguments)):
            return fault
    return None


def describe_error(error: Exception) -> str:
    return f"it raised {type(error).__name__}: {str(error).strip()[:1000]}"


@contextmanager
def _aside(device: Device) -> Iterator[None]:
    """A stream of its own, which may be waited for while another thread captures a graph."""
    if device.type != "cuda":
        yield
        return
    with relaxed_capture(), torch.cuda.device(device.index), torch.cuda.stream(_idle_stream()):
        mode = torch.cuda.get_sync_debug_mode()
        if mode:
            torch.cuda.set_sync_debug_mode(0)
        try:
            yield
        finally:
            if mode:
                torch.cuda.set_sync_debug_mode(mode)


def _idle_stream() -> torch.cuda.Stream:
    # torch hands out a pool of 32 streams in turn, so a new one may be the one under capture.
    for _ in range(32):
        stream = torch.cuda.Stream(priority=-1)
        with torch.cuda.stream(stream):
            if not torch.cuda.is_current_stream_capturing():
                return stream
    return torch.cuda.Stream()


def _copied(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor):
        return value.to(device, copy=True)
    if isinstance(value, tuple):
        items = [_copied(item, device) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return value


def _difference(actual: Any, expected: Any) -> str | None:
    if isinstance(expected, tuple):
        if not isinstance(actual, tuple) or len(actual) != len(expected):
            return f"it did not return {len(expected)} results"
        return next(filter(None, map(_difference, actual, expected)), None)
    if not isinstance(expected, Tensor):
        return None if actual == expected else f"it returned {actual!r}, not {expected!r}"
    if not isinstance(actual, Tensor) or (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return f"its result is not {expected.dtype} of shape {tuple(expected.shape)}"
    if not expected.is_floating_point():
        wrong = int((actual != expected).sum())
        return f"{wrong} of its {expected.numel()} codes differ from the reference's" if wrong else None
    error, size = float((actual.double() - expected.double()).norm()), float(expected.double().norm())
    if error <= TOLERANCE * size:
        return None
    return f"its result differs from the reference's by {error / max(size, 1e-300):.2g}, by relative norm"
