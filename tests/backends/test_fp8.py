"""The FP8 formats on every backend: the reference's bytes, and products within the documented bound."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import mxtensor as mx
from mxtensor._tensor import with_activations
from tests.backends.test_casts import SOURCES, round_trip
from tests.backends.test_products import ends, grouped, grouped_oracle, run
from tests.backends.test_random import dtypes, examples, lengths, strided
from tests.support.backends import all_backends
from tests.support.numerics import (
    DTYPES,
    FORMATS,
    FP8_FORMATS,
    as_activations,
    assert_equal,
    assert_product,
    exact,
    poisoned,
    reference_quantize,
    relative_error,
    varied,
)

DISTINCT = ["fp8", "fp8_block"]  # To a kernel, fp8_tensor is fp8.
formats = st.sampled_from(FP8_FORMATS)


@pytest.fixture(
    params=[pytest.param(b, id=b.name, marks=[pytest.mark.slow] * (b.slow or b.interpreted)) for b in all_backends()]
)
def backend(request):
    """The quick suite leaves Triton's interpreter to tests/triton_kernels/test_fp8.py."""
    return request.param


def tiled(*shape, dtype=torch.float32):
    """Values whose size also changes from tile to tile."""
    values = varied(*shape)
    for dim in (-2, -1):
        sizes = torch.rand(shape[dim] // 128 + 1).mul(4).exp2().repeat_interleave(128)[: shape[dim]]
        values *= sizes.view(-1, *[1] * (-dim - 1))
    return values.to(dtype)


def assert_quantized_product(backend, x, q):
    out = run(backend, F.linear, x, with_activations(q, q.format))
    assert_product(out, exact(as_activations(x, q.format)) @ exact(q).T)


@pytest.mark.parametrize("format", FP8_FORMATS)
def test_casts_along_either_axis_with_ragged_tiles(backend, format):
    x = tiled(2, 150, 140 if backend.interpreted else 270, dtype=torch.bfloat16)
    along_rows = round_trip(backend, x, format)
    assert_equal(round_trip(backend, x.mT.contiguous(), format, axis=1).mT, along_rows)
    assert 0.01 < relative_error(along_rows, x) < 0.04


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("format", DISTINCT)
def test_any_shape_and_stride(backend, format, source):
    x, axis = SOURCES[source]()
    assert round_trip(backend, x, format, axis=axis).shape == x.shape


@pytest.mark.parametrize("scale", [1.0, 0.3, 1e-30])
def test_every_tie_and_its_neighbours(backend, scale):
    grid = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (grid[1:] + grid[:-1]) / 2 * scale
    x = torch.cat([grid * scale, ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), torch.tensor([1e38])])
    round_trip(backend, torch.stack([x, -x]), "fp8_tensor", global_scale=scale)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("format", DISTINCT)
def test_the_whole_range_of_each_dtype(backend, format, dtype):
    patterns = torch.arange(-(2**15), 2**15, 32 if backend.interpreted else 1).to(torch.int16)
    x = (patterns.int() << 16 | 0xFFFF).view(dtype) if dtype == torch.float32 else patterns.view(dtype)
    x = x.view(-1, 1, 128)  # Each row has its own scale.
    assert_equal(round_trip(backend, x, format).isfinite(), x.isfinite())


@pytest.mark.parametrize("format", FP8_FORMATS)
def test_zeros_and_tiny_values(backend, format):
    x = torch.stack([torch.zeros(4, 140), (torch.rand(4, 140) + 1) * 1e-38])
    decoded = round_trip(backend, x, format)
    assert (decoded[0] == 0).all() and relative_error(decoded[1], x[1]) < 0.05
    scale = reference_quantize(x, format).scale
    assert (scale.isfinite() & (scale > 0)).all()


@pytest.mark.parametrize("format", FP8_FORMATS)
def test_a_non_finite_value_spoils_only_itself(backend, format):
    x = varied(3, 140)
    x[1, 40:43] = 0
    expected = exact(reference_quantize(x, format)).float()
    expected[1, 40:43] = torch.nan
    x[1, 40:43] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    assert_equal(round_trip(backend, x, format), expected)


@pytest.mark.parametrize("format", DISTINCT)
def test_every_code_decodes(backend, format):
    codes = torch.arange(256, dtype=torch.uint8).repeat(4, 1)
    scale = torch.tensor([[1.0], [0.3], [2.0**-126], [1e35]])
    q = mx.FP8Tensor.from_parts(codes, scale.expand(4, 2) if format == "fp8_block" else scale, format)
    assert_equal(run(backend, lambda q: q.dequantize(), q), codes.view(torch.float8_e4m3fn).float() * scale)


@pytest.mark.parametrize("rows, dtype", [(1, torch.bfloat16), (7, torch.float32), (50, torch.float16)], ids=str)
@pytest.mark.parametrize("format", FP8_FORMATS)
def test_weight_only(backend, format, rows, dtype):
    x, q = varied(rows, 300, dtype=dtype), reference_quantize(tiled(150, 300) / 16, format)
    bias = varied(150, dtype=dtype)
    out = run(backend, torch.addmm, bias, x, q.t(), alpha=0.3, beta=-2)
    assert out.dtype == dtype
    assert_product(out, 0.3 * exact(x) @ exact(q).T - 2 * exact(bias))


