// The steps of a layer that take one row at a time.
#pragma once

#include "nonlinearity.h"
#include "runtime.h"

namespace mx {
namespace {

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
