// Quantize, dequantize and row maxima over whole tensors.
#pragma once

#include "fp8.h"
#include "runtime.h"

namespace mx {
namespace {

// A band of a transposed source covers whole cache lines.
constexpr Index BAND_ROWS = 32;
// Below this many values, waking other threads costs more than it saves.
constexpr Index VALUES_PER_TASK = 1 << 15;

// Calls `body(group, first_row, rows)` over a stack of matrices, in parallel.
template <class Shape, class Body>
void for_each_band(const Shape& shape, const Body& body) {
  Index rows = divide_up(VALUES_PER_TASK, max<Index>(shape.length, 1));
  if (is_transposed(shape.dense)) rows = round_up(rows, BAND_ROWS);
  const Index bands = divide_up(shape.rows, rows);
  const bool worth_sharing = shape.groups * shape.rows * shape.length > VALUES_PER_TASK;
  parallel_for(worth_sharing ? shape.threads : 1, shape.groups * bands, [&](Index task) {
    const Index first = task % bands * rows;
    body(task / bands, first, min(rows, shape.rows - first));
  });
}

// Calls `body(group, row, column, count, values)` for every span of the dense operand.
template <class Shape, class Body>
void for_each_span(const Shape& shape, const Body& body) {
  const Index height = is_transposed(shape.dense) ? BAND_ROWS : 1;
  for_each_band(shape, [&](Index group, Index first, Index rows) {
    alignas(64) float tile[BAND_ROWS * SPAN];
    for (Index row = first; row < first + rows; row += height) {
      const Index tile_rows = min(height, first + rows - row);
      for (Index column = 0; column < shape.length; column += SPAN) {
        const Index count = min(SPAN, shape.length - column);
        read_tile(shape.dense, group, row, tile_rows, column, count, tile, SPAN);
        for (Index r = 0; r < tile_rows; ++r) body(group, row + r, column, count, tile + r * SPAN);
      }
    }
  });
}

inline void quantize_fp8(const Cast& cast) {
  if (cast.packed.type != Type::fp8_block)
    return for_each_span(cast, [&](Index group, Index row, Index column, Index count, const float* values) {
      const PackedRow target = packed_row(cast.packed, group, row);
      encode_fp8(values, count, target.global, target.data + column);
    });
  const Index down = divide_up(cast.rows, FP8_TILE), along = divide_up(cast.length, FP8_TILE);
  const bool worth_sharing = cast.groups * cast.rows * cast.length > VALUES_PER_TASK;
  parallel_for(worth_sharing ? cast.threads : 1, cast.groups * down * along, [&](Index tile) {
    float* values = static_cast<float*>(scratch(Purpose::task, FP8_TILE * FP8_TILE * sizeof(float)));
    quantize_fp8_tile(cast, tile / along / down, tile / along % down * FP8_TILE, tile % along * FP8_TILE, values);
  });
}

void quantize(const Cast& cast) {
  if (is_fp8(cast.packed.type)) return quantize_fp8(cast);
  const Rounding rounding = {cast.rule, largest_finite(cast.dense.type)};
  with_format(cast.packed.type, [&](auto format) {
    using F = decltype(format);
    for_each_span(cast, [&](Index group, Index row, Index column, Index count, float* values) {
      encode_span<F>(values, count, rounding, advance<F>(packed_row(cast.packed, group, row), column));
    });
  });
}

void dequantize(const Cast& cast) {
  with_any_format(cast.packed.type, [&](auto format) {
    using F = decltype(format);
    for_each_band(cast, [&](Index group, Index first, Index rows) {
      alignas(64) float values[SPAN];
      for (Index row = first; row < first + rows; ++row)
        for (Index column = 0; column < cast.length; column += SPAN) {
          const Index count = min(SPAN, cast.length - column);
          decode_blocks<F>(advance<F>(packed_row(cast.packed, group, row), column), count, values);
          write_row(cast.dense, group, row, column, count, values);
        }
    });
  });
}

void row_maxima(const RowMaxima& job) {
  for_each_span(job, [&](Index group, Index row, Index column, Index count, const float* values) {
    const std::int32_t bits = largest_finite_bits(values, count);
    float& most = job.maxima[group * job.rows + row];
    most = max(column ? most : 0.0f, load<float>(&bits));
  });
}

}  // namespace
}  // namespace mx
