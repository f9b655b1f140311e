"""Compares a GPU kernel with the reference on a small problem, before it is trusted with a real one."""

import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from itertools import count
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor

from mxtensor._backends.examples import MAKERS
from mxtensor._backends.interface import Device, Kernel, Problem
from mxtensor._backends.native.driver import relaxed_capture
from mxtensor._layouts import divide_up

SMALL_SIZE = 256
SMALL_DEPTH = 1024  # Enough steps to fill a kernel's pipeline, and to split.
SMALL_GROUPS = 4
MOST_ROWS = 4096
MOST_GROUPS = 512
# By relative norm. The kernel and the reference are each within 4e-3 of the exact result.
TOLERANCE = 8e-3
# The share of codes that may differ. Two ways to work out an activation can leave a value on either side of a rounding.
STRAY_CODES = {"gated_cast": 2e-3}


def _alignments(size: int, is_blocked: bool) -> tuple[int, ...]:
    """What kernels specialize on: how the size, and its bytes of codes and of scales, divide by powers of two."""
    counts = (divide_up(size, 2), divide_up(3 * size, 4), divide_up(size, 16), divide_up(size, 32)) * is_blocked
    return min(size & -size, SMALL_SIZE), *(min(each & -each, 16) for each in counts)


@cache
def _small_size(size: int, least: int, is_blocked: bool = True) -> int:
    """The first size from `least` on that is aligned alike."""
    if size <= least:
        return size
    return next(each for each in count(least) if _alignments(each, is_blocked) == _alignments(size, is_blocked))


def _small_rows(rows: int, limit: int = SMALL_SIZE) -> int:
    """Row counts vary from call to call, so they share a few checks."""
    bucket = min(1 << (rows - 1).bit_length(), limit) if rows else 0
    return bucket - 3 if rows > 8 and rows % 16 else bucket


def _shrunk_product(kernel: Kernel, problem: Problem) -> Problem:
    groups = problem.groups and min(problem.groups, SMALL_GROUPS)
    depth = _small_size(problem.depth, SMALL_DEPTH)
    narrow = replace(
        problem, depth=depth, columns=_small_size(problem.columns, SMALL_SIZE, problem.across), groups=groups
    )
    share = divide_up(problem.rows * groups, problem.groups) if groups and problem.groups else problem.rows
    choices = [_small_rows(problem.rows), _small_rows(share)]
    if kernel.settings(problem) is None:  # Nothing says that it would run the same code on rows that it declines.
        choices += [_small_rows(problem.rows, 2**power) for power in range(9, MOST_ROWS.bit_length())]
    elif problem.a_format is None and problem.rows > 16:  # Only a quantizer is compiled for the rows' alignment.
        choices.insert(0, _small_rows(problem.rows - (problem.rows % 16 == 0)))
    accepted = (rows for rows in choices if kernel.declines(replace(narrow, rows=rows)) is None)
    return replace(narrow, rows=next(accepted, share if share <= SMALL_SIZE else _small_rows(share)))


def shrunk(kernel: Kernel, problem: Problem) -> Problem:
    """A small problem of the same kind, on which the kernel runs the same binary if it gets the same settings."""
    if problem.operation == "product":
        return _shrunk_product(kernel, problem)
    # Training's kernels block their rows too, and are compiled for the number of groups.
    is_training = problem.operation in ("dual_cast", "gated_cast", "outer_product")
    return replace(
        problem,
        rows=_small_size(problem.rows, SMALL_SIZE) if is_training else _small_rows(problem.rows),
        depth=_small_size(problem.depth, SMALL_SIZE if is_training else SMALL_DEPTH),
        columns=_small_size(problem.columns, SMALL_SIZE, is_blocked=False),
        groups=problem.groups and min(problem.groups, MOST_GROUPS if is_training else SMALL_GROUPS),
    )


def must_wait(device: Device) -> bool:
    """On ROCm, a thread's first use of hipBLASLt ends any graph capture, and then the process."""
    return device.type == "cuda" and bool(torch.version.hip) and torch.cuda.is_current_stream_capturing()


