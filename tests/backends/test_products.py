"""Every backend's products are within the documented bound of the float64 product of their operands."""

from itertools import accumulate, pairwise

import pytest
import torch
import torch.nn.functional as F

import mxtensor as mx
from mxtensor._layouts import SWIZZLED
from mxtensor._tensor import from_parts, with_activations
from tests.support.numerics import (
    DTYPES,
    FORMATS,
    MAIN_FORMATS,
    as_activations,
    assert_equal,
    assert_product,
    exact,
    poisoned,
    reference_quantize,
    relative_error,
    varied,
)

PAIRS = [("mxfp8", "mxfp8"), ("mxfp4", "mxfp4"), ("nvfp4", "nvfp4"), ("mxfp8", "mxfp4"), ("mxfp8", "nvfp4")]


def run(backend, function, *tensors, **options):
    tensors = [tensor.to(backend.device) for tensor in tensors]
    with backend.active():
        return function(*tensors, **options).cpu()


def grouped_oracle(x, experts, counts):
    out = torch.zeros(len(x), experts.shape[1], dtype=torch.float64)
    for expert, (begin, end) in zip(exact(experts), pairwise(accumulate(counts, initial=0)), strict=True):
        out[begin:end] = exact(x)[begin:end] @ expert.T
    return out


def grouped(x, experts, offsets):
    return F.grouped_mm(x, experts.transpose(-2, -1), offs=offsets)


def ends(counts):
    return torch.tensor(counts).cumsum(0, dtype=torch.int32)


@pytest.mark.parametrize("rows", [1, 3, 8, 50])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("format", FORMATS)
def test_weight_only(backend, format, dtype, rows):
    x, w, bias = varied(rows, 160, dtype=dtype), varied(37, 160, dtype=dtype), varied(37, dtype=dtype)
    q = reference_quantize(w, format)
    out = run(backend, F.linear, x, q, bias)
    assert out.dtype == dtype
    assert_product(out, F.linear(exact(x), exact(q), exact(bias)))


@pytest.mark.parametrize(
    "rows, columns, depth",
    [
        (1, 1, 1),
        (1, 1, 64),
        (2, 17, 1),
        (0, 16, 32),
        (3, 0, 32),
        (3, 16, 0),
        (5, 33, 2880),
        (13, 130, 300),
        (7, 16, 48),
    ],
)
@pytest.mark.parametrize("format", MAIN_FORMATS)
def test_ragged_shapes(backend, format, rows, columns, depth):
    x, q = varied(rows, depth, dtype=torch.bfloat16), reference_quantize(varied(columns, depth), format)
    assert_product(run(backend, F.linear, x, q), exact(x) @ exact(q).T)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("format", MAIN_FORMATS)
def test_fewer_rows_after_more(backend, format, dtype):
    columns, depth = (32, 64) if backend.interpreted else (300, 576)
    q = reference_quantize(varied(columns, depth), format)
    for rows in (512, 384) if backend.interpreted else (1100, 512, 384):
        x = varied(rows, depth, dtype=dtype)
        assert_product(run(backend, F.linear, x, q), exact(x) @ exact(q).T)


@pytest.mark.parametrize("rows", [2, 20])
@pytest.mark.parametrize("format", FORMATS)
def test_contraction_across_the_blocks(backend, format, rows):
    x, q = varied(rows, 270), reference_quantize(varied(270, 150), format)
    assert_product(run(backend, torch.mm, x, q), exact(x) @ exact(q))


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "left, right", [*PAIRS, ("mxfp6_e3m2", "mxint8"), ("mxfp8_e5m2", "mxfp8"), ("mxfp4", "nvfp4"), ("nvfp4", "mxfp4")]
)
def test_quantized_activations_packed_or_on_the_fly(backend, left, right, dtype, rows):
    x, q = varied(rows, 192, dtype=dtype), reference_quantize(varied(48, 192, dtype=dtype), right)
    expected = exact(as_activations(x, left)) @ exact(q).T
    assert relative_error(exact(x) @ exact(q).T, expected) > 0.01
    assert_product(run(backend, F.linear, as_activations(x, left), q), expected)
    assert_product(run(backend, F.linear, x, with_activations(q, left)), expected)


def test_packed_rows_of_one_shape_with_other_strides(backend):
    wide, q = reference_quantize(varied(6, 128), "mxfp8"), reference_quantize(varied(32, 64), "mxfp8")
    views = [lambda x: x[:3, :64].clone(), lambda x: x[:3, 64:], lambda x: x[::2, :64]]
    out = run(backend, lambda x, q: torch.cat([F.linear(view(x), q) for view in views]), wide, q)
    assert_product(out, torch.cat([view(exact(wide)) for view in views]) @ exact(q).T)


