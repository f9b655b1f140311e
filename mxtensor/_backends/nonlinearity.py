"""What lies between an MLP's two layers, in plain PyTorch. This defines kernels/cpu/nonlinearity.h.

Exported programs store the codes, so each list only ever grows at the end.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Activation(IntEnum):
    NONE = 0
    SILU = 1
    GELU = 2
    GELU_TANH = 3
    RELU = 4
    RELU_SQUARED = 5
    CLAMPED_SWIGLU = 6  # gpt-oss's.


class Gating(IntEnum):
    """Where the gate's values come from."""

    NONE = 0
    SEPARATE = 1  # A weight of its own.
    HALVES = 2  # The first half of the up projection's results.
    INTERLEAVED = 3  # Its even results.


class Nonlinearity(NamedTuple):
    """What lies between an MLP's two layers."""

    gating: int
    activation: int
    slope: float = 0.0  # These two belong to CLAMPED_SWIGLU.
    limit: float = 0.0

    def __call__(self, up: Tensor, gate: Tensor | None = None) -> Tensor:
        gate, up = self.split(up, gate)
        return self.activated(up) if gate is None else self.activated(gate) * self.factor(up)

    def split(self, up: Tensor, gate: Tensor | None = None) -> tuple[Tensor | None, Tensor]:
        """The gate's values and the others, as views of the first layer's results."""
        if self.gating == Gating.HALVES:
            gate, up = up.chunk(2, -1)
        elif self.gating == Gating.INTERLEAVED:
            gate, up = up.unflatten(-1, (-1, 2)).unbind(-1)
        return gate, up

    def factor(self, up: Tensor) -> Tensor:
        """What the activated gate is multiplied by."""
        return up.clamp(-self.limit, self.limit) + 1 if self.activation == Activation.CLAMPED_SWIGLU else up

    def activated(self, x: Tensor) -> Tensor:
        match Activation(self.activation):
            case Activation.SILU:
                return F.silu(x)
            case Activation.GELU:
                return F.gelu(x)
            case Activation.GELU_TANH:
                return F.gelu(x, approximate="tanh")
            case Activation.RELU:
                return F.relu(x)
            case Activation.RELU_SQUARED:
                return F.relu(x).square()
            case Activation.CLAMPED_SWIGLU:
                x = x.clamp(max=self.limit)
                return x * torch.sigmoid(self.slope * x)
        return x

    def through_factor(self, up: Tensor, grad: Tensor) -> Tensor:
        """The gradient of `factor`'s argument, from that of its result."""
        return grad.where(up.abs() <= self.limit, 0) if self.activation == Activation.CLAMPED_SWIGLU else grad

    def through_activation(self, x: Tensor, grad: Tensor) -> Tensor:
        """The same for `activated`. Autograd would give it, but does not run inside an operator."""
        match Activation(self.activation):
            case Activation.SILU:
                return torch.ops.aten.silu_backward(grad, x)
            case Activation.GELU:
                return torch.ops.aten.gelu_backward(grad, x)
            case Activation.GELU_TANH:
                return torch.ops.aten.gelu_backward(grad, x, approximate="tanh")
            case Activation.RELU:
                return grad.masked_fill(x <= 0, 0)
            case Activation.RELU_SQUARED:
                return (grad * (2 * x)).masked_fill(x <= 0, 0)
            case Activation.CLAMPED_SWIGLU:
                return torch.ops.aten.silu_backward(grad, self.slope * x).where(x <= self.limit, 0)
        return grad
