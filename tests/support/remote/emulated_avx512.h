// Forced in front of the core's sources: SIMDe stands in for the instructions that AVX2 lacks.
#include <immintrin.h>

#include <cstdint>
#include <simde/x86/avx512/setzero.h>  // First, since insert.h forgets it.
#include <simde/x86/avx512/blend.h>
#include <simde/x86/avx512/broadcast.h>
#include <simde/x86/avx512/cast.h>
#include <simde/x86/avx512/cvt.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/dpwssd.h>
#include <simde/x86/avx512/extract.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/insert.h>
#include <simde/x86/avx512/permutexvar.h>
#include <simde/x86/avx512/rol.h>
#include <simde/x86/avx512/set1.h>
#include <simde/x86/avx512/shuffle.h>
#include <simde/x86/avx512/unpackhi.h>
#include <simde/x86/avx512/unpacklo.h>

// Inlined into every unrolled tile, the stand-ins would take many minutes to compile.
template <auto FUNCTION, class... Arguments>
__attribute__((noinline)) auto out_of_line(Arguments... arguments) {
  return FUNCTION(arguments...);
}

// These few are missing from SIMDe 0.7.
inline simde__m512i from_halves(__m256i low, __m256i high) {
  return simde_mm512_inserti64x4(simde_mm512_castsi256_si512(low), high, 1);
}

inline simde__m512i widen_bytes(__m128i bytes) {
  return from_halves(_mm256_cvtepi8_epi32(bytes), _mm256_cvtepi8_epi32(_mm_srli_si128(bytes, 8)));
}

inline simde__m512i widen_halves(__m256i halves) {
  return from_halves((__m256i)_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
                     (__m256i)_mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)));
}

inline simde__m512i load_masked_bytes(std::uint64_t mask, const void* from) {
  simde__m512i bytes = {};
  for (int i = 0; i < 64; ++i)
    if (mask >> i & 1) reinterpret_cast<char*>(&bytes)[i] = static_cast<const char*>(from)[i];
  return bytes;
}

#define __m512 simde__m512
#define __m512i simde__m512i
#undef _mm512_extracti64x4_epi64
#undef _mm512_inserti64x4
#undef _mm512_mask_blend_epi32
#undef _mm512_rol_epi64
#undef _mm512_shuffle_i32x4
#define _mm256_dpbusd_epi32 out_of_line<simde_mm256_dpbusd_epi32>
#define _mm512_broadcast_i32x4 out_of_line<simde_mm512_broadcast_i32x4>
#define _mm512_castsi256_si512 out_of_line<simde_mm512_castsi256_si512>
#define _mm512_castsi512_si256 out_of_line<simde_mm512_castsi512_si256>
#define _mm512_cvtepi8_epi16 out_of_line<simde_mm512_cvtepi8_epi16>
#define _mm512_cvtepi8_epi32 out_of_line<widen_bytes>
#define _mm512_cvtph_ps out_of_line<widen_halves>
#define _mm512_dpbusd_epi32 out_of_line<simde_mm512_dpbusd_epi32>
#define _mm512_dpwssd_epi32 out_of_line<simde_mm512_dpwssd_epi32>
#define _mm512_extracti64x4_epi64 simde_mm512_extracti64x4_epi64
#define _mm512_fmadd_ps out_of_line<simde_mm512_fmadd_ps>
#define _mm512_inserti64x4 simde_mm512_inserti64x4
#define _mm512_mask_blend_epi32 out_of_line<simde_mm512_mask_blend_epi32>
#define _mm512_mask_set1_epi32 out_of_line<simde_mm512_mask_set1_epi32>
#define _mm512_mask_set1_epi64 out_of_line<simde_mm512_mask_set1_epi64>
#define _mm512_maskz_loadu_epi8 out_of_line<load_masked_bytes>
#define _mm512_permutexvar_ps out_of_line<simde_mm512_permutexvar_ps>
#define _mm512_rol_epi64 simde_mm512_rol_epi64
#define _mm512_set1_epi32 out_of_line<simde_mm512_set1_epi32>
#define _mm512_set1_epi64 out_of_line<simde_mm512_set1_epi64>
#define _mm512_shuffle_epi8 out_of_line<simde_mm512_shuffle_epi8>
#define _mm512_shuffle_i32x4 out_of_line<simde_mm512_shuffle_i32x4>
#define _mm512_unpackhi_epi32 out_of_line<simde_mm512_unpackhi_epi32>
#define _mm512_unpackhi_epi64 out_of_line<simde_mm512_unpackhi_epi64>
#define _mm512_unpacklo_epi32 out_of_line<simde_mm512_unpacklo_epi32>
#define _mm512_unpacklo_epi64 out_of_line<simde_mm512_unpacklo_epi64>
