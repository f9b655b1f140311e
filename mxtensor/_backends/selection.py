"""Chooses a kernel for a problem, and explains the choice."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from typing import Any, TypeVar

import torch

from mxtensor._backends.interface import Device, Kernel, Problem
from mxtensor._formats import Format
from mxtensor._layouts import CANONICAL

# Fastest first. Each is a module here with a `KERNELS` tuple, cheap to import on any machine.
BACKENDS = ("cpu", "native", "vendor", "triton", "reference")
PREFILL_ROWS = 4096

_Function = TypeVar("_Function", bound=Callable[..., Any])
_caches: list[Any] = []
_requested: tuple[str, ...] | None = None
_registered: list[Kernel] = []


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


def _excluded(backend: str) -> bool:
    names = requested_backends()
    allowed = [name for name in names if not name.startswith("-")]
    return f"-{backend}" in names or (bool(allowed) and backend not in allowed)


def _candidates(operation: str) -> Iterator[Kernel]:
    for backend in BACKENDS:
        for kernel in (*import_module(f"mxtensor._backends.{backend}").KERNELS, *_registered):
            if kernel.operation == operation and kernel.backend == backend:
                yield kernel


def _objection(kernel: Kernel, problem: Problem) -> str | None:
    if _excluded(kernel.backend):
        return "excluded by use_backends or MXTENSOR_BACKENDS"
    return kernel.declines(problem)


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
def select(problem: Problem) -> Kernel:
    for kernel in _candidates(problem.operation):
        if _objection(kernel, problem) is None:
            return kernel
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
