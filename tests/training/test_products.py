"""`linear` and `grouped_mm`, against float64 products of operands from `mxtensor.quantize`."""

from functools import partial
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import mxtensor as mx
from mxtensor._backends.training import HADAMARD_SIGNS
from mxtensor.training import Recipe, grouped_mm, linear
from mxtensor.training._recipe import PRODUCTS
from tests.support.numerics import DTYPES, assert_equal, assert_product, exact, relative_error, varied
from tests.support.spies import OperatorCalls
from tests.training.support import assert_steps_agree, ends_of, expected_step, leaf, rounded, step

KEPT = [(), *((product,) for product in PRODUCTS), PRODUCTS]
RECIPES = ["mxfp8", "nvfp4", Recipe("nvfp4", quantization_aware=True, activations="nvfp4")]


def expected_groups(a, b, offsets, grad, **options):
    """Group by group, for any pair of operands that takes offsets."""
    results = [torch.zeros(each.shape, dtype=torch.float64) for each in (grad, a, b)]
    for group, (begin, end) in enumerate(pairwise([0, *offsets.tolist()])):
        rows, columns = slice(begin, end), (slice(None), slice(begin, end))
        places = {(2, 3): (rows, rows, group), (3, 2): (columns, group, columns), (2, 2): (group, columns, rows)}
        at_out, at_a, at_b = places[a.dim(), b.dim()]
        if (a.dim(), b.dim()) == (3, 2):  # The stack is the weight.
            out, grad_b, grad_a = (each.T for each in expected_step(b[at_b].T, a[at_a].T, grad[at_out].T, **options))
        else:
            out, grad_a, grad_b = expected_step(a[at_a], b[at_b], grad[at_out], **options)
        results[0][at_out], results[1][at_a], results[2][at_b] = out, grad_a, grad_b
    return results


def grouped_operands(kind, tokens, groups, dtype=torch.float32):
    shapes = {
        "2x3": ((tokens, 40), (groups, 40, 24), (tokens, 24)),
        "3x2": ((groups, 24, 40), (40, tokens), (24, tokens)),
        "2x2": ((40, tokens), (tokens, 24), (groups, 40, 24)),
    }
    return [leaf(*shape, dtype=dtype) for shape in shapes[kind]]


@pytest.mark.parametrize("dtype", DTYPES)
def test_linear_with_bias_and_50_tokens(backend, dtype):
    x, weight, bias, grad = (leaf(*shape, dtype=dtype) for shape in ((2, 25, 70), (40, 70), (40,), (2, 25, 40)))
    with backend.active():
        actual = step(linear, [each.to(backend.device) for each in (x, weight, bias)], grad.to(backend.device))
    out, grad_x, grad_weight = expected_step(x.view(50, 70), weight.T, grad.view(50, 40))
    expected = [(out + exact(bias)).view(2, 25, 40), grad_x.view_as(x), grad_weight.T, exact(grad).sum((0, 1))]
    assert_steps_agree(actual, expected)
    assert {each.dtype for each in actual} == {dtype}


@pytest.mark.parametrize("kind", ["2x3", "3x2", "2x2"])
def test_groups_of_162_0_and_83(backend, kind):
    offsets = ends_of([162, 0, 83])
    a, b, grad = grouped_operands(kind, 245, 3)
    function = partial(grouped_mm, offs=offsets.to(backend.device))
    with backend.active():
        actual = step(function, [a.to(backend.device), b.to(backend.device)], grad.to(backend.device))
    assert_steps_agree(actual, expected_groups(a, b, offsets, grad))
    (stack,) = (each for each in actual if each.dim() == 3)
    assert not stack[1].any()


@pytest.mark.parametrize("kept", KEPT)
@pytest.mark.parametrize("kind", ["linear", "2x3", "3x2", "2x2"])
def test_each_product_can_stay_in_high_precision(kind, kept):
    recipe, offsets = Recipe(high_precision=kept), ends_of([17, 0, 33])
    if kind == "linear":
        a, b, grad = leaf(50, 40), leaf(40, 24), varied(50, 24)
        actual = step(lambda x, weight: linear(x, weight.T, None, recipe), [a, b], grad)
        expected = expected_step(a, b, grad, kept)
    else:
        a, b, grad = grouped_operands(kind, 55, 3)
        actual = step(partial(grouped_mm, offs=offsets, recipe=recipe), [a, b], grad)
        expected = expected_groups(a, b, offsets, grad, kept=kept)
    assert_steps_agree(actual, expected)


