// The activation functions, for fused layers and for training.
#pragma once

#include <limits>

#include "dense.h"
#include "layers.h"

namespace mx {
namespace {

constexpr float INFINITE = std::numeric_limits<float>::infinity();

// The nearest values that `type` holds.
MX_INLINE F32 narrowed(Type type, F32 values) {
  if (type == Type::float32) return values;
  if (type == Type::bfloat16) {
    const U32 rounded = ((U32)values + 0x7FFF + ((U32)values >> 16 & 1)) & 0xFFFF0000;
    return values == values ? (F32)rounded : values;
  }
  Byte halves[VECTOR_BYTES];
  Float16::write(halves, values);
  return Float16::read(halves);
}

// Within 3e-7, relatively. Results under 2e-38 are zero.
MX_INLINE F32 exp(F32 x) {
  constexpr float PIVOT = 0x1.8p23f, LOG2_E = 1.44269504f, LN2_HIGH = 0.693359375f, LN2_LOW = -2.12194440e-4f;
  const F32 shifted = fma(x, splat(LOG2_E), splat(PIVOT));
  const F32 whole = shifted - PIVOT;
  const F32 rest = fma(whole, splat(-LN2_LOW), fma(whole, splat(-LN2_HIGH), x));
  F32 series = splat(1.f / 720);
  for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = fma(series, rest, splat(term));
  const F32 result = series * (F32)(((U32)shifted + 127) << 23);
  return x < -87.f ? F32{} : x > 88.f ? splat(INFINITE) : result;
}

MX_INLINE F32 sigmoid(F32 x) { return 1 / (1 + exp(-x)); }

// The normal distribution, from Abramowitz and Stegun's 7.1.26: within 1e-7.
MX_INLINE F32 normal_below(F32 x) {
  const F32 z = (F32)magnitude_bits(x) * 0.70710678f;
  const F32 t = 1 / fma(z, splat(0.3275911f), splat(1.f));
  F32 series = splat(1.061405429f);
  for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) series = fma(series, t, splat(term));
  const F32 tail = 0.5f * series * t * exp(-z * z);
  return x < 0 ? tail : 1 - tail;
}

// These keep a NaN.
MX_INLINE F32 at_least(F32 x, float low) { return x < low ? splat(low) : x; }
MX_INLINE F32 at_most(F32 x, float high) { return x > high ? splat(high) : x; }

// `Settings` has an `activation`, a `slope` and a `limit`.
template <class Settings>
MX_INLINE F32 activated(const Settings& a, F32 x) {
  switch (a.activation) {
    case Activation::silu: return x / (1 + exp(-x));
    case Activation::gelu: return x * normal_below(x);
    case Activation::gelu_tanh: return x * sigmoid(1.59576912f * x * fma(x * x, splat(0.044715f), splat(1.f)));
    case Activation::relu: return at_least(x, 0);
    case Activation::relu_squared: return at_least(x, 0) * at_least(x, 0);
    case Activation::clamped_swiglu: return at_most(x, a.limit) * sigmoid(a.slope * at_most(x, a.limit));
    default: return x;
  }
}

}  // namespace
}  // namespace mx
