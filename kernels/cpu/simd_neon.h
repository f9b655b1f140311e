// The primitives of simd_portable.h for 64-bit Arm with the dot product extension.
#pragma once

#include <arm_neon.h>

namespace mx {
namespace {

constexpr const char* ISA_NAME = "neon";
constexpr int REGISTERS = 32;
constexpr bool HAS_WORD_DOTS = false, HAS_BYTE_DOTS = true, BYTE_WEIGHTS_ARE_UNSIGNED = false;
constexpr bool ROUNDS_FOR_TILES = true;

MX_INLINE F32 fma(F32 a, F32 b, F32 c) { return (F32)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
MX_INLINE void keep_in_register(I32& v) { asm("" : "+w"(v)); }

I32 add_word_dots(I32, I32, I32) = delete;
MX_INLINE I32 start_byte_dots(I32 values) { return values; }
MX_INLINE I32 add_byte_dots(I32 sum, I32 weights, I32 values) {
  return (I32)vdotq_s32((int32x4_t)sum, (int8x16_t)weights, (int8x16_t)values);
}
template <int FACTOR = 1>
MX_INLINE I32 finish_byte_dots(I32 sum) {
  return sum * FACTOR;
}

MX_INLINE U8 lookup(const Byte (&table)[16], U8 indices) { return (U8)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices); }

MX_INLINE WideF32 signed_lookup(const float (&table)[8], WideU32 codes) {
  const uint8x16x2_t bytes = {load<uint8x16_t>(table), load<uint8x16_t>(table + 4)};
  const U32 sources = (codes & 7) * 0x04040404 + 0x03020100;
  return (WideF32)((U32)vqtbl2q_u8(bytes, (uint8x16_t)sources) ^ codes >> 3 << 31);
}

MX_INLINE uint8x8_t load_32(const void* from) { return vcreate_u8(load<std::uint32_t>(from)); }
MX_INLINE I32 load_u8(const void* from) { return (I32)vmovl_u16(vget_low_u16(vmovl_u8(load_32(from)))); }
MX_INLINE I32 load_i8(const void* from) { return (I32)vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)load_32(from)))); }
MX_INLINE I32 load_u16(const void* from) { return (I32)vmovl_u16(load<uint16x4_t>(from)); }
MX_INLINE I16 load_i8_pair(const void* from) { return (I16)vmovl_s8(load<int8x8_t>(from)); }

template <int BITS>
MX_INLINE I16 load_codes(const Byte* from) {
  // Each lane takes the two bytes that hold its code, and shifts the code to the top.
  U8 sources;
  I16 shifts;
  MX_UNROLL
  for (int i = 0; i < 2 * LANES; ++i) {
    sources[2 * i] = i * BITS / 8;
    sources[2 * i + 1] = i * BITS / 8 + 1;
    shifts[i] = 16 - BITS - i * BITS % 8;
  }
  std::uint64_t stream = load<std::uint32_t>(from);
  if constexpr (BITS == 6) stream |= std::uint64_t{load<std::uint16_t>(from + 4)} << 32;
  return (I16)vshlq_u16((uint16x8_t)vqtbl1q_u8((uint8x16_t)vdupq_n_u64(stream), (uint8x16_t)sources), (int16x8_t)shifts);
}

MX_INLINE void store_u16(void* to, I32 v) { store(to, vmovn_s32((int32x4_t)v)); }

MX_INLINE U8 narrow_to_bytes(const I32 (&v)[4]) {
  const auto words = [](I32 a, I32 b) MX_LAMBDA { return (uint8x16_t)vuzp1q_u16((uint16x8_t)a, (uint16x8_t)b); };
  return (U8)vuzp1q_u8(words(v[0], v[1]), words(v[2], v[3]));
}

MX_INLINE void store_low_bytes(Byte* to, U16 v) { vst1_u8(to, vmovn_u16((uint16x8_t)v)); }

MX_INLINE F32 load_halves(const void* from) { return (F32)vcvt_f32_f16(load<float16x4_t>(from)); }

MX_INLINE Pair halves_to_floats(I16 v) {
  return {(F32)vcvt_f32_f16(vget_low_f16((float16x8_t)v)), (F32)vcvt_high_f32_f16((float16x8_t)v)};
}

MX_INLINE void store_halves(void* to, F32 v) { store(to, vcvt_f16_f32((float32x4_t)v)); }

template <class Vector>
MX_INLINE void transpose(Vector (&rows)[LANES]) {
  const uint32x4x2_t top = vtrnq_u32((uint32x4_t)rows[0], (uint32x4_t)rows[1]);
  const uint32x4x2_t bottom = vtrnq_u32((uint32x4_t)rows[2], (uint32x4_t)rows[3]);
  MX_UNROLL
  for (int i = 0; i < 2; ++i) {
    rows[i] = (Vector)vtrn1q_u64((uint64x2_t)top.val[i], (uint64x2_t)bottom.val[i]);
    rows[i + 2] = (Vector)vtrn2q_u64((uint64x2_t)top.val[i], (uint64x2_t)bottom.val[i]);
  }
}

template <int REPEAT>
MX_INLINE F32 load_repeated(const float* from) {
  return F32{from[0], from[1 / REPEAT], from[2 / REPEAT], from[3 / REPEAT]};
}

MX_INLINE WideI32 alternate(WideI32 a, WideI32 b) {
  return (WideI32)vbslq_s32((uint32x4_t)I32{-1, 0, -1, 0}, (int32x4_t)a, (int32x4_t)b);
}
MX_INLINE WideI32 swap_neighbours(WideI32 v) { return (WideI32)vrev64q_s32((int32x4_t)v); }
MX_INLINE void load_again(const void*) {}

template <int COUNT>
MX_INLINE WideI32 spread_bytes(const Byte* a, const Byte* b) {
  using Codes = std::conditional_t<COUNT == 1, Byte, std::uint16_t>;
  const uint32x4_t bytes = vdupq_n_u32(load<Codes>(a) | std::uint32_t{load<Codes>(b)} << 16);
  const U32 sources = U32{0, 2, COUNT - 1, COUNT + 1} | 0xFFFFFF00;
  return (WideI32)vqtbl1q_u8((uint8x16_t)bytes, (uint8x16_t)sources);
}

MX_INLINE Quad sum_alternate_lanes(WideF32 a, WideF32 b) {
  return (Quad)vzip1q_u64((uint64x2_t)a, (uint64x2_t)b) + (Quad)vzip2q_u64((uint64x2_t)a, (uint64x2_t)b);
}

MX_INLINE float sum_lanes(F32 v) { return vaddvq_f32((float32x4_t)v); }
MX_INLINE std::int32_t max_lane(I32 v) { return vmaxvq_s32((int32x4_t)v); }

}  // namespace
}  // namespace mx
