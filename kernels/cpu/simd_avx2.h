// The primitives of simd_portable.h for AVX2 with FMA and F16C.
#pragma once

// GCC 12 warns about the undefined vectors in its own AVX-512 header.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#pragma GCC diagnostic ignored "-Wuninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop

namespace mx {
namespace {

#ifdef MX_ISA_avx2
constexpr const char* ISA_NAME = "avx2";
constexpr int REGISTERS = 16;
constexpr bool ROUNDS_FOR_TILES = true;
#endif
constexpr bool HAS_WORD_DOTS = true, HAS_BYTE_DOTS = true, BYTE_WEIGHTS_ARE_UNSIGNED = true;

MX_INLINE __m128i low_half(I32 v) { return _mm256_castsi256_si128((__m256i)v); }
MX_INLINE __m128i high_half(I32 v) { return _mm256_extracti128_si256((__m256i)v, 1); }
MX_INLINE __m128i load_64(const void* from) { return _mm_cvtsi64_si128(load<long long>(from)); }

MX_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
MX_INLINE void keep_in_register(I32& v) { asm("" : "+v"(v)); }

#ifndef MX_ISA_avx512
MX_INLINE I32 add_word_dots(I32 sum, I32 a, I32 b) { return sum + (I32)_mm256_madd_epi16((__m256i)a, (__m256i)b); }

MX_INLINE I32 start_byte_dots(I32 values) { return values & 0xFFFF; }
MX_INLINE I32 add_byte_dots(I32 sum, I32 weights, I32 values) {
  return (I32)((U16)sum + (U16)_mm256_maddubs_epi16((__m256i)weights, (__m256i)values));
}
template <int FACTOR = 1>
MX_INLINE I32 finish_byte_dots(I32 sum) {
  return (I32)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(FACTOR));
}
#endif

MX_INLINE U8 lookup(const Byte (&table)[16], U8 indices) {
  return (U8)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), (__m256i)indices);
}

MX_INLINE I32 load_u8(const void* from) { return (I32)_mm256_cvtepu8_epi32(load_64(from)); }
MX_INLINE I32 load_i8(const void* from) { return (I32)_mm256_cvtepi8_epi32(load_64(from)); }
MX_INLINE I32 load_u16(const void* from) { return (I32)_mm256_cvtepu16_epi32(load<__m128i>(from)); }
MX_INLINE I16 load_i8_pair(const void* from) { return (I16)_mm256_cvtepi8_epi16(load<__m128i>(from)); }

template <int BITS>
MX_INLINE I16 load_codes(const Byte* from) {
  // Each lane takes the two bytes that hold its code, and a multiply shifts the code to the top.
  U8 sources;
  U16 shifts;
  MX_UNROLL
  for (int i = 0; i < 2 * LANES; ++i) {
    const int byte = i * BITS / 8 - (BITS == 6 && i >= LANES ? 4 : 0);
    sources[2 * i] = byte;
    sources[2 * i + 1] = byte + 1;
    shifts[i] = 1 << (16 - BITS - i * BITS % 8);
  }
  __m256i bytes = _mm256_set1_epi64x(load<long long>(from));
  if constexpr (BITS == 6)
    bytes = _mm256_blend_epi32(bytes, _mm256_set1_epi64x(load<long long>(from + 4)), 0xF0);
  return (I16)_mm256_mullo_epi16(_mm256_shuffle_epi8(bytes, (__m256i)sources), (__m256i)shifts);
}

MX_INLINE void store_u16(void* to, I32 v) { store(to, _mm_packus_epi32(low_half(v), high_half(v))); }

