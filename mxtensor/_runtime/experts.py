"""The experts of an MoE layer, as an implementation in transformers' own table.

Its default for decoding on a GPU copies each chosen expert. This one reads them in place.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from torch import Tensor, nn

from mxtensor._backends.nonlinearity import Gating, Nonlinearity
from mxtensor._compat import parameters_of
from mxtensor._extras import require
from mxtensor._ops import layers
from mxtensor._runtime import base
from mxtensor._runtime.base import Fusion, Unfused
from mxtensor._runtime.mlp import PROBE_WIDTH, nonlinearities
from mxtensor._runtime.operands import plain, weight_arguments
from mxtensor._runtime.probing import Noise, agree, attempt, twin_of

IMPLEMENTATION = "mxtensor"
REPLACED = ("auto", "grouped_mm")  # The defaults. Any other was asked for.


@cache
def _register() -> None:
    table = require("transformers.integrations.moe", "transformers").ALL_EXPERTS_FUNCTIONS
    table.register(IMPLEMENTATION, partial(_forward, table["grouped_mm"]))


def has_interface(module: nn.Module) -> bool:
    """Whether transformers runs it through its table of implementations."""
    return {"config", "has_gate", "is_transposed"} <= vars(module).keys() and "down_proj" in parameters_of(module)


def choose(module: Any) -> bool:
    """Has its configuration name our implementation, unless the user chose another."""
    _register()
    if module.config._experts_implementation in REPLACED:
        module.config._experts_implementation = IMPLEMENTATION
    return module.config._experts_implementation == IMPLEMENTATION


def _forward(
    grouped: Any, module: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """What cannot be fused takes transformers' grouped products, which copy no weight either."""
    if base.may_fuse() and (attachment := vars(module).get(base.ATTACHMENT)) and (fusion := attachment.usable(module)):
        with suppress(Unfused):
            return fusion(module, hidden_states, top_k_index, top_k_weights)
    return grouped(module, hidden_states, top_k_index, top_k_weights)


@dataclass(frozen=True)
class Experts(Fusion):
    description = "experts"
    up: str
    nonlinearity: Nonlinearity

    @staticmethod
    def install(module: nn.Module, attachment: base.Attachment) -> None:
        _register()

    @classmethod
    def recognize(cls, module: Any) -> Experts | None:
        if getattr(module, "has_post_expert_norm", False):
            return None
        twin: Any = twin_of(module)
        values = Noise().wide(4, PROBE_WIDTH)
        found = attempt(twin._apply_gate if module.has_gate else twin.act_fn, values.clone())
        gatings = (Gating.HALVES, Gating.INTERLEAVED) if module.has_gate else (Gating.NONE,)
        for nonlinearity in nonlinearities(module, *gatings):
            if agree(found, nonlinearity(values)):
                return cls("gate_up_proj" if module.has_gate else "up_proj", nonlinearity)
        return None

    def __call__(self, module: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        return layers.experts(*map(plain, args), *self.weights(module), *self.nonlinearity)

    def weights(self, module: Any) -> tuple[Any, ...]:
        parameters = parameters_of(module)
        arguments: tuple[Any, ...] = layers.NO_WEIGHT
        for name in (self.up, "down_proj"):
            bias = parameters.get(f"{name}_bias") if module.has_bias else None
            arguments += weight_arguments(parameters.get(name), bias, 1 if module.is_transposed else 2)
        return arguments
