"""Device functions that search for block scales. They mirror `reference.searched_codes` step by step.

No multiplication feeds an addition, so the bytes do not depend on what the compiler fuses.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from mxtensor._backends.triton import casts
from mxtensor._backends.triton.elements import INFINITY_BITS, bits_of, decode_scale, from_bits
from mxtensor._formats import MXFP4, NVFP4, SEARCH_ERROR_LIMIT, Format, search_offsets

ERROR_LIMIT = tl.constexpr(SEARCH_ERROR_LIMIT)
NV_FIRST, NV_END = tl.constexpr(search_offsets(NVFP4).start), tl.constexpr(search_offsets(NVFP4).stop)
MX_FIRST, MX_END = tl.constexpr(search_offsets(MXFP4).start), tl.constexpr(search_offsets(MXFP4).stop)


@triton.jit
def shifted_codes(
    codes: tl.tensor, offset: tl.tensor, global_scale: tl.tensor, F: tl.constexpr, RULE: tl.constexpr
) -> tl.tensor:
    shifted = codes + offset
    if F.has_relative_scales:
        largest = decode_scale(tl.minimum(tl.maximum(shifted, 0), 0x7E), F) * F.max * global_scale
        usable = (shifted >= 1) & (shifted <= 0x7E) & (largest <= RULE.largest)
    else:
        usable = (shifted >= 0) & (shifted <= RULE.top_exponent_field - F.max_exponent)
    return tl.where(usable, shifted, codes)


@triton.jit
def errors_under(codes: tl.tensor, start: tl.tensor, sizes: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Each block's squared error. `sizes` are its magnitudes in steps of the scale `start`."""
    UNIT: tl.constexpr = 2.0 ** (10 + F.mantissa_bits - F.max_exponent)
    if F.has_relative_scales:
        scale, start_scale = decode_scale(codes, F), decode_scale(start, F)
        down, up = tl.div_rn(start_scale, scale), tl.div_rn(scale, start_scale)
    else:
        down, up = from_bits((127 + start - codes) << 23), from_bits((127 + codes - start) << 23)
    scaled = tl.minimum(sizes * down, F.max)
    binade = tl.maximum(bits_of(scaled) & INFINITY_BITS, (127 + F.min_exponent) << 23)
    pivot = from_bits(binade + ((23 - F.mantissa_bits) << 23))
    errors = ((scaled + pivot - pivot) * (up * UNIT)).to(tl.int32) - (sizes * UNIT).to(tl.int32)
    if F.bits > 4:  # FP4's sizes are too small to reach the limit.
        errors = tl.minimum(tl.abs(errors), ERROR_LIMIT)
    return tl.sum(errors * errors, 2, keep_dims=True)


@triton.jit
def searched_codes(
    blocks: tl.tensor, start: tl.tensor, global_scale: tl.tensor, F: tl.constexpr, RULE: tl.constexpr
) -> tl.tensor:
    FIRST: tl.constexpr = NV_FIRST if F.has_relative_scales else MX_FIRST
    END: tl.constexpr = NV_END if F.has_relative_scales else MX_END
    if F.has_relative_scales:
        sizes = tl.div_rn(tl.abs(blocks), decode_scale(start, F) * global_scale)
    else:
        sizes = tl.abs(blocks) * decode_scale(254 - start, F)
    sizes = tl.minimum(sizes, 4 * 2.0**F.max_exponent)
    best, least = start, errors_under(start, start, sizes, F)
    for offset in range(FIRST, END):
        if offset != 0:
            codes = shifted_codes(start, offset, global_scale, F, RULE)
            errors = errors_under(codes, start, sizes, F)
            best, least = tl.where(errors < least, codes, best), tl.minimum(errors, least)
    return best


def quantize(x: Tensor, format: Format, rule: str, global_scale: Tensor | None, layout: str) -> tuple[Tensor, Tensor]:
    return casts.quantize(x, format, "even", global_scale, layout, refine=searched_codes)
