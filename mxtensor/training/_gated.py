"""A gated MLP, dense or of experts, whose activation is worked out inside the casts on either side of it.

It is two autograd nodes, so that a split backward pass can start each weight's gradient from its own. The first gives
a stand-in for the activation's result, and gets that result's true gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mxtensor import _compat
from mxtensor._backends.nonlinearity import Gating, Nonlinearity
from mxtensor._backends.training import Gated, Part
from mxtensor._layouts import Packed
from mxtensor.training import _autograd as steps
from mxtensor.training._autograd import Gradients
from mxtensor.training._operands import multiply
from mxtensor.training._recipe import Recipe
from mxtensor.training._reuse import Casts, shared_casts
from mxtensor.training._watching import Seen, is_watched, show


class Projection(NamedTuple):
    weight: Tensor  # (out, in), or a stack of those.
    bias: Tensor | None  # For a stack, one row for each route.
    owner: object


class Routes(NamedTuple):
    """Every choice of an expert by a token, sorted by expert."""

    tokens: Tensor  # The token of each route.
    places: Tensor  # (tokens, choices): the routes of each token.
    offsets: Tensor


class Setup(NamedTuple):
    recipe: Recipe
    nonlinearity: Nonlinearity
    wanted: tuple[bool, ...]  # Whether each differentiable argument will need a gradient.
    shared: Casts | None
    listeners: Sequence[list[Callable[[Tensor], None]]]  # A monitor's, for the gradient of each projection.


def _gated(nonlinearity: Nonlinearity, results: Sequence[Any], grad: Tensor | None, part: int) -> Gated:
    gate, up = nonlinearity.split(*results)
    return Gated(gate, up, grad, int(part), nonlinearity)  # type: ignore[arg-type]


def _result_gradients(nonlinearity: Nonlinearity, results: Sequence[Any], grad: Tensor) -> list[Gated | Tensor]:
    """One for each of the first projections."""
    if nonlinearity.gating == Gating.HALVES:
        return [_gated(nonlinearity, results, grad, Part.GRADIENTS)]
    to_up = _gated(nonlinearity, results, grad, Part.UP_GRADIENT)
    to_gate = _gated(nonlinearity, results, grad, Part.GATE_GRADIENT)
    if nonlinearity.gating == Gating.INTERLEAVED:
        return [torch.stack((to_gate.values(), to_up.values()), -1).flatten(1)]
    return [to_up, to_gate]


def _written_out(values: Gated | Tensor) -> Tensor:
    return values.values() if isinstance(values, Gated) else values


def _chosen_rows(rows: Packed, tokens: Tensor) -> Packed:
    outer = None if rows.global_scale is None else rows.global_scale.index_select(0, tokens)
    return Packed(
        rows.data.index_select(0, tokens), rows.scale.index_select(0, tokens), outer, rows.format, rows.length
    )


def _project(rows: Packed, weight: Packed, bias: Tensor | None, offsets: Tensor | None, dtype: torch.dtype) -> Tensor:
    if offsets is None or bias is None:
        return multiply(rows, weight, offsets, dtype, bias)
    return (multiply(rows, weight, offsets, dtype) + bias).to(dtype)


def _bias_gradient(grad: Tensor, dtype: torch.dtype, offsets: Tensor | None) -> Tensor:
    return (grad.sum(0, dtype=torch.float32) if offsets is None else grad).to(dtype)


class FirstLayers(torch.autograd.Function):
    """The stand-in, and the results of the up projection and of the gate's, if that has a weight of its own.

    A token is cast and saved once, however many experts it goes to. Its copies' columns are cast in backward.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        up: Tensor,
        gate: Tensor | None,
        up_bias: Tensor | None,
        gate_bias: Tensor | None,
        tokens: Tensor | None,
        places: Tensor | None,
        offsets: Tensor | None,
        setup: Setup,
    ) -> tuple[Tensor, ...]:
        recipe, nonlinearity, wanted, shared, listeners = setup
        layers = [(up, up_bias)] if gate is None else [(up, up_bias), (gate, gate_bias)]
        to_weights = wanted[1] or wanted[2]
        rows, saved_x = steps.cast_input(x, recipe, True, to_weights and tokens is None, None, shared)
        if tokens is not None:
            rows = _chosen_rows(rows, tokens)
            saved_x = x if to_weights else None
        hold_columns = wanted[0] and not recipe.recast_weights
        results, saved_weights = [], []
        for weight, bias in layers:
            weight_rows, weight_columns = steps.cast_weight(weight, recipe, True, hold_columns)
            results.append(_project(rows, weight_rows, bias, offsets, x.dtype))
            saved_weights.append(weight_columns if hold_columns else weight if wanted[0] else None)
        steps.save(ctx, saved_x, tokens, places, offsets, *results, *saved_weights)
        ctx.setup = Setup(recipe, nonlinearity, wanted, None, listeners)
        ctx.forms = [steps.form_of(weight, recipe) for weight, _ in layers]
        ctx.dtypes = [None if each is None else each.dtype for each in (x, up, gate, up_bias, gate_bias)]
        ctx.mark_non_differentiable(*results)
        if not torch.compiler.is_compiling():  # The compiler drops unused zeros by itself.
            ctx.set_materialize_grads(False)
        return x.new_empty_strided(nonlinearity.split(*results)[1].shape, (0, 0)), *results

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor | None) -> Gradients:
        recipe, nonlinearity, _, _, listeners = ctx.setup  # type: ignore[assignment]
        x, tokens, places, offsets, *others = steps.restore(ctx)
        count = len(ctx.forms)
        due = _due_gradients(ctx)
        if tokens is not None and due[1]:
            x = steps.cast_input(x.index_select(0, tokens), recipe, False, True, offsets)[1]
        grads: list[Any] = [None] * 9
        for index, result_grad in enumerate(_result_gradients(nonlinearity, others[:count], grad)):
            for listener in listeners[index]:
                listener(_written_out(result_grad))
            if due[3 + index]:
                result_grad = _written_out(result_grad)
                grads[3 + index] = _bias_gradient(result_grad, ctx.dtypes[3 + index], offsets)
            rows, columns = steps.cast_gradient(result_grad, recipe, due[0], due[1 + index], offsets)
            if due[0]:
                part = multiply(rows, steps.weight_columns(others[count + index], recipe), offsets, grad.dtype)
                grads[0] = part if grads[0] is None else grads[0] + part
            if due[1 + index]:
                grads[1 + index] = steps.weight_gradient(ctx.forms[index], columns, x, offsets)
        if due[0] and places is not None:
            grads[0] = F.embedding_bag(places, grads[0], mode="sum")
        return tuple(grads)


