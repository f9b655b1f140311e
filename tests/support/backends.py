"""The backends that the shared suite holds to the reference. Each `backend_*.py` here lists its own."""

from collections.abc import Callable
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest

import mxtensor as mx
from mxtensor._backends.interface import Kernel, Problem
from mxtensor._backends.selection import explain_problem


@dataclass(frozen=True)
class Backend:
    name: str
    allowed: tuple[str, ...]  # For use_backends. No fallback can stand in for them.
    device: str = "cpu"
    setup: Callable[[], AbstractContextManager] = nullcontext
    # For one that serves only some problems: which. The reference runs the others, and only those.
    promised: Callable[[Problem], bool] | None = None
    interpreted: bool = False  # Too slow for the larger cases.
    slow: bool = False  # Left to `make test-all`.

    @contextmanager
    def active(self):
        if self.promised is None:
            with self.setup(), mx.use_backends(*self.allowed):
                yield
            return
        with self.setup(), mx.use_backends(*self.allowed, "reference"):
            with mock.patch.object(Kernel, "declines", autospec=True, side_effect=Kernel.declines) as asked:
                yield
            for problem in {call.args[1] for call in asked.call_args_list}:
                self.assert_promise_is_kept(problem)

    def assert_promise_is_kept(self, problem):
        explanation = explain_problem(problem)
        is_served = explanation.kernel.partition(".")[0] in self.allowed
        assert is_served == self.promised(problem), f"{self.name} on {problem}\n{explanation}"


def all_backends():
    modules = sorted(Path(__file__).parent.glob("backend_*.py"))
    return [backend for path in modules for backend in import_module(f"tests.support.{path.stem}").BACKENDS]


def each_backend(wanted=lambda backend: True):
    """A fixture that gives each wanted backend in turn."""
    backends = filter(wanted, all_backends())

    @pytest.fixture(params=[pytest.param(b, id=b.name, marks=[pytest.mark.slow] * b.slow) for b in backends])
    def backend(request):
        return request.param

    return backend


def has_casts(backend):
    return backend.promised is None
