"""The vendor's FP8 route, against the strict stand-in and against torch's own checks on meta tensors."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import mxtensor as mx
from mxtensor._backends.examples import sample, sample_packed
from mxtensor._backends.interface import Epilogue, Product
from mxtensor._backends.vendor import fp8
from mxtensor._formats import FORMATS, FP8
from mxtensor._tensor import with_activations
from tests.backends.test_products import ends, grouped, grouped_oracle
from tests.gpu.test_vendor import BF16, run_on_meta
from tests.support.numerics import as_activations, assert_product, exact, reference_quantize, varied
from tests.support.vendor_stand_in import standing_in

CALLS = [
    ("sm_89", "fp8", BF16),
    ("sm_90", "fp8_tensor", torch.float16),
    ("sm_100", "fp8", torch.float32),
    ("sm_120", "fp8_tensor", BF16),
    ("gfx950", "fp8", torch.float16),
    ("sm_90", "fp8_block", BF16),
]


@pytest.fixture(autouse=True)
def recent_cuda():
    with mock.patch.object(fp8, "_cuda_version", lambda: (12, 9)):
        yield


@pytest.mark.parametrize("rows, has_bias", [(1, False), (50, True)])
@pytest.mark.parametrize("arch, format, dtype", CALLS, ids=str)
def test_each_card_on_a_slice_of_a_weight(arch, format, dtype, rows, has_bias):
    x, q = varied(rows, 256, dtype=dtype), reference_quantize(varied(170, 384), format)[3:163, 128:]
    bias = varied(160, dtype=dtype) * 8 if has_bias else None
    with standing_in(arch) as calls, mx.use_backends("vendor"):
        out = F.linear(x, with_activations(q, format), bias)
    assert calls and out.dtype == dtype
    assert_product(out, F.linear(exact(as_activations(x, format)), exact(q), bias if bias is None else exact(bias)))


def test_a_bfloat16_layer_is_one_call_with_its_static_scale_and_no_copy_of_the_weight():
    x, q = varied(5, 64, dtype=BF16), reference_quantize(varied(32, 64), "fp8_tensor")
    with standing_in("sm_90") as calls, mx.use_backends("vendor"):
        F.linear(x, with_activations(q, "fp8_tensor", 0.125), varied(32, dtype=BF16))
    call = calls[-1]
    assert call.bias is not None and call.out_dtype == BF16 and (call.scale_a == 0.125).all()
    assert call.scale_b.data_ptr() == q._global_scale.data_ptr()


def test_blocks_are_declined_on_an_older_cuda():
    q = with_activations(reference_quantize(varied(32, 256), "fp8_block"), "fp8_block")
    with standing_in("sm_90"), mock.patch.object(fp8, "_cuda_version", lambda: (12, 8)):
        assert "CUDA 12.9" in mx.explain(varied(4, 256, dtype=BF16), q).declined["vendor.fp8_product"]


def test_groups_that_are_empty_or_end_early():
    counts = [21, 0, 30]
    x, experts = varied(55, 48, dtype=BF16), reference_quantize(varied(3, 32, 48), "fp8")
    with standing_in("sm_90") as calls, mx.use_backends("vendor"):
        out = grouped(x, with_activations(experts, "fp8"), ends(counts))
    assert calls[-1].name == "_scaled_grouped_mm" and (out[51:] == 0).all()
    assert_product(out, grouped_oracle(as_activations(x, "fp8"), experts, counts))


@pytest.mark.parametrize("rows", [1, 50])
@pytest.mark.parametrize("arch, name, dtype", CALLS, ids=str)
def test_torch_accepts_the_dense_call(arch, name, dtype, rows):
    format = FORMATS[name]
    p = Product(sample(rows, 256, dtype=dtype), sample_packed(format, 48, 256), Epilogue(dtype), a_format=format)
    out = run_on_meta(arch, fp8.product, p)
    assert (out.shape, out.dtype) == ((rows, 48), dtype)


def test_torch_accepts_the_grouped_call():
    p = Product(sample(50, 64, dtype=BF16), sample_packed(FP8, 2, 48, 64), Epilogue(BF16), ends([20, 9]), a_format=FP8)
    assert run_on_meta("sm_90", fp8.grouped_product, p).shape == (50, 48)
