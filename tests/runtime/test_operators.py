"""The fused operators, in the core and in Python, against float64 arithmetic that is written out here."""

import math
import weakref
from contextlib import contextmanager

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mxtensor as mx
from mxtensor._backends.cpu import core
from mxtensor._backends.interface import Epilogue, Product
from mxtensor._backends.nonlinearity import Activation, Gating
from mxtensor._formats import FORMATS
from mxtensor._ops import layers, product
from mxtensor._ops.steps import NormStyle
from mxtensor._runtime.operands import weight_arguments
from mxtensor._tensor import with_activations
from tests.runtime.support import needs_core, our_python_calls
from tests.support.backend_cpu import using
from tests.support.numerics import DTYPES, assert_equal, exact, relative_error

pytestmark = needs_core
WAYS = [*getattr(core.find(), "instruction_sets", []), "reference"]
# A chain narrows several times, and each may use up a product's bound.
BOUNDS = {torch.float32: 2e-5, torch.bfloat16: 1.2e-2, torch.float16: 4e-3}
ACTIVATIONS = {
    Activation.NONE: lambda x: x,
    Activation.SILU: lambda x: x / (1 + (-x).exp()),
    Activation.GELU: lambda x: x * (1 + (x / 2**0.5).erf()) / 2,
    Activation.GELU_TANH: lambda x: x * (1 + ((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3)).tanh()) / 2,
    Activation.RELU: lambda x: x * (x > 0),
    Activation.RELU_SQUARED: lambda x: x * x * (x > 0),
    Activation.CLAMPED_SWIGLU: lambda x: x.clamp(max=1.5) / (1 + (-1.702 * x.clamp(max=1.5)).exp()),
}
seeds, dtypes, formats = st.integers(0, 2**16), st.sampled_from(DTYPES), st.sampled_from(list(FORMATS))


@contextmanager
def running_on(way):
    """On an instruction set, none of our Python may run."""
    with mx.use_backends(way) if way == "reference" else using(way), our_python_calls() as calls:
        yield
    assert bool(calls) == (way == "reference")


class Layer:
    def __init__(self, *shape, format="mxfp4", bias=None):
        self.weight = mx.quantize(torch.randn(shape) / shape[-1] ** 0.5, format)
        self.bias = None if bias is None else torch.randn(shape[:-1]).to(bias)
        self.arguments = weight_arguments(self.weight, self.bias, len(shape) - 1)

    def __call__(self, x, expert=...):
        return x.double() @ exact(self.weight)[expert].T + (0 if self.bias is None else self.bias[expert].double())


def normed(x, weight, style):
    scaled = x.double() / (x.double().square().mean(-1, keepdim=True) + 0.01).sqrt()
    return scaled * (weight.double() + (style == NormStyle.ONE_PLUS))


def mlp_of(stack, depth, width, gating, activation, format, bias):
    """The operator's arguments after its inputs, and the same MLP as a function."""
    joined = gating in (Gating.HALVES, Gating.INTERLEAVED)
    gate, up = (Layer(*stack, width * (1 + joined), depth, format=format, bias=bias) for _ in range(2))
    down = Layer(*stack, 40, width, format=format, bias=bias)

    def function(x, expert=...):
        values = up(x, expert)
        if gating == Gating.NONE:
            return down(ACTIVATIONS[activation](values), expert)
        gates, values = {
            Gating.SEPARATE: (gate(x, expert), values),
            Gating.HALVES: (values[..., :width], values[..., width:]),
            Gating.INTERLEAVED: (values[..., ::2], values[..., 1::2]),
        }[gating]
        values = values.clamp(-1.5, 1.5) + 1 if activation == Activation.CLAMPED_SWIGLU else values
        return down(ACTIVATIONS[activation](gates) * values, expert)

    first = gate.arguments if gating == Gating.SEPARATE else layers.NO_WEIGHT
    return (*first, *up.arguments, *down.arguments, int(gating), int(activation), 1.702, 1.5), function


@pytest.mark.parametrize("way", WAYS)
@settings(max_examples=20)
@given(seeds, dtypes, st.sampled_from(NormStyle), st.integers(1, 70), st.integers(8, 600))
def test_rms_norm(way, seed, dtype, style, rows, length):
    torch.manual_seed(seed)
    x = torch.randn(rows, 1, length + 3).to(dtype)[..., :length]
    weight = torch.randn(length).to(dtype)
    with running_on(way):
        out = layers.rms_norm(x, weight, 0.01, int(style))
    assert out.dtype == dtype and relative_error(out, normed(x, weight, style)) < BOUNDS[dtype] / 2


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("activation", Activation)
@settings(max_examples=6)
@given(
    seeds, dtypes, formats, st.sampled_from(Gating), st.booleans(), st.sampled_from([1, 3, 20]), st.integers(20, 150)
)
def test_mlp(way, activation, seed, dtype, format, gating, has_bias, rows, width):
    torch.manual_seed(seed)
    arguments, function = mlp_of((), 70, width, gating, activation, format, dtype if has_bias else None)
    x = torch.randn(2, rows, 70).to(dtype)
    with running_on(way):
        out = layers.mlp(x, *arguments)
    assert out.dtype == dtype and relative_error(out, function(x)) < BOUNDS[dtype]