@pytest.mark.parametrize(
    "options",
    [{"gradient_format": "mxfp8_e5m2"}, {"scale_rule": "floor"}, {"format": "mxfp4", "gradient_format": "mxfp8"}],
)
def test_formats_and_rules_reach_every_operand(options):
    recipe = Recipe(**{"scale_rule": "ceil"} | options, square_blocks=False, hadamard=False, stochastic_rounding=False)
    a, b, grad = grouped_operands("2x3", 50, 2)
    actual = step(partial(grouped_mm, offs=ends_of([15, 35]), recipe=recipe), [a, b], grad)
    assert_steps_agree(actual, expected_groups(a, b, ends_of([15, 35]), grad, **{"scale_rule": "ceil"} | options))


def test_two_stacks_need_no_offsets():
    a, b, grad = leaf(3, 20, 40), leaf(3, 40, 24), varied(3, 20, 24)
    expected = [torch.stack(each) for each in zip(*map(expected_step, a, b, grad), strict=True)]
    assert_steps_agree(step(grouped_mm, [a, b], grad), expected)


@settings(max_examples=30)
@given(
    sizes=st.lists(st.integers(0, 70), max_size=5),
    spare=st.integers(0, 20),
    kind=st.sampled_from(["2x3", "3x2", "2x2"]),
)
def test_any_groups(sizes, spare, kind):
    a, b, grad = grouped_operands(kind, sum(sizes) + spare, len(sizes))
    actual = step(partial(grouped_mm, offs=ends_of(sizes)), [a, b], grad)
    assert_steps_agree(actual, expected_groups(a, b, ends_of(sizes), grad))


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
@pytest.mark.parametrize("shape", [(0, 8, 5), (3, 0, 5), (3, 8, 0)])
def test_empty_dimensions(recipe, shape):
    tokens, inputs, outputs = shape
    operands = [leaf(tokens, inputs), leaf(outputs, inputs), leaf(outputs)]
    for actual, expected in zip(step(partial(linear, recipe=recipe), operands), step(F.linear, operands), strict=True):
        assert_equal(actual, expected)


@pytest.mark.parametrize("recipe", [*RECIPES, Recipe(high_precision=PRODUCTS)], ids=str)
@pytest.mark.parametrize("filler", [torch.nan, 1e30])
def test_rows_past_the_last_offset_reach_nothing(recipe, filler):
    a, b, grad = grouped_operands("2x3", 60, 2)
    results = []
    for value in (0.0, filler):
        a.data[45:] = grad.data[45:] = value
        torch.manual_seed(1)
        results.append(step(partial(grouped_mm, offs=ends_of([20, 25]), recipe=recipe), [a, b], grad))
    for clean, filled in zip(*results, strict=True):
        assert_equal(filled, clean)
    assert not results[1][0][45:].any() and not results[1][1][45:].any()


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_a_loud_expert_changes_nothing_for_its_neighbour(recipe):
    a, b, grad = grouped_operands("2x3", 50, 2)
    results = []
    for factor in (1.0, 1e6):
        a.data[:21] *= factor
        grad.data[:21] *= factor
        torch.manual_seed(1)
        out, grad_a, grad_b = step(partial(grouped_mm, offs=ends_of([21, 29]), recipe=recipe), [a, b], grad)
        results.append(torch.cat((out[21:].flatten(), grad_a[21:].flatten(), grad_b[1].flatten())))
    assert_equal(*results)


@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4", Recipe("mxfp8", quantization_aware=True)], ids=str)
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_non_finite_gradient_stays_non_finite(backend, recipe, value):
    a, b, grad = (each.to(backend.device) for each in grouped_operands("2x3", 30, 2))
    grad.data[25, 3] = value
    with backend.active():
        _, grad_a, grad_b = step(partial(grouped_mm, offs=ends_of([20, 10]).to(a.device), recipe=recipe), [a, b], grad)
        _, _, grad_dense = step(partial(linear, recipe=recipe), [a, b[0].T], grad)
    assert not grad_a[25].isfinite().any() and not grad_b[1, :, 3].isfinite().any()
    assert not grad_dense[3].isfinite().any()
    assert grad_a[:25].isfinite().all() and grad_b[0].isfinite().all()


