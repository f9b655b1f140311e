"""Products inside a model's own `autograd.Function` follow the recipe in its backward pass too."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from mxtensor.training import Recipe, convert, grouped_mm, linear
from tests.training.support import leaf
from tests.training.test_reach import ENDS, SOMETIMES_COMPILED, Spelled, assert_same_step, runner

pytestmark = pytest.mark.filterwarnings("error:.*trains unquantized")
# Under each, the result shows which operand was taken for the gradient, and which for the weight.
TELLING = [Recipe(gradient_format="mxfp8_e5m2"), Recipe("nvfp4", stochastic_rounding=False)]


def function_of(product, gradients):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return product(x, w)

        @staticmethod
        def backward(ctx, g):
            return gradients(g, *ctx.saved_tensors)

    return Function


def accumulated(g, x, w):
    total = torch.zeros_like(w)
    torch.addmm(total, g.t(), x, out=total)
    return g.mm(w), total


def recomputed(g, x, w):
    g = g * F.linear(x, w).cos()
    return g @ w, g.T @ x


def dense(x, w, recipe):
    return linear(x, w[0], None, recipe)


FUNCTIONS = {
    "plain": (F.linear, lambda g, x, w: (g @ w, g.T @ x)),
    "copied": (lambda x, w: x @ w.T, lambda g, x, w: (F.linear(g, w.t().contiguous()), g.t().contiguous() @ x)),
    "einsum": (F.linear, lambda g, x, w: (torch.einsum("to,oi->ti", g, w), torch.einsum("to,ti->oi", g, x))),
    "accumulated": (F.linear, accumulated),
}


def converted(function, recipe, shape=(1, 24, 40)):
    module = Spelled(lambda x, w: function.apply(x, w[0] if shape[0] == 1 else w), shape)
    convert(module, recipe, strict=True)
    return module


@SOMETIMES_COMPILED
@pytest.mark.parametrize("shape", [(1, 24, 40), (1, 48, 48)], ids=["oblong", "square"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_both_gradients_follow_the_recipe(name, shape, compiled):
    for recipe in TELLING:
        module = converted(function_of(*FUNCTIONS[name]), recipe, shape)
        x = leaf(48, shape[2])
        assert_same_step(runner(module, compiled), lambda x, w, r=recipe: dense(x, w, r), x, [module.experts])


def test_a_weight_of_inputs_by_outputs():
    function = function_of(torch.mm, lambda g, x, w: ((w @ g.T).T, x.T @ g))
    for shape in ((1, 40, 24), (1, 40, 40)):
        module = converted(function, TELLING[0], shape)
        assert_same_step(module, lambda x, w: dense(x, w.mT, TELLING[0]), leaf(48, 40), [module.experts])


@pytest.mark.parametrize("shape", [(1, 24, 40), (1, 40, 40)])
def test_a_recomputed_output_is_the_forward_one(shape):
    module = converted(function_of(lambda x, w: F.linear(x, w).sin(), recomputed), TELLING[0], shape)
    assert_same_step(module, lambda x, w: dense(x, w, TELLING[0]).sin(), leaf(48, 40), [module.experts], products=4)


@SOMETIMES_COMPILED
@pytest.mark.parametrize("recipe", TELLING, ids=str)
def test_experts(recipe, compiled):
    grouped = function_of(
        lambda x, w: F.grouped_mm(x, w.mT, offs=ENDS),
        lambda g, x, w: (F.grouped_mm(g, w, offs=ENDS), F.grouped_mm(g.T, x, offs=ENDS)),
    )
    module = converted(grouped, recipe, (2, 24, 40))
    assert_same_step(
        runner(module, compiled), lambda x, w: grouped_mm(x, w.mT, ENDS, recipe), leaf(48, 40), [module.experts]
    )
    module = converted(function_of(lambda x, w: x @ w.mT, lambda g, x, w: (g @ w, g.mT @ x)), recipe, (2, 24, 40))
    assert_same_step(
        runner(module, compiled), lambda x, w: grouped_mm(x, w.mT, None, recipe), leaf(2, 20, 40), [module.experts]
    )


@pytest.mark.parametrize("kept", ["input_gradient", "weight_gradient"])
def test_high_precision_leaves_a_gradient_alone(kept):
    recipe = Recipe(high_precision=kept)
    module = converted(function_of(*FUNCTIONS["plain"]), recipe)
    assert_same_step(module, lambda x, w: dense(x, w, recipe), leaf(48, 40), [module.experts], products=2)


def test_a_copy_of_the_weight_that_a_checkpoint_has_saved():
    function = function_of(*FUNCTIONS["plain"])
    module = Spelled(lambda x, w: function.apply(x, w[0].clone()))
    convert(module, TELLING[0], strict=True)
    run = lambda x: checkpoint(module, x, use_reentrant=False)  # noqa: E731
    assert_same_step(run, lambda x, w: dense(x, w, TELLING[0]), leaf(48, 40), [module.experts], products=4)


@pytest.mark.slow
@pytest.mark.parametrize("where", ["around", "within", "broken"])
def test_a_function_beside_compiled_code(where):
    product, gradients = FUNCTIONS["plain"]
    if where == "within":
        product, gradients = runner(lambda x, w: x @ w.T, True), runner(gradients, True)
    function = function_of(
        (lambda x, w: (torch._dynamo.graph_break(), x @ w.T)[1]) if where == "broken" else product, gradients
    )
    module = run = converted(function, TELLING[0])
    if where == "around":
        module.spelling = runner(module.spelling, True)
    if where == "broken":
        torch.compiler.reset()
        run = torch.compile(module, backend="aot_eager")
    for _ in range(2):
        assert_same_step(run, lambda x, w: dense(x, w, TELLING[0]), leaf(48, 40), [module.experts])


@SOMETIMES_COMPILED
def test_a_gradient_out_of_reach_warns_or_raises(compiled):
    module = converted(function_of(F.linear, lambda g, x, w: (g @ w, (g[:, :, None] * x[:, None]).sum(0))), "mxfp8")
    with pytest.raises(RuntimeError, match=r"Spelled.experts .* hides its weight_gradient"):
        runner(module, compiled)(leaf(8, 40)).sum().backward()
    convert(module)
    with pytest.warns(UserWarning, match="hides its weight_gradient"):
        runner(module, compiled)(leaf(8, 40)).sum().backward()


def test_a_backward_pass_that_raises_leaves_no_mode_behind():
    module = converted(function_of(F.linear, lambda g, x, w: 1 / 0), "mxfp8")
    with pytest.raises(ZeroDivisionError):
        module(leaf(8, 40)).sum().backward()
    assert not torch.overrides.has_torch_function((module.experts,))
