"""Runs a converted model's gated MLPs and experts as `gated_mlp`.

A module is probed once, by `convert`. Each call checks that it is still as it was then, and that nothing is hooked into
it; otherwise its own code runs. Those checks are plain enough for the compiler to trace.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mxtensor import _compat
from mxtensor._backends.nonlinearity import Gating, Nonlinearity
from mxtensor._formats import FLOAT_DTYPES
from mxtensor._runtime.experts import IMPLEMENTATION, REPLACED
from mxtensor._tensor import BlockScaledTensor
from mxtensor.training._autograd import is_narrowed
from mxtensor.training._gated import Projection, Routes, gated_mlp
from mxtensor.training._intercept import TARGETS, converted_forward
from mxtensor.training._products import autocast, claimed
from mxtensor.training._sharded import is_sharded
from mxtensor.training._target import is_dense

GROUPED = (None, IMPLEMENTATION, *REPLACED)  # Any other implementation of transformers' experts was asked for.
EXPERTS_ARGUMENTS = ("hidden_states", "top_k_index", "top_k_weights")

Facts = tuple[str, Any, tuple[tuple[str, Any], ...]]  # A part's name, its class's code, and its settings.


class Fusion(NamedTuple):
    """It holds plain values only, since a pickled model includes it."""

    is_routed: bool
    layers: tuple[str, ...]  # Up, gate if it is apart, and down: an MLP's children, or experts' weights.
    nonlinearity: tuple[int, int, float, float]
    facts: tuple[Facts, ...]

    def run(self, module: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
        """The module's result, or None where this call needs the module's own code."""
        names = EXPERTS_ARGUMENTS[len(args) :] if self.is_routed else ()
        operands: list[Any] = [*args, *(kwargs.get(name) for name in names)]
        if len(kwargs) != len(names) or len(operands) != (3 if self.is_routed else 1):
            return None
        if not all(isinstance(each, Tensor) for each in operands) or not _is_as_probed(module, self):
            return None
        return (_experts if self.is_routed else _mlp)(module, self, *operands)  # type: ignore[operator]


@_compat.constant_when_compiled
def _code_of(cls: type) -> tuple[Any, ...]:
    """Where its methods were written. FSDP2 changes a module's class, but not these."""
    methods: list[Any] = [getattr(cls, name, None) for name in ("forward", "_apply_gate")]
    functions = filter(inspect.isfunction, methods)
    return tuple(
        (each.__globals__.get("__name__"), each.__qualname__, each.__code__.co_firstlineno) for each in functions
    )


def _comparable(setting: Any) -> Any:
    """The compiler finds no two partial functions equal."""
    return (setting.func, setting.args, setting.keywords) if isinstance(setting, partial) else setting


def facts_of(name: str, part: nn.Module) -> Facts:
    def is_setting(key: str, value: object) -> bool:
        is_plain = isinstance(value, (bool, int, float, str)) or callable(value)
        return is_plain and key not in ("training", "forward") and not key.startswith("_")

    return name, _code_of(type(part)), tuple(item for item in vars(part).items() if is_setting(*item))


def _is_as_probed(module: nn.Module, fusion: Fusion) -> bool:
    for name, code, settings in fusion.facts:
        part = getattr(module, name, None) if name else module
        if not isinstance(part, nn.Module) or _code_of(type(part)) != code or hasattr(part, "parametrizations"):
            return False
        if name and (_compat.has_hooks(part) or ("forward" in part.__dict__ and name not in fusion.layers)):
            return False
        for key, value in settings:
            if _comparable(getattr(part, key, None)) != _comparable(value):
                return False
    return "_apply_gate" not in module.__dict__


def _target(module: nn.Module, attribute: str) -> Any:
    """None for a weight that the fused products do not serve."""
    weight = getattr(module, attribute)
    if not is_dense(module, attribute) or is_sharded(weight) or weight.dtype not in FLOAT_DTYPES:
        return None
    for target in getattr(module, TARGETS, ()):
        if target.attribute == attribute and not target.recipe.quantization_aware and not target.recipe.high_precision:
            return target
    return None