class _Checker:
    """The one thread that runs every check. It has none of a caller's autocast, modes, default device or graph
    capture, and torch gives it one BLAS handle a device. An executor would refuse work once the main thread ends.
    """

    def __init__(self) -> None:
        self.thread: threading.Thread | None = None
        self.jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()
        self.starting = threading.Lock()

    def call(self, job: Callable[[], Any]) -> Any:
        # A kernel under check may have steps that need checks of their own.
        if threading.current_thread() is self.thread or not self._is_running():
            return job()
        future: Future[Any] = Future()
        self.jobs.put((future, job))
        return future.result()

    def _is_running(self) -> bool:
        with self.starting:
            if self.thread is None or not self.thread.is_alive():  # A forked process has lost it.
                self.jobs = SimpleQueue()
                self.thread = threading.Thread(target=self._serve, name="mxtensor-check", daemon=True)
                try:
                    self.thread.start()
                except RuntimeError:  # Python 3.12 starts no thread while it shuts down.
                    return False
        return True

    def _serve(self) -> None:
        while True:
            self._settle(*self.jobs.get())

    @staticmethod
    def _settle(future: Future[Any], job: Callable[[], Any]) -> None:
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)


_checker = _Checker()
# By device. torch never frees the BLAS workspace that it makes for each stream.
_streams: dict[int, list[torch.cuda.Stream]] = {}


def find_fault(kernel: Kernel, reference: Kernel, problem: Problem) -> str | None:
    """What is wrong with the kernel's answer to the problem, if anything."""
    return _checker.call(partial(_compare, kernel, reference, problem))


def _compare(kernel: Kernel, reference: Kernel, problem: Problem) -> str | None:
    arguments = MAKERS[problem.operation](problem)
    place = torch.device(problem.device.type, problem.device.index)
    try:
        with _aside(problem.device):
            actual = _copied(kernel.run(*_copied(arguments, place)), torch.device("cpu"))
    except torch.OutOfMemoryError:
        raise  # It says nothing about the kernel.
    except Exception as error:
        return describe_error(error)
    return _difference(actual, reference.run(*arguments), STRAY_CODES.get(problem.operation, 0))


def describe_error(error: Exception) -> str:
    return f"it raised {type(error).__name__}: {str(error).strip()[:1000]}"


@contextmanager
def _aside(device: Device) -> Iterator[None]:
    """A stream of its own, which may be waited for while another thread captures a graph."""
    if device.type != "cuda":
        yield
        return
    with relaxed_capture(), torch.cuda.device(device.index), torch.cuda.stream(_idle_stream(device.index)):
        mode = torch.cuda.get_sync_debug_mode()
        if mode:
            torch.cuda.set_sync_debug_mode(0)
        try:
            yield
        finally:
            if mode:
                torch.cuda.set_sync_debug_mode(mode)


def _idle_stream(index: int) -> torch.cuda.Stream:
    """The same one each time, unless it is under capture: torch hands its 32 streams out in turn, to anyone."""
    kept = _streams.setdefault(index, [])
    for place in range(32):
        if place == len(kept):
            kept.append(torch.cuda.Stream(priority=-1))
        with torch.cuda.stream(kept[place]):
            if not torch.cuda.is_current_stream_capturing():
                return kept[place]
    return torch.cuda.Stream()


def _copied(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor):
        return value.to(device, copy=True)
    if isinstance(value, tuple):
        items = [_copied(item, device) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return value


def _difference(actual: Any, expected: Any, stray_codes: float = 0) -> str | None:
    if isinstance(expected, tuple):
        if not isinstance(actual, tuple) or len(actual) != len(expected):
            return f"it did not return {len(expected)} results"
        return next(filter(None, map(partial(_difference, stray_codes=stray_codes), actual, expected)), None)
    if not isinstance(expected, Tensor):
        return None if actual == expected else f"it returned {actual!r}, not {expected!r}"
    if not isinstance(actual, Tensor) or (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return f"its result is not {expected.dtype} of shape {tuple(expected.shape)}"
    if not expected.is_floating_point():
        wrong = int((actual != expected).sum())
        if wrong <= math.ceil(stray_codes * expected.numel()):
            return None
        return f"{wrong} of its {expected.numel()} codes differ from the reference's"
    error, size = float((actual.double() - expected.double()).norm()), float(expected.double().norm())
    if error <= TOLERANCE * size:
        return None
    return f"its result differs from the reference's by {error / max(size, 1e-300):.2g}, by relative norm"
