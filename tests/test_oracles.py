"""The reference against implementations that share nothing with it."""

import math

import numpy as np
import pytest
import torch

import mxtensor as mx
from mxtensor._backends import reference
from mxtensor._layouts import pack_codes, swizzle_scales, unpack_codes, unswizzle_scales
from tests.support.numerics import FORMATS, RULES, assert_equal, exact, reference_quantize, varied

ELEMENT_NAMES = {
    "mxfp8": ("ocp_e4m3", "float8_e4m3fn"),
    "mxfp8_e5m2": ("ocp_e5m2", "float8_e5m2"),
    "mxfp6_e2m3": ("ocp_e2m3", "float6_e2m3fn"),
    "mxfp6_e3m2": ("ocp_e3m2", "float6_e3m2fn"),
    "mxfp4": ("ocp_e2m1", "float4_e2m1fn"),
    "mxint8": ("ocp_int8", None),
}
FLOAT_ELEMENTS = [format for format in ELEMENT_NAMES if format != "mxint8"]


def gfloat_format(name):
    return getattr(pytest.importorskip("gfloat.formats"), f"format_info_{name}")


def ml_dtype(name):
    return getattr(pytest.importorskip("ml_dtypes"), name)


def codes_ties_and_neighbours(element):
    grid = torch.tensor(sorted({value for value in element.values if abs(value) <= element.max}))
    ties = (grid[1:] + grid[:-1]) / 2
    return torch.cat([grid, ties, ties.nextafter(grid[1:]), ties.nextafter(grid[:-1])])


@pytest.mark.parametrize("format", ELEMENT_NAMES)
def test_every_code_has_gfloats_value(format):
    info, element = gfloat_format(ELEMENT_NAMES[format][0]), mx.Format.named(format).element
    expected = [pytest.importorskip("gfloat").decode_float(info, code).fval for code in range(2**element.bits)]
    np.testing.assert_array_equal(element.values, expected)
    assert element.max == info.max


def test_every_scale_code_has_ml_dtypes_value():
    for format, name in (("mxfp4", "float8_e8m0fnu"), ("nvfp4", "float8_e4m3fn")):
        expected = np.arange(256, dtype=np.uint8).view(ml_dtype(name)).astype(np.float64)
        np.testing.assert_array_equal(mx.Format.named(format).scale.values, expected)


@pytest.mark.parametrize("format", ELEMENT_NAMES)
def test_rounding_and_saturation_match_gfloat(format):
    info, element = gfloat_format(ELEMENT_NAMES[format][0]), mx.Format.named(format).element
    values = torch.cat([codes_ties_and_neighbours(element), torch.tensor([element.max * 1.01, element.max * 9])])
    expected = [pytest.importorskip("gfloat").round_float(info, value, sat=True) for value in values.tolist()]
    assert reference.decode(reference.encode(values, element), element.values).tolist() == expected


@pytest.mark.parametrize("format", FLOAT_ELEMENTS)
def test_codes_match_ml_dtypes(format):
    element = mx.Format.named(format).element
    values = torch.cat([codes_ties_and_neighbours(element), torch.tensor([-0.0])])
    expected = values.numpy().astype(ml_dtype(ELEMENT_NAMES[format][1])).view(np.uint8)
    np.testing.assert_array_equal(reference.encode(values, element).numpy(), expected)


def test_mxint8_saturates_symmetrically():
    assert reference_quantize(torch.tensor([-1.999, 1.999]), "mxint8", scale_rule="floor").qdata[:2].tolist() == [
        -127,
        127,
    ]


@pytest.mark.parametrize("format", FLOAT_ELEMENTS)
def test_the_floor_rule_is_gfloats_ocp_block(format):
    gfloat = pytest.importorskip("gfloat")
    info = gfloat_format(format if "_" in format else {"mxfp8": "mxfp8_e4m3", "mxfp4": "mxfp4_e2m1"}[format])
    x = varied(6, 32) * 100
    expected = [gfloat.quantize_block(info, row, gfloat.compute_scale_amax) for row in x.double().numpy()]
    np.testing.assert_array_equal(exact(reference_quantize(x, format, scale_rule="floor")), expected)


