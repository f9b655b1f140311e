"""Device functions that choose block scales and quantize a tile, to the reference's bytes.

Codes come packed in int32 words, lowest first: eight of 4 bits, or four of 6 or 8 bits.
`PTX` allows the instructions of sm_89 and later; without it, integer operations do everything.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl

from mxtensor._backends.interface import Device
from mxtensor._backends.triton.elements import (
    E4M3,
    HEADROOM,
    INFINITY_BITS,
    bits_of,
    decode,
    decode_scale,
    encode,
    encode_stochastically,
    from_bits,
    nearest,
    widen,
)
from mxtensor._backends.triton.launch import INTERPRETED
from mxtensor._backends.triton.pairs import (
    BOTH,
    fp4_words,
    fp8_words,
    largest_magnitudes,
    multiply,
    pair_up,
    round_to_odd,
    split_neighbours,
    unpair,
    upper_halves,
)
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


def allows_ptx(device: Device) -> bool:
    return device.capability >= 89


def works_in_pairs(device: Device, format: Format, dtype: torch.dtype) -> bool:
    """Whether rounding to nearest keeps two values in a register, so that a thread can hold twice as many."""
    return allows_ptx(device) and dtype == torch.bfloat16 and format.element.bits != 6 and not format.element.is_integer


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
    """Scale codes for block maxima; any code for one that is not finite. `global_scale` is None for MX."""
    if F.has_relative_scales:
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
def _larger_or_nan(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _block_maxima(blocks: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """The `magnitude_bits` of each block's largest value, (rows, blocks, 1)."""
    if PTX and not INTERPRETED:
        top = magnitude_bits(tl.reduce(tl.abs(blocks), 2, _larger_or_nan, keep_dims=True))
    else:
        top = tl.max(magnitude_bits(blocks), 2, keep_dims=True)
    return top


