"""Chooses a kernel for a problem, and explains the choice."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from importlib import import_module
from typing import Any, TypeVar

import torch

from mxtensor._backends import first_use
from mxtensor._backends.examples import MAKERS
from mxtensor._backends.interface import Device, Kernel, Problem, Product
from mxtensor._formats import Format
from mxtensor._layouts import CANONICAL

# Fastest first. Each is a module here with a `KERNELS` tuple, cheap to import on any machine.
BACKENDS = ("cpu", "native", "vendor", "triton", "reference")
PREFILL_ROWS = 4096

_Function = TypeVar("_Function", bound=Callable[..., Any])
_caches: list[Any] = []
_requested: tuple[str, ...] | None = None
_registered: list[Kernel] = []
# What was found wrong with a GPU kernel on a problem; None where it passed its check.
_faults: dict[tuple[str, Problem], str | None] = {}


class NoKernelError(RuntimeError):
    """Every allowed kernel declined."""


@dataclass(frozen=True)
class Explanation:
    """The kernel that runs, and why each other one does not."""

    kernel: str | None
    declined: dict[str, str]

    def __str__(self) -> str:
        lines = [f"runs: {self.kernel or 'no kernel'}"]
        return "\n".join(lines + [f"  not {name}: {reason}" for name, reason in self.declined.items()])

    __repr__ = __str__


def cached_choice(function: _Function) -> _Function:
    """Caches a function whose result holds a selected kernel, until `forget_choices`."""
    _caches.append(lru_cache(maxsize=4096)(function))
    return _caches[-1]


def forget_choices() -> None:
    for cache in _caches:
        cache.cache_clear()


def forget_faults() -> None:
    """Gives kernels that failed another chance, as after a change of their launch settings."""
    for key in [key for key, fault in _faults.items() if fault]:
        del _faults[key]
    forget_choices()


def register(*kernels: Kernel) -> None:
    """Adds the kernels of a layer that is imported on demand. They rank with their backends."""
    _registered.extend(kernels)
    forget_choices()


def _checked_names(names: tuple[str, ...]) -> tuple[str, ...]:
    for name in names:
        if name.removeprefix("-") not in BACKENDS:
            raise ValueError(
                f"unknown backend {name!r}; choose from {', '.join(BACKENDS)}, with a leading '-' to forbid one"
            )
    return names


def requested_backends() -> tuple[str, ...]:
    """The names in force, from `use_backends` or else from MXTENSOR_BACKENDS."""
    if _requested is not None:
        return _requested
    return _checked_names(tuple(os.environ.get("MXTENSOR_BACKENDS", "").replace(",", " ").split()))


@contextmanager
def use_backends(*names: str) -> Iterator[None]:
    """Allows only the named backends, or forbids those written as "-name", in every thread."""
    global _requested
    previous, _requested = _requested, _checked_names(names)
    forget_choices()
    try:
        yield
    finally:
        _requested = previous
        forget_choices()


def _excluded(backend: str, is_step: bool) -> bool:
    names = requested_backends()
    allowed = [] if is_step else [name for name in names if not name.startswith("-")]
    return f"-{backend}" in names or (bool(allowed) and backend not in allowed)


def all_kernels() -> list[Kernel]:
    """In order of preference."""
    kernels = [kernel for backend in BACKENDS for kernel in import_module(f"mxtensor._backends.{backend}").KERNELS]
    return sorted((*kernels, *_registered), key=lambda kernel: BACKENDS.index(kernel.backend))


def _candidates(operation: str) -> list[Kernel]:
    return [kernel for kernel in all_kernels() if kernel.operation == operation]


def _needs_check(kernel: Kernel, problem: Problem) -> bool:
    return bool(problem.device.arch) and problem.device.type != "meta" and kernel.backend not in ("cpu", "reference")


def _objection(kernel: Kernel, problem: Problem, is_step: bool = False) -> str | None:
    """Why the kernel will not run, as far as is known without running it."""
    if _excluded(kernel.backend, is_step):
        return "excluded by use_backends or MXTENSOR_BACKENDS"
    reason = kernel.declines(problem)
    if reason is not None or not _needs_check(kernel, problem):
        return reason
    if problem.operation not in MAKERS:
        return f"{problem.operation} has no example to check a GPU kernel with"
    return _faults.get((kernel.name, problem)) or _faults.get((kernel.name, first_use.shrunk(kernel, problem)))


def _record_fault(kernel: Kernel, problem: Problem, fault: str) -> None:
    known = [case.device for (name, case), found in list(_faults.items()) if found and name == kernel.name]
    _faults[kernel.name, problem] = f"it failed on this device: {fault}"
    if problem.device not in known:
        warnings.warn(
            f"{kernel.name} failed on {problem.device}, so the next kernel runs, which may be slower: {fault}\n"
            f"Set MXTENSOR_BACKENDS=-{kernel.backend} to skip it without this warning.",
            RuntimeWarning,
            stacklevel=2,
        )


def _passes_check(kernel: Kernel, problem: Problem) -> bool:
    small = first_use.shrunk(kernel, problem)
    if (kernel.name, small) not in _faults:
        reference = next(other for other in _candidates(problem.operation) if other.backend == "reference")
        if fault := first_use.find_fault(kernel, reference, small):
            _record_fault(kernel, small, fault)
    return _faults.setdefault((kernel.name, small), None) is None


def _run_or_hand_over(kernel: Kernel, problem: Problem, is_step: bool, *arguments: Any) -> Any:
    """A real problem may need launch settings that its check did not, and those can fail to compile."""
    try:
        return kernel.run(*arguments)
    except (torch.OutOfMemoryError, NoKernelError):
        raise
    except Exception as error:
        _record_fault(kernel, problem, first_use.describe_error(error))
    forget_choices()
    successor, p = select(problem, is_step), arguments[0]
    if isinstance(p, Product) and isinstance(p.a, torch.Tensor) and p.a.dim() != 2:
        return successor.run(p._replace(a=p.a.reshape(problem.rows, problem.depth))).view(*p.a.shape[:-1], p.columns)
    return successor.run(*arguments)


def explain_problem(problem: Problem) -> Explanation:
    chosen, declined = None, {}
    for kernel in _candidates(problem.operation):
        reason = _objection(kernel, problem)
        if reason is None and chosen is None:
            chosen = kernel.name
        else:
            declined[kernel.name] = reason or f"{chosen} is preferred"
    return Explanation(chosen, declined)


@cached_choice
def select(problem: Problem, is_step: bool = False) -> Kernel:
    """The first kernel that accepts and, on a GPU, passes its check.

    A step of another kernel's work may come from any backend that is not forbidden.
    """
    for kernel in _candidates(problem.operation):
        if _objection(kernel, problem, is_step) is not None:
            continue
        if not _needs_check(kernel, problem):
            return kernel
        if _passes_check(kernel, problem):
            return replace(kernel, run=partial(_run_or_hand_over, kernel, problem, is_step))
    raise NoKernelError(
        f"no allowed kernel can run this {problem.operation} on {problem.device}; "
        f"allow the reference backend too\n{explain_problem(problem)}"
    )


def preferred_layout(device: Device, format: Format, activations: Format | None, shape: Sequence[int]) -> str:
    """The layout to store a weight in: that of the kernel for many rows. `shape` has the blocked axis last."""
    if not device.arch or len(shape) not in (2, 3):
        return CANONICAL
    problem = Problem(
        "product",
        device,
        format,
        torch.bfloat16,
        PREFILL_ROWS,
        shape[-1],
        columns=shape[-2],
        out_dtype=torch.bfloat16,
        a_format=activations,
        groups=shape[0] if len(shape) == 3 else None,
    )
    accepting = (kernel for kernel in _candidates("product") if _objection(kernel, problem) is None)
    return next((kernel.layout(device) for kernel in accepting), CANONICAL)
