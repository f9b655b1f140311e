"""The backends that the shared suite holds to the reference. Each `backend_*.py` here lists its own."""

from collections.abc import Callable
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import pytest

import mxtensor as mx
from mxtensor._backends.selection import NoKernelError


@dataclass(frozen=True)
class Backend:
    name: str
    allowed: tuple[str, ...]  # For use_backends. No fallback can stand in for them.
    device: str = "cpu"
    setup: Callable[[], AbstractContextManager] = nullcontext
    complete: bool = True  # One that declines some problems by design skips those.
    interpreted: bool = False  # Too slow for the larger cases.
    slow: bool = False  # Left to `make test-all`.

    @contextmanager
    def active(self):
        try:
            with self.setup(), mx.use_backends(*self.allowed):
                yield
        except NoKernelError:
            if self.complete:
                raise
            pytest.skip(f"{self.name} declines this problem")


def all_backends():
    modules = sorted(Path(__file__).parent.glob("backend_*.py"))
    return [backend for path in modules for backend in import_module(f"tests.support.{path.stem}").BACKENDS]