def _fits(x: Tensor, weights: Sequence[Tensor], targets: Sequence[Any], gating: int) -> bool:
    """Bad operands are left to the module's own code, and so get the usual errors."""
    if any(target is None or target.recipe != targets[0].recipe for target in targets):
        return False
    if is_sharded(x) or isinstance(x, BlockScaledTensor) or x.dtype not in FLOAT_DTYPES or x.dim() == 0:
        return False
    *firsts, last = weights
    hidden = last.shape[-1] * (1 if gating == Gating.SEPARATE else 2)
    return x.numel() > 0 and hidden > 0 and all(each.shape[-2:] == (hidden, x.shape[-1]) for each in firsts)


def _runs_only_our_forward(layer: nn.Module) -> bool:
    forward = layer.forward
    return isinstance(forward, partial) and forward.func is converted_forward and forward.args[1] is None


def _mlp(module: nn.Module, fusion: Fusion, x: Tensor) -> Tensor | None:
    children = [getattr(module, name) for name in fusion.layers]
    if _compat.has_hooks_on_all_modules() or not all(_runs_only_our_forward(child) for child in children):
        return None
    nonlinearity = Nonlinearity(*fusion.nonlinearity)
    targets = [_target(child, "weight") for child in children]
    if not _fits(x, [child.weight for child in children], targets, nonlinearity.gating):
        return None
    layers = [
        Projection(claimed(child.weight), child.bias, target) for child, target in zip(children, targets, strict=True)
    ]
    rows = autocast(x).reshape(math.prod(x.shape[:-1]), x.shape[-1])
    out = gated_mlp(rows, x, layers, nonlinearity, targets[0].recipe)
    return out if x.dim() == 2 else out.view(*x.shape[:-1], out.shape[-1])


def _experts(module: Any, fusion: Fusion, x: Tensor, choices: Tensor, shares: Tensor) -> Tensor | None:
    """As transformers' grouped implementation. A choice past the last expert belongs to another rank."""
    targets = [_target(module, name) for name in fusion.layers]
    if module.config._experts_implementation not in GROUPED or any(target is None for target in targets):
        return None
    weights = [claimed(getattr(module, name)) for name in fusion.layers]
    weights = [weight.transpose(1, 2) if module.is_transposed else weight for weight in weights]
    nonlinearity = Nonlinearity(*fusion.nonlinearity)
    if not _fits(x, weights, targets, nonlinearity.gating) or x.dim() != 2:
        return None
    if choices.dim() != 2 or choices.shape != shares.shape or choices.shape[0] != x.shape[0] or choices.shape[1] == 0:
        return None
    recipe = targets[0].recipe
    experts, routes = _routes(choices, weights[0].shape[0])
    biases = [_bias_rows(module, name, experts) for name in fusion.layers]
    layers = [Projection(*each) for each in zip(weights, biases, targets, strict=True)]
    tokens = x.to(torch.bfloat16 if is_narrowed(weights[0], recipe) else weights[0].dtype)
    results = gated_mlp(tokens, x, layers, nonlinearity, recipe, routes)
    return Mixture.apply(results, shares, routes.tokens, routes.places).to(x.dtype)


def _routes(choices: Tensor, count: int) -> tuple[Tensor, Routes]:
    """The expert of each route, and the routes. They are in transformers' order, so blocks hold the same tokens."""
    experts, order = choices.flatten().sort()
    numbers = torch.arange(order.shape[0], device=order.device)
    places = torch.empty_like(order).scatter_(0, order, numbers).view(choices.shape)
    offsets = torch.searchsorted(experts, torch.arange(count, device=order.device), right=True, out_int32=True)
    return experts.clamp(0, count), Routes(order // choices.shape[1], places, offsets)


def _bias_rows(module: Any, name: str, experts: Tensor) -> Tensor | None:
    return F.pad(getattr(module, f"{name}_bias"), (0, 0, 0, 1)).index_select(0, experts) if module.has_bias else None


class Mixture(torch.autograd.Function):
    """Each token's sum of its routes' results, times their shares."""

    @staticmethod
    def forward(ctx: Any, results: Tensor, shares: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(results, shares, tokens, places)
        if results.dtype == shares.dtype:
            return F.embedding_bag(places, results, mode="sum", per_sample_weights=shares)
        return (results[places] * shares[..., None]).sum(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        results, shares, tokens, places = ctx.saved_tensors
        rows = grad.index_select(0, tokens)
        to_shares = (rows * results).sum(1)[places].to(shares.dtype) if ctx.needs_input_grad[1] else None
        sorted_shares = shares.new_empty(tokens.shape).scatter_(0, places.flatten(), shares.flatten())
        return rows.mul_(sorted_shares[:, None]).to(results.dtype), to_shares, None, None
