// What AVX-512 adds to simd_avx2.h: the wide vectors of products and, with VNNI, fused integer dot products.
#pragma once

namespace mx {
namespace {

constexpr int REGISTERS = 32;

MX_INLINE WideF32 fma(WideF32 a, WideF32 b, WideF32 c) { return (WideF32)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)c); }
MX_INLINE WideF32 to_float(WideI32 values) { return __builtin_convertvector(values, WideF32); }

MX_INLINE WideU8 lookup(const Byte (&table)[16], WideU8 indices) {
  return (WideU8)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), (__m512i)indices);
}

MX_INLINE WideF32 signed_lookup(const float (&table)[8], WideU32 codes) {
  WideF32 both;
  MX_UNROLL
  for (int i = 0; i < WIDE_LANES; ++i) both[i] = i < 8 ? table[i] : -table[i - 8];
  return (WideF32)_mm512_permutexvar_ps((__m512i)codes, (__m512)both);
}

MX_INLINE WideI32 load_wide_i8(const void* from) { return (WideI32)_mm512_cvtepi8_epi32(load<__m128i>(from)); }
MX_INLINE WideI16 load_wide_i8_pair(const void* from) { return (WideI16)_mm512_cvtepi8_epi16(load<__m256i>(from)); }

MX_INLINE WidePair halves_to_wide_floats(WideI16 halves) {
  return {(WideF32)_mm512_cvtph_ps(_mm512_castsi512_si256((__m512i)halves)),
          (WideF32)_mm512_cvtph_ps(_mm512_extracti64x4_epi64((__m512i)halves, 1))};
}

template <int BITS>
MX_INLINE WideI16 load_wide_codes(const Byte* from) {
  const __m512i low = _mm512_castsi256_si512((__m256i)load_codes<BITS>(from));
  return (WideI16)_mm512_inserti64x4(low, (__m256i)load_codes<BITS>(from + 2 * BITS), 1);
}

MX_INLINE WideU8 load_wide_partial(const Byte* from, Index available) {
  return (WideU8)_mm512_maskz_loadu_epi8(_bzhi_u64(-1, min<Index>(available, WIDE_BYTES)), from);
}

MX_INLINE WideI32 alternate(WideI32 a, WideI32 b) {
  return (WideI32)_mm512_mask_blend_epi32(0xAAAA, (__m512i)a, (__m512i)b);
}

MX_INLINE WideI32 swap_neighbours(WideI32 v) { return (WideI32)_mm512_rol_epi64((__m512i)v, 32); }

template <int COUNT>
MX_INLINE WideI32 spread_bytes(const Byte* a, const Byte* b) {
  __m512i bytes;
  if constexpr (COUNT == 4) bytes = _mm512_mask_set1_epi32(_mm512_set1_epi32(load<int>(a)), 0xCCCC, load<int>(b));
  else bytes = _mm512_mask_set1_epi64(_mm512_set1_epi64(load<long long>(a)), 0xAA, load<long long>(b));
  return (WideI32)_mm512_shuffle_epi8(bytes, (__m512i)spread_sources<COUNT>());
}

MX_INLINE Quad sum_alternate_lanes(WideF32 a, WideF32 b) {
  const WideF32 wide = (WideF32)_mm512_unpacklo_epi64((__m512i)a, (__m512i)b) +
                       (WideF32)_mm512_unpackhi_epi64((__m512i)a, (__m512i)b);
  const F32 sums = (F32)_mm512_castsi512_si256((__m512i)wide) + (F32)_mm512_extracti64x4_epi64((__m512i)wide, 1);
  return _mm256_castps256_ps128(sums) + _mm256_extractf128_ps(sums, 1);
}

template <class Vector>
MX_INLINE void transpose(Vector (&rows)[WIDE_LANES]) {
  __m512i pairs[WIDE_LANES], quads[WIDE_LANES], octets[WIDE_LANES];
  MX_UNROLL
  for (int i = 0; i < WIDE_LANES; i += 2) {
    pairs[i] = _mm512_unpacklo_epi32((__m512i)rows[i], (__m512i)rows[i + 1]);
    pairs[i + 1] = _mm512_unpackhi_epi32((__m512i)rows[i], (__m512i)rows[i + 1]);
  }
  MX_UNROLL
  for (int i = 0; i < WIDE_LANES; i += 2) {
    const int source = i / 4 * 4 + i % 4 / 2;
    quads[i] = _mm512_unpacklo_epi64(pairs[source], pairs[source + 2]);
    quads[i + 1] = _mm512_unpackhi_epi64(pairs[source], pairs[source + 2]);
  }
  MX_UNROLL
  for (int i = 0; i < 8; ++i) {
    const int source = i / 4 * 8 + i % 4;
    octets[source] = _mm512_shuffle_i32x4(quads[source], quads[source + 4], 0x88);
    octets[source + 4] = _mm512_shuffle_i32x4(quads[source], quads[source + 4], 0xDD);
  }
  MX_UNROLL
  for (int i = 0; i < 8; ++i) {
    rows[i] = (Vector)_mm512_shuffle_i32x4(octets[i], octets[i + 8], 0x88);
    rows[i + 8] = (Vector)_mm512_shuffle_i32x4(octets[i], octets[i + 8], 0xDD);
  }
}

#ifdef MX_ISA_avx512bw

constexpr const char* ISA_NAME = "avx512bw";
// A multiply and an add of 16-bit integers do no more than two fused multiply-adds of floats.
constexpr bool ROUNDS_FOR_TILES = false;

MX_INLINE void keep_in_register(WideI32& v) { asm("" : "+v"(v)); }

MX_INLINE WideI32 add_word_dots(WideI32 sum, WideI32 a, WideI32 b) {
  return sum + (WideI32)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}

MX_INLINE WideI32 add_byte_dots(WideI32 sum, WideI32 weights, WideI32 values) {
  return (WideI32)((WideU16)sum + (WideU16)_mm512_maddubs_epi16((__m512i)weights, (__m512i)values));
}

template <int FACTOR = 1>
MX_INLINE WideI32 finish_byte_dots(WideI32 sum) {
  return (WideI32)_mm512_madd_epi16((__m512i)sum, _mm512_set1_epi16(FACTOR));
}

#else

constexpr const char* ISA_NAME = "avx512";
constexpr bool ROUNDS_FOR_TILES = true;

MX_INLINE void keep_in_register(WideI32&) {}

MX_INLINE WideI32 add_word_dots(WideI32 sum, WideI32 a, WideI32 b) {
  return (WideI32)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
}

MX_INLINE I32 start_byte_dots(I32 values) { return values; }

MX_INLINE I32 add_byte_dots(I32 sum, I32 weights, I32 values) {
  return (I32)_mm256_dpbusd_epi32((__m256i)sum, (__m256i)weights, (__m256i)values);
}

MX_INLINE WideI32 add_byte_dots(WideI32 sum, WideI32 weights, WideI32 values) {
  return (WideI32)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)values);
}

template <int FACTOR = 1, class Vector>
MX_INLINE Vector finish_byte_dots(Vector sum) {
  return sum * FACTOR;
}

#endif

}  // namespace
}  // namespace mx