@triton.jit
def _share_in_squares(top: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    squares = tl.reshape(top, (top.shape[0] // SIDE, SIDE, top.shape[1]))
    return tl.reshape(tl.broadcast_to(tl.max(squares, 1, keep_dims=True), squares.shape), top.shape)


@triton.jit
def _fused(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # Its own rounds the product. A float64 sum that is rounded to odd may be rounded again.
        product = a.to(tl.float64) * b.to(tl.float64)
        total = product + c.to(tl.float64)
        added = total - product
        lost = (product - (total - added)) + (c.to(tl.float64) - added)
        truncated = total.to(tl.int64, bitcast=True) - (lost * total < 0).to(tl.int64)
        result = (truncated | (tl.abs(lost) > 0).to(tl.int64)).to(tl.float64, bitcast=True).to(tl.float32)
    else:
        result = tl.fma(a, tl.broadcast_to(b, a.shape), c)
    return result


@triton.jit
def _prepare_division(divisors: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A power of two for both operands, which keeps `_divide` clear of underflow; the new divisors; their inverses."""
    factors = tl.where(divisors < 1, 2.0**53, 2.0**-53)
    divisors *= factors
    return factors, divisors, tl.div_rn(tl.full(divisors.shape, 1, tl.float32), divisors)


@triton.jit
def _divide(values: tl.tensor, divisors: tl.tensor, inverses: tl.tensor) -> tl.tensor:
    """Markstein's division. It lands on and beside FP4's ties as IEEE division does.

    A zero may lose its sign, and an overflow gives NaN, which `fp4_words` saturates.
    """
    estimates = values * inverses
    return _fused(_fused(estimates, divisors * -1, values), inverses, estimates)


@triton.jit
def _in_steps(values: tl.tensor, scales: tl.tensor, global_scale: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """float32 values, divided by their scales."""
    if F.has_relative_scales:
        scaled = tl.div_rn(values, decode_scale(scales, F) * global_scale)
    elif F.max_exponent > 0:  # No scale is large enough to have a subnormal reciprocal.
        scaled = values * from_bits((254 - scales) << 23)
    else:
        scaled = values * decode_scale(254 - scales, F)
    return scaled


@triton.jit
def _pack_words(codes: tl.tensor, F: tl.constexpr) -> tl.tensor:
    for level in tl.static_range(3 if F.bits == 4 else 2):
        even, odd = split_neighbours(codes)
        codes = even | (odd << (F.bits << level))
    return codes


@triton.jit
def _fp8_words_of(even: tl.tensor, odd: tl.tensor, F: tl.constexpr) -> tl.tensor:
    first, third = split_neighbours(even)
    second, fourth = split_neighbours(odd)
    return fp8_words(first, second, third, fourth, F)


@triton.jit
def _words_of_pairs(pairs: tl.tensor, scales: tl.tensor, global_scale: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """For FP4 and FP8. A power of two scales bfloat16 exactly, unless the result is so small that its code is zero."""
    if F.has_relative_scales:
        factors, steps, inverses = _prepare_division(decode_scale(scales, F) * global_scale)
        even, odd = unpair(multiply(pairs, (bits_of(factors) >> 16) * BOTH))
        words = fp4_words(round_to_odd(_divide(even, steps, inverses), _divide(odd, steps, inverses)), pairs)
    elif F.bits == 4:
        words = fp4_words(multiply(pairs, (254 - scales) * (BOTH << 7)))
    else:
        even, odd = unpair(multiply(pairs, (254 - scales) * (BOTH << 7)))
        words = _fp8_words_of(even, odd, F)
    return words


@triton.jit
def _words_of_floats(blocks: tl.tensor, scales: tl.tensor, global_scale: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """For FP4 and FP8, in the same instructions."""
    if F.has_relative_scales:
        even, odd = split_neighbours(bits_of(blocks))
        signs = upper_halves(even, odd)
        factors, steps, inverses = _prepare_division(decode_scale(scales, F) * global_scale)
        even, odd = split_neighbours(_divide(blocks * factors, steps, inverses))
        words = fp4_words(round_to_odd(even, odd), signs)
    else:
        even, odd = split_neighbours(_in_steps(blocks, scales, None, F))
        words = fp4_words(round_to_odd(even, odd)) if F.bits == 4 else _fp8_words_of(even, odd, F)
    return words


@triton.jit
def _drop_non_finite(words: tl.tensor, top: tl.tensor, ENTRIES: tl.constexpr) -> tl.tensor:
    """Zeroes the words of blocks that hold NaN or Inf, which is cheaper than zeroing their values.

    The mask is halved from ENTRIES a block as the codes were. It then lies in the same threads as they do.
    """
    keep = tl.broadcast_to((top - INFINITY_BITS) >> 31, (top.shape[0], top.shape[1], ENTRIES))
    for _ in tl.static_range(3):
        if keep.shape[2] > words.shape[2]:
            keep = split_neighbours(keep)[0]
    return words & keep


@triton.jit
def quantize_blocks(
    blocks: tl.tensor,
    global_scale: tl.tensor,
    F: tl.constexpr,
    RULE: tl.constexpr,
    PTX: tl.constexpr,
    REFINE: tl.constexpr = None,
    SQUARE: tl.constexpr = False,
    noise: tl.tensor = None,
) -> tuple[tl.tensor, tl.tensor]:
    """(rows, blocks, block) values of any float type to (rows, words) of codes and (rows, blocks) of scale codes.

    `global_scale` is (rows, 1, 1), or None for MX. `REFINE(blocks, scales, global_scale, F, RULE)` is
    a device function that returns better scale codes. With `SQUARE`, a square of blocks shares a scale.
    With `noise`, in the shape of `blocks`, values round stochastically.
    """
    CONVERTS: tl.constexpr = PTX and F.bits != 6 and F.exponent_bits > 0 and noise is None
    PAIRED: tl.constexpr = CONVERTS and blocks.dtype == tl.bfloat16 and REFINE is None
    if PAIRED:
        even, odd = split_neighbours(blocks)
        blocks = pair_up(even, odd)
        top = largest_magnitudes(blocks)
    else:
        blocks = widen(blocks)
        top = _block_maxima(blocks, PTX)
    if SQUARE:
        top = _share_in_squares(top, F.block)
    scales = choose_scales(from_bits(top), global_scale, F, RULE)
    if REFINE is not None:
        scales = REFINE(blocks, scales, global_scale, F, RULE)
    if PAIRED:
        words = _words_of_pairs(blocks, scales, global_scale, F)
    elif CONVERTS:
        words = _words_of_floats(blocks, scales, global_scale, F)
    else:
        scaled = _in_steps(blocks, scales, global_scale, F)
        words = _pack_words(encode(scaled, F) if noise is None else encode_stochastically(scaled, noise, F), F)
    words = _drop_non_finite(words, top, blocks.shape[2])
    scales = tl.where(top < INFINITY_BITS, scales, 0x7F if F.has_relative_scales else 0xFF)
    ROWS: tl.constexpr = blocks.shape[0]
    return tl.reshape(words, (ROWS, words.shape[1] * words.shape[2])), tl.reshape(scales, (ROWS, blocks.shape[1]))


@triton.jit
def round_blocks(
    blocks: tl.tensor, global_scale: tl.tensor, F: tl.constexpr, RULE: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """The float32 values that `quantize_blocks` would give a product: for NVFP4, see HEADROOM."""
    blocks = widen(blocks)
    top = _block_maxima(blocks, PTX)
    scales = choose_scales(from_bits(top), global_scale, F, RULE)
    elements = nearest(_in_steps(blocks, scales, global_scale, F), F)
    scales = tl.where(top < INFINITY_BITS, scales, 0x7F if F.has_relative_scales else 0xFF)
    return elements * (decode_scale(scales, F) * (1 / HEADROOM if F.has_relative_scales else 1.0))
