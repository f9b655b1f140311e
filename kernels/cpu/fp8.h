// FP8: E4M3 elements under float32 scales. Rows are not padded, so their last values go through a buffer.
#pragma once

#include "blocks.h"

namespace mx {
namespace {

constexpr Index FP8_TILE = 128;
constexpr float FP8_LARGEST = 448;

// With TILED, `PackedRow::scale` holds a float32 for each FP8_TILE values. Without, `global` is the only scale.
template <bool TILED>
struct FP8 {
  using Element = E4M3;
  static constexpr int BLOCK = FP8_TILE;
  static constexpr Index bytes(Index elements) { return elements; }

  static MX_INLINE float block_scale(const Byte* scales, Index block) {
    return TILED ? load<float>(scales + block * sizeof(float)) : 1.0f;
  }
};

MX_INLINE bool is_fp8(Type type) { return type == Type::fp8 || type == Type::fp8_tensor || type == Type::fp8_block; }

template <class Body>
MX_INLINE void with_fp8(Type type, const Body& body) {
  type == Type::fp8_block ? body(FP8<true>{}) : body(FP8<false>{});
}

// For code that needs only `advance` and `decode_blocks` of a format.
template <class Body>
MX_INLINE void with_any_format(Type type, const Body& body) {
  is_fp8(type) ? with_fp8(type, body) : with_format(type, body);
}

template <>
inline PackedRow advance<FP8<false>>(PackedRow row, Index column) {
  return {row.data + column, row.scale, row.global};
}

template <>
inline PackedRow advance<FP8<true>>(PackedRow row, Index column) {
  return {row.data + column, row.scale + column / FP8_TILE * sizeof(float), row.global};
}

// Writes `count` values, and zeros after them up to a multiple of 2 * LANES.
template <class F>
MX_INLINE void decode_fp8(PackedRow row, Index count, float* to) {
  const auto decode_at = [&](Index column, const Byte* codes) MX_LAMBDA {
    const F32 scale = splat(F::block_scale(row.scale, column / FP8_TILE) * row.global);  // One of them is 1.
    const Pair elements = E4M3::decode(codes);
    store(to + column, elements.low * scale);
    store(to + column + LANES, elements.high * scale);
  };
  Index column = 0;
  for (; column + 2 * LANES <= count; column += 2 * LANES) decode_at(column, row.data + column);
  if (column == count) return;
  Byte tail[2 * LANES] = {};
  std::memcpy(tail, row.data + column, count - column);
  decode_at(column, tail);
}

template <>
inline void decode_blocks<FP8<false>>(PackedRow row, Index count, float* to) {
  decode_fp8<FP8<false>>(row, count, to);
}

template <>
inline void decode_blocks<FP8<true>>(PackedRow row, Index count, float* to) {
  decode_fp8<FP8<true>>(row, count, to);
}

// The scale that maps the magnitude with these bits to the top of the range.
inline float fp8_scale_for(std::int32_t largest_bits) {
  return largest_bits ? max(load<float>(&largest_bits) / FP8_LARGEST, 0x1p-126f) : 1.0f;
}

// Encodes `count` values. `values` is readable up to a multiple of 4 * LANES.
inline void encode_fp8(const float* values, Index count, float scale, Byte* to) {
  for (Index column = 0; column < count; column += 4 * LANES) {
    I32 codes[4];
    MX_UNROLL
    for (int i = 0; i < 4; ++i) {
      const F32 value = load<F32>(values + column + i * LANES);
      codes[i] = magnitude_bits(value) < INFINITY_BITS ? encode<E4M3>(value / scale) : splat(0x7F);
    }
    const U8 bytes = narrow_to_bytes(codes);
    if (count - column >= 4 * LANES) store(to + column, bytes);
    else std::memcpy(to + column, &bytes, count - column);
  }
}

// Quantizes a row of activations into `row`, which shares no scale with another unless `given` is a static one.
// `values` has zeros after `count` up to a multiple of LANES.
inline PackedRow quantize_fp8_row(Type type, const float* values, Index count, const float* given, PackedRow row) {
  if (type != Type::fp8_block) {
    row.global = given ? *given : fp8_scale_for(largest_finite_bits(values, count));
    encode_fp8(values, count, row.global, row.data);
    return row;
  }
  for (Index column = 0; column < count; column += FP8_TILE) {
    const Index width = min(FP8_TILE, count - column);
    const float scale = fp8_scale_for(largest_finite_bits(values + column, width));
    store(advance<FP8<true>>(row, column).scale, scale);
    encode_fp8(values + column, width, scale, row.data + column);
  }
  return row;
}

// Quantizes the tile that starts at this row and column, with FP8_TILE squared floats of scratch.
inline void quantize_fp8_tile(const Cast& cast, Index group, Index row, Index column, float* values) {
  const Index height = min(FP8_TILE, cast.rows - row), width = min(FP8_TILE, cast.length - column);
  read_tile(cast.dense, group, row, height, column, width, values, FP8_TILE);
  std::int32_t largest = 0;
  for (Index r = 0; r < height; ++r) largest = max(largest, largest_finite_bits(values + r * FP8_TILE, width));
  const float scale = fp8_scale_for(largest);
  for (Index r = 0; r < height; ++r) {
    const PackedRow target = advance<FP8<true>>(packed_row(cast.packed, group, row + r), column);
    store(target.scale, scale);
    encode_fp8(values + r * FP8_TILE, width, scale, target.data);
  }
}

}  // namespace
}  // namespace mx
