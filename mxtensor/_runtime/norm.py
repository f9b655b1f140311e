"""Root-mean-square norms."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mxtensor._compat import parameters_of
from mxtensor._ops import layers, steps
from mxtensor._runtime.base import Fusion, Unfused
from mxtensor._runtime.operands import plain
from mxtensor._runtime.probing import Noise, attempt, twin_of

EPSILON_NAMES = ("variance_epsilon", "eps")


@dataclass(frozen=True)
class Norm(Fusion):
    description = "norm"
    epsilon: float
    style: int

    @classmethod
    def recognize(cls, module: nn.Module) -> Norm | None:
        epsilon = next((vars(module)[name] for name in EPSILON_NAMES if name in vars(module)), None)
        weights = dict(module.named_parameters())
        if not isinstance(epsilon, float) or list(weights) != ["weight"] or weights["weight"].dim() != 1:
            return None
        noise = Noise()
        length = len(weights["weight"])
        # The styles differ only in where they round, which bfloat16 shows. The small rows show `epsilon`.
        sizes = torch.tensor([[1.0], [1e4], [epsilon**0.5]], device="cpu").repeat(1 + 128 // length, 1)
        x = (noise.normal(len(sizes), length) * sizes).bfloat16()
        weight = noise.normal(length).bfloat16()
        twin = twin_of(module)
        parameters_of(twin)["weight"] = weight
        found = attempt(twin.forward, x.clone())
        if not isinstance(found, Tensor) or (found.shape, found.dtype) != (x.shape, x.dtype):
            return None
        for style in steps.NormStyle:
            if (found != steps.rms_norm(x, weight, epsilon, style)).float().mean() < 0.01:
                return cls(epsilon, int(style))
        return None

    def __call__(self, module: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs or len(args) != 1 or not plain(args[0]).is_cpu:
            raise Unfused
        weight = self.weight(module, args[0])
        if args[0].shape[-1:] != weight.shape:
            raise Unfused
        return layers.rms_norm(args[0], weight, self.epsilon, self.style)

    @staticmethod
    def weight(module: Any, x: Tensor) -> Tensor:
        weight = plain(parameters_of(module).get("weight"))
        if weight.dtype != x.dtype or x.dtype == torch.float64:  # transformers computes even those in float32.
            raise Unfused
        return weight
