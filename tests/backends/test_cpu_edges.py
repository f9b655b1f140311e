"""The edges of the CPU core's loops: streams, chunks, tiles and panels, and the scales that its fast decoders skip."""

import ctypes
import mmap

import pytest
import torch
import torch.nn.functional as F

from mxtensor._tensor import from_parts, with_activations
from tests.support.backends import each_backend
from tests.support.numerics import (
    FORMATS,
    FP8_FORMATS,
    as_activations,
    assert_equal,
    assert_product,
    exact,
    reference_quantize,
    varied,
)

backend = each_backend(lambda backend: backend.allowed == ("cpu",))

PAIRS = [(None, format) for format in FORMATS + FP8_FORMATS] + [("mxfp4", "mxfp4"), ("nvfp4", "nvfp4")]
SHAPES = [(1, 17, 32), (2, 18, 96), (3, 19, 128), (4, 21, 143), (5, 35, 176), (8, 67, 224), (9, 65, 288), (13, 33, 600)]


def at_the_end_of_memory(tensor):
    """A copy of a tensor that an unreadable page follows."""
    if not tensor.numel():
        return tensor
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, size + mmap.PAGESIZE)
    copy = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=size - tensor.nbytes)
    end = ctypes.c_void_p(copy.data_ptr() + tensor.nbytes)
    assert ctypes.CDLL(None).mprotect(end, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return copy.view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize("activations, format", PAIRS)
def test_ragged_edges_are_right_and_nothing_after_them_is_read(backend, activations, format):
    for rows, columns, depth in SHAPES:
        x = varied(rows, depth, dtype=torch.bfloat16)
        q = reference_quantize(varied(columns, depth), format)
        expected = exact(as_activations(x, activations) if activations else x) @ exact(q).T
        q = q._replace(q._parts._replace(data=at_the_end_of_memory(q._data), scale=at_the_end_of_memory(q._scale)))
        x = at_the_end_of_memory(x)
        with backend.active():
            assert_product(F.linear(x, with_activations(q, activations)), expected)


def one_scale_a_column(format, codes):
    """Positive elements, so that no result cancels. Each column has one block that is not zero, in changing places."""
    q = reference_quantize(torch.rand(len(codes), 160) + 1, format)
    scale = q._scale.clone().view(torch.uint8)
    columns = torch.arange(len(codes))
    places = columns % scale.shape[1]
    scale[columns, places] = torch.tensor(codes, dtype=torch.uint8)
    blocks = q._data.view(len(codes), scale.shape[1], -1)
    data = torch.zeros_like(blocks)
    data[columns, places] = blocks[columns, places]
    return from_parts(data.flatten(1), scale, torch.tensor(1.0) if format == "nvfp4" else None, q.format)


def assert_each_result(out, expected):
    assert_equal(out.isnan(), expected.isnan())
    torch.testing.assert_close(out.double(), expected, rtol=4.5e-3, atol=0, equal_nan=True)


@pytest.mark.parametrize("rows", [1, 12])
@pytest.mark.parametrize("quantizes", [False, True])
@pytest.mark.parametrize(
    "format, codes, size",
    [
        ("nvfp4", range(0x7F), 1),
        ("nvfp4", range(0x60, 0x80), 1),
        ("nvfp4", range(0x80, 0xFF), 1),
        ("nvfp4", range(0xE0, 0x100), 1),
        ("mxfp4", range(100, 150), 1),
        ("mxfp4", range(20), 2.0**76),
        ("mxfp4", range(233, 253), 2.0**-79),  # Above them a weight overflows.
        ("mxfp4", [*range(110, 130), 255], 1),
    ],
    ids=str,
)
def test_every_kind_of_scale_code(backend, format, codes, size, quantizes, rows):
    x = ((torch.rand(rows, 160) + 1) * size).bfloat16()
    q = one_scale_a_column(format, list(codes))
    expected = exact(as_activations(x, format) if quantizes else x) @ exact(q).T
    with backend.active():
        assert_each_result(F.linear(x, with_activations(q, format if quantizes else None)), expected)


def test_the_smallest_scale_counts_where_alpha_lifts_the_results(backend):
    x = (torch.rand(1, 160) + 1).bfloat16()
    q = one_scale_a_column("mxfp4", [0, 1] * 10)
    with backend.active():
        out = torch.addmm(torch.zeros(20, dtype=torch.bfloat16), x, q.t(), alpha=2.0**110)
    assert_each_result(out, 2.0**110 * exact(x) @ exact(q).T)
