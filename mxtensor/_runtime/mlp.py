"""MLPs, gated or not."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations
from typing import Any

from torch import Tensor, nn

from mxtensor._backends.nonlinearity import Activation, Gating, Nonlinearity
from mxtensor._compat import children_of
from mxtensor._ops import layers
from mxtensor._runtime.base import Fusion, Unfused
from mxtensor._runtime.operands import input_of, linear_arguments
from mxtensor._runtime.probing import Noise, StandIn, agree, attempt, has_state, twin_of

PROBE_WIDTH = 128


def nonlinearities(module: nn.Module, *gatings: Gating) -> Iterator[Nonlinearity]:
    """Every one that the module might have."""
    slope, limit = (getattr(module, name, None) for name in ("alpha", "limit"))
    for gating in map(int, gatings):
        for activation in Activation:
            if activation is not Activation.CLAMPED_SWIGLU:
                yield Nonlinearity(gating, int(activation))
            elif isinstance(slope, float) and isinstance(limit, float):
                yield Nonlinearity(gating, int(activation), slope, limit)


@dataclass(frozen=True)
class Mlp(Fusion):
    description = "MLP"
    gate: str | None
    up: str
    down: str
    nonlinearity: Nonlinearity

    @classmethod
    def recognize(cls, module: nn.Module) -> Mlp | None:
        names = [name for name, child in module.named_children() if type(child) is nn.Linear]
        if len(names) not in (2, 3) or has_state(module, names):
            return None
        noise = Noise()
        x = noise.wide(1, 2, PROBE_WIDTH)
        stand_ins = {name: StandIn(noise.wide(*x.shape)) for name in names}
        found = attempt(twin_of(module, **stand_ins).forward, x.clone())
        firsts = [name for name in names if stand_ins[name].got(x)]
        lasts = [name for name in names if agree(found, stand_ins[name].result)]
        if len(lasts) != 1 or len(firsts) != len(names) - 1:
            return None
        gatings = [Gating.SEPARATE] if len(firsts) == 2 else [Gating.NONE, Gating.HALVES, Gating.INTERLEAVED]
        for nonlinearity in nonlinearities(module, *gatings):
            for order in permutations(firsts):
                if stand_ins[lasts[0]].got(nonlinearity(*(stand_ins[name].result for name in order))):
                    return cls(order[1] if len(order) == 2 else None, order[0], lasts[0], nonlinearity)
        return None

    def __call__(self, module: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs or len(args) != 1:
            raise Unfused
        return layers.mlp(input_of(children_of(module)[self.up], args[0]), *self.weights(module), *self.nonlinearity)

    def weights(self, module: nn.Module) -> tuple[Any, ...]:
        children = children_of(module)
        gate = layers.NO_WEIGHT if self.gate is None else linear_arguments(children[self.gate])
        return *gate, *linear_arguments(children[self.up]), *linear_arguments(children[self.down])
