// What the bits mean: vector encoders and decoders for each element and scale type.
#pragma once

#include <limits>

#include "simd.h"

namespace mx {
namespace {

constexpr float NOT_A_NUMBER = std::numeric_limits<float>::quiet_NaN();

constexpr float power_of_two(int exponent) {
  float value = 1;
  for (; exponent > 0; --exponent) value *= 2;
  for (; exponent < 0; ++exponent) value /= 2;
  return value;
}

// A sign, EXPONENT_BITS and MANTISSA_BITS. Codes above MAX_CODE are infinite or NaN.
template <int EXPONENT_BITS, int MANTISSA_BITS, int MAX_CODE>
struct Minifloat {
  static constexpr int BITS = 1 + EXPONENT_BITS + MANTISSA_BITS, MANTISSA = MANTISSA_BITS;
  static constexpr int BIAS = (1 << (EXPONENT_BITS - 1)) - 1;
  static constexpr int MIN_EXPONENT = 1 - BIAS, MAX_EXPONENT = (MAX_CODE >> MANTISSA) - BIAS;
  static constexpr int MAX_BITS = (MAX_CODE << (23 - MANTISSA)) + ((127 - BIAS) << 23);
  // Codes are decoded as float16 bit patterns, which leaves them smaller by this factor.
  static constexpr float UNIT = power_of_two(15 - BIAS);
  // E4M3's NaN is the one code that float16 reads differently.
  static constexpr bool HIDES_NAN = MAX_CODE == 0x7E;

  static MX_INLINE I32 with_sign(I32 code, F32 values) {
    return code | (I32)((U32)values >> 31 << (BITS - 1));
  }

  static MX_INLINE I16 load_as_halves(const Byte* from) {
    constexpr std::uint16_t MASK = 0x8000 | ((1 << (BITS - 1)) - 1) << (10 - MANTISSA);
    if constexpr (BITS == 8) return (I16)((U16)load_i8_pair(from) << (10 - MANTISSA) & MASK);
    else return (I16)((U16)(load_codes<BITS>(from) >> (5 - EXPONENT_BITS)) & MASK);
  }

  // In units of UNIT, and blind to a hidden NaN.
  static MX_INLINE Pair decode_raw(const Byte* from) { return halves_to_floats(load_as_halves(from)); }

  static MX_INLINE Pair decode(const Byte* from) {
    I16 halves = load_as_halves(from);
    if constexpr (HIDES_NAN) halves |= ((halves & 0x3F80) == 0x3F80);
    const Pair raw = halves_to_floats(halves);
    return {raw.low * UNIT, raw.high * UNIT};
  }
};

using E2M1 = Minifloat<2, 1, 0x07>;
using E2M3 = Minifloat<2, 3, 0x1F>;
using E3M2 = Minifloat<3, 2, 0x1F>;
using E4M3 = Minifloat<4, 3, 0x7E>;
using E5M2 = Minifloat<5, 2, 0x7B>;

// Two's complement in steps of 1/64. Its magnitudes are those of a float with one binade.
struct Int8 {
  static constexpr int BITS = 8, MANTISSA = 6, MIN_EXPONENT = 0, MAX_EXPONENT = 0;
  static constexpr int MAX_BITS = 0x3FFE0000;
  static constexpr float UNIT = 0x1p-6f;
  static constexpr bool HIDES_NAN = false;

  static MX_INLINE I32 with_sign(I32 code, F32 values) { return ((I32)values < 0 ? -code : code) & 0xFF; }

  static MX_INLINE Pair decode_raw(const Byte* from) {
    return {to_float(load_i8(from)), to_float(load_i8(from + LANES))};
  }

