"""Chooses a kernel for a problem, and explains the choice."""

import os
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, wraps
from importlib import import_module
from typing import Any, TypeVar

import torch

from mxtensor._backends import first_use, tuning
from mxtensor._backends.cpu import operators as cpu_operators
from mxtensor._backends.examples import MAKERS
from mxtensor._backends.interface import Device, Kernel, Problem, Product, Repeat
from mxtensor._formats import MXFP4, Format
from mxtensor._layouts import CANONICAL

# Fastest first. Each is a module here with a `KERNELS` tuple, cheap to import on any machine.
BACKENDS = ("cpu", "native", "vendor", "triton", "reference")
PREFILL_ROWS = 4096

_Function = TypeVar("_Function", bound=Callable[..., Any])
_caches: list[Any] = []
_epoch = object()
# The names of each open `use_backends` block, in whatever thread, the newest last.
_requests: dict[object, tuple[str, ...]] = {}
# What was found wrong with a GPU kernel on a problem, under some settings; None where it passed its check.
_faults: dict[tuple[str, Problem, Hashable], str | None] = {}
_slow_devices: set[Device] = set()


class NoKernelError(RuntimeError):
    """Every allowed kernel declined."""


@dataclass(frozen=True)
class Explanation:
    """What `explain` found. Printing it gives a line for each kernel.

    Attributes:
        kernel: The one that runs, or None if all decline.
        declined: Why each other one does not, by name.
        tuned: Whether `mxtensor tune` chose the kernel and its settings.
    """

    kernel: str | None
    declined: dict[str, str]
    tuned: bool = False

    def __str__(self) -> str:
        lines = [f"runs: {self.kernel or 'no kernel'}" + ", as `mxtensor tune` chose" * self.tuned]
        return "\n".join(lines + [f"  not {name}: {reason}" for name, reason in self.declined.items()])

    __repr__ = __str__


def cached_choice(function: _Function) -> _Function:
    """Caches a function whose result holds a selected kernel, until `forget_choices`."""
    # The epoch keeps a choice that another thread was making at that moment from being found afterwards.
    cached = lru_cache(maxsize=4096)(lambda epoch, *arguments, **keywords: function(*arguments, **keywords))
    _caches.append(cached)
    return wraps(function)(lambda *arguments, **keywords: cached(_epoch, *arguments, **keywords))  # type: ignore[return-value]


def forget_choices() -> None:
    global _epoch
    _epoch = object()
    for cache in _caches:
        cache.cache_clear()
    cpu_operators.enable(not _excluded("cpu", is_step=False))


def _checked_names(names: tuple[str, ...]) -> tuple[str, ...]:
    for name in names:
        if name.removeprefix("-") not in BACKENDS:
            raise ValueError(
                f"unknown backend {name!r}; choose from {', '.join(BACKENDS)}, with a leading '-' to forbid one"
            )
    return names


def requested_backends() -> tuple[str, ...]:
    """The names in force, from `use_backends` or else from MXTENSOR_BACKENDS."""
    if requests := list(_requests.values()):
        return requests[-1]
    return _checked_names(tuple(os.environ.get("MXTENSOR_BACKENDS", "").replace(",", " ").split()))


@contextmanager
def use_backends(*names: str) -> Iterator[None]:
    """Chooses the backends that may run inside a `with` block, in every thread.

    Of the blocks that are open, the one entered last holds.

    Args:
        names: The only ones allowed, or with a leading "-" those forbidden, out of "cpu", "native", "vendor",
            "triton" and "reference".
    """
    block = object()
    _requests[block] = _checked_names(names)
    forget_choices()
    try:
        yield
    finally:
        del _requests[block]
        forget_choices()


def _excluded(backend: str, is_step: bool) -> bool:
    names = requested_backends()
    allowed = [] if is_step else [name for name in names if not name.startswith("-")]
    return f"-{backend}" in names or (bool(allowed) and backend not in allowed)


def all_kernels() -> list[Kernel]:
    """In order of preference."""
    return [kernel for backend in BACKENDS for kernel in import_module(f"mxtensor._backends.{backend}").KERNELS]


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
    settings = kernel.settings(problem)
    small = first_use.shrunk(kernel, problem)
    return _faults.get((kernel.name, problem, settings)) or _faults.get((kernel.name, small, settings))


def _record_fault(kernel: Kernel, problem: Problem, settings: Hashable, fault: str) -> None:
    known = [case.device for (name, case, _), found in list(_faults.items()) if found and name == kernel.name]
    _faults[kernel.name, problem, settings] = f"it failed on this device: {fault}"
    if problem.device not in known:
        warnings.warn(
            f"{kernel.name} failed on {problem.device}, so the next kernel runs, which may be slower: {fault}\n"
            f"Set MXTENSOR_BACKENDS=-{kernel.backend} to skip it without this warning.",
            RuntimeWarning,
            stacklevel=2,
        )


