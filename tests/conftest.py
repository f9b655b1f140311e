import os
import zlib

import pytest
import torch
from hypothesis import HealthCheck, settings

# Triton reads this when a kernel is defined, so it must be set before any is imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

from tests.support.backends import each_backend

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keeps emulation from filling `make test`, which runs a test's first case on such a backend, and one in five."""
    seen = set()
    for item in items:
        if item.get_closest_marker("slow_without_a_card") and "cuda" not in item.name:
            item.add_marker(pytest.mark.slow)
        backend = getattr(item, "callspec", None) and item.callspec.params.get("backend")
        if getattr(backend, "interpreted", False):
            if (item.function, backend.name) in seen and zlib.crc32(item.name.encode()) % 5:
                item.add_marker(pytest.mark.slow)
            seen.add((item.function, backend.name))


backend = each_backend()
