"""The `search` scale rule: the same bytes on every backend, and as good as trying every scale."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mxtensor as mx
from mxtensor._layouts import CANONICAL, SWIZZLED, swizzle_scales
from mxtensor._ops import casts
from tests.backends.test_casts import SOURCES, round_trip
from tests.support.ahead_of_time import CARDS, compiled
from tests.support.backends import each_backend, has_casts
from tests.support.numerics import (
    DTYPES,
    FORMATS,
    MAIN_FORMATS,
    assert_equal,
    exact,
    reference_quantize,
    relative_error,
    varied,
)

backend = each_backend(has_casts)


def block_errors(q, x):
    return (exact(q) - x).square().unflatten(-1, (-1, q.format.block)).sum(-1)


def least_possible_errors(x, format, global_scale):
    """Tries every scale and every element value, in float64."""
    grid = torch.tensor([v for v in format.element.values if 0 <= v <= format.element.max], dtype=torch.float64)
    blocks = x.double().abs().unflatten(-1, (-1, format.block))
    errors = [
        (blocks[..., None] - grid * scale * global_scale).square().amin(-1).sum(-1)
        for scale in format.scale.values
        if 2**-24 < scale < 2**10
    ]
    return torch.stack(errors).amin(0)


@pytest.mark.parametrize("format", FORMATS)
def test_it_matches_an_exhaustive_search(format):
    x = varied(8, 512) * torch.randn(8, 512).mul(0.3).exp()
    q = reference_quantize(x, format, scale_rule="search")
    least = least_possible_errors(x, q.format, 1 if q.global_scale is None else q.global_scale.item())
    assert (block_errors(q, x) / least).mean() < 1.002


@settings(max_examples=40)
@given(format=st.sampled_from(FORMATS), seed=st.integers(0, 2**31), spread=st.floats(0, 1.5), size=st.integers(-90, 90))
def test_no_block_is_worse_than_under_the_default_rule(format, seed, spread, size):
    torch.manual_seed(seed)
    x = torch.randn(4, 128) * torch.randn(4, 128).mul(spread).exp() * 2.0**size
    searched, plain = mx.quantize(x, format, scale_rule="search"), mx.quantize(x, format)
    unseen = x.double().unflatten(-1, (-1, plain.format.block)).square().amax(-1) * 2.0**-20  # Below its resolution.
    assert (block_errors(searched, x) <= block_errors(plain, x) * 1.02 + unseen).all()


def test_nvfp4_loses_a_fifth_less_on_normal_values():
    x = torch.randn(64, 256)
    searched, plain = mx.quantize(x, "nvfp4", scale_rule="search"), mx.quantize(x, "nvfp4")
    assert block_errors(searched, x).sum() < 0.8 * block_errors(plain, x).sum()


@pytest.mark.parametrize("global_scale", [None, "row"])
def test_the_largest_block_can_map_its_maximum_to_four(backend, global_scale):
    x = torch.tensor([[4.0, 3, -3, 2, 1.5, 1, 0.5, 3] * 2]) * 1.5
    # 4 needs a scale of 336, which E4M3 lacks; its neighbours are 5% away, and mapping to 6 is twice as bad.
    searched = round_trip(backend, x, "nvfp4", scale_rule="search", global_scale=global_scale)
    assert relative_error(searched, x) < 0.05 < 0.08 < relative_error(exact(mx.quantize(x, "nvfp4")), x)


@pytest.mark.parametrize("format", FORMATS)
def test_backends_agree_along_either_axis(backend, format):
    x = varied(37, 300)
    along_rows = round_trip(backend, x, format, scale_rule="search")
    assert_equal(round_trip(backend, x.t().contiguous(), format, scale_rule="search", axis=0).t(), along_rows)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("format", MAIN_FORMATS)
def test_backends_agree_over_each_dtypes_range(backend, format, dtype):
    patterns = torch.arange(-(2**15), 2**15, 7 if backend.interpreted else 1).to(torch.int16)
    x = patterns.view(torch.bfloat16).float() if dtype == torch.float32 else patterns.view(dtype)
    x = x[: len(x) // 128 * 128].view(-1, 128)
    decoded = round_trip(backend, x, format, scale_rule="search", global_scale="row" if format == "nvfp4" else None)
    assert decoded[x.isfinite().all(1)].isfinite().all()


@pytest.mark.parametrize("global_scale", [1e-6, 1.0, 100.0, 1e4])
def test_backends_agree_at_both_ends_of_nvfp4s_scales(backend, global_scale):
    x = (torch.rand(24, 32) * 65504 / torch.arange(24).exp2()[:, None]).half()
    assert round_trip(backend, x, "nvfp4", scale_rule="search", global_scale=global_scale).isfinite().all()


@pytest.mark.parametrize("source", SOURCES)
def test_any_shape_and_stride(backend, source):
    x, axis = SOURCES[source]()
    assert round_trip(backend, x, "nvfp4", axis=axis, scale_rule="search").shape == x.shape


@pytest.mark.parametrize("format", MAIN_FORMATS)
def test_zeros_and_non_finite_values_keep_to_their_blocks(backend, format):
    x, block = varied(3, 96), mx.Format.named(format).block
    x[0], x[1, 40], x[2, 70] = 0, torch.nan, torch.inf
    decoded = round_trip(backend, x, format, scale_rule="search")
    assert (decoded[0] == 0).all()
    assert decoded.isnan().sum(1).tolist() == [0, block, block]


def test_scales_can_come_swizzled(backend):
    x = varied(130, 70)
    expected = reference_quantize(x, "nvfp4", scale_rule="search").to(backend.device)
    with backend.active():
        packed = casts.pack(x.to(backend.device), expected.format, "search", expected._global_scale, SWIZZLED)
    assert_equal(packed.scale, swizzle_scales(expected._scale))


def launch_search(format):
    from mxtensor._backends.triton import search_kernel

    x, format = torch.empty(256, 1024, dtype=torch.bfloat16), mx.Format.named(format)
    search_kernel.quantize(x, format, "search", torch.ones(256, 1) if format.has_global_scale else None, CANONICAL)


@pytest.mark.parametrize("format", MAIN_FORMATS)
@pytest.mark.parametrize(
    "arch", [pytest.param(arch, marks=() if arch == "sm_90" else pytest.mark.slow) for arch in CARDS]
)
@pytest.mark.slow
def test_the_triton_kernel_compiles_without_spilling(arch, format):
    (kernel,) = compiled(arch, launch_search, format)
    kernel.check()