  static MX_INLINE Pair decode(const Byte* from) {
    const Pair raw = decode_raw(from);
    return {raw.low * UNIT, raw.high * UNIT};
  }
};

// The code nearest to each magnitude, ties to even, saturating.
template <class Element>
MX_INLINE I32 encode_magnitude(I32 magnitude) {
  constexpr int SHIFT = 23 - Element::MANTISSA, LOWEST = (127 + Element::MIN_EXPONENT) << 23;
  magnitude = min(magnitude, splat(Element::MAX_BITS));
  const I32 binade = max(magnitude & INFINITY_BITS, splat(LOWEST));
  // Adding a number whose last bit is worth one step makes the processor do the rounding.
  const I32 pivot = binade + (SHIFT << 23);
  return (I32)((F32)magnitude + (F32)pivot) - pivot + ((binade - LOWEST) >> SHIFT);
}

template <class Element>
MX_INLINE I32 encode(F32 values) {
  return Element::with_sign(encode_magnitude<Element>(magnitude_bits(values)), values);
}

// Writes 4 * LANES codes as a little-endian bit stream.
template <int BITS>
MX_INLINE void store_codes(Byte* to, U8 codes) {
  if constexpr (BITS == 8) {
    store(to, codes);
  } else if constexpr (BITS == 4) {
    store_low_bytes(to, ((U16)codes | (U16)codes >> 4) & 0xFF);
  } else {
    const U32 pairs = (U32)(((U16)codes & 0x3F) | ((U16)codes >> 8 << 6));
    const U32 quads = (pairs & 0xFFF) | (pairs >> 16 << 12);
    for (int i = 0; i < LANES; ++i) {
      const std::uint32_t quad = quads[i];
      std::memcpy(to + 3 * i, &quad, 3);
    }
  }
}

struct ScaleTable {
  float values[256];
};

struct E8M0Scale {
  static constexpr int BLOCK = 32, NAN_CODE = 0xFF;
  static constexpr bool TWO_LEVEL = false;
  static constexpr ScaleTable TABLE = [] {
    ScaleTable table{};
    for (int code = 0; code < 256; ++code)
      table.values[code] = code == NAN_CODE ? NOT_A_NUMBER : power_of_two(code - 127);
    return table;
  }();

  static MX_INLINE F32 from_codes(I32 codes) {
    return (F32)(codes << 23 | ((((codes + 1) & 0xFE) == 0) & 0x400000));  // Codes 0 and 255.
  }

  static MX_INLINE Pair decode(const Byte* from) {
    return {from_codes(load_u8(from)), from_codes(load_u8(from + LANES))};
  }
};

struct E4M3Scale {
  static constexpr int BLOCK = 16, NAN_CODE = 0x7F;
  static constexpr bool TWO_LEVEL = true;
  static constexpr ScaleTable TABLE = [] {
    ScaleTable table{};
    for (int code = 0; code < 256; ++code) {
      const int exponent = code >> 3 & 15, steps = (code & 7) + (exponent ? 8 : 0);
      const float value = steps * power_of_two(max(exponent, 1) - 10);
      table.values[code] = (code & 0x7F) == NAN_CODE ? NOT_A_NUMBER : code & 0x80 ? -value : value;
    }
    return table;
  }();

  // For codes from 0 to 0x7E.
  static MX_INLINE F32 from_codes(I32 codes) {
    return codes < 8 ? to_float(codes) * 0x1p-9f : (F32)((codes << 20) + (120 << 23));
  }

  static MX_INLINE Pair decode(const Byte* from) { return E4M3::decode(from); }
};

template <class ElementType, class ScaleType>
struct Format {
  using Element = ElementType;
  using Scale = ScaleType;
  static constexpr int BLOCK = Scale::BLOCK;
  static constexpr Index bytes(Index elements) { return elements * Element::BITS >> 3; }
  static MX_INLINE float scale(Byte code) { return Scale::TABLE.values[code]; }
  static MX_INLINE float block_scale(const Byte* scales, Index block) { return scale(scales[block]); }
};

using MXFP8 = Format<E4M3, E8M0Scale>;
using MXFP8E5M2 = Format<E5M2, E8M0Scale>;
using MXFP4 = Format<E2M1, E8M0Scale>;
using NVFP4 = Format<E2M1, E4M3Scale>;

template <class Body>
MX_INLINE void with_format(Type type, const Body& body) {
  switch (type) {
    case Type::mxfp8: return body(MXFP8{});
    case Type::mxfp8_e5m2: return body(MXFP8E5M2{});
    case Type::mxfp6_e2m3: return body(Format<E2M3, E8M0Scale>{});
    case Type::mxfp6_e3m2: return body(Format<E3M2, E8M0Scale>{});
    case Type::mxint8: return body(Format<Int8, E8M0Scale>{});
    case Type::mxfp4: return body(MXFP4{});
    default: return body(NVFP4{});
  }
}

}  // namespace
}  // namespace mx
