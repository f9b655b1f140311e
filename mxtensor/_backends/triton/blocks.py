"""Device functions that choose block scales and quantize a tile. They mirror the reference step by step."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl

from mxtensor._backends.triton.elements import E4M3, INFINITY_BITS, bits_of, decode, decode_scale, encode
from mxtensor._formats import Format, rule_addend, top_exponent_field


@dataclass(frozen=True)
class Rule:
    """A scale rule for one format and source dtype, as a compile-time constant."""

    name: str
    addend: int
    top_exponent_field: int
    largest: float


@cache
def scale_rule(format: Format, name: str, dtype: torch.dtype) -> Rule:
    return Rule(name, rule_addend(format.element, name), top_exponent_field(dtype), torch.finfo(dtype).max)


@triton.jit
def magnitude_bits(values: tl.tensor) -> tl.tensor:
    """These order as the magnitudes do, with Inf and NaN on top, where a float maximum would drop NaN."""
    return bits_of(values) & 0x7FFFFFFF


@triton.jit
def global_scale_for(maxima: tl.tensor) -> tl.tensor:
    scale = tl.maximum(tl.div_rn(maxima, tl.full(maxima.shape, 6 * 448, tl.float32)), 2.0**-126)
    return tl.where(maxima > 0, scale, 1.0)


@triton.jit
def choose_scales(maxima: tl.tensor, global_scale: tl.tensor, F: tl.constexpr, RULE: tl.constexpr) -> tl.tensor:
    """Scale codes for finite block maxima. `global_scale` broadcasts to them, and is None for MX."""
    if F.has_global_scale:
        wanted = tl.div_rn(tl.div_rn(maxima, tl.full(maxima.shape, F.max, tl.float32)), global_scale)
        codes = encode(wanted, E4M3)
        if RULE.name == "floor":
            codes -= (decode(codes, E4M3) > wanted).to(tl.int32)
        elif RULE.name != "even":
            codes += (decode(codes, E4M3) < wanted).to(tl.int32)
        codes = tl.minimum(codes, 0x7E)
        overflows = decode(codes, E4M3) * F.max * global_scale > RULE.largest
        codes = tl.maximum(codes - overflows.to(tl.int32), 1)
    else:
        exponent = tl.minimum((bits_of(maxima) + RULE.addend) >> 23, RULE.top_exponent_field)
        codes = tl.maximum(exponent - F.max_exponent, 0)
    return codes


@triton.jit
def encode_scaled(values: tl.tensor, scales: tl.tensor, global_scale: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Element codes under finite scale codes. Both scales broadcast to `values`."""
    if F.has_global_scale:
        scaled = tl.div_rn(values, decode_scale(scales, F) * global_scale)
    else:
        scaled = values * decode_scale(254 - scales, F)
    return encode(scaled, F)


@triton.jit
def quantize_blocks(
    blocks: tl.tensor, global_scale: tl.tensor, F: tl.constexpr, RULE: tl.constexpr, REFINE: tl.constexpr = None
) -> tuple[tl.tensor, tl.tensor]:
    """float32 (rows, blocks, block) to element codes of that shape and scale codes (rows, blocks, 1).

    `global_scale` is (rows, 1, 1), or None for MX. `REFINE(blocks, scales, global_scale, F, RULE)` is
    a device function that returns better scale codes.
    """
    top = tl.max(magnitude_bits(blocks), 2, keep_dims=True)
    finite = top < INFINITY_BITS
    scales = choose_scales(tl.where(finite, top, 0).to(tl.float32, bitcast=True), global_scale, F, RULE)
    blocks = tl.where(finite, blocks, 0.0)
    if REFINE is not None:
        scales = REFINE(blocks, scales, global_scale, F, RULE)
    codes = encode_scaled(blocks, scales, global_scale, F)
    return codes, tl.where(finite, scales, 0x7F if F.has_global_scale else 0xFF)