@pytest.mark.parametrize("format", ELEMENT_NAMES)
def test_rceil_is_the_least_scale_that_does_not_clip(format):
    largest = mx.Format.named(format).element.max
    maxima = torch.tensor([largest * 8]).repeat(3).nextafter(torch.tensor([0, largest * 8, math.inf]))
    assert reference_quantize(maxima[:, None], format, scale_rule="rceil").scale.float().flatten().tolist() == [
        8,
        8,
        16,
    ]


def test_nvfp4_follows_its_formula_in_ml_dtypes():
    x = varied(9, 64).numpy()
    blocks = x.reshape(9, 4, 16)
    global_scale = np.abs(x).max() / np.float32(2688)
    scale = (np.abs(blocks).max(-1, keepdims=True) / np.float32(6) / global_scale).astype(ml_dtype("float8_e4m3fn"))
    elements = (blocks / (scale.astype(np.float32) * global_scale)).clip(-6, 6).astype(ml_dtype("float4_e2m1fn"))
    q = reference_quantize(torch.from_numpy(x), "nvfp4")
    codes = elements.view(np.uint8).reshape(9, 64)
    np.testing.assert_array_equal(q.qdata, codes[:, ::2] | codes[:, 1::2] << 4)
    np.testing.assert_array_equal(q.scale.view(torch.uint8), scale.view(np.uint8)[..., 0])
    values = elements.astype(np.float32) * scale.astype(np.float32) * global_scale
    np.testing.assert_array_equal(exact(q), values.reshape(9, 64))


def test_nvfp4_rules_round_the_scale_down_to_nearest_or_up():
    x = torch.tensor([[6 * 1.04], [6 * 1.1]])
    scales = {r: reference_quantize(x, "nvfp4", -1, r, 1.0).scale.float().flatten().tolist() for r in RULES}
    assert scales == {"floor": [1, 1], "even": [1, 1.125], "rceil": [1.125, 1.125], "ceil": [1.125, 1.125]}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("format", FLOAT_ELEMENTS)
def test_bytes_match_torchao(format, rule, dtype):
    theirs = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    element = mx.Format.named(format).element
    their_dtype = {4: torch.float4_e2m1fn_x2, 6: f"fp6_{element.name}", 8: element.dtype}[element.bits]
    x = (varied(256, 256) * torch.logspace(-20, 20, 256)[:, None]).to(dtype)
    scale, data = theirs.to_mx(x, their_dtype, 32, theirs.ScaleCalculationMode(rule))
    q = reference_quantize(x, format, scale_rule=rule)
    assert_equal(q.scale.view(torch.uint8), scale.view(torch.uint8))
    ours = unpack_codes(q.qdata, 6) if element.bits == 6 else q.qdata  # torchao keeps a byte for each FP6 code.
    assert_equal(ours.view(torch.uint8), data.view(torch.uint8))


@pytest.mark.parametrize("bits", [4, 6, 8])
def test_codes_pack_into_a_little_endian_stream(bits):
    codes = torch.randint(2**bits, (3, 32), dtype=torch.uint8)
    data = pack_codes(codes, bits)
    for row, packed in zip(codes.tolist(), data.tolist(), strict=True):
        assert int.from_bytes(packed, "little") == sum(code << bits * i for i, code in enumerate(row))
    assert_equal(unpack_codes(data, bits), codes)


@pytest.mark.parametrize("rows, blocks", [(1, 1), (128, 4), (200, 12), (130, 90)])
def test_swizzled_scales_sit_where_cublas_documents(rows, blocks):
    scale = torch.randint(1, 256, (2, rows, blocks), dtype=torch.uint8)
    r, c, tiles = torch.arange(rows)[:, None], torch.arange(blocks), math.ceil(blocks / 4)
    expected = torch.zeros(2, math.ceil(rows / 128) * tiles * 512, dtype=torch.uint8)
    expected[:, (r // 128 * tiles + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4] = scale
    assert_equal(swizzle_scales(scale), expected)
    assert_equal(unswizzle_scales(expected, rows, blocks), scale)


@pytest.mark.parametrize("format", FORMATS)
def test_memory_is_the_formats_bits(format):
    q = mx.quantize(torch.randn(64, 576), format)
    held = sum(part.untyped_storage().nbytes() for part in vars(q).values() if isinstance(part, torch.Tensor))
    bits = {"mxfp4": 4.25, "nvfp4": 4.5, "mxfp6_e2m3": 6.25, "mxfp6_e3m2": 6.25}.get(format, 8.25)
    assert q.nbytes == held
    assert 1 <= held * 8 / (bits * q.numel()) <= 1.02
