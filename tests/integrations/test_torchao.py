import pytest
import torch
from torch import nn

import mxtensor as mx
from mxtensor._tensor import with_activations
from tests.support.numerics import FORMATS, assert_equal, assert_product, assert_same_bytes, exact, is_packed, varied

torchao = pytest.importorskip("torchao")
from torchao.prototype.mx_formats.mx_tensor import MXTensor  # noqa: E402
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor  # noqa: E402

from mxtensor.integrations.torchao import MXTensorConfig, from_torchao, to_torchao  # noqa: E402


def assert_same_values(theirs, ours):
    # torchao multiplies the two scales first, which rounds once more.
    torch.testing.assert_close(theirs.dequantize(torch.float32), ours.dequantize(torch.float32), rtol=3e-7, atol=0)


def test_quantize_accepts_our_config():
    model, x = nn.Sequential(nn.Linear(64, 32), nn.LayerNorm(32)), varied(3, 64)
    expected = mx.quantize(model[0].weight, "mxfp4", scale_rule="floor")
    torchao.quantization.quantize_(model, MXTensorConfig("MXFP4", activations="mxfp8", scale_rule="floor"))
    assert_same_bytes(model[0].weight, expected)
    assert_product(model[0](x), exact(mx.quantize(x, "mxfp8")) @ exact(expected).T + exact(model[0].bias))


def test_a_config_for_one_parameter_by_name():
    model = nn.ModuleDict({"experts": nn.ParameterDict({"up": nn.Parameter(varied(2, 8, 32))})})
    torchao.quantization.quantize_(model, torchao.quantization.FqnToConfig({"experts.up": MXTensorConfig()}), None)
    assert is_packed(model["experts"]["up"])


@pytest.mark.parametrize("shape, axis", [((6, 64), 1), ((64, 6), 0), ((3, 6, 64), 2)])
@pytest.mark.parametrize("format", [format for format in FORMATS if format != "mxint8"])
def test_round_trip(format, shape, axis):
    q = with_activations(mx.quantize(varied(*shape), format, axis), format, 0.5 if format == "nvfp4" else None)
    theirs = to_torchao(q)
    assert_same_values(theirs, q)
    back = from_torchao(theirs)
    assert_same_bytes(back, q)
    assert back.activations == format
    if format == "nvfp4":
        assert_equal(back._input_scale, q._input_scale)


@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize("shape", [(130, 96), (2, 128, 64)], ids=str)
def test_their_own_tensors_keep_their_values(shape, swizzled):
    x = varied(*shape, dtype=torch.bfloat16)
    for theirs in (
        MXTensor.to_mx(x, torch.float4_e2m1fn_x2, is_swizzled_scales=swizzled),
        NVFP4Tensor.to_nvfp4(x, per_tensor_scale=torch.tensor(0.01), is_swizzled_scales=swizzled),
    ):
        assert from_torchao(theirs).dtype == torch.bfloat16
        assert_same_values(theirs, from_torchao(theirs))


@pytest.mark.parametrize(
    "format, length, options, message",
    [
        ("mxint8", 32, {}, "no mxint8"),
        ("mxfp4", 40, {}, "whole blocks"),
        ("nvfp4", 32, {"global_scale": "row"}, "rows differ"),
    ],
)
def test_what_torchao_cannot_hold_is_refused(format, length, options, message):
    with pytest.raises(ValueError, match=message):
        to_torchao(mx.quantize(varied(4, length), format, **options))
