"""FP8 tensors: their declarations, parts, views and writes, against other implementations where there are any."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F

import mxtensor as mx
from mxtensor._formats import E2M1, E4M3_SCALE
from mxtensor._tensor import with_activations
from tests.support.numerics import (
    FP8_FORMATS,
    as_activations,
    assert_equal,
    assert_product,
    assert_same_bytes,
    exact,
    is_packed,
    reference_quantize,
    relative_error,
    varied,
)

E4M3 = torch.float8_e4m3fn
TILES = {"fp8": (1, 384), "fp8_tensor": (256, 384), "fp8_block": (128, 128)}  # Of a 256 by 384 matrix.


def codes(tensor):
    return tensor.view(torch.uint8)


def test_the_declarations():
    facts = {
        name: (f.block_shape, f.outer_scale, f.bits_per_value) for name in FP8_FORMATS if (f := mx.Format.named(name))
    }
    assert facts == {
        "fp8": ((1, 1), "row", 8),
        "fp8_tensor": ((1, 1), "matrix", 8),
        "fp8_block": ((128, 128), None, 8 + 32 / 128**2),
    }
    assert mx.Format.named(mx.Format("nvfp4", E2M1, E4M3_SCALE, 16, "even")).has_global_scale


@pytest.mark.parametrize("format", FP8_FORMATS)
def test_ragged_matrices_match_torchs_and_ml_dtypes_casts(format):
    x, (height, width) = varied(200, 300), TILES[format]
    q = reference_quantize(x, format)
    assert type(q) is mx.FP8Tensor and q.qdata.dtype == E4M3 and q.global_scale is None
    scales = torch.tensor([[tile.abs().max() / 448 for tile in band.split(width, 1)] for band in x.split(height)])
    assert_equal(q.scale, scales.reshape(()) if format == "fp8_tensor" else scales)
    spread = torch.kron(scales, torch.ones(height, width))[:200, :300]
    assert_equal(codes(q.qdata), codes((x / spread).to(E4M3)))
    assert_equal(q.dequantize(), q.qdata.float() * spread)
    theirs = (x / spread).numpy().astype(pytest.importorskip("ml_dtypes").float8_e4m3fn)
    assert (theirs.view("uint8") == codes(q.qdata).numpy()).all()


@pytest.mark.parametrize("format", FP8_FORMATS)
def test_torchaos_float8_tensor_has_the_same_bytes(format):
    ao = pytest.importorskip("torchao.quantization")
    granularity = {"fp8": ao.PerRow(), "fp8_tensor": ao.PerTensor(), "fp8_block": ao.PerBlock([128, 128])}[format]
    x = varied(256, 384)
    theirs, q = ao.Float8Tensor.from_hp(x, granularity=granularity), reference_quantize(x, format)
    assert_equal(codes(q.qdata), codes(theirs.qdata))
    assert_equal(q.scale.flatten(), theirs.scale.flatten())
    assert_same_bytes(mx.FP8Tensor.from_parts(theirs.qdata, theirs.scale, format), q)


@pytest.mark.parametrize("format, strategy", list(zip(FP8_FORMATS, ["channel", "tensor", "block"], strict=True)))
def test_compressed_tensors_rounds_to_the_same_values(format, strategy):
    arguments = pytest.importorskip("compressed_tensors.quantization").QuantizationArgs(
        num_bits=8, type="float", strategy=strategy, block_structure=[128, 128] if strategy == "block" else None
    )
    x = varied(256, 384)
    q = reference_quantize(x, format)
    forward = pytest.importorskip("compressed_tensors.quantization.lifecycle.forward")
    assert_equal(forward.fake_quantize(x, q.scale, torch.zeros_like(q.scale), arguments), q.dequantize())


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("format", FP8_FORMATS)
def test_parts_and_pickles_round_trip_along_any_axis(format, axis):
    q = mx.quantize(varied(3, 140, 130, dtype=torch.bfloat16), format, axis)
    for view in (q, q[:, 5:] if axis != 1 else q[..., 5:]):
        assert_same_bytes(mx.FP8Tensor.from_parts(view.qdata, view.scale, format, axis=axis, dtype=q.dtype), view)
        file = io.BytesIO()
        torch.save(view, file)
        file.seek(0)
        assert_same_bytes(torch.load(file, weights_only=True), view)


def test_sizes_are_those_in_memory():
    sizes = {format: mx.quantize(varied(200, 300), format).nbytes - 200 * 300 for format in FP8_FORMATS}
    assert sizes == {"fp8": 200 * 4, "fp8_tensor": 200 * 4, "fp8_block": 200 * 3 * 4}


@pytest.mark.parametrize("format", FP8_FORMATS)
def test_rows_are_cut_joined_and_written_anywhere_without_rounding_others(format):
    q = mx.quantize(varied(200, 300), format)
    dense, new = q.dequantize(), varied(20, 300) * 100
    joined = torch.cat([q[131:], q[:7], q[[150, 3]]])
    assert is_packed(joined)
    assert_equal(joined.dequantize(), torch.cat([dense[131:], dense[:7], dense[[150, 3]]]))
    assert_equal(F.embedding(torch.tensor([199, 0]), q), dense[[199, 0]])
    q[120:140] = new
    dense[120:140] = mx.quantize(new, format).dequantize()
    assert_equal(q.dequantize(), dense)


def test_columns_are_cut_anywhere_under_a_rows_scale_and_keep_it():
    q = mx.quantize(varied(6, 50), "fp8")
    dense, scale = q.dequantize(), q.scale
    assert is_packed(q[:, 7:20]) and is_packed(q.view(6, 5, 10))
    q[:, 7:20] = dense[:, 30:43]
    dense[:, 7:20] = dense[:, 30:43]
    with pytest.raises(RuntimeError, match="too large"):
        q[:, 7:20] = 1e4
    assert_equal(q.dequantize(), dense)
    assert_equal(q.scale, scale)


def test_columns_of_tiles_take_new_scales():
    q, new = mx.quantize(varied(6, 300), "fp8_block"), varied(6, 172) * 100
    dense = q.dequantize()
    q[:, 128:] = new
    assert_equal(q.dequantize(), torch.cat([dense[:, :128], mx.quantize(new, "fp8_block").dequantize()], 1))
    assert not is_packed(q[:, 64:])


def test_copy_brings_a_static_input_scale_to_every_view():
    q = mx.quantize(varied(8, 32), "fp8")
    target = with_activations(q.clone(), "fp8")
    view, x = target[2:], varied(3, 32)
    target.copy_(with_activations(q, "fp8", 0.001))
    assert_product(F.linear(x, view), exact(as_activations(x, "fp8", 0.001)) @ exact(q)[2:].T)


@pytest.mark.parametrize("format", FP8_FORMATS)
def test_compiled_products_and_gradients_read_the_packed_weight(format):
    q = with_activations(mx.quantize(varied(140, 200), format), format)
    x, grad = varied(5, 200).requires_grad_(), varied(5, 137)
    out = torch.compile(lambda x, q: F.linear(x, q[3:]), fullgraph=True, backend="aot_eager")(x, q)
    assert_product(out, exact(as_activations(x.detach(), format)) @ exact(q)[3:].T)
    assert relative_error(out, exact(x) @ exact(q)[3:].T) > 0.01
    out.backward(grad)
    assert_product(x.grad, exact(grad) @ exact(q)[3:])


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda x: mx.quantize(x, "fp8", scale_rule="search"), "nothing for 'search' to choose"),
        (lambda x: mx.quantize(x, "fp8_block", global_scale=2.0), "no global scale"),
        (lambda x: with_activations(mx.quantize(x, "fp8_block"), "fp8_block", 2.0), "static input scale"),
        (lambda x: mx.FP8Tensor.from_parts(x.to(E4M3), 1.0, "mxfp8"), "use MXTensor.from_parts"),
        (lambda x: mx.MXTensor.from_parts(x.to(E4M3), x, "fp8"), "use FP8Tensor.from_parts"),
        (lambda x: mx.FP8Tensor.from_parts(x, 1.0), "float8_e4m3fn"),
        (lambda x: mx.FP8Tensor.from_parts(x.to(E4M3), 0.0), "positive and finite"),
        (lambda x: mx.FP8Tensor.from_parts(x.to(E4M3), torch.ones(1, 32)), "cannot vary along"),
        (lambda x: mx.FP8Tensor.from_parts(x.to(E4M3), torch.ones(2, 1), "fp8_block"), r"\(1, 1\) or \(4, 1\)"),
        (lambda x: mx.FP8Tensor.from_parts(x.to(E4M3), -torch.ones(1, 1), "fp8_block"), "not negative"),
        (lambda x: mx.training.convert(torch.nn.Linear(32, 4), "fp8"), "fp8"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(varied(4, 32))


@pytest.mark.parametrize("base, format", [(mx.MXTensor, "mxfp4"), (mx.NVFP4Tensor, "nvfp4"), (mx.FP8Tensor, "fp8")])
def test_a_subclass_works_and_changes_nothing_for_others(base, format):
    class Mine(base):
        pass

    q, x = mx.quantize(varied(8, 64), format), varied(2, 64)
    mine = q.as_subclass(Mine)
    assert type(q) is type(q[1:]) is base
    assert {type(each) for each in (Mine(q), mine[1:], mine.t(), mine.half(), copy.deepcopy(mine))} == {Mine}
    assert_equal(F.linear(x, mine), F.linear(x, q))
    assert type(Mine.from_parts(q.qdata, q.scale, q.global_scale or format)) is Mine