@pytest.mark.parametrize("way", WAYS[:-1])
@pytest.mark.parametrize("rows", [1, 5, 30])
@pytest.mark.parametrize("formats", [["mxfp4"] * 3, ["nvfp4", "nvfp4", "mxint8"]], ids=str)
def test_projections_that_share_their_rows_match_separate_products(way, formats, rows):
    x = torch.randn(1, rows, 160)
    x[:, ::2, 5] *= 1e-4
    # The first picks that small channel, so it alone must multiply those rows again as floats.
    dense = [torch.randn(64, 160) * (torch.arange(160) == 5), torch.randn(96, 160), torch.randn(32, 160)]
    x, weights = x.bfloat16(), [mx.quantize(w, format) for w, format in zip(dense, formats, strict=True)]
    arguments = [argument for weight in weights for argument in weight_arguments(weight, None, 1)]
    with using(way):
        results = layers.attention_inputs(x, *arguments, None, None, 0.0, 0, None, None, 32)
        for result, weight in zip(results, weights, strict=True):
            assert_equal(result.transpose(1, 2).flatten(2), torch.nn.functional.linear(x, weight))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("activation", Activation)
def test_activations_over_their_whole_range(way, activation):
    values = torch.cat([torch.linspace(-12, 12, 2001), torch.tensor([-1e9, -90, 90, 1e9, 1e-30, math.nan])])
    identity = weight_arguments(mx.quantize(torch.ones(1, 1), "mxfp8"), None, 1)
    with running_on(way):
        out = layers.mlp(values[:, None], *layers.NO_WEIGHT, *identity, *identity, 0, int(activation), 1.702, 1.5)
    expected = ACTIVATIONS[activation](values.double())
    torch.testing.assert_close(out[:, 0].double(), expected, rtol=2e-6, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("way", WAYS)
@settings(max_examples=15)
@given(seeds, dtypes, formats, st.sampled_from(Gating), st.booleans(), st.integers(1, 30), st.integers(1, 3))
def test_experts(way, seed, dtype, format, gating, has_bias, tokens, choices):
    torch.manual_seed(seed)
    arguments, function = mlp_of((5,), 70, 36, gating, Activation.SILU, format, dtype if has_bias else None)
    x, shares = torch.randn(tokens, 70).to(dtype), torch.rand(tokens, choices).to(dtype if seed % 2 else torch.float32)
    chosen = torch.randint(6, (choices, tokens)).T  # Expert 5 is on another rank.
    chosen[0, 0] = 1
    expected = sum(function(x, e) * (shares.double() * (chosen == e)).sum(1, keepdim=True) for e in range(5))
    with running_on(way):
        out = layers.experts(x, chosen, shares, *arguments)
    assert out.dtype == dtype and relative_error(out, expected) < BOUNDS[dtype]


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("format", ["nvfp4", "fp8"])
def test_quantized_activations_take_each_experts_own_scale(format, static):
    scale = torch.tensor([1e-3, 4e-5, 0.02]).view(3, 1, 1) if static else None
    up, down = (with_activations(mx.quantize(torch.randn(3, 64, 64), format), format, scale) for _ in range(2))
    x, chosen = torch.randn(6, 64), torch.tensor([[2], [0], [1], [1], [0], [2]])
    rows = [(x[t : t + 1] @ up[int(e)].t()).relu() @ down[int(e)].t() for t, e in enumerate(chosen)]
    weights = (*layers.NO_WEIGHT, *weight_arguments(up, None, 2), *weight_arguments(down, None, 2))
    for way in (WAYS[0], "reference"):
        with running_on(way):
            out = layers.experts(x, chosen, torch.ones(6, 1), *weights, 0, int(Activation.RELU), 0.0, 0.0)
        assert relative_error(out, torch.cat(rows)) < 1e-3
    unquantized = [(x[t].double() @ exact(up[int(e)]).T).relu() @ exact(down[int(e)]).T for t, e in enumerate(chosen)]
    assert relative_error(out, torch.stack(unquantized)) > 0.01


@pytest.mark.parametrize("way", WAYS)
@settings(max_examples=15)
@given(seeds, dtypes, formats, st.sampled_from([0, 6, 20]), st.sampled_from([None, "head", "all"]), st.integers(1, 9))
def test_attention_inputs(way, seed, dtype, format, width, norm, tokens):
    torch.manual_seed(seed)
    projections = [Layer(heads * 20, 70, format=format, bias=dtype) for heads in (6, 2, 2)]
    norms = [norm and torch.randn(20 * (heads if norm == "all" else 1)).to(dtype) for heads in (6, 2)]
    x = torch.randn(2, tokens, 70).to(dtype)
    angles = torch.randn(1 + seed % 2, tokens, width // 2).repeat(1, 1, 2)
    tables = (angles.cos().to(dtype), angles.sin().to(dtype)) if width else (None, None)
    weights = [argument for layer in projections for argument in layer.arguments]
    with running_on(way):
        found = layers.attention_inputs(x, *weights, *norms, 0.01, int(NormStyle.ONE_PLUS), *tables, 20)
    for i, (out, layer) in enumerate(zip(found, projections, strict=True)):
        expected = layer(x)
        if norm and i < 2:
            expected = normed(expected.view(2, tokens, -1, len(norms[i])), norms[i], NormStyle.ONE_PLUS)
        expected = expected.reshape(2, tokens, -1, 20).transpose(1, 2).clone()
        if i < 2 and width:
            pairs = torch.complex(*expected[..., :width].chunk(2, -1)) * (1j * angles[:, None, :, : width // 2]).exp()
            expected[..., :width] = torch.cat([pairs.real, pairs.imag], -1)
        assert out.shape == expected.shape and relative_error(out, expected) < BOUNDS[dtype]


@pytest.mark.parametrize("way", WAYS)
@settings(max_examples=30)
@given(
    seeds,
    dtypes,
    st.sampled_from(["none", "flags", "added"]),
    st.sampled_from([1, 2, 7, 70]),
    st.sampled_from([0, 1, 63, 200]),
    st.sampled_from([(1, 1), (6, 2), (3, 3)]),
    st.sampled_from([(16, 16), (20, 44), (64, 64)]),
)
def test_attention_output(way, seed, dtype, masking, tokens, past, heads, sizes):
    torch.manual_seed(seed)
    length = past + tokens
    query = torch.randn(2, heads[0], tokens, sizes[0]).to(dtype)
    keys, values = (torch.randn(length, 2, heads[1], size).to(dtype).permute(1, 2, 0, 3) for size in sizes)
    visible = torch.ones(tokens, length).tril(length if tokens == 1 else 0).bool()
    if masking != "none":
        visible = torch.rand(2, 1, tokens, length) < 0.6
        visible[0, :, :, : length // 2] = False  # Whole blocks of padding, and perhaps rows that see nothing.
        visible[1, :, :, -1] = True
    added = torch.where(visible, torch.randn(visible.shape) * (masking == "added"), -math.inf).to(dtype)
    mask = {"none": None, "flags": visible, "added": added}[masking]
    layer = Layer(40, heads[0] * sizes[1])
    with running_on(way):
        out = layers.attention_output(query, keys, values, mask, 0.3, *layer.arguments)
    keys, values = (each.double().repeat_interleave(heads[0] // heads[1], 1) for each in (keys, values))
    weights = (0.3 * query.double() @ keys.mT + added).softmax(-1).nan_to_num()
    assert relative_error(out, layer((weights @ values).transpose(1, 2).flatten(2))) < BOUNDS[dtype]


@pytest.mark.parametrize("way", WAYS[:-1])
@settings(max_examples=25)
@given(seeds, dtypes, st.sampled_from([1, 3, 30]), st.data())
def test_projections_together_equal_those_apart(way, seed, dtype, tokens, data):
    torch.manual_seed(seed)
    recipes = st.sampled_from([("mxfp4", None), ("nvfp4", None), ("nvfp4", "nvfp4"), ("mxint8", None), ("fp8", "fp8")])
    weights = []
    for rows, (format, activations) in zip(
        (96, 8, 40), data.draw(st.lists(recipes, min_size=3, max_size=3)), strict=True
    ):
        weights.append(with_activations(mx.quantize(torch.randn(rows, 200), format), activations))
    x = torch.randn(1, tokens, 200).to(dtype)
    arguments = [argument for weight in weights for argument in weight_arguments(weight, None, 1)]
    with using(way):
        together = layers.attention_inputs(x, *arguments, None, None, 0.0, 0, None, None, 8)
        for out, weight in zip(together, weights, strict=True):
            assert_equal(out.transpose(1, 2).flatten(2), torch.nn.functional.linear(x, weight))


@pytest.mark.parametrize("way", WAYS[:-1])
def test_a_nan_key_spoils_only_the_tokens_that_see_it(way):
    query, keys, values = torch.randn(3, 1, 2, 80, 16)
    keys[0, 0, 70, 3] = math.nan
    with using(way):
        out = layers.attention_output(query, keys, values, None, 0.3, *Layer(8, 32).arguments)
    assert out[0, :70].isfinite().all() and out[0, 70:].isnan().all()


@settings(max_examples=40)
@given(seeds, dtypes, formats, st.sampled_from(["linear", "across", "packed", "grouped"]), st.booleans())
def test_the_frozen_product_is_the_product(seed, dtype, format, kind, rounds_activations):
    torch.manual_seed(seed)
    grouped, across = kind == "grouped", kind == "across"
    weight = mx.quantize(torch.randn(*[3] * grouped, 37, 150), format)._packed
    x = torch.randn(5, 37 if across else 150).to(dtype)
    a = mx.quantize(x, format)._packed if kind == "packed" else x
    epilogue = Epilogue(dtype, None if grouped else torch.randn(150 if across else 37), 0.5, 2.0)
    offsets = torch.tensor([1, 1, 4], dtype=torch.int32) if grouped else None
    a_format = FORMATS[format] if rounds_activations and not across else None
    arguments = product.arguments_of(Product(a, weight, epilogue, offsets, across, a_format))
    with running_on(WAYS[0]):
        out = product.frozen_product(*arguments)
    assert_equal(out, product.product(*arguments))


def test_unusual_operands_go_through_python():
    arguments, function = mlp_of((), 70, 36, Gating.SEPARATE, Activation.SILU, "nvfp4", None)
    for x in (torch.randn(3, 4, 70).transpose(0, 1), torch.randn(2, 70).double()):
        assert relative_error(layers.mlp(x, *arguments), function(x)) < 2e-5
    assert layers.mlp(torch.randn(0, 70), *arguments).shape == (0, 40)


def test_errors_keep_their_words():
    arguments, _ = mlp_of((), 70, 36, Gating.SEPARATE, Activation.SILU, "nvfp4", None)
    with pytest.raises(RuntimeError, match="nvfp4 data for 200 values a row"):
        layers.mlp(torch.randn(2, 200), *arguments)
    with pytest.raises(RuntimeError, match="not a valid Activation"):
        layers.mlp(torch.randn(2, 70), *arguments[:-3], 99, 0.0, 0.0)
    with (
        mx.use_backends("-cpu", "-reference", "-triton"),
        pytest.raises(RuntimeError, match="excluded by use_backends"),
    ):
        layers.mlp(torch.randn(2, 70), *arguments)
    arguments[0].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="has been freed"):
        layers.mlp(torch.randn(2, 70), *arguments)


@pytest.mark.parametrize("position", [0, 1, 2, 4, 6, 7, 8, 10, 12, 13, 14, 16])
def test_a_part_of_the_wrong_size_is_never_read(position):
    arguments, _ = mlp_of((4,), 70, 36, Gating.SEPARATE, Activation.SILU, "nvfp4", torch.float32)
    for cut in (lambda part: part[:-1], lambda part: part[:, :-2]):
        wrong = (*arguments[:position], cut(arguments[position]), *arguments[position + 1 :])
        with pytest.raises(RuntimeError):
            layers.experts(torch.randn(2, 70), torch.tensor([[3], [0]]), torch.ones(2, 1), *wrong)


def test_a_call_keeps_no_tensor_alive():
    layer = Layer(8, 32, bias=torch.float32)
    query, mask = torch.randn(1, 2, 3, 16), torch.ones(1, 1, 3, 3, dtype=torch.bool)
    for way in (WAYS[0], "reference"):
        with running_on(way):
            out = layers.attention_output(query, query, query, mask, 1.0, *layer.arguments)
    references = [weakref.ref(each.untyped_storage()) for each in (query, mask, layer.bias, out)]
    del query, mask, layer, out
    assert [reference() for reference in references] == [None] * 4


def test_the_operators_describe_their_results_to_compilers():
    x, layer = torch.randn(2, 3, 70), Layer(32, 70)
    query, experts = torch.randn(2, 2, 3, 35), mlp_of((4,), 70, 36, Gating.HALVES, Activation.SILU, "nvfp4", None)[0]
    calls = {
        layers.rms_norm: (x, x[0, 0], 0.1, 0),
        layers.attention_inputs: (x, *layer.arguments * 3, None, None, 0.0, 0, x[..., :16], x[..., :16], 16),
        layers.attention_output: (query, query, query, None, 1.0, *layer.arguments),
        layers.mlp: (x, *mlp_of((), 70, 36, Gating.SEPARATE, Activation.SILU, "nvfp4", None)[0]),
        layers.experts: (x[0], torch.tensor([[0], [3], [1]]), torch.ones(3, 1), *experts),
    }
    for operator, arguments in calls.items():
        for backend in ("cpu", "reference"):
            with mx.use_backends(backend):
                torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))