def test_a_loss_scaler_skips_an_overflowed_step():
    layer = torch.nn.Linear(32, 8)
    mx.training.convert(layer)
    before, optimizer = layer.weight.detach().clone(), torch.optim.SGD([layer.weight], 0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**17)
    for overflows in (True, True, False):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            scaler.scale(layer(torch.randn(4, 32)).float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(layer.weight, before) == overflows


@pytest.mark.parametrize("grouped", [False, True])
def test_nvfp4_gradients_average_to_those_of_the_forward_operands(grouped):
    x, weight, grad = leaf(45, 32), leaf(24, 32), varied(45, 24)

    def function(x, weight, recipe="nvfp4"):
        return grouped_mm(x, weight.T[None], ends_of([45]), recipe) if grouped else linear(x, weight, None, recipe)

    steps = [step(function, [x, weight], grad) for _ in range(64)]
    out, grad_x, grad_weight = (torch.stack(each).mean(0) for each in zip(*steps, strict=True))
    seen = linear(torch.eye(32), weight, None, "nvfp4")
    assert_product(out, rounded(x, 1, "nvfp4", global_scale="row") @ exact(seen))
    # Backward meets the very weights that forward did, so only the noise of rounding is left, and it averages out.
    single = relative_error(steps[0][1], grad @ seen.T)
    assert single > 0.05 and relative_error(grad_x, grad @ seen.T) < single / 6
    assert 0.03 < relative_error(grad_weight, grad.T @ x) < 0.12  # The rounding of x stays.


@pytest.mark.parametrize("grouped", [False, True])
def test_the_weight_gradient_multiplies_transformed_tokens(grouped):
    recipe, weight = Recipe("mxfp4", stochastic_rounding=False), leaf(24, 40)
    x, grad = (torch.randint(-999, 999, (41, width)).float() for width in (40, 24))  # Their sums are exact.
    matrix = torch.tensor([[(-1.0) ** (i & j).bit_count() / 4 for j in range(16)] for i in range(16)])
    matrix = torch.block_diag(*[matrix * torch.tensor([(-1) ** (HADAMARD_SIGNS >> i & 1) for i in range(16)])] * 3)

    def function(weight):
        return grouped_mm(x, weight.T[None], ends_of([41]), recipe) if grouped else linear(x, weight, None, recipe)

    mixed_grad, mixed_x = (rounded(matrix[:, :41] @ each, 0, "mxfp4") for each in (grad, x))
    assert_product(step(function, [weight], grad)[1], mixed_grad.T @ mixed_x)


def test_stochastic_rounding_follows_torchs_generator():
    operands, grad, results = [leaf(20, 32), leaf(16, 32)], varied(20, 16), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(step(partial(linear, recipe="nvfp4"), operands, grad))
    assert all(map(torch.equal, results[0], results[1]))
    assert list(map(torch.equal, results[0], results[2])) == [True, False, False]


@pytest.mark.parametrize("grouped", [False, True])
def test_quantization_aware_gradients_pass_straight_through(grouped):
    recipe = Recipe("mxfp6_e2m3", quantization_aware=True, scale_rule="even", activations="mxfp8")
    x, weight, grad = leaf(50, 40), leaf(24, 40), varied(50, 24)

    def function(x, weight):
        return grouped_mm(x, weight.T[None], ends_of([50]), recipe) if grouped else linear(x, weight, None, recipe)

    seen_x, seen_weight = rounded(x, 1), rounded(weight, 1, "mxfp6_e2m3")
    expected = [seen_x @ seen_weight.T, exact(grad) @ seen_weight, exact(grad).T @ seen_x]
    assert_steps_agree(step(function, [x, weight], grad), expected)


def saved_tensors(function):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda each: each):
        function()
    return saved


@pytest.mark.parametrize(("recipe", "share"), [("mxfp8", 0.55), ("nvfp4", 0.31)])
def test_only_packed_operands_are_saved(recipe, share):
    x, weight = leaf(2048, 512, dtype=torch.bfloat16), leaf(8, 512, 32, dtype=torch.bfloat16)
    offsets = ends_of([257] * 7 + [249])  # The most padding that there can be.
    saved = saved_tensors(lambda: grouped_mm(x, weight, offsets, recipe))
    assert sum(each.nbytes for each in saved) <= share * (x.nbytes + weight.nbytes)
    saved = saved_tensors(lambda: grouped_mm(x, weight, offsets, Recipe(recipe, recast_weights=True)))
    others = [each for each in saved if each.data_ptr() != weight.data_ptr()]
    assert len(others) == len(saved) - 1 and sum(each.nbytes for each in others) <= share * x.nbytes


@pytest.mark.parametrize("options", [{}, {"format": "nvfp4"}, {"format": "nvfp4", "quantization_aware": True}])
def test_recasting_weights_and_checkpointing_change_no_bit(options):
    a, b, grad = grouped_operands("2x3", 50, 2)
    usual = partial(grouped_mm, offs=ends_of([15, 35]), recipe=Recipe(**options))
    variants = (
        partial(usual, recipe=Recipe(**options, recast_weights=True)),
        partial(checkpoint, usual, use_reentrant=False),
    )
    results = []
    for function in (usual, *variants):
        torch.manual_seed(1)
        results.append(step(function, [a, b], grad))
    assert all(all(map(torch.equal, results[0], other)) for other in results[1:])