def _under(settings: Hashable, function: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a product these settings, unless it has its own."""
    if settings is None:
        return function
    return lambda p: function(p._replace(settings=settings) if p.settings is None else p)


def _verdict(kernel: Kernel, problem: Problem, settings: Hashable) -> bool | None:
    """Whether the kernel passes its check under the real problem's settings; None if it cannot be checked now."""
    small = first_use.shrunk(kernel, problem)
    if (kernel.name, small, settings) not in _faults:
        if first_use.must_wait(problem.device):
            return None
        reference = next(other for other in _candidates(problem.operation) if other.backend == "reference")
        if fault := first_use.find_fault(replace(kernel, run=_under(settings, kernel.run)), reference, small):
            _record_fault(kernel, small, settings, fault)
    return _faults.setdefault((kernel.name, small, settings), None) is None


@dataclass(frozen=True)
class _Choice:
    """A GPU kernel that was chosen for a problem, and that gives way to the next if it raises."""

    kernel: Kernel
    problem: Problem
    is_step: bool
    settings: Hashable

    def run(self, *arguments: Any) -> Any:
        try:
            return _under(self.settings, self.kernel.run)(*arguments)
        except (torch.OutOfMemoryError, NoKernelError):
            raise
        except Exception as error:
            _record_fault(self.kernel, self.problem, self.settings, first_use.describe_error(error))
        return self._choose_again(*arguments)

    def run_unchecked(self, *arguments: Any) -> Any:
        """Runs only for as long as the check must wait."""
        if not first_use.must_wait(self.problem.device):
            return self._choose_again(*arguments)
        warnings.warn(
            f"{self.kernel.name} is captured in a graph without its first-use check, which would end the capture "
            "on ROCm; run the work once before capturing it",
            RuntimeWarning,
            stacklevel=2,
        )
        return self.run(*arguments)

    def prepare(self, p: Product) -> Repeat | None:
        try:
            return _under(self.settings, self.kernel.prepare)(p)
        except torch.OutOfMemoryError:
            raise
        except Exception:
            return None  # `run` meets the same error, and reports it.

    def _choose_again(self, *arguments: Any) -> Any:
        forget_choices()
        successor = select(self.problem, self.is_step)
        p = arguments[0]
        if isinstance(p, Product) and isinstance(p.a, torch.Tensor) and p.a.dim() != 2:
            flat = p._replace(a=p.a.reshape(self.problem.rows, self.problem.depth))
            return successor.run(flat).view(*p.a.shape[:-1], p.columns)
        return successor.run(*arguments)


def _typical_product(device: Device, format: Format, rows: int, columns: int, depth: int) -> Problem:
    return Problem("product", device, format, torch.bfloat16, rows, depth, columns=columns, out_dtype=torch.bfloat16)


def _warn_if_nothing_else_serves(device: Device) -> None:
    if device.type in ("cpu", "meta") or device in _slow_devices:
        return
    others = [kernel for kernel in _candidates("product") if kernel.backend not in ("cpu", "reference")]
    if all(_excluded(kernel.backend, False) for kernel in others):
        return
    probes = [_typical_product(device, MXFP4, rows, 4096, 4096) for rows in (1, PREFILL_ROWS)]
    reasons = [kernel.declines(probe) for kernel in others for probe in probes]
    if all(reasons):
        _slow_devices.add(device)
        warnings.warn(
            f"mxtensor will run slowly on {device}, where it has only its reference kernels. {others[-1].name} "
            f"declines because {reasons[-1]}. Set MXTENSOR_BACKENDS=reference to run them without this warning.",
            RuntimeWarning,
            stacklevel=2,
        )


def accepting(problem: Problem) -> list[Kernel]:
    """The kernels that could run it, in order of preference before any tuning."""
    return [kernel for kernel in _candidates(problem.operation) if _objection(kernel, problem) is None]


def _tuned(problem: Problem, is_step: bool = False) -> list[Kernel]:
    """The winner that `mxtensor tune` stored, if there is one and it can run."""
    winner = tuning.winner(problem, requested_backends(), _candidates(problem.operation))
    return [] if winner is None or _objection(winner, problem, is_step) else [winner]


def explain_problem(problem: Problem) -> Explanation:
    tuned = _tuned(problem)
    chosen = tuned[0].name if tuned else None
    declined = {}
    for kernel in _candidates(problem.operation):
        reason = _objection(kernel, problem)
        if reason is None and chosen is None:
            chosen = kernel.name
        elif kernel.name != chosen:
            declined[kernel.name] = reason or f"{chosen} is preferred"
    return Explanation(chosen, declined, bool(tuned))


@cached_choice
def select(problem: Problem, is_step: bool = False) -> Kernel:
    """The first kernel that accepts and, on a GPU, passes its check.

    A step of another kernel's work may come from any backend that is not forbidden.
    """
    for kernel in (*_tuned(problem, is_step), *_candidates(problem.operation)):
        if _objection(kernel, problem, is_step) is not None:
            continue
        if kernel.backend == "reference":
            _warn_if_nothing_else_serves(problem.device)
        if not _needs_check(kernel, problem):
            return kernel
        choice = _Choice(kernel, problem, is_step, kernel.settings(problem))
        verdict = _verdict(kernel, problem, choice.settings)
        if verdict is None:
            return replace(kernel, run=choice.run_unchecked, prepare=lambda p: None)
        if verdict:
            return replace(kernel, run=choice.run, prepare=choice.prepare)
    raise NoKernelError(
        f"no allowed kernel can run this {problem.operation} on {problem.device}; "
        f"allow the reference backend too\n{explain_problem(problem)}"
    )


def preferred_layout(device: Device, format: Format, activations: Format | None, shape: Sequence[int]) -> str:
    """The layout to store a weight in: that of the kernel for many rows. `shape` has the blocked axis last."""
    if not device.arch or len(shape) not in (2, 3):
        return CANONICAL
    problem = _typical_product(device, format, PREFILL_ROWS, *shape[-2:])
    problem = replace(problem, a_format=activations, groups=shape[0] if len(shape) == 3 else None)
    return next((kernel.layout(device) for kernel in accepting(problem)), CANONICAL)
