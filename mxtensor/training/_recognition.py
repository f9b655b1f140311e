"""Finds the modules that `Fusion` can run, by what they compute: the runtime's probes, and one in training mode."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mxtensor import _compat
from mxtensor._backends.nonlinearity import Gating, Nonlinearity
from mxtensor._runtime.experts import Experts, has_interface
from mxtensor._runtime.mlp import PROBE_WIDTH, Mlp
from mxtensor._runtime.probing import Noise, agree, twin_of
from mxtensor.training._fusion import Fusion, facts_of
from mxtensor.training._intercept import TARGETS

INTERFACE = "transformers.integrations.moe"  # The module whose `forward` looks an implementation up.


def recognize(module: Any) -> Fusion | None:
    """For a module whose weights, or whose children's, have been converted."""
    children = dict(module.named_children())
    if any(next(child.children(), None) is not None for child in children.values()):
        return None
    with torch.random.fork_rng([]), torch.inference_mode(False), _compat.without_modes():
        found = _recognize_experts(module) if has_interface(module) else _recognize_mlp(module)
    if found is None or found[1].gating == Gating.NONE:
        return None
    facts = tuple(facts_of(name, part) for name, part in {"": module, **children}.items())
    return Fusion(has_interface(module), found[0], tuple(found[1]), facts)  # type: ignore[arg-type]


def _recognize_experts(module: Any) -> tuple[tuple[str, ...], Nonlinearity] | None:
    if TARGETS not in vars(module) or getattr(type(module).forward, "__globals__", {}).get("__name__") != INTERFACE:
        return None
    found = Experts.recognize(module)
    if found is None or not module.has_gate:
        return None
    layers = found.up, "down_proj"
    if any(name.removesuffix("_bias") not in layers for name, _ in module.named_parameters()):
        return None
    twin: Any = twin_of(module)
    return (layers, found.nonlinearity) if _trains_as(twin, twin._apply_gate, found.nonlinearity) else None


def _recognize_mlp(module: nn.Module) -> tuple[tuple[str, ...], Nonlinearity] | None:
    linear = [child for child in module.children() if type(child) is nn.Linear]
    found = Mlp.recognize(module) if linear and all(TARGETS in vars(child) for child in linear) else None
    if found is None:
        return None
    firsts = (found.up,) if found.gate is None else (found.up, found.gate)
    twin = twin_of(module)

    def between_layers(*results: Tensor) -> Tensor:
        stand_ins = {name: lambda x, result=result: result for name, result in zip(firsts, results, strict=True)}
        for name, function in (stand_ins | {found.down: lambda hidden: hidden}).items():
            vars(getattr(twin, name))["forward"] = function
        return twin.forward(torch.ones_like(results[0]))

    return ((*firsts, found.down), found.nonlinearity) if _trains_as(twin, between_layers, found.nonlinearity) else None


def _trains_as(twin: nn.Module, function: Callable[..., Tensor], nonlinearity: Nonlinearity) -> bool:
    """Whether values and gradients agree in training mode too, with nothing drawn at random and nothing kept."""
    for part in twin.modules():
        part.training = True
    noise = Noise()
    count = 2 if nonlinearity.gating == Gating.SEPARATE else 1
    operands = [(3 * noise.normal(1, 2, PROBE_WIDTH)).requires_grad_() for _ in range(count)]
    attributes = dict(vars(twin))
    generator = torch.get_rng_state()
    try:
        with torch.enable_grad():
            outs = [each(*(operand.clone() for operand in operands)) for each in (function, nonlinearity)]
            found, expected = ([out.detach(), *torch.autograd.grad(out.sum(), operands)] for out in outs)
    except Exception:  # It wanted something else.
        return False
    is_unchanged = all(key in attributes and attributes[key] is value for key, value in vars(twin).items())
    return is_unchanged and torch.equal(generator, torch.get_rng_state()) and all(map(agree, found, expected))
