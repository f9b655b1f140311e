"""What a layer computes between its products, in plain PyTorch. This defines kernels/cpu/layers.h.

Exported programs store the codes, so the list only ever grows at the end.
"""

from __future__ import annotations

from enum import IntEnum

import torch
import torch.nn.functional as F
from torch import Tensor


class NormStyle(IntEnum):
    NARROW_FIRST = 0  # Llama's: back to the input's dtype, and then times the weight.
    NARROW_LAST = 1
    ONE_PLUS = 2  # Gemma's: times one more than the weight.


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