def _due_gradients(ctx: Any) -> list[bool]:
    due, place = [], 0
    for is_wanted, dtype in zip(ctx.setup.wanted, ctx.dtypes, strict=True):
        due.append(is_wanted and _compat.is_gradient_due(ctx, place))
        place += int(dtype is not None)
    return due


class LastLayer(torch.autograd.Function):
    """`Layer`, for the values that `hidden` stands in for. Under `recast_weights` it holds no cast of them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        up: Tensor,
        gate: Tensor | None,
        offsets: Tensor | None,
        setup: Setup,
    ) -> Tensor:
        recipe, nonlinearity, (to_input, to_weight), _, _ = setup
        steps.describe_layer(ctx, weight, bias, recipe, (to_input, to_weight))
        ctx.nonlinearity = nonlinearity
        holds = not recipe.recast_weights
        values = _gated(nonlinearity, (up, gate), None, Part.VALUES)
        rows, columns = steps.cast_input(values, recipe, True, to_weight and holds, offsets)
        weight_rows, weight_columns = steps.cast_weight(weight, recipe, True, to_input and holds)
        sources = (up, gate) if to_weight and not holds else (None, None)
        steps.save(ctx, columns, weight if to_input and not holds else weight_columns, offsets, *sources)
        return _project(rows, weight_rows, bias, offsets, hidden.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, weight, offsets, *sources = steps.restore(ctx)
        recipe = ctx.recipe
        to_input, to_weight = steps.due_gradients(ctx)
        rows, columns = steps.cast_gradient(grad, recipe, to_input, to_weight, offsets)
        grad_x = grad_weight = grad_bias = None
        if to_input:
            grad_x = multiply(rows, steps.weight_columns(weight, recipe), offsets, grad.dtype)
        if to_weight:
            if x is None:
                values = _gated(ctx.nonlinearity, sources, None, Part.VALUES)
                x = steps.cast_input(values, recipe, False, True, offsets)[1]
            grad_weight = steps.weight_gradient(ctx.form, columns, x, offsets)
        if ctx.needs_input_grad[2] and _compat.is_gradient_due(ctx, 2):
            grad_bias = _bias_gradient(grad, ctx.bias_dtype, offsets)
        return grad_x, grad_weight, grad_bias, None, None, None, None


def _wanted(*operands: Tensor | None) -> tuple[bool, ...]:
    return tuple(torch.is_grad_enabled() and each is not None and each.requires_grad for each in operands)


def gated_mlp(
    x: Tensor,
    origin: Tensor,
    layers: Sequence[Projection],
    nonlinearity: Nonlinearity,
    recipe: Recipe,
    routes: Routes | None = None,
) -> Tensor:
    """One row for each row of `x`, or for each route. `layers` are up, gate if it is apart, and down.

    The recipe must quantize all three products. `origin` is as for `shared_casts`.
    """
    up, *gates, down = layers
    gate, gate_bias = (gates[0].weight, gates[0].bias) if gates else (None, None)
    tokens, places, offsets = (None, None, None) if routes is None else routes
    operands = x, up.weight, gate, up.bias, gate_bias
    shared = shared_casts(x, origin, up.weight, None, recipe)
    listeners: Any = ([], []) if is_watched() else ((), ())
    setup = Setup(recipe, nonlinearity, _wanted(*operands), shared, listeners)
    hidden, *results = FirstLayers.apply(*operands, tokens, places, offsets, setup)
    last = Setup(recipe, nonlinearity, _wanted(hidden, down.weight), None, ())
    out = LastLayer.apply(hidden, down.weight, down.bias, results[0], results[1] if gates else None, offsets, last)
    if is_watched():
        with _compat.without_modes():
            inputs = x if tokens is None else x.index_select(0, tokens)
            values = _gated(nonlinearity, results, None, Part.VALUES).values().requires_grad_(hidden.requires_grad)
        for layer, its_listeners in zip(layers[:-1], listeners, strict=False):
            show(Seen(layer.owner, recipe, inputs, layer.weight, offsets, None, hidden, its_listeners))
        show(Seen(down.owner, recipe, values, down.weight, offsets, None, out))
    return out
