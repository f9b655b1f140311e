"""The CPU core rounds activations for FP4 weights, and must notice each row for which that breaks the error bound."""

import pytest
import torch
import torch.nn.functional as F

import mxtensor as mx
from tests.support.backends import each_backend
from tests.support.numerics import assert_equal, exact

DEPTH, COLUMNS = 1024, 80
pytestmark = pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
core = each_backend(lambda backend: backend.allowed == ("cpu",))


def normal(rows):
    return torch.randn(rows, DEPTH), torch.randn(COLUMNS, DEPTH)


def small_channels_meet_large_weights(rows):
    (x, w), channel = normal(rows), (2 * torch.randn(DEPTH)).exp()
    return x * channel, w / channel


def weights_pick_one_small_channel(rows):
    x, w = normal(rows)
    x[:, 5] *= torch.logspace(-5, -1, rows)
    w[:, 6:], w[:, :5] = 0, 0
    return x, w


def one_output_outweighs_the_rest(rows):
    x, w = normal(rows)
    x[:, 5] *= 1e-3
    w[-1], w[-1, 5] = 0, 1e6
    return x, w


def errors_that_would_all_lean_one_way(rows):
    """Half of each block is one small value under positive weights. The other half is large, and meets zeros."""
    x, w = normal(rows)
    x[:, ::2], w[:, ::2], w[:, 1::2] = torch.logspace(-5, -2, rows)[:, None], 1, 0
    return x, w


def weights_follow_the_errors_of_rounding_to_nearest(rows):
    x = torch.rand(DEPTH).sub(0.5).mul(2**-7).bfloat16().float()
    x[::16] = 1
    w = ((x * 2**13).round() - x * 2**13).sign()
    return x.expand(rows, DEPTH), w * torch.rand(COLUMNS, 1)


def results_cancel(rows):
    x, w = normal(rows)
    x[:, DEPTH // 2 :], w[:, DEPTH // 2 :] = x[:, : DEPTH // 2], -w[:, : DEPTH // 2]
    x[:, ::16] += 8
    x[:, 1] += 0.25
    return x, w


HARD = [
    small_channels_meet_large_weights,
    weights_pick_one_small_channel,
    one_output_outweighs_the_rest,
    errors_that_would_all_lean_one_way,
    weights_follow_the_errors_of_rounding_to_nearest,
    results_cancel,
]


def assert_each_row(out, expected):
    errors = (out.double() - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() <= 4e-3


@pytest.mark.parametrize("make", HARD)
def test_the_bound_holds_for_each_row(core, format, make):
    for rows, size in ((1, 1), (3, 1), (40, 1), (6, 1e-12), (6, 1e12)):  # In bytes, streamed and tiled.
        x, w = make(rows)
        x, q = (x * size).bfloat16(), mx.quantize(w * size, format)
        with core.active():
            assert_each_row(F.linear(x, q), exact(x) @ exact(q).t())


def test_alpha_counts_and_so_does_a_bias_that_cancels_the_product(core, format):
    x, w = normal(4)
    x, q = x.half(), mx.quantize(w, format)
    product = 64 * exact(x) @ exact(q).t()
    bias = (10 * torch.randn(product.shape) - product).float()
    with core.active():
        assert_each_row(torch.addmm(bias, x, q.t(), alpha=64), product + bias)


def test_failed_rows_are_redone_with_their_own_expert(core, format):
    (easy, first), (hard, second) = normal(12), weights_pick_one_small_channel(12)
    x = torch.cat([easy, hard])[torch.randperm(24)].bfloat16()
    q = mx.quantize(torch.stack([first, second, first]), format)
    with core.active():
        out = F.grouped_mm(x, q.mT, offs=torch.tensor([3, 22, 24], dtype=torch.int32))
    assert_each_row(out, torch.cat([a @ w.t() for a, w in zip(exact(x).split([3, 19, 2]), exact(q), strict=True)]))


@pytest.mark.parametrize("rows", [1, 8, 24])
def test_ordinary_rows_keep_the_integer_path(core, format, rows):
    """Float sums nearly always narrow to the nearest float16. Rounded rows miss it in a good share of their results."""
    x, w = torch.randn(rows, DEPTH), torch.randn(512, DEPTH)
    x[:, ::200] *= 30  # The outliers of a language model, in channels and in weights.
    w[::50, 70] *= 30
    x, q = x.half(), mx.quantize(w / 30, format)
    nearest = (exact(x) @ exact(q).t()).half()
    with core.active():
        out, floats = F.linear(x, q), F.linear(x.float(), q).half()
        assert_equal(F.linear(-x, q), -out)
    assert (floats != nearest).sum(1).max() < 10
    if rows > 8 and core.name in ("avx512bw", "portable"):  # Their tiles are faster with floats.
        assert_equal(out, floats)
    else:
        assert (out != nearest).sum(1).min() > 10
