"""The vendor route, against the strict stand-in and against torch's own checks on meta tensors."""

from itertools import accumulate, pairwise
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_map_only

import mxtensor as mx
from mxtensor._backends import reference
from mxtensor._backends.examples import sample, sample_packed
from mxtensor._backends.interface import Epilogue, Product
from mxtensor._backends.vendor import dense, grouped, operands
from mxtensor._formats import FORMATS, MXFP4, MXFP8, NVFP4
from mxtensor._layouts import CANONICAL, SWIZZLED, Packed
from mxtensor._tensor import with_activations
from tests.support.gpu import posing_as
from tests.support.numerics import DTYPES, MAIN_FORMATS, assert_product, exact, reference_quantize, varied
from tests.support.vendor_stand_in import StandIn, standing_in

BF16 = torch.bfloat16


def linear_on(arch, x, q, bias=None):
    """The result by the vendor alone, checked, and the last call that torch saw."""
    with standing_in(arch) as calls, mx.use_backends("vendor"):
        out = F.linear(x, with_activations(q, q.format), bias)
    rounded = reference_quantize(x, q.format, global_scale="row" if q.format == NVFP4 else None)
    assert out.dtype == x.dtype
    assert_product(out, F.linear(exact(rounded), exact(q), None if bias is None else exact(bias)))
    return calls[-1]


def assert_matches(run, p):
    assert_product(run(p), reference.product(p._replace(epilogue=p.epilogue._replace(out_dtype=torch.float64))))


def test_the_shape_whose_padded_scales_were_miscounted_elsewhere():
    call = linear_on("sm_100", varied(200, 192, dtype=BF16), reference_quantize(varied(256, 192), "nvfp4"))
    assert call.scale_a.numel() == call.scale_b.numel() == 3072


@pytest.mark.parametrize("rows", [1, 200])
@pytest.mark.parametrize(
    "arch, format, dtype",
    [
        *[("sm_120", format, dtype) for format in ("mxfp8", "nvfp4") for dtype in DTYPES],
        *[("gfx950", format, dtype) for format in ("mxfp8", "mxfp4") for dtype in (BF16, torch.float16)],
        ("sm_100", "mxfp4", BF16),
    ],
    ids=str,
)
def test_each_card(arch, format, dtype, rows):
    linear_on(arch, varied(rows, 384, dtype=dtype), reference_quantize(varied(160, 384), format))


@pytest.mark.parametrize(
    "format, dtype, bias_dtype, is_fused",
    [
        ("mxfp8", BF16, BF16, True),
        ("mxfp8", torch.float16, torch.float16, True),
        ("mxfp8", BF16, torch.float32, False),
        ("mxfp8", torch.float32, torch.float32, False),
        ("nvfp4", BF16, BF16, False),
    ],
    ids=str,
)
def test_the_library_gets_a_bias_only_where_it_adds_it_rightly(format, dtype, bias_dtype, is_fused):
    bias = varied(96, dtype=bias_dtype)[::2] * 8
    call = linear_on("sm_100", varied(20, 64, dtype=dtype), reference_quantize(varied(48, 64), format), bias)
    assert (call.bias is not None, call.out_dtype) == (is_fused, dtype if is_fused else torch.float32)


@pytest.mark.parametrize("arch", ["sm_100", "gfx950"])
def test_a_call_that_would_drop_or_misround_the_bias_is_declined(arch):
    q = with_activations(reference_quantize(varied(32, 128), "mxfp4"), "mxfp4")
    with standing_in(arch), mx.use_backends("vendor"), pytest.raises(RuntimeError, match=r"vendor\.product: .*bias"):
        F.linear(varied(4, 128, dtype=BF16), q, varied(32, dtype=BF16))


def test_a_swizzled_weight_reaches_the_library_without_a_copy():
    q = reference_quantize(varied(48, 64), "nvfp4")._arranged(SWIZZLED)
    assert linear_on("sm_100", varied(3, 64, dtype=BF16), q).scale_b.data_ptr() == q._scale.data_ptr()


def test_dense_activations_come_swizzled_out_of_the_quantizer():
    with mock.patch.object(operands, "select", wraps=operands.select) as select:
        linear_on("sm_100", varied(3, 64, dtype=BF16), reference_quantize(varied(48, 64), "mxfp8"))
    assert {(call.args[0].operation, call.args[0].layout) for call in select.mock_calls} == {("quantize", SWIZZLED)}


def test_a_slice_of_a_weight():
    linear_on("sm_100", varied(3, 64, dtype=BF16), reference_quantize(varied(50, 160), "mxfp8")[1:33, 32:96])


@settings(max_examples=25)
@given(
    counts=st.lists(st.sampled_from([0, 0, 1, 31, 127, 128, 129, 260]), min_size=1, max_size=5),
    unused=st.sampled_from([5, 130]),
    format=st.sampled_from([MXFP8, MXFP4, NVFP4]),
    layout=st.sampled_from([CANONICAL, SWIZZLED]),
)
def test_any_grouping_of_rows(counts, unused, format, layout):
    a, b = sample_packed(format, sum(counts) + unused, 160), sample_packed(format, len(counts), 144, 160)
    offsets = torch.tensor(counts).cumsum(0, dtype=torch.int32)
    with standing_in("sm_100"):
        assert_matches(grouped.product, Product(a, b.arranged(layout), Epilogue(BF16), offsets, a_format=format))


