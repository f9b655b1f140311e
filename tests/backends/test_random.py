"""Random shapes, strides and bytes. Under the sanitized build, this is what looks for stray reads and writes."""

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import mxtensor as mx
from mxtensor._layouts import empty_parts
from mxtensor._tensor import from_parts, with_activations
from tests.backends.test_casts import round_trip
from tests.backends.test_products import as_activations, ends, grouped, grouped_oracle, run
from tests.support.numerics import (
    DTYPES,
    FORMATS,
    RULES,
    assert_equal,
    assert_product,
    exact,
    reference_quantize,
    varied,
)

formats, dtypes = st.sampled_from([*FORMATS, "mxfp4", "nvfp4"]), st.sampled_from(DTYPES)
lengths = st.integers(1, 70) | st.integers(200, 600)


def examples(backend):
    return settings(max_examples=300 if backend.slow else 6 if backend.interpreted else 30)


def strided(draw, values):
    """The same values, with their dimensions in any order in memory and gaps between them."""
    order = draw(st.permutations(range(values.dim())))
    steps = [draw(st.sampled_from([1, 1, 2])) for _ in order]
    room = values.new_empty([values.shape[dim] * step - step + 1 for dim, step in zip(order, steps, strict=True)])
    return (
        room[tuple(slice(None, None, step) for step in steps)]
        .movedim(tuple(range(len(order))), tuple(order))
        .copy_(values)
    )


def test_casts(backend):
    @examples(backend)
    @given(st.data(), formats, dtypes, st.sampled_from(RULES), lengths, st.lists(st.integers(1, 35), max_size=2))
    def check(data, format, dtype, rule, length, others):
        axis = data.draw(st.integers(0, len(others)))
        shape = [*others[:axis], length, *others[axis:]]
        x = strided(data.draw, varied(*shape, dtype=dtype)[: 4 if backend.interpreted else None])
        round_trip(backend, x, format, axis=axis, scale_rule=rule)

    check()


def test_arbitrary_bytes(backend):
    @examples(backend)
    @given(formats, lengths, st.integers(1, 40), st.integers(1, 12))
    def check(format, depth, columns, rows):
        format = mx.Format.named(format)
        data, scale = (part.random_() for part in empty_parts(format, (columns,), depth, torch.device("cpu")))
        q = from_parts(data, scale, 0.5, format, length=depth)
        assert_equal(run(backend, lambda q: q.dequantize(), q), exact(q).float())
        if not format.has_global_scale:  # Keep the sums inside float32's range.
            q = from_parts(data, torch.where(scale == 255, scale, scale % 32 + 110), None, format, length=depth)
        x = varied(rows, depth, dtype=torch.bfloat16)
        out, expected = run(backend, F.linear, x, q), exact(x) @ exact(q).T
        assert_equal(out.isfinite(), expected.isfinite())
        assert_product(out[expected.isfinite()], expected[expected.isfinite()])

    check()


def test_grouped_products(backend):
    @examples(backend)
    @given(st.data(), formats, st.none() | formats, dtypes, lengths, st.integers(8, 150), st.booleans())
    def check(data, format, activations, dtype, depth, columns, across):
        counts = data.draw(st.lists(st.integers(0, 10) | st.integers(0, 60), min_size=1, max_size=4))
        x = strided(data.draw, varied(sum(counts) + 1, depth, dtype=dtype))
        experts = reference_quantize(varied(len(counts), columns, depth), format, axis=1 if across else 2)
        seen = as_activations(x, activations) if activations and not across else x
        out = run(backend, grouped, x, with_activations(experts, activations), ends(counts))
        assert_product(out, grouped_oracle(seen, experts, counts))

    check()