@pytest.mark.parametrize("rows, columns, depth", [(1, 1, 1), (0, 16, 32), (3, 0, 32), (3, 16, 0), (5, 33, 2880)])
@pytest.mark.parametrize("format", DISTINCT)
def test_ragged_shapes(backend, format, rows, columns, depth):
    x, q = varied(rows, depth, dtype=torch.bfloat16), reference_quantize(varied(columns, depth), format)
    assert_quantized_product(backend, x, q)


@pytest.mark.parametrize("rows, dtype", [(2, torch.float32), (20, torch.bfloat16)], ids=str)
@pytest.mark.parametrize("format", DISTINCT)
def test_contraction_across_the_blocks(backend, format, rows, dtype):
    x, q = varied(rows, 150, dtype=dtype), reference_quantize(tiled(150, 420), format)
    assert_product(run(backend, torch.mm, x, q), exact(x) @ exact(q))


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize(
    "left, right",
    [
        ("fp8", "fp8"),
        ("fp8_tensor", "fp8_tensor"),
        ("fp8_block", "fp8_block"),
        ("fp8", "fp8_block"),
        ("fp8_block", "fp8"),
        ("fp8", "nvfp4"),
        ("fp8_block", "mxfp4"),
        ("nvfp4", "fp8"),
        ("mxfp8", "fp8_block"),
    ],
)
def test_quantized_activations_packed_or_on_the_fly(backend, left, right, rows):
    x, q = tiled(rows, 320, dtype=torch.bfloat16), reference_quantize(tiled(48, 320, dtype=torch.bfloat16), right)
    expected = exact(as_activations(x, left)) @ exact(q).T
    assert relative_error(exact(x) @ exact(q).T, expected) > 0.01
    assert_product(run(backend, F.linear, as_activations(x, left), q), expected)
    assert_product(run(backend, F.linear, x, with_activations(q, left)), expected)


@pytest.mark.parametrize("format", ["fp8", "fp8_tensor"])
def test_each_expert_has_its_own_static_input_scale(backend, format):
    counts, scales = [4, 0, 3], torch.tensor([2e-3, 1.0, 4e-4])
    x, experts = varied(7, 64, dtype=torch.bfloat16), reference_quantize(varied(3, 32, 64), format)
    expected = grouped_oracle(
        as_activations(x, format, scales.repeat_interleave(torch.tensor(counts))), experts, counts
    )
    assert relative_error(grouped_oracle(as_activations(x, format), experts, counts), expected) > 0.05
    assert_product(run(backend, grouped, x, with_activations(experts, format, scales), ends(counts)), expected)


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("weight_size, input_size", [(1e-37, 1e30), (1e36, 1e-30), (1e-30, 1e36), (1, 1e-30)])
@pytest.mark.parametrize("format", DISTINCT)
def test_extreme_magnitudes(backend, format, weight_size, input_size, rows):
    x = (torch.randn(rows, 128) * input_size).bfloat16()
    q = reference_quantize(torch.randn(32, 128) * weight_size, format)
    assert_product(run(backend, F.linear, x, q), exact(x) @ exact(q).T)
    assert_quantized_product(backend, x, q)


@pytest.mark.parametrize("rows", [3, 20])
@pytest.mark.parametrize("activations", [None, *DISTINCT])
def test_non_finite_values_reach_only_their_own_results(backend, activations, rows):
    x, w = varied(rows, 200, dtype=torch.bfloat16), varied(32, 200)
    x[0, 5], x[1, 170], w[7, 100], w[9, 199] = torch.nan, torch.inf, torch.nan, -torch.inf
    q = reference_quantize(w, activations or "fp8")
    out = run(backend, F.linear, x, with_activations(q, activations))
    expected = exact(as_activations(x, activations) if activations else x) @ exact(q).T
    assert_equal(out.isfinite(), expected.isfinite())
    assert_product(out[expected.isfinite()], expected[expected.isfinite()])


@pytest.mark.parametrize("rows", [2, 20])
@pytest.mark.parametrize("format", DISTINCT)
def test_memory_around_a_view_never_reaches_a_product(backend, format, rows):
    a, b = (reference_quantize(tiled(count, 333), format) for count in (rows, 200))
    out = run(backend, lambda a, b: F.linear(poisoned(a, 0x7F)[:, 128:], poisoned(b, 0xFF)[101:, 128:]), a, b)
    assert_product(out, exact(a)[:, 128:] @ exact(b)[101:, 128:].T)


def test_random_grouped_products(backend):
    @examples(backend)
    @given(st.data(), formats, st.none() | formats | st.sampled_from(FORMATS), dtypes, lengths, lengths, st.booleans())
    def check(data, format, activations, dtype, depth, columns, across):
        counts = data.draw(st.lists(st.integers(0, 10) | st.integers(0, 60), min_size=1, max_size=4))
        x = strided(data.draw, varied(sum(counts) + 1, depth, dtype=dtype))
        experts = reference_quantize(tiled(len(counts), columns + 7, depth) / 64, format, axis=1 if across else 2)
        seen = as_activations(x, activations) if activations and not across else x
        out = run(backend, grouped, x, with_activations(experts, activations), ends(counts))
        assert_product(out, grouped_oracle(seen, experts, counts))
        assert (out[-1] == 0).all()

    check()
