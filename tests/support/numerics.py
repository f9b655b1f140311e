"""Inputs and comparisons that many tests share."""

import torch

import mxtensor as mx
from mxtensor._layouts import pack_codes, unpack_codes
from mxtensor._tensor import BlockScaledTensor

FORMATS = ["mxfp8", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4", "mxint8", "nvfp4"]
FP8_FORMATS = ["fp8", "fp8_tensor", "fp8_block"]  # Those above have scale bytes.
MAIN_FORMATS = ["mxfp8", "mxfp4", "nvfp4"]
RULES = ["floor", "rceil", "even", "ceil"]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def is_packed(tensor):
    return isinstance(tensor, BlockScaledTensor)


def varied(*shape, dtype=torch.float32):
    """Normal values whose size changes along every axis, so that a misplaced scale shows."""
    values = torch.randn(shape)
    for dim, size in enumerate(shape):
        values *= torch.rand(size).mul(3).sub(1.5).exp2().view(size, *[1] * (len(shape) - dim - 1))
    return values.to(dtype)


def reference_quantize(x, *args, **kwargs):
    with mx.use_backends("reference"):
        return mx.quantize(x.cpu(), *args, **kwargs)


def as_activations(x, format, global_scale="row"):
    """A matrix as a product quantizes it: no two rows share a scale, unless it is a static one."""
    if mx.Format.named(format).has_outer_scale:
        return reference_quantize(x, format, global_scale=global_scale)
    return reference_quantize(x[:, None], format)[:, 0]


def exact(tensor):
    """The float64 values of a dense or packed tensor, decoded by the reference."""
    with mx.use_backends("reference"):
        tensor = tensor.detach().cpu()
        return (tensor.dequantize(torch.float32) if is_packed(tensor) else tensor).double()


def assert_equal(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)


def assert_same_bytes(actual, expected):
    assert (actual.format, actual.axis, actual.shape) == (expected.format, expected.axis, expected.shape)
    scales = [q.scale if isinstance(q, mx.FP8Tensor) else q.scale.view(torch.uint8) for q in (actual, expected)]
    assert_equal(*scales)
    assert_equal(actual.qdata.view(torch.uint8), expected.qdata.view(torch.uint8))
    if expected.global_scale is not None:
        assert_equal(actual.global_scale, expected.global_scale)


def relative_error(actual, expected):
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-300))


def assert_product(actual, expected):
    """The documented bound, by relative norm."""
    assert actual.shape == expected.shape
    assert not is_packed(actual)
    assert relative_error(actual, expected) <= (2e-4 if actual.dtype == torch.float32 else 4e-3)


def poisoned(q, byte):
    """The same matrix or stack, blocked last, with `byte` in its padding and in memory around its parts."""
    bits = q.format.element.bits
    codes = unpack_codes(q._data, bits).clone()
    codes[..., q.shape[-1] :] = byte & (2**bits - 1)

    def surrounded(part):
        filler = torch.nan if part.is_floating_point() else byte
        room = part.new_full((*part.shape[:-2], part.shape[-2] + 2, part.shape[-1] + 32), filler)
        return room[..., 1:-1, 16:-16].copy_(part)

    return q._replace(q._parts._replace(data=surrounded(pack_codes(codes, bits)), scale=surrounded(q._scale)))
