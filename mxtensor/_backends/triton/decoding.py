"""Device functions that turn packed weights into bfloat16 tensor-core operands, in registers.

An element times its block scale has at most eight significant bits, so bfloat16 holds it exactly.
Two neighbours are decoded at once, as the halves of an int32.
"""

from __future__ import annotations

from functools import cache

import triton
import triton.language as tl

from mxtensor._backends.triton.elements import HEADROOM, bits_of, decode, decode_scale, from_bits, truncate, widen
from mxtensor._backends.triton.launch import INTERPRETED
from mxtensor._backends.triton.scale_words import load_scale_words
from mxtensor._backends.triton.tiles import PackedRows, join_pairs, load_bytes, load_code_pairs, load_scales

BOTH = tl.constexpr(0x10001)  # Copies a number into both halves.
SIGNS = tl.constexpr(-0x7FFF8000)  # 0x80008000
UPPER = tl.constexpr(-0x10000)  # 0xFFFF0000


@triton.jit
def _code_bits(pairs: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Two codes to two bfloat16 values, each too small by 2^(126 + min_exponent). Subnormals stay subnormal."""
    SHIFT: tl.constexpr = 7 - F.mantissa_bits
    bits = (pairs << SHIFT) & ((((1 << (F.bits - 1)) - 1) << SHIFT) * BOTH)
    if F.bits == 8:
        # Codes above the largest number carry into the next bit, which then fills the exponent.
        carries = (bits + ((0x7F - F.max_code) << SHIFT) * BOTH) & ((0x80 << SHIFT) * BOTH)
        bits += carries * ((1 << (8 - F.exponent_bits)) - 1)
    return bits | ((pairs << (16 - F.bits)) & SIGNS)


@triton.jit
def _nibble_bits(both: tl.tensor) -> tl.tensor:
    """`_code_bits` for a byte of two E2M1 codes. Each product makes two copies of it that do not overlap."""
    return ((both * 0x40040) & 0x01C001C0) | ((both * 0x1001000) & SIGNS)


@triton.jit
def _multiply_pairs(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        low, high = from_bits(left << 16) * from_bits(right << 16), from_bits(left & UPPER) * from_bits(right & UPPER)
        products = ((bits_of(low) >> 16) & 0xFFFF) | (bits_of(high) & UPPER)
    else:
        # sm_80 has no mul.bf16x2. Adding -0 changes nothing.
        MULTIPLY: tl.constexpr = "{ .reg .b32 z; mov.b32 z, 0x80008000; fma.rn.bf16x2 $0, $1, $2, z; }"
        products = tl.inline_asm_elementwise(MULTIPLY, "=r,r,r", [left, right], tl.int32, is_pure=True, pack=1)
    return products


@triton.jit
def _scaled(bits: tl.tensor, scales: tl.tensor, F: tl.constexpr, PTX: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The bfloat16 values of `_code_bits` under float32 `scales`: the even ones and the odd ones."""
    REBIAS: tl.constexpr = 126 + F.min_exponent
    if F.has_relative_scales:  # These scales are small enough to carry the rebiasing factor.
        scales *= 2.0**REBIAS / HEADROOM
    if PTX:
        if not F.has_relative_scales:
            bits = _multiply_pairs(bits, tl.full(bits.shape, ((127 + REBIAS) << 7) * BOTH, tl.int32))
        upper = bits_of(scales).to(tl.uint32) >> 16
        bits = _multiply_pairs(bits, (upper * BOTH).to(tl.int32))
        even = bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
        odd = (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        low, high = from_bits(bits << 16), from_bits(bits & UPPER)
        if not F.has_relative_scales:
            low, high = low * 2.0**REBIAS, high * 2.0**REBIAS
        even, odd = truncate(low * scales), truncate(high * scales)
    return even, odd


@triton.jit
def load_operand(
    packed: PackedRows,
    matrix: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    WIDTH: tl.constexpr,
    F: tl.constexpr,
    SWIZZLED: tl.constexpr,
    WORDS: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """A tile in bfloat16. `PTX` allows NVIDIA assembly. NVFP4 comes divided by HEADROOM."""
    ROWS: tl.constexpr = rows.shape[0]
    if WORDS:
        scale_codes = load_scale_words(packed, matrix, rows, live, start, WIDTH, F, SWIZZLED)
    else:
        scale_codes = load_scales(packed, matrix, rows, live, start, WIDTH, F, SWIZZLED).to(tl.int32)
    scales = decode_scale(scale_codes, F)[:, :, None]
    scales = tl.reshape(tl.broadcast_to(scales, (ROWS, WIDTH // F.block, F.block // 2)), (ROWS, WIDTH // 2))
    if F.bits == 4:
        both = load_bytes(packed, matrix, rows, live, start, WIDTH, F).to(tl.int32)
        even, odd = _scaled(_nibble_bits(both), scales, F, PTX)
    else:
        first, second = load_code_pairs(packed, matrix, rows, live, start, WIDTH, F)
        if F.exponent_bits == 0:
            even, odd = truncate(decode(first, F) * scales), truncate(decode(second, F) * scales)
        else:
            even, odd = _scaled(_code_bits(first | (second << 16), F), scales, F, PTX)
    return join_pairs(even, odd)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, sums: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        sums = tl.dot(widen(left), widen(right), sums)
    else:
        sums = tl.dot(left, right, sums)
    return sums


@cache
def has_racing_assembler() -> bool:
    """Before 13.3, ptxas reuses the registers of a `wgmma`'s left operand while the instruction still reads them."""
    from triton.backends.nvidia.compiler import get_ptxas

    return tuple(map(int, get_ptxas(90).version.split(".")[:2])) < (13, 3)


@triton.jit
def awaited(sums: tl.tensor) -> tl.tensor:
    """Uses the sums, at no cost, so that Triton waits for every `wgmma` before it decodes the next weights."""
    if not INTERPRETED:
        sums = tl.inline_asm_elementwise("", "=r,0", [sums], tl.float32, is_pure=True, pack=1)
    return sums