def test_each_tensor_is_cast_once_and_unwanted_products_are_skipped():
    a, b, grad = grouped_operands("2x3", 50, 2)
    function = partial(grouped_mm, offs=ends_of([15, 35]))
    with OperatorCalls() as calls:
        step(function, [a, b], grad)
    assert calls.counts == {"dual_cast": 3, "product": 2, "outer_product": 1}
    with OperatorCalls() as calls:
        step(lambda a: function(a, b.detach()), [a], grad)
    assert calls.counts == {"dual_cast": 3, "product": 2}


@pytest.mark.parametrize("transposed", [False, True])
def test_a_weight_gradient_has_its_weights_strides(transposed):
    weight = leaf(2, 24, 40).mT if transposed else leaf(2, 40, 24)
    _, grad = step(partial(grouped_mm, varied(50, 40), offs=ends_of([15, 35])), [weight])
    assert grad.stride() == weight.stride()


def test_autocast_gives_torchs_dtypes():
    operands = [leaf(50, 40), leaf(24, 40), leaf(24)]
    with torch.autocast("cpu", torch.bfloat16):
        actual, dense = step(linear, operands), step(F.linear, operands)
    assert [each.dtype for each in actual] == [each.dtype for each in dense]
    x, weight, bias = operands
    assert_product(actual[0], rounded(x.bfloat16(), 1) @ rounded(weight, 1).T + exact(bias))


@pytest.mark.parametrize("recipe", [*RECIPES, Recipe(high_precision=PRODUCTS[1:])], ids=str)
def test_compiled_equals_eager_for_any_token_count(recipe):
    def function(x, dense, experts, offsets):
        hidden = grouped_mm(linear(x, dense, None, recipe), experts, offsets, recipe)
        return grouped_mm(hidden.t(), x, offsets)

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=True)
    for sizes in ([15, 35], [70, 3]):
        operands, results = [leaf(sum(sizes), 40), leaf(24, 40), leaf(2, 24, 16)], []
        for each in (function, compiled):
            torch.manual_seed(1)
            results.append(step(partial(each, offsets=ends_of(sizes)), operands))
        assert_steps_agree(*results)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: linear(varied(4, 8), varied(4, 9)), RuntimeError, "8 columns meet 9 rows"),
        (lambda: linear(varied(4, 8), varied(2, 4, 8)), RuntimeError, "use grouped_mm"),
        (lambda: linear(varied(4, 8), varied(4, 8), varied(3)), RuntimeError, "bias must have shape"),
        (lambda: linear(varied(4, 8).double(), varied(4, 8)), TypeError, "float64"),
        (lambda: linear(varied(4, 8), mx.quantize(varied(4, 8), "mxfp8")), TypeError, "is packed"),
        (lambda: linear(varied(4, 8), varied(4, 8), None, "fp7"), ValueError, "unknown format"),
        (lambda: linear(varied(4, 8), varied(4, 8), None, None), TypeError, "a recipe is"),
        (lambda: grouped_mm(varied(4, 8), varied(2, 8, 4)), RuntimeError, "needs offs"),
        (lambda: grouped_mm(varied(3, 4, 8), varied(2, 8, 4)), RuntimeError, "equally many groups"),
        (lambda: grouped_mm(varied(4, 8), varied(2, 8, 4), torch.tensor([1, 4])), RuntimeError, "must be int32"),
        (lambda: grouped_mm(varied(4, 8), varied(2, 8, 4), ends_of([4])), RuntimeError, "each of the 2 groups"),
        (lambda: grouped_mm(varied(4, 8), varied(2, 8, 4), ends_of([3, -1])), ValueError, "must not decrease"),
        (lambda: grouped_mm(varied(8, 4), varied(4, 4), ends_of([3, 2])), ValueError, "past the 4"),
        (lambda: Recipe("mxint8"), ValueError, "quantization_aware=True"),
        (lambda: Recipe("nvfp4", gradient_format="mxfp8"), ValueError, "block sizes"),
        (lambda: Recipe(high_precision="wgrad"), ValueError, "unknown product"),
        (lambda: Recipe(scale_rule="search"), ValueError, "no scale rule"),
        (lambda: Recipe(quantization_aware=True, scale_rule="floor"), ValueError, "method='rtn'"),
        (lambda: Recipe("fp8", quantization_aware=True, scale_rule="search"), ValueError, "leave it out"),
        (lambda: Recipe(activations="mxfp8"), ValueError, "needs quantization_aware"),
        (lambda: Recipe(quantization_aware=True, hadamard=True), ValueError, "no hadamard"),
    ],
)
def test_bad_input_is_explained(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_a_second_derivative_is_refused():
    x = leaf(4, 8)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(linear(x, leaf(4, 8)).square().sum(), x, create_graph=True)