def test_a_static_input_scale_is_honoured(backend):
    x, q = varied(5, 128, dtype=torch.bfloat16), reference_quantize(varied(32, 128), "nvfp4")
    expected = exact(as_activations(x, "nvfp4", 1e-3)) @ exact(q).T
    assert relative_error(exact(as_activations(x, "nvfp4")) @ exact(q).T, expected) > 0.05
    assert_product(run(backend, F.linear, x, with_activations(q, "nvfp4", 1e-3)), expected)


@pytest.mark.parametrize("bias_shape", [(), (24,), (5, 1), (5, 24)], ids=str)
@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_alpha_beta_and_broadcast_bias(backend, format, bias_shape):
    x, bias = varied(5, 64, dtype=torch.bfloat16), varied(*bias_shape, dtype=torch.bfloat16) * 8
    q = reference_quantize(varied(24, 64), format, global_scale="row" if format == "nvfp4" else None)
    out = run(backend, torch.addmm, bias, x, q.t(), alpha=0.3, beta=-2)
    assert_product(out, 0.3 * exact(x) @ exact(q).T - 2 * exact(bias))
    assert_product(run(backend, torch.addmm, bias * torch.nan, x, q.t(), beta=0), exact(x) @ exact(q).T)


@pytest.mark.parametrize("activations", [None, "nvfp4"])
@pytest.mark.parametrize("rows", [1, 20])
def test_float16_does_not_overflow_before_the_global_scale(backend, rows, activations):
    x, q = (torch.rand(rows, 256) * 100).half(), reference_quantize(torch.rand(32, 256).half() / 100, "nvfp4")
    expected = exact(as_activations(x, activations) if activations else x) @ exact(q).T
    assert_product(run(backend, F.linear, x, with_activations(q, activations)), expected)


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize(
    "weight_size, input_size", [(1e-37, 1e30), (1e-30, 1), (1e36, 1e-30), (1e-30, 1e36), (1, 1e-30)]
)
@pytest.mark.parametrize("format", MAIN_FORMATS)
def test_extreme_magnitudes(backend, format, weight_size, input_size, rows):
    x, q = (
        (torch.randn(rows, 128) * input_size).bfloat16(),
        reference_quantize(torch.randn(32, 128) * weight_size, format),
    )
    assert_product(run(backend, F.linear, x, q), exact(x) @ exact(q).T)


@pytest.mark.parametrize("rows", [1, 30])
@pytest.mark.parametrize("outlier", [1e3, 1e5, 1e12])
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_huge_activations_that_meet_zero_weights(backend, format, outlier, rows):
    x, w = torch.randn(rows, 256).bfloat16(), torch.randn(64, 256)
    x[::2, ::32], w[:, ::32] = outlier, 0
    q = reference_quantize(w, format)
    assert_product(run(backend, F.linear, x, q), exact(x) @ exact(q).T)


@pytest.mark.parametrize("rows", [3, 20])
@pytest.mark.parametrize("format", MAIN_FORMATS)
def test_non_finite_values_reach_only_their_own_results(backend, format, rows):
    x, w = varied(rows, 128, dtype=torch.bfloat16), varied(32, 128)
    x[0, 5], x[1, 70], w[7, 100] = torch.nan, torch.inf, torch.nan
    q = reference_quantize(w, format)
    out, expected = run(backend, F.linear, x, q), exact(x) @ exact(q).T
    assert_equal(out.isfinite(), expected.isfinite())
    assert out[0].isnan().all() and out[:, 7].isnan().all()
    assert_product(out[expected.isfinite()], expected[expected.isfinite()])


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("format", ["mxfp8", "mxfp8_e5m2"])
def test_a_nan_element_from_another_tool_stays_nan(backend, format, rows):
    q = reference_quantize(varied(32, 128), format)
    data = q._data.clone()
    data[3, 77] = 0xFF
    out = run(backend, F.linear, varied(rows, 128, dtype=torch.bfloat16), from_parts(data, q._scale, None, q.format))
    assert_equal(out.isnan(), (torch.arange(32) == 3).expand(rows, 32))


