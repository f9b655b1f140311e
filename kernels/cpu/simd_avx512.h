// What AVX-512 adds to simd_avx2.h: tiles twice as wide and, with VNNI, fused integer dot products.
// The kernels that wait on memory keep to 256 bits.
#pragma once

namespace mx {
namespace {

MX_INLINE WideF32 fma(WideF32 a, WideF32 b, WideF32 c) { return (WideF32)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)c); }
MX_INLINE WideF32 to_float(WideI32 values) { return __builtin_convertvector(values, WideF32); }

#ifdef MX_ISA_avx512bw

constexpr const char* ISA_NAME = "avx512bw";

MX_INLINE void keep_in_register(WideI32& v) { asm("" : "+v"(v)); }

MX_INLINE WideI32 add_word_dots(WideI32 sum, WideI32 a, WideI32 b) {
  return sum + (WideI32)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}

MX_INLINE WideI32 add_byte_dots(WideI32 sum, WideI32 weights, WideI32 values) {
  return (WideI32)_mm512_add_epi16((__m512i)sum, _mm512_maddubs_epi16((__m512i)weights, (__m512i)values));
}

MX_INLINE WideI32 finish_byte_dots(WideI32 sum) { return (WideI32)_mm512_madd_epi16((__m512i)sum, _mm512_set1_epi16(1)); }

#else

constexpr const char* ISA_NAME = "avx512";

MX_INLINE void keep_in_register(WideI32&) {}

MX_INLINE I32 add_word_dots(I32 sum, I32 a, I32 b) {
  return (I32)_mm256_dpwssd_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
}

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

template <class Vector>
MX_INLINE Vector finish_byte_dots(Vector sum) {
  return sum;
}

#endif

}  // namespace
}  // namespace mx
