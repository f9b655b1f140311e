"""Operators for whole parts of a transformer layer, for inference. They have no gradients.

The functions here are made of products and of `steps`. They define each operator, and run it wherever the CPU
core does not. A weight takes six arguments: its four parts, its bias, and the product's `kind`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mxtensor._backends.cpu import operators as cpu_operators
from mxtensor._backends.nonlinearity import Gating, Nonlinearity
from mxtensor._backends.selection import forget_choices
from mxtensor._ops import steps
from mxtensor._ops.frozen import define_frozen
from mxtensor._ops.product import frozen_product, static_scale

Weight = Sequence[Any]
NO_WEIGHT = (None, None, None, None, None, 0)
WEIGHT_ARGUMENTS = len(NO_WEIGHT)


def _weight(name: str, part: str = "Tensor") -> str:
    optional = ", ".join(f"Tensor? {name}_{each}" for each in ("global", "input_scale", "bias"))
    return f"{part} {name}, {part} {name}_scale, {optional}, int {name}_kind"


def _weights_and_rest(arguments: Sequence[Any], count: int) -> tuple[list[Weight], Sequence[Any]]:
    end = count * WEIGHT_ARGUMENTS
    return [arguments[start : start + WEIGHT_ARGUMENTS] for start in range(0, end, WEIGHT_ARGUMENTS)], arguments[end:]


def _columns(weight: Weight) -> int:
    return weight[0].shape[-2]


def linear(x: Tensor, weight: Weight, offsets: Tensor | None = None) -> Tensor:
    *parts, input_scale, bias, kind = weight
    a_global = None if input_scale is None else static_scale(input_scale, math.prod(x.shape[:-1]), offsets)
    return frozen_product(x, None, a_global, *parts, offsets, None, kind, x.dtype, bias, 1.0, 1.0)


def _grouped(x: Tensor, weight: Weight, offsets: Tensor, experts: Tensor) -> Tensor:
    *parts, bias, kind = weight
    out = linear(x, (*parts, None, kind), offsets)
    return out if bias is None else out.add_(bias[experts.clamp(max=len(offsets) - 1)])


def _rms_norm(x: Tensor, weight: Tensor, epsilon: float, style: int) -> Tensor:
    return steps.rms_norm(x, weight, epsilon, style).to(x.dtype).contiguous()


def heads_of(projected: Sequence[Tensor], *settings: Any) -> tuple[Tensor, ...]:
    """Queries, keys and values as (batch, heads, tokens, values), from the results of their projections."""
    *norms, epsilon, style, cos, sin, head_size = settings
    heads = [x.unflatten(-1, (-1, head_size)) for x in projected]
    for i, norm in enumerate(norms):
        if norm is not None:
            stretches = projected[i].unflatten(-1, (-1, len(norm)))
            heads[i] = _rms_norm(stretches, norm, epsilon, style).view_as(heads[i])
        if cos is not None:
            heads[i] = steps.rotate(heads[i], cos, sin)
    return tuple(x.contiguous().transpose(1, 2) for x in heads)


def _attention_inputs(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    weights, settings = _weights_and_rest(arguments, 3)
    return heads_of([linear(x, weight) for weight in weights], *settings)


def _attention_inputs_fake(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    weights, (*_, head_size) = _weights_and_rest(arguments, 3)
    shapes = [(*x.shape[:2], _columns(weight) // head_size, head_size) for weight in weights]
    return tuple(x.new_empty(shape).transpose(1, 2) for shape in shapes)


def _attention_output(query: Tensor, keys: Tensor, values: Tensor, mask: Any, scale: float, *weight: Any) -> Tensor:
    return linear(steps.attend(query, keys, values, mask, scale), weight)


def _attention_output_fake(query: Tensor, *arguments: Any) -> Tensor:
    return query.new_empty((query.shape[0], query.shape[2], _columns(arguments[-WEIGHT_ARGUMENTS:])))


def _through_mlp(x: Tensor, arguments: Sequence[Any], multiply: Any, *groups: Tensor) -> Tensor:
    (gate, up, down), settings = _weights_and_rest(arguments, 3)
    nonlinearity = Nonlinearity(*settings)
    if (gate[0] is not None) != (nonlinearity.gating == Gating.SEPARATE):
        raise ValueError("an MLP takes a gate's weight if, and only if, its gating is separate")
    gates = None if gate[0] is None else multiply(x, gate, *groups)
    return multiply(nonlinearity(multiply(x, up, *groups), gates), down, *groups)


def _mlp(x: Tensor, *arguments: Any) -> Tensor:
    return _through_mlp(x, arguments, linear)


def _mlp_fake(x: Tensor, *arguments: Any) -> Tensor:
    (_, _, down), _ = _weights_and_rest(arguments[-3 * WEIGHT_ARGUMENTS - len(Nonlinearity._fields) :], 3)
    return x.new_empty((*x.shape[:-1], _columns(down)))


def _experts(x: Tensor, chosen: Tensor, shares: Tensor, *arguments: Any) -> Tensor:
    """An expert past the last is on another rank, and adds nothing. No step here waits for a GPU."""
    if chosen.is_cpu and (chosen < 0).any():
        raise ValueError("a token chose a negative expert; mark an absent one with the number of experts")
    count = len(arguments[WEIGHT_ARGUMENTS])
    experts, order = chosen.flatten().sort(stable=True)
    numbers = torch.arange(count, dtype=experts.dtype, device=x.device)
    offsets = torch.searchsorted(experts, numbers, right=True, out_int32=True)
    results = _through_mlp(x[order // chosen.shape[1]], arguments, _grouped, offsets, experts)
    results = torch.empty_like(results).index_copy_(0, order, results).unflatten(0, chosen.shape)
    weighted = torch.where((chosen < count).unsqueeze(-1), results * shares.unsqueeze(-1), 0)
    return weighted.sum(1).to(x.dtype)


_MLP = (
    f"{_weight('gate', 'Tensor?')}, {_weight('up')}, {_weight('down')}, "
    "int gating, int activation, float slope, float limit"
)
rms_norm = define_frozen(
    "rms_norm(Tensor x, Tensor weight, float epsilon, int style) -> Tensor",
    _rms_norm,
    lambda x, *others: x.new_empty(x.shape),
)
attention_inputs = define_frozen(
    f"attention_inputs(Tensor x, {_weight('q')}, {_weight('k')}, {_weight('v')}, Tensor? q_norm, Tensor? k_norm, "
    "float epsilon, int style, Tensor? cos, Tensor? sin, int head_size) -> (Tensor, Tensor, Tensor)",
    _attention_inputs,
    _attention_inputs_fake,
)
attention_output = define_frozen(
    f"attention_output(Tensor query, Tensor keys, Tensor values, Tensor? mask, float scale, {_weight('o')}) -> Tensor",
    _attention_output,
    _attention_output_fake,
)
mlp = define_frozen(f"mlp(Tensor x, {_MLP}) -> Tensor", _mlp, _mlp_fake)
experts = define_frozen(f"experts(Tensor x, Tensor chosen, Tensor shares, {_MLP}) -> Tensor", _experts, _mlp_fake)

cpu_operators.register()
forget_choices()  # MXTENSOR_BACKENDS may forbid them.
