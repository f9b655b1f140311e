// The steps of a layer that take one row at a time.
#pragma once

#include <limits>

#include "dense.h"
#include "layers.h"
#include "runtime.h"

namespace mx {
namespace {

constexpr float INFINITE = std::numeric_limits<float>::infinity();
constexpr Index VALUES_PER_TASK = 1 << 14;

// Calls `body(row, buffers...)` for every row, with three buffers of `length` floats and a vector to spare.
template <class Body>
void for_each_row(Index threads, Index rows, Index length, const Body& body) {
  const Index step = divide_up(VALUES_PER_TASK, length);
  const Index room = round_up(length, LANES) + LANES;
  parallel_for(threads, divide_up(rows, step), [&](Index task) {
    float* buffer = static_cast<float*>(scratch(Purpose::task, 3 * room * sizeof(float)));
    for (Index row = task * step; row < min(rows, (task + 1) * step); ++row)
      body(row, buffer, buffer + room, buffer + 2 * room);
  });
}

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

MX_INLINE F32 activated(const Activate& a, F32 x) {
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

void activate(const Activate& a) {
  for_each_row(a.threads, a.rows, a.columns, [&](Index row, float* up, float* gate, float*) {
    read_row(a.up, 0, row, 0, a.columns, up);
    if (a.gate.data) read_row(a.gate, 0, row, 0, a.columns, gate);
    for (Index i = 0; i < a.columns; i += LANES) {
      F32 value = activated(a, load<F32>((a.gate.data ? gate : up) + i));
      if (a.gate.data) {
        F32 factor = load<F32>(up + i);
        if (a.activation == Activation::clamped_swiglu) factor = at_most(at_least(factor, -a.limit), a.limit) + 1;
        value = narrowed(a.out.type, value) * factor;
      }
      store(up + i, value);
    }
    write_row(a.out, 0, row, 0, a.columns, up);
  });
}

void norm(const Norm& n) {
  for_each_row(n.threads, n.rows, n.length, [&](Index row, float* values, float* weights, float*) {
    read_row(n.x, 0, row, 0, n.length, values);
    read_row(n.weight, 0, 0, 0, n.length, weights);
    F32 squares = {};
    for (Index i = 0; i < n.length; i += LANES) squares = fma(load<F32>(values + i), load<F32>(values + i), squares);
    const float factor = 1 / __builtin_sqrtf(sum_lanes(squares) / n.length + n.epsilon);
    const Type between = n.style == NormStyle::narrow_first ? n.out.type : Type::float32;
    const float offset = n.style == NormStyle::one_plus;
    for (Index i = 0; i < n.length; i += LANES)
      store(values + i, narrowed(between, load<F32>(values + i) * factor) * (load<F32>(weights + i) + offset));
    write_row(n.out, 0, row, 0, n.length, values);
  });
}

// Turns one half of a head: values * cos + sign * partners * sin.
MX_INLINE void turn(Type type, Index count, const float* values, const float* partners, const float* cos,
                    const float* sin, float sign, float* to) {
  for (Index i = 0; i < count; i += LANES) {
    const F32 along = narrowed(type, load<F32>(values + i) * load<F32>(cos + i));
    const F32 across = narrowed(type, load<F32>(partners + i) * load<F32>(sin + i));
    store(to + i, along + sign * across);
  }
}

void rotate(const Rotate& r) {
  const Type between = r.cos.type == r.x.type ? r.x.type : Type::float32;
  const Index half = r.width / 2, room = r.width + LANES;
  const Index length = max(r.heads * r.head_size, 2 * room);
  for_each_row(r.threads, r.batch * r.tokens, length, [&](Index row, float* head, float* turned, float* cos) {
    float* sin = cos + room;
    read_row(r.cos, row / r.tokens, row % r.tokens, 0, r.width, cos);
    read_row(r.sin, row / r.tokens, row % r.tokens, 0, r.width, sin);
    for (Index column = 0; column < r.heads * r.head_size; column += r.head_size) {
      read_row(r.x, 0, row, column, r.width, head);
      turn(between, half, head, head + half, cos, sin, -1, turned);
      turn(between, half, head + half, head, cos + half, sin + half, 1, turned + half);
      write_row(r.x, 0, row, column, r.width, turned);
    }
  });
}

void add_bias(const AddBias& a) {
  for_each_row(a.threads, a.offsets[a.groups - 1], a.columns, [&](Index row, float* values, float* bias, float*) {
    Index group = 0;
    while (a.offsets[group] <= row) ++group;
    read_row(a.x, 0, row, 0, a.columns, values);
    read_row(a.bias, 0, group, 0, a.columns, bias);
    for (Index i = 0; i < a.columns; i += LANES) store(values + i, load<F32>(values + i) + load<F32>(bias + i));
    write_row(a.x, 0, row, 0, a.columns, values);
  });
}

void combine(const Combine& c) {
  const Type between = c.shares.type == c.x.type ? c.x.type : Type::float32;
  const Index length = max(c.columns, c.choices);
  for_each_row(c.threads, c.tokens, length, [&](Index token, float* sums, float* values, float* shares) {
    fill_zeros(sums, 0, round_up(c.columns, LANES));
    read_row(c.shares, 0, token, 0, c.choices, shares);
    for (Index choice = 0; choice < c.choices; ++choice) {
      const Index place = c.places[token * c.choices + choice];
      if (place < 0) continue;
      read_row(c.x, 0, place, 0, c.columns, values);
      for (Index i = 0; i < c.columns; i += LANES)
        store(sums + i, load<F32>(sums + i) + narrowed(between, load<F32>(values + i) * shares[choice]));
    }
    write_row(c.out, 0, token, 0, c.columns, sums);
  });
}

}  // namespace
}  // namespace mx
