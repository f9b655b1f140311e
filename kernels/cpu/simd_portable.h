// The vector primitives in plain C++, for any little-endian processor. This file also defines them.
#pragma once

namespace mx {
namespace {

constexpr const char* ISA_NAME = "portable";
constexpr int REGISTERS = 16;
constexpr bool HAS_WORD_DOTS = true, HAS_BYTE_DOTS = false, BYTE_WEIGHTS_ARE_UNSIGNED = false;
constexpr bool ROUNDS_FOR_TILES = false;  // Whether a tile multiplies 15-bit integers faster than floats.

MX_INLINE F32 fma(F32 a, F32 b, F32 c) { return a * b + c; }

// Stops the compiler from regrouping a chain of integer sums into more registers than there are.
MX_INLINE void keep_in_register(I32&) {}

// Adds to each lane the dot product of the signed BITS-bit fields in that lane of `a` and `b`.
template <int BITS>
MX_INLINE I32 add_dots(I32 sum, I32 a, I32 b) {
  MX_UNROLL
  for (int shift = 0; shift < 32; shift += BITS)
    sum += ((I32)((U32)a << shift) >> (32 - BITS)) * ((I32)((U32)b << shift) >> (32 - BITS));
  return sum;
}

MX_INLINE I32 add_word_dots(I32 sum, I32 a, I32 b) { return add_dots<16>(sum, a, b); }

// Sums of byte products are opaque from start to finish, and on x86 must stay within 16 bits.
MX_INLINE I32 start_byte_dots(I32 values) { return values; }
MX_INLINE I32 add_byte_dots(I32 sum, I32 weights, I32 values) { return add_dots<8>(sum, weights, values); }
template <int FACTOR = 1>
MX_INLINE I32 finish_byte_dots(I32 sum) {
  return sum * FACTOR;
}

// `table[index]` for indices below 16. Inlined, its scalar loads would double the time to compile.
inline __attribute__((noinline)) U8 lookup(const Byte (&table)[16], U8 indices) {
  U8 found;
  for (int i = 0; i < VECTOR_BYTES; ++i) found[i] = table[indices[i]];
  return found;
}

// `table[code & 7]`, negated where `code & 8` is set.
MX_INLINE WideF32 signed_lookup(const float (&table)[8], WideU32 codes) {
  WideF32 found;
  for (int i = 0; i < WIDE_LANES; ++i) found[i] = table[codes[i] & 7];
  return (WideF32)((WideU32)found ^ codes >> 3 << 31);
}

template <class Vector, class Source>
MX_INLINE Vector widen(const void* from) {
  Vector wide;
  for (unsigned i = 0; i < sizeof wide / sizeof wide[0]; ++i)
    wide[i] = load<Source>(static_cast<const Byte*>(from) + i * sizeof(Source));
  return wide;
}

MX_INLINE I32 load_u8(const void* from) { return widen<I32, std::uint8_t>(from); }
MX_INLINE I32 load_i8(const void* from) { return widen<I32, std::int8_t>(from); }
MX_INLINE I32 load_u16(const void* from) { return widen<I32, std::uint16_t>(from); }
MX_INLINE I16 load_i8_pair(const void* from) { return widen<I16, std::int8_t>(from); }

// 2 * LANES codes of BITS bits, each at the top of a 16-bit lane. The bits below it are arbitrary.
template <int BITS>
MX_INLINE I16 load_codes(const Byte* from) {
  std::uint64_t stream = 0;
  std::memcpy(&stream, from, 2 * LANES * BITS / 8);
  U16 codes;
  for (int i = 0; i < 2 * LANES; ++i) codes[i] = stream >> (i * BITS) << (16 - BITS);
  return (I16)codes;
}

MX_INLINE void store_u16(void* to, I32 values) {
  for (int i = 0; i < LANES; ++i) store<std::uint16_t>(static_cast<Byte*>(to) + 2 * i, values[i]);
}

// 4 * LANES values below 256, in order.
MX_INLINE U8 narrow_to_bytes(const I32 (&values)[4]) {
  U8 bytes;
  for (int i = 0; i < VECTOR_BYTES; ++i) bytes[i] = values[i / LANES][i % LANES];
  return bytes;
}

// The low byte of each 16-bit lane, whose high byte is zero.
MX_INLINE void store_low_bytes(Byte* to, U16 values) {
  for (int i = 0; i < 2 * LANES; ++i) to[i] = values[i];
}

MX_INLINE F32 half_to_float(I32 halves) {
  const I32 magnitude = halves & 0x7FFF;
  const I32 normal = (magnitude << 13) + (magnitude >= 0x7C00 ? splat(224 << 23) : splat(112 << 23));
  const I32 subnormal = (I32)(to_float(magnitude) * 0x1p-24f);
  return (F32)((magnitude < 0x400 ? subnormal : normal) | (I32)((U32)(halves & 0x8000) << 16));
}

MX_INLINE F32 load_halves(const void* from) { return half_to_float(load_u16(from)); }

MX_INLINE Pair halves_to_floats(I16 halves) {
  return {load_halves(&halves), load_halves(reinterpret_cast<Byte*>(&halves) + 2 * LANES)};
}

MX_INLINE void store_halves(void* to, F32 values) {
  const I32 magnitude = magnitude_bits(values);
  const I32 bounded = min(magnitude, splat(0x47800000));  // 65536 becomes infinity.
  const I32 normal = (bounded - (112 << 23) + 0xFFF + ((bounded >> 13) & 1)) >> 13;
  const I32 subnormal = (I32)((F32)bounded + 0.5f) - 0x3F000000;
  const I32 finite = bounded < (113 << 23) ? subnormal : normal;
  store_u16(to, (magnitude > INFINITY_BITS ? splat(0x7E00) : finite) | (((I32)values >> 16) & 0x8000));
}

template <class Vector>
MX_INLINE void transpose(Vector (&rows)[LANES]) {
  for (int i = 0; i < LANES; ++i)
    for (int j = 0; j < i; ++j) {
      const auto held = rows[i][j];
      rows[i][j] = rows[j][i];
      rows[j][i] = held;
    }
}

// Lane i gets `from[i / REPEAT]`. It may read four floats.
template <int REPEAT>
MX_INLINE F32 load_repeated(const float* from) {
  F32 values;
  for (int i = 0; i < LANES; ++i) values[i] = from[i / REPEAT];
  return values;
}

// The even lanes of `a` and the odd ones of `b`.
MX_INLINE WideI32 alternate(WideI32 a, WideI32 b) { return WideI32{a[0], b[1], a[2], b[3]}; }
MX_INLINE WideI32 swap_neighbours(WideI32 v) { return WideI32{v[1], v[0], v[3], v[2]}; }

// Where an instruction loads an operand for free, this stops the compiler from keeping that one in a register.
MX_INLINE void load_again(const void*) {}

// COUNT bytes of `a` spread evenly over the even lanes, and as many of `b` over the odd ones.
template <int COUNT>
MX_INLINE WideI32 spread_bytes(const Byte* a, const Byte* b) {
  return WideI32{a[0], b[0], a[COUNT - 1], b[COUNT - 1]};
}

// The sums of the even lanes of `a`, of its odd lanes, and the same for `b`.
MX_INLINE Quad sum_alternate_lanes(WideF32 a, WideF32 b) { return Quad{a[0] + a[2], a[1] + a[3], b[0] + b[2], b[1] + b[3]}; }

MX_INLINE float sum_lanes(F32 v) { return (v[0] + v[2]) + (v[1] + v[3]); }
MX_INLINE std::int32_t max_lane(I32 v) { return max(max(v[0], v[2]), max(v[1], v[3])); }

}  // namespace
}  // namespace mx
