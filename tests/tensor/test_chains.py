"""Random chains of operations give what they give on the dense twin, in every format and layout."""

import contextlib
import copy
import math
import pickle
from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mxtensor as mx
from mxtensor._layouts import CANONICAL, SWIZZLED
from tests.support.numerics import FORMATS, FP8_FORMATS, assert_equal, assert_product, is_packed, varied

SIZES = st.sampled_from([1, 2, 3, 5, 32, 40, 64, 96, 256, 300])
BOUNDS = st.sampled_from([None, None, 0, 1, 2, 16, 32, 33, 64, 128, -1, -32, 200])


def dims(draw, x):
    return draw(st.integers(-x.dim(), x.dim() - 1))


def along(dim, x, index):
    return (*[slice(None)] * (dim % x.dim()), index)


def positions(draw, size, shape):
    values = draw(st.lists(st.integers(-size, size - 1), min_size=math.prod(shape), max_size=math.prod(shape)))
    return torch.tensor(values, dtype=torch.int64).view(shape)


def draw_reshape(draw, x):
    remaining, shape = x.numel(), []
    for _ in range(draw(st.integers(0, 3))):
        shape.append(draw(st.sampled_from([d for d in (1, 2, 3, 5, 32, 64, *x.shape) if remaining % d == 0])))
        remaining //= shape[-1]
    shape.insert(draw(st.integers(0, len(shape))), -1)
    return lambda t: t.reshape(shape)


def draw_index(draw, x):
    shape = draw(st.sampled_from([(2,), (1, 3), ()]))
    choices = [draw(st.sampled_from(["all", "all", "tensor"])) for _ in x.shape]
    index = tuple(
        slice(None) if c == "all" else positions(draw, n, shape) for c, n in zip(choices, x.shape, strict=True)
    )
    return lambda t: t[index]


def draw_operation(draw, x):
    d, e = dims(draw, x), dims(draw, x)
    size = x.shape[d]
    cut = slice(draw(BOUNDS), draw(BOUNDS), draw(st.sampled_from([1, 1, 1, 2, 3])))
    one, several = draw(st.integers(-size, size - 1)), positions(draw, size, (3,)) % size
    order, mask = draw(st.permutations(range(x.dim()))), torch.arange(size) % 3 != 1
    pieces, length = draw(st.integers(1, 3)), draw(st.sampled_from([1, 2, 16, 32]))
    operations = {
        "slice": lambda t: t[along(d, t, cut)],
        "select": lambda t: t.select(d, one),
        "index_select": lambda t: t.index_select(d, several),
        "mask": lambda t: t[along(d, t, mask)],
        "transpose": lambda t: t.transpose(d, e),
        "permute": lambda t: t.permute(order),
        "unsqueeze": lambda t: t.unsqueeze(d),
        "squeeze": lambda t: t.squeeze(),
        "squeeze one": lambda t: t.squeeze(d),
        "expand": lambda t: t.expand(2, *[3 if n == 1 else -1 for n in t.shape]),
        "flatten": lambda t: t.flatten(*sorted([d % t.dim(), e % t.dim()])),
        "contiguous": lambda t: t.contiguous(),
        "clone": lambda t: t.clone(),
        "cat": lambda t: torch.cat([t, t.flip(e)], d),
        "stack": lambda t: torch.stack([t, t], d),
        "chunk": lambda t: t.chunk(pieces, d)[-1],
        "split": lambda t: t.split(length, d)[-1],
        "unbind": lambda t: t.unbind(d)[one],
        "repeat": lambda t: t.repeat([2 if i == d % t.dim() else 1 for i in range(t.dim())]),
        "deepcopy": lambda t: copy.deepcopy(t).contiguous(),
        "pickle": lambda t: pickle.loads(pickle.dumps(t)).contiguous(),
        "empty_like and copy_": lambda t: torch.empty_like(t).copy_(t),
        "reshape": draw_reshape(draw, x),
        "index": draw_index(draw, x),
    }
    return operations[draw(st.sampled_from(list(operations)))]


@pytest.mark.parametrize(
    "format, layout", [*product(FORMATS, [CANONICAL, SWIZZLED]), *product(FP8_FORMATS, [CANONICAL])]
)
@settings(max_examples=25)
@given(data=st.data())
def test_chains_match_the_dense_twin(format, layout, data):
    draw = data.draw
    torch.manual_seed(0)
    shape = draw(st.lists(SIZES, min_size=1 + (layout == SWIZZLED), max_size=3).filter(lambda s: math.prod(s) < 20000))
    per_row = {"global_scale": "row"} if format == "nvfp4" and draw(st.booleans()) else {}
    q = mx.quantize(varied(*shape), format, axis=draw(st.integers(0, len(shape) - 1)), **per_row)._arranged(layout)
    dense = q.dequantize()
    with torch.inference_mode() if draw(st.booleans()) else contextlib.nullcontext():
        for _ in range(draw(st.integers(1, 5))):
            operation = draw_operation(draw, dense)
            q, dense = operation(q), operation(dense)
            assert (q.shape, q.dtype) == (dense.shape, dense.dtype)
            assert_equal(q.dequantize() if is_packed(q) else q, dense)
            if not is_packed(q) or not 0 < dense.numel() < 50000:
                return
        right, left = torch.randn(dense.shape[-1], 4), torch.randn(4, dense.shape[max(dense.dim() - 2, 0)])
        assert_product(q @ right, dense.double() @ right.double())
        assert_product(left @ q, left.double() @ dense.double())