@pytest.mark.parametrize("rows", [2, 20])
@pytest.mark.parametrize("byte", [0x7F, 0xFF])
@pytest.mark.parametrize("format", FORMATS)
def test_padding_never_reaches_a_product(backend, format, byte, rows):
    q = reference_quantize(varied(19, 70), format)
    room = torch.full((rows + 1, 96), torch.nan, dtype=torch.bfloat16)
    room[:rows, :70] = x = varied(rows, 70, dtype=torch.bfloat16)
    out = run(backend, lambda room, q: F.linear(room[:rows, :70], poisoned(q, byte)), room, q)
    assert_product(out, exact(x) @ exact(q).T)


@pytest.mark.parametrize("depth", [33, 70])
@pytest.mark.parametrize("format", MAIN_FORMATS)
def test_the_padding_of_two_packed_operands_never_meets(backend, format, depth):
    a, b = reference_quantize(varied(10, depth), format), reference_quantize(varied(19, depth), format)
    out = run(backend, lambda a, b: F.linear(poisoned(a, 0x7F), poisoned(b, 0xFF)), a, b)
    assert_product(out, exact(a) @ exact(b).T)


@pytest.mark.parametrize("rows", [2, 20])
@pytest.mark.parametrize("activations", [None, "mxfp4"])
def test_blocks_full_of_the_largest_values_do_not_overflow(backend, activations, rows):
    signs = torch.tensor([1.0, -1.0])
    x = (signs.repeat(rows // 2)[:, None] * torch.full((128,), 6.0 if activations else 7.996)).half()
    q = reference_quantize(signs.repeat(16)[:, None] * torch.full((128,), 6.0), "mxfp4")
    assert_product(run(backend, F.linear, x, with_activations(q, activations)), exact(x) @ exact(q).T)


@pytest.mark.parametrize("format", MAIN_FORMATS)
def test_swizzled_weights_and_strided_inputs(backend, format):
    q, x = reference_quantize(varied(130, 96), format), varied(96, 2, dtype=torch.bfloat16)
    out = run(backend, lambda x, q: F.linear(x.t().expand(3, 2, 96), q._arranged(SWIZZLED)), x, q)
    assert_product(out, (exact(x).T @ exact(q).T).expand(3, 2, 130))


@pytest.mark.parametrize("counts", [[162, 0, 83], [0, 1, 0, 0, 2, 1], [0, 0]], ids=str)
@pytest.mark.parametrize("activations, format", [(None, format) for format in FORMATS] + PAIRS)
def test_grouped(backend, activations, format, counts):
    x = varied(sum(counts) + 2, 96, dtype=torch.bfloat16)
    x[-2:] = torch.nan  # Past the last offset.
    experts = reference_quantize(varied(len(counts), 48, 96), format)
    out = run(backend, grouped, x, with_activations(experts, activations), ends(counts))
    assert_product(out, grouped_oracle(as_activations(x, activations) if activations else x, experts, counts))
    assert (out[-2:] == 0).all()


@pytest.mark.parametrize("format", MAIN_FORMATS)
def test_grouped_across_the_blocks_with_ragged_sizes(backend, format):
    counts = [3, 0, 21]
    x, experts = varied(24, 45), reference_quantize(varied(3, 70, 45), format, axis=1)
    assert_product(run(backend, grouped, x, experts, ends(counts)), grouped_oracle(x, experts, counts))


def test_each_expert_has_its_own_static_input_scale(backend):
    counts, scales = [4, 0, 3], torch.tensor([1e-3, 1.0, 4e-4])
    x, experts = varied(7, 64, dtype=torch.bfloat16), reference_quantize(varied(3, 32, 64), "nvfp4")
    rounded = as_activations(x, "nvfp4", scales.repeat_interleave(torch.tensor(counts)))
    out = run(backend, grouped, x, with_activations(experts, "nvfp4", scales), ends(counts))
    assert_product(out, grouped_oracle(rounded, experts, counts))


def test_a_tokens_result_does_not_depend_on_its_batch(backend):
    x, q = varied(6, 128, dtype=torch.bfloat16), with_activations(reference_quantize(varied(32, 128), "nvfp4"), "nvfp4")
    x[1:] *= 1e4
    assert_product(run(backend, F.linear, x, q)[:1], run(backend, F.linear, x[:1], q))


def test_explain_names_the_backend_that_runs(backend):
    x, q = varied(1, 128, dtype=torch.bfloat16).to(backend.device), reference_quantize(varied(32, 128), "mxfp4")
    q = q.to(backend.device)
    with backend.active():
        F.linear(x, q)
        explanation = mx.explain(x, q)
    assert explanation.kernel.split(".")[0] in backend.allowed or backend.promised  # Then `active` has checked it.
    assert explanation.declined and all(explanation.declined.values())
