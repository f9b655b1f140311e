// Forced in front of the core's sources: SIMDe stands in for the instructions that AVX2 lacks.
#include <immintrin.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/dpwssd.h>
#include <simde/x86/avx512/fmadd.h>

// Inlined into every unrolled tile, the stand-ins would take many minutes to compile.
template <auto FUNCTION, class Vector>
__attribute__((noinline)) Vector out_of_line(Vector a, Vector b, Vector c) {
  return FUNCTION(a, b, c);
}

#define __m512 simde__m512
#define __m512i simde__m512i
#define _mm512_fmadd_ps out_of_line<simde_mm512_fmadd_ps>
#define _mm256_dpwssd_epi32 out_of_line<simde_mm256_dpwssd_epi32>
#define _mm512_dpwssd_epi32 out_of_line<simde_mm512_dpwssd_epi32>
#define _mm256_dpbusd_epi32 out_of_line<simde_mm256_dpbusd_epi32>
#define _mm512_dpbusd_epi32 out_of_line<simde_mm512_dpbusd_epi32>