@pytest.mark.parametrize("ends", [[50, 99, 999], [-4, 30, 10], [2**31 - 1, -(2**31), 0]], ids=str)
def test_bad_offsets_never_reach_the_library(ends):
    a, b = sample_packed(MXFP8, 64, 64), sample_packed(MXFP8, 3, 16, 64)
    offsets = torch.tensor(ends, dtype=torch.int32)
    with standing_in("sm_100"):
        assert grouped.product(Product(a, b, Epilogue(BF16), offsets, a_format=MXFP8)).isfinite().all()
        assert grouped.grouped_contraction(a, b.take(0), offsets).isfinite().all()


@settings(max_examples=25)
@given(
    blocks=st.lists(st.integers(0, 9), min_size=1, max_size=5),
    unused=st.integers(0, 5),
    rows=st.sampled_from([1, 128, 300]),
)
def test_any_grouping_of_the_contraction(blocks, unused, rows):
    depth, ends = 32 * (sum(blocks) + unused), [32 * end for end in accumulate(blocks)]
    a, b = sample_packed(MXFP8, rows, depth), sample_packed(MXFP8, 144, depth)
    with standing_in("sm_100"):
        out = grouped.grouped_contraction(a, b, torch.tensor(ends, dtype=torch.int32))
    left, right = (reference.dequantize(part, torch.float64) for part in (a, b))
    for result, (begin, end) in zip(out, pairwise([0, *ends]), strict=True):
        assert_product(result, left[:, begin:end] @ right[:, begin:end].T)


def test_the_stand_in_tells_a_wrong_layout_from_the_right_one():
    a, b = sample_packed(MXFP8, 128, 256), sample_packed(MXFP8, 128, 256)
    expected = reference.product(Product(a, b, Epilogue(torch.float32)))

    def multiply(layout):
        scales = [part.arranged(layout).scale.view(torch.float8_e8m0fnu) for part in (a, b)]
        left, right = a.data.view(torch.float8_e4m3fn), b.data.view(torch.float8_e4m3fn).T
        return StandIn("sm_100")._scaled_mm(left, right, *scales, out_dtype=torch.float32)

    assert_product(multiply(SWIZZLED), expected)
    with pytest.raises(AssertionError):
        assert_product(multiply(CANONICAL), expected)


def run_on_meta(arch, function, *arguments):
    """torch's own checks run, and anything that reads a value back to the host raises."""
    arguments = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), arguments)
    with posing_as(arch, "meta"), mx.use_backends("-native", "-triton"):
        return function(*arguments)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rows, columns, depth", [(200, 256, 192), (1, 16, 32), (129, 2880, 96)])
@pytest.mark.parametrize("left, right", [("mxfp8", "mxfp8"), ("mxfp8_e5m2", "mxfp8"), ("nvfp4", "nvfp4")])
def test_torch_accepts_the_dense_call(left, right, rows, columns, depth, dtype, has_bias):
    b, bias = sample_packed(FORMATS[right], columns, depth), sample(columns, dtype=dtype) if has_bias else None
    p = Product(sample(rows, depth, dtype=dtype), b, Epilogue(dtype, bias), a_format=FORMATS[left])
    with mock.patch("mxtensor._compat.scaled_mm", wraps=torch._scaled_mm) as call:
        out = run_on_meta("sm_100", dense.product, p)
    assert (out.shape, out.dtype, call.call_count) == ((rows, columns), dtype, 1)


def test_torch_refuses_scales_that_are_not_padded():
    p = Product(sample_packed(NVFP4, 200, 192), sample_packed(NVFP4, 256, 192), Epilogue(BF16))
    with mock.patch.object(Packed, "arranged", lambda self, layout: self), pytest.raises(RuntimeError, match="3072"):
        run_on_meta("sm_100", dense.product, p)


def test_torch_accepts_the_rocm_call():
    # torch's meta check counts the weight's scales by the activations' rows, so they are equal here.
    p = Product(sample(50, 128, dtype=BF16), sample_packed(MXFP8, 64, 128), Epilogue(BF16), a_format=MXFP8)
    with mock.patch.object(torch.version, "hip", "7.0.0"):
        assert run_on_meta("gfx950", dense.product, p).shape == (50, 64)


def test_torch_accepts_the_grouped_calls():
    offsets = torch.tensor([32, 32, 160], dtype=torch.int32)
    p = Product(
        sample(200, 192, dtype=BF16), sample_packed(MXFP8, 3, 144, 192), Epilogue(BF16), offsets, a_format=MXFP8
    )
    assert run_on_meta("sm_100", grouped.product, p).shape == (200, 144)
    a, b = sample_packed(MXFP8, 200, 192), sample_packed(MXFP8, 144, 192)
    assert run_on_meta("sm_100", grouped.grouped_contraction, a, b, offsets).shape == (3, 200, 144)


@pytest.mark.parametrize("name", MAIN_FORMATS[1:])
def test_the_fp4_calls_fit_torchs_schemas_and_read_nothing_back(name):
    """torch's meta kernels refuse or lack these two calls, so only their signatures are checked."""

    def parsed(operator, shape):
        def call(*arguments):
            assert torch._C._jit_resolve_packet(f"aten::{operator}", *arguments) == "default"
            return torch.empty(shape, dtype=BF16, device="meta")

        return mock.patch.object(torch, operator, call)

    format, offsets = FORMATS[name], torch.tensor([20, 50], dtype=torch.int32)
    p = Product(sample(50, 64, dtype=BF16), sample_packed(format, 2, 16, 64), Epilogue(BF16), offsets, a_format=format)
    with parsed("_scaled_grouped_mm_v2", (50, 16)), parsed("_scaled_mm_v2", (50, 16)):
        assert run_on_meta("sm_100", grouped.product, p).shape == (50, 16)
        assert run_on_meta("sm_100", dense.product, p._replace(b=p.b.take(0), offsets=None)).shape == (50, 16)
