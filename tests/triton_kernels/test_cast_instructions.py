"""The casts in the instructions of sm_89 and later: their bytes, through the stand-ins, and their cost."""

import re
from contextlib import contextmanager

import pytest
import torch

from mxtensor._backends.training import DualCast
from mxtensor._formats import FORMATS
from mxtensor._layouts import CANONICAL
from tests.backends.test_casts import (  # noqa: F401
    test_every_pattern_under_every_scale,
    test_nvfp4_divides_exactly_beside_every_tie,
)
from tests.support.ahead_of_time import compiled, cuobjdump
from tests.support.backends import Backend
from tests.support.gpu import no_fallback
from tests.training.test_kernels import test_every_pattern_in_both_directions  # noqa: F401
from tests.triton_kernels.harness import BY_NAME, DEVICE, on_card


@pytest.fixture
def backend():
    if DEVICE == "cuda":
        pytest.skip("the shared suite runs the instructions themselves")

    @contextmanager
    def as_hopper():
        with on_card("sm_90"), no_fallback():
            yield

    return Backend("triton-as-sm_90", ("triton",), setup=as_hopper, interpreted=True)


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def launch_cast(source, name):
    from mxtensor._backends.triton import dual_cast

    format = FORMATS[name]
    if source in ("rows", "columns"):
        x = empty(4096, 4096) if source == "rows" else empty(4096, 4096).t()
        global_scale = empty(4096, 1, dtype=torch.float32) if format.has_global_scale else None
        BY_NAME["triton.quantize"].run(x, format, format.default_rule, global_scale, CANONICAL)
    else:
        x = empty(8, 4096, 4096) if source == "stack" else empty(4096, 4096)
        offsets = empty(8, dtype=torch.int32) if source == "groups" else None
        dual_cast.dual_cast(DualCast(x, offsets, None, None, None, format, "rceil", True, True, False, False, 16))


def instructions_per_value(kernel):
    """These kernels have no loop, and every thread loads its values 16 bytes at a time."""
    instructions = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?([A-Z][\w.]*)", cuobjdump(kernel.binary, "-sass"))
    loads = sum(name.startswith("LDG.E.128") for name in instructions)
    return sum(name != "NOP" for name in instructions) / (8 * loads)


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "source, format, most",
    [
        ("rows", "mxfp8", 10),
        ("columns", "mxfp4", 10),
        ("groups", "mxfp8", 17),
        slow("columns", "mxfp8", 10),
        slow("rows", "mxfp8_e5m2", 10),
        slow("rows", "mxfp4", 10),
        slow("rows", "nvfp4", 24),
        slow("columns", "nvfp4", 24),
        slow("matrix", "mxfp8", 17),
        slow("stack", "mxfp8", 17),
    ],
)
def test_instructions_for_each_value_on_hopper(source, format, most):
    (kernel,) = compiled("sm_90", launch_cast, source, format)
    kernel.check(r"st\.global\S*\.v4\.b32")
    assert 3 < instructions_per_value(kernel) <= most


@pytest.mark.parametrize("arch, converts", [("sm_80", False), slow("sm_89", True), slow("sm_120", True)])
def test_only_cards_that_have_the_conversion_get_it(arch, converts):
    (kernel,) = compiled(arch, launch_cast, "rows", "mxfp8")
    assert kernel.has(r"cvt\.rn\.satfinite\.e4m3x2\.f32") == converts
