"""Device functions for single values: float widths, element codes and scale codes.

Codes are int32 and values float32. Integer operations do the conversions, because they give the
same bits on every card and in the interpreter.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import triton
import triton.language as tl

from mxtensor._backends.triton.launch import INTERPRETED
from mxtensor._formats import MXFP8, Format

INFINITY_BITS = tl.constexpr(0x7F800000)
# Products take NVFP4 operands without their global scale and divided by this, which brings their largest
# value, 2688, near 1. A sum then overflows only where the result would.
HEADROOM = tl.constexpr(2048.0)


@dataclass(frozen=True)
class Codec:
    """A format, as the compile-time constant that device functions take."""

    element: str
    bits: int
    exponent_bits: int
    mantissa_bits: int
    min_exponent: int
    max_exponent: int
    max_code: int
    max: float
    block: int
    has_relative_scales: bool  # E4M3 ones under an outer scale, and not powers of two.


@cache
def codec(format: Format) -> Codec:
    e = format.element
    limits = e.min_exponent, e.max_exponent, e.max_code, e.max
    return Codec(e.name, e.bits, e.exponent_bits, e.mantissa_bits, *limits, format.block, format.scale.is_relative)


# The compiler wants global constants wrapped, and the interpreter cannot see through the wrapper.
E4M3 = codec(MXFP8) if INTERPRETED.value else tl.constexpr(codec(MXFP8))


@triton.jit
def bits_of(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def truncate(values: tl.tensor) -> tl.tensor:
    """The upper half of each float32, as bfloat16."""
    return (bits_of(values) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def widen(values: tl.tensor) -> tl.tensor:
    """Any float type to float32, subnormals included."""
    if values.dtype == tl.bfloat16:
        wide = from_bits(values.to(tl.int16, bitcast=True).to(tl.int32) << 16)
    else:
        wide = values.to(tl.float32)
    return wide


@triton.jit
def narrow(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """float32 to any float type, to nearest even."""
    if INTERPRETED and DTYPE.is_bf16():
        bits = bits_of(values)
        result = truncate(from_bits(tl.where(values != values, 0x7FC00000, bits + 0x7FFF + ((bits >> 16) & 1))))
    else:
        result = values.to(DTYPE)
    return result


@triton.jit
def encode(values: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """The nearest code to each value that is not NaN, ties to even, saturating."""
    DROPPED: tl.constexpr = 23 - F.mantissa_bits
    LOWEST: tl.constexpr = (127 + F.min_exponent) << 23
    magnitude = tl.minimum(tl.abs(values), F.max)
    binade = tl.maximum(bits_of(magnitude) & INFINITY_BITS, LOWEST)
    # Adding a number whose last place is one step rounds to whole steps, and leaves their count in the low bits.
    steps = bits_of(magnitude + from_bits(binade + (DROPPED << 23)))
    codes = (steps + (binade >> DROPPED) - (LOWEST >> DROPPED)) & 0xFF
    if F.exponent_bits == 0:
        codes = tl.where(values < 0, -codes, codes) & 0xFF
    else:
        codes |= (bits_of(values) >> 31) & (1 << (F.bits - 1))
    return codes


@triton.jit
def encode_stochastically(values: tl.tensor, noise: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """`noise` is 24 random bits a value."""
    LOWEST: tl.constexpr = 127 + F.min_exponent
    magnitude = tl.minimum(tl.abs(values), F.max)
    binade = tl.maximum(bits_of(magnitude) >> 23, LOWEST)
    fractions = (magnitude * from_bits((254 + F.mantissa_bits + 24 - binade) << 23)).to(tl.int32)
    codes = ((fractions + noise) >> 24) + ((binade - LOWEST) << F.mantissa_bits)
    return codes | ((bits_of(values) >> 31) & (1 << (F.bits - 1)))


@triton.jit
def nearest(values: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """What the code that `encode` gives decodes to, but for the sign of an integer zero."""
    magnitude = tl.minimum(tl.abs(values), F.max)
    binade = tl.maximum(bits_of(magnitude) & INFINITY_BITS, (127 + F.min_exponent) << 23)
    pivot = from_bits(binade + ((23 - F.mantissa_bits) << 23))
    return from_bits(bits_of(magnitude + pivot - pivot) | (bits_of(values) & -0x80000000))


@triton.jit
def decode(codes: tl.tensor, F: tl.constexpr) -> tl.tensor:
    if F.exponent_bits == 0:
        values = ((codes << 24) >> 24).to(tl.float32) * (1.0 / (1 << F.mantissa_bits))
    else:
        magnitude = codes & ((1 << (F.bits - 1)) - 1)
        # With the mantissas aligned, subnormal codes are subnormal floats, and one factor rebiases them all.
        bits = (magnitude << (23 - F.mantissa_bits)) | ((codes >> (F.bits - 1)) << 31)
        if F.bits == 8:
            bits = tl.where(magnitude > F.max_code, bits | INFINITY_BITS, bits)
        values = from_bits(bits) * (2.0 ** (126 + F.min_exponent))
    return values


@triton.jit
def decode_scale(codes: tl.tensor, F: tl.constexpr) -> tl.tensor:
    if F.has_relative_scales:
        scales = decode(codes, E4M3)
    else:
        # The top mantissa bit turns code 0 into 2^-127 and code 255 into NaN.
        scales = from_bits((codes << 23) | tl.where((codes == 0) | (codes == 255), 0x400000, 0))
    return scales
