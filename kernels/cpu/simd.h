// Vectors of the target's width. Arithmetic comes from the compiler's vector extensions; the few
// operations that they cannot spell come from one header per instruction set.
#pragma once

#include <cstring>
#include <initializer_list>
#include <type_traits>

#include "api.h"

#define MX_INLINE inline __attribute__((always_inline))
#define MX_LAMBDA __attribute__((always_inline))
#define MX_UNROLL _Pragma("GCC unroll 16")

namespace mx {
namespace {

#if defined(MX_ISA_avx512) || defined(MX_ISA_avx512bw)
constexpr int LANES = 8, WIDE_LANES = 16;
#elif defined(MX_ISA_avx2)
constexpr int LANES = 8, WIDE_LANES = 8;
#else
constexpr int LANES = 4, WIDE_LANES = 4;
#endif
constexpr int VECTOR_BYTES = 4 * LANES, WIDE_BYTES = 4 * WIDE_LANES;

typedef float F32 __attribute__((vector_size(VECTOR_BYTES)));
typedef std::int32_t I32 __attribute__((vector_size(VECTOR_BYTES)));
typedef std::uint32_t U32 __attribute__((vector_size(VECTOR_BYTES)));
typedef std::int16_t I16 __attribute__((vector_size(VECTOR_BYTES)));
typedef std::uint16_t U16 __attribute__((vector_size(VECTOR_BYTES)));
typedef std::uint8_t U8 __attribute__((vector_size(VECTOR_BYTES)));

// For the inner loops of products. Only AVX-512 makes them wider than the rest.
typedef float WideF32 __attribute__((vector_size(WIDE_BYTES)));
typedef std::int32_t WideI32 __attribute__((vector_size(WIDE_BYTES)));
typedef std::uint32_t WideU32 __attribute__((vector_size(WIDE_BYTES)));
typedef std::int16_t WideI16 __attribute__((vector_size(WIDE_BYTES)));
typedef std::uint16_t WideU16 __attribute__((vector_size(WIDE_BYTES)));
typedef std::uint8_t WideU8 __attribute__((vector_size(WIDE_BYTES)));

typedef float Quad __attribute__((vector_size(16)));

// 2 * LANES consecutive values.
struct Pair {
  F32 low, high;
};

struct WidePair {
  WideF32 low, high;
};

template <class T>
MX_INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
MX_INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

template <class T>
MX_INLINE constexpr T min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
MX_INLINE constexpr T max(T a, T b) {
  return a > b ? a : b;
}

MX_INLINE F32 splat(float value) { return value - F32{}; }
MX_INLINE I32 splat(std::int32_t value) { return value - I32{}; }
MX_INLINE F32 to_float(I32 values) { return __builtin_convertvector(values, F32); }

// The next `available` bytes of a row, as far as they fit in a vector, and zeros after them.
MX_INLINE U8 load_partial(const Byte* from, Index available) {
  if (available >= VECTOR_BYTES) return load<U8>(from);
  U8 codes = {};
  std::memcpy(&codes, from, available);
  return codes;
}

constexpr Index divide_up(Index value, Index step) { return (value + step - 1) / step; }
constexpr Index round_up(Index value, Index step) { return divide_up(value, step) * step; }

constexpr std::int32_t INFINITY_BITS = 0x7F800000;

// Magnitudes order as their bits do, with NaN above infinity.
MX_INLINE I32 magnitude_bits(F32 values) { return (I32)values & 0x7FFFFFFF; }

// MurmurHash3's finalizer, for 32-bit words. No two words give the same result.
template <class Words>
MX_INLINE Words scramble(Words x) {
  x = (x ^ x >> 16) * 0x85EBCA6Bu;
  x = (x ^ x >> 13) * 0xC2B2AE35u;
  return x ^ x >> 16;
}

// Calls `body` with `count`, from 1 to MOST, as a compile-time constant.
template <int MOST, class Body>
MX_INLINE void with_constant(Index count, const Body& body) {
  if constexpr (MOST > 1)
    if (count < MOST) return with_constant<MOST - 1>(count, body);
  body(std::integral_constant<int, MOST>{});
}

}  // namespace
}  // namespace mx

#if defined(MX_ISA_avx512) || defined(MX_ISA_avx512bw)
#include "simd_avx2.h"
#include "simd_avx512.h"
#elif defined(MX_ISA_avx2)
#include "simd_avx2.h"
#elif defined(MX_ISA_neon)
#include "simd_neon.h"
#else
#include "simd_portable.h"
#endif

#if !defined(MX_ISA_avx512) && !defined(MX_ISA_avx512bw)
#include "simd_one_width.h"
#endif
