"""The CPU core multiplies large MXFP8 operands as 16-bit words and remainders, and must lose nothing by that."""

import pytest
import torch
import torch.nn.functional as F

from mxtensor._backends.interface import Epilogue, Product
from mxtensor._ops.product import multiply
from tests.support.backends import each_backend
from tests.support.numerics import assert_equal, exact, poisoned, reference_quantize

ROWS, COLUMNS, DEPTH = 67, 112, 301
core = each_backend(lambda backend: backend.allowed == ("cpu",))


def normal(rows, depth=DEPTH):
    return torch.randn(rows, depth)


def long_tailed(rows):
    return F.silu(normal(rows)) * normal(rows)


def mostly_tiny(rows):
    """Too many remainders, in some rows."""
    return normal(rows) * (torch.rand(rows, 1) * 4 * normal(rows)).exp()


def largest_codes(rows):
    """Of one sign, and up to the limit of their step."""
    return torch.linspace(224, 448, rows)[:, None].expand(rows, DEPTH).clone()


def far_apart(rows):
    return normal(rows) * torch.logspace(-24, 17, rows)[:, None]


def product(core, a, b, offsets=None):
    with core.active():
        return multiply(Product(a._packed, b._packed, Epilogue(torch.float32), offsets))


def assert_as_exact_as_floats(actual, a, b):
    """Each result by itself, against the sum of its terms' magnitudes."""
    assert ((actual - a @ b.T).abs() <= 2e-6 * (a.abs() @ b.abs().T) + 1e-37).all()


@pytest.mark.parametrize("right", [normal, long_tailed, mostly_tiny, largest_codes, far_apart])
@pytest.mark.parametrize("left", [long_tailed, mostly_tiny, largest_codes, far_apart])
def test_each_result_is_as_exact_as_with_floats(core, left, right):
    a = reference_quantize(left(ROWS), "mxfp8_e5m2" if right is normal else "mxfp8")
    b = reference_quantize(right(COLUMNS - 5 * (left is mostly_tiny)), "mxfp8_e5m2" if left is far_apart else "mxfp8")
    assert_as_exact_as_floats(product(core, poisoned(a, 0x7F), poisoned(b, 0xFF)), exact(a), exact(b))


@pytest.mark.parametrize("is_left_small", [True, False])
@pytest.mark.parametrize("is_right_small", [True, False])
def test_remainders_count_where_nothing_else_does(core, is_left_small, is_right_small):
    """Each block's large value meets a zero."""
    a, b = torch.zeros(ROWS, DEPTH), torch.zeros(COLUMNS, DEPTH)
    a[:, ::32], b[:, 1::32] = 448, 448
    for place in (19, 290):
        a[:, place] = torch.randint(1, 4, (ROWS,)) * (2**-9 if is_left_small else 1)
        b[:, place] = torch.randint(1, 4, (COLUMNS,)) * (2**-9 if is_right_small else 1)
    packed = [reference_quantize(each, "mxfp8") for each in (a, b)]
    assert_equal(product(core, *packed), a @ b.T)


def test_a_nan_spoils_only_its_row_or_column(core):
    a, b = long_tailed(2 * ROWS), normal(2 * COLUMNS).view(2, COLUMNS, DEPTH)
    offsets = torch.tensor([ROWS, 2 * ROWS - 1], dtype=torch.int32)
    expected = product(core, reference_quantize(a, "mxfp8"), reference_quantize(b, "mxfp8"), offsets)
    a[5, 260], b[1, 20, 40] = torch.nan, torch.inf
    expected[5], expected[ROWS:-1, 20] = torch.nan, torch.nan
    assert_equal(product(core, reference_quantize(a, "mxfp8"), reference_quantize(b, "mxfp8"), offsets), expected)


def test_words_run_where_they_are_faster(core):
    """Their sum over a block is exact, where a float's drops a term beside two that cancel."""
    a, b = torch.zeros(ROWS, 32), torch.zeros(COLUMNS, 32)
    a[:, :3], b[:, :3] = torch.tensor([448, 2**-4, 448]), torch.tensor([448, 2**-4, -448])
    out = product(core, reference_quantize(a, "mxfp8"), reference_quantize(b, "mxfp8"))
    assert (out == (2**-8 if core.name in ("avx2", "avx512", "sanitized", "simde-avx512") else 0)).all()