MX_INLINE U8 narrow_to_bytes(const I32 (&v)[4]) {
  const __m256i bytes = _mm256_packus_epi16(_mm256_packs_epi32((__m256i)v[0], (__m256i)v[1]),
                                            _mm256_packs_epi32((__m256i)v[2], (__m256i)v[3]));
  return (U8)_mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

MX_INLINE void store_low_bytes(Byte* to, U16 v) {
  store(to, _mm_packus_epi16(low_half((I32)v), high_half((I32)v)));
}

MX_INLINE F32 load_halves(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

MX_INLINE Pair halves_to_floats(I16 v) {
  return {_mm256_cvtph_ps(low_half((I32)v)), _mm256_cvtph_ps(high_half((I32)v))};
}

MX_INLINE void store_halves(void* to, F32 v) { store(to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }

template <class Vector>
MX_INLINE void transpose(Vector (&rows)[LANES]) {
  __m256i pairs[LANES], quads[LANES];
  MX_UNROLL
  for (int i = 0; i < LANES; i += 2) {
    pairs[i] = _mm256_unpacklo_epi32((__m256i)rows[i], (__m256i)rows[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_epi32((__m256i)rows[i], (__m256i)rows[i + 1]);
  }
  MX_UNROLL
  for (int i = 0; i < LANES; i += 2) {
    const int source = i / 4 * 4 + i % 4 / 2;
    quads[i] = _mm256_unpacklo_epi64(pairs[source], pairs[source + 2]);
    quads[i + 1] = _mm256_unpackhi_epi64(pairs[source], pairs[source + 2]);
  }
  MX_UNROLL
  for (int i = 0; i < 4; ++i) {
    rows[i] = (Vector)_mm256_permute2x128_si256(quads[i], quads[i + 4], 0x20);
    rows[i + 4] = (Vector)_mm256_permute2x128_si256(quads[i], quads[i + 4], 0x31);
  }
}

template <int REPEAT>
MX_INLINE F32 load_repeated(const float* from) {
  const I32 sources = I32{0, 1, 2, 3, 4, 5, 6, 7} / REPEAT;
  return _mm256_permutevar_ps(_mm256_broadcast_ps(reinterpret_cast<const __m128*>(from)), (__m256i)sources);
}

MX_INLINE void load_again(const void* from) { asm("" : "+m"(*static_cast<WideU8*>(const_cast<void*>(from)))); }

// For a byte shuffle of the codes of `spread_bytes`, with those of `b` eight bytes after those of `a`.
template <int COUNT>
MX_INLINE WideU32 spread_sources() {
  WideU32 sources;
  MX_UNROLL
  for (int i = 0; i < WIDE_LANES; ++i) sources[i] = 0xFFFFFF00 | (i % 2 * 8 + i * COUNT / WIDE_LANES);
  return sources;
}

#ifdef MX_ISA_avx2
MX_INLINE WideF32 signed_lookup(const float (&table)[8], WideU32 codes) {
  return (WideF32)((U32)_mm256_permutevar8x32_ps(load<__m256>(table), (__m256i)codes) ^ codes >> 3 << 31);
}

MX_INLINE WideI32 alternate(WideI32 a, WideI32 b) { return (WideI32)_mm256_blend_epi32((__m256i)a, (__m256i)b, 0xAA); }
MX_INLINE WideI32 swap_neighbours(WideI32 v) { return (WideI32)_mm256_shuffle_epi32((__m256i)v, 0xB1); }

template <int COUNT>
MX_INLINE WideI32 spread_bytes(const Byte* a, const Byte* b) {
  const auto everywhere = [](const Byte* from) MX_LAMBDA {
    return COUNT == 2 ? _mm256_set1_epi16(load<std::int16_t>(from)) : _mm256_set1_epi32(load<std::int32_t>(from));
  };
  const __m256i bytes = _mm256_blend_epi32(everywhere(a), everywhere(b), 0xCC);
  return (WideI32)_mm256_shuffle_epi8(bytes, (__m256i)spread_sources<COUNT>());
}

MX_INLINE Quad sum_alternate_lanes(WideF32 a, WideF32 b) {
  const F32 sums = _mm256_shuffle_ps(a, b, 0x44) + _mm256_shuffle_ps(a, b, 0xEE);
  return _mm256_castps256_ps128(sums) + _mm256_extractf128_ps(sums, 1);
}
#endif

MX_INLINE float sum_lanes(F32 v) {
  __m128 sums = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
  sums += _mm_movehl_ps(sums, sums);
  return sums[0] + sums[1];
}

MX_INLINE std::int32_t max_lane(I32 v) {
  __m128i most = _mm_max_epi32(low_half(v), high_half(v));
  most = _mm_max_epi32(most, _mm_shuffle_epi32(most, 0x4E));
  return _mm_cvtsi128_si32(_mm_max_epi32(most, _mm_shuffle_epi32(most, 0xB1)));
}

}  // namespace
}  // namespace mx
