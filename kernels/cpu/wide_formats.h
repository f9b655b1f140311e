// The decoders of formats.h that the inner loops of products need, for wide vectors.
#pragma once

#include "formats.h"

namespace mx {
namespace {

// 2 * WIDE_LANES elements in units of UNIT, and blind to a hidden NaN.
template <class Element>
MX_INLINE WidePair decode_wide(const Byte* from) {
  if constexpr (std::is_same_v<Element, Int8>) {
    return {to_float(load_wide_i8(from)), to_float(load_wide_i8(from + WIDE_LANES))};
  } else {
    constexpr int BITS = Element::BITS, MANTISSA = Element::MANTISSA;
    constexpr std::uint16_t MASK = 0x8000 | ((1 << (BITS - 1)) - 1) << (10 - MANTISSA);
    WideU16 halves;
    if constexpr (BITS == 8) halves = (WideU16)load_wide_i8_pair(from) << (10 - MANTISSA);
    else halves = (WideU16)(load_wide_codes<BITS>(from) >> (6 + MANTISSA - BITS));
    return halves_to_wide_floats((WideI16)(halves & MASK));
  }
}

// Int8's unit times each E8M0 scale. The other elements' units are above one, and would overflow.
constexpr ScaleTable INT8_STEPS = [] {
  ScaleTable table = E8M0Scale::TABLE;
  for (int code = 0; code < E8M0Scale::NAN_CODE; ++code) table.values[code] *= Int8::UNIT;
  return table;
}();

// The scales that one code in each lane stands for. It is right for positive normal numbers and for E4M3's
// subnormal ones. E8M0's smallest comes out as zero.
template <class Scale>
MX_INLINE WideF32 usual_scales(WideI32 codes) {
  if constexpr (Scale::TWO_LEVEL) {
    const WideF32 normal = (WideF32)((codes << 20) + (120 << 23));
    // The second is the subnormal reading, and the smaller just where that is the right one.
    return (WideF32)min((WideI32)normal, (WideI32)fma(normal, 2 - WideF32{}, -0x1p-6f - WideF32{}));
  } else {
    return (WideF32)(codes << 23);
  }
}

// The same for every code.
template <class Scale>
MX_INLINE WideF32 any_scales(WideI32 codes) {
  const WideI32 magnitude = codes & Scale::NAN_CODE;
  WideI32 bits = (WideI32)usual_scales<Scale>(magnitude);
  if constexpr (Scale::TWO_LEVEL) bits |= (WideI32)((WideU32)(codes & 0x80) << 24);
  else bits = max(bits, 0x400000 - WideI32{});
  return (WideF32)(bits | (magnitude == Scale::NAN_CODE));
}

}  // namespace
}  // namespace mx
