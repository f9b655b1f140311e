"""What a layer computes between its products, in plain PyTorch. This defines kernels/cpu/layers.h.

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


class NormStyle(IntEnum):
    NARROW_FIRST = 0  # Llama's: back to the input's dtype, and then times the weight.
    NARROW_LAST = 1
    ONE_PLUS = 2  # Gemma's: times one more than the weight.


class Nonlinearity(NamedTuple):
    """What lies between an MLP's two layers."""

    gating: int
    activation: int
    slope: float = 0.0  # These two belong to CLAMPED_SWIGLU.
    limit: float = 0.0

    def __call__(self, up: Tensor, gate: Tensor | None = None) -> Tensor:
        gating = Gating(self.gating)
        if gating is Gating.HALVES:
            gate, up = up.chunk(2, -1)
        elif gating is Gating.INTERLEAVED:
            gate, up = up.unflatten(-1, (-1, 2)).unbind(-1)
        if gate is None:
            return self._activated(up)
        if self.activation == Activation.CLAMPED_SWIGLU:
            up = up.clamp(-self.limit, self.limit) + 1
        return self._activated(gate) * up

    def _activated(self, x: Tensor) -> Tensor:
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


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, style: int) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    scaled = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)
    if NormStyle(style) is NormStyle.NARROW_FIRST:
        return scaled.to(x.dtype) * weight
    return (scaled * (weight.to(wide.dtype) + (style == NormStyle.ONE_PLUS))).to(x.dtype)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary positions for (batch, tokens, heads, values), over as many values as the tables are wide."""
    width = cos.shape[-1]
    turned = heads[..., :width]
    first, second = turned.chunk(2, -1)
    partners = torch.cat((-second, first), -1)
    turned = (turned * cos.unsqueeze(-2) + partners * sin.unsqueeze(-2)).to(heads.dtype)
    return turned if width == heads.shape[-1] else torch.cat((turned, heads[..., width:]), -1)


def attend(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """From (batch, heads, positions, values) to (batch, tokens, all heads' values). No mask means a causal one."""
    causal = mask is None and query.shape[-2] > 1
    heads = F.scaled_dot_product_attention(query, keys, values, mask, is_causal=causal, scale=scale, enable_gqa=True)
    return heads.transpose(1, 2).flatten(2)
