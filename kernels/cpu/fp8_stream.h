// Products of a few float rows with FP8 weights, which are read once and decoded in registers.
#pragma once

#include "stream.h"

namespace mx {
namespace {

// Weight rows that are read at once, from places far apart, to use all of the memory's bandwidth.
constexpr int FP8_STREAMS = 4;

// Adds `count` codes, a multiple of VECTOR_BYTES, times the same stretch of each row. `highest` keeps the
// largest code, since the fast decoder is blind to NaN.
template <int ROWS>
MX_INLINE void add_fp8_block(const float* const (&rows)[ROWS], Index column, const Byte* codes, Index count,
                             float scale, F32 (&totals)[ROWS], U8& highest) {
  F32 dots[ROWS][2] = {};
  MX_UNROLL
  for (Index i = 0; i < count; i += 2 * LANES) {
    if (i % VECTOR_BYTES == 0) highest = max(highest, load<U8>(codes + i) | 0x80);
    const Pair raw = E4M3::decode_raw(codes + i);
    MX_UNROLL
    for (int r = 0; r < ROWS; ++r) {
      dots[r][0] = fma(raw.low, load<F32>(rows[r] + column + i), dots[r][0]);
      dots[r][1] = fma(raw.high, load<F32>(rows[r] + column + i + LANES), dots[r][1]);
    }
  }
  MX_UNROLL
  for (int r = 0; r < ROWS; ++r) totals[r] = fma((dots[r][0] + dots[r][1]) * E4M3::UNIT, splat(scale), totals[r]);
}

// Adds the codes from `column` on, which are less than a block. Prepared rows have zeros after their end.
template <int ROWS>
void add_fp8_rest(const float* const (&rows)[ROWS], Index column, const Byte* codes, Index count, float scale,
                  F32 (&totals)[ROWS], U8& highest) {
  const Index whole = count / VECTOR_BYTES * VECTOR_BYTES;
  if (whole) add_fp8_block(rows, column, codes, whole, scale, totals, highest);
  if (whole == count) return;
  Byte tail[VECTOR_BYTES] = {};
  std::memcpy(tail, codes + whole, count - whole);
  add_fp8_block(rows, column + whole, tail, VECTOR_BYTES, scale, totals, highest);
}

// Each stream takes a share of the columns. Those past the edge repeat the last one.
template <class F, int ROWS>
void stream_fp8_rows(const Product& p, const Patch& patch, Index first_row) {
  const float* rows[ROWS];
  for (int r = 0; r < ROWS; ++r) rows[r] = reinterpret_cast<const float*>(patch.rows[first_row + r]);
  const Index share = divide_up(patch.columns, FP8_STREAMS), whole = p.depth / FP8_TILE, rest = p.depth % FP8_TILE;
  for (Index i = 0; i < share; ++i) {
    const auto column_of = [&](int s) { return min(s * share + i, patch.columns - 1); };
    PackedRow weights[FP8_STREAMS];
    for (int s = 0; s < FP8_STREAMS; ++s) weights[s] = packed_row(p.b, patch.group, patch.column + column_of(s));
    F32 totals[FP8_STREAMS][ROWS] = {};
    U8 highest[FP8_STREAMS] = {};
    for (Index block = 0; block < whole; ++block)
      for (int s = 0; s < FP8_STREAMS; ++s) {
        const Byte* codes = weights[s].data + block * FP8_TILE;
        __builtin_prefetch(codes + PREFETCH_BYTES);
        __builtin_prefetch(codes + PREFETCH_BYTES + 64);
        const float scale = F::block_scale(weights[s].scale, block);
        add_fp8_block(rows, block * FP8_TILE, codes, FP8_TILE, scale, totals[s], highest[s]);
      }
    for (int s = 0; s < FP8_STREAMS; ++s) {
      if (rest) {
        const Byte* codes = weights[s].data + whole * FP8_TILE;
        __builtin_prefetch(codes + PREFETCH_BYTES);
        add_fp8_rest(rows, whole * FP8_TILE, codes, rest, F::block_scale(weights[s].scale, whole), totals[s], highest[s]);
      }
      // All ones is a NaN, in the lanes that met a NaN code.
      const F32 poison = (F32)((I32)(highest[s] == 0xFF) != 0);
      for (int r = 0; r < ROWS; ++r)
        patch.sums[(first_row + r) * patch.pitch + column_of(s)] = sum_lanes(totals[s][r] + poison);
    }
  }
}

// Leaves the weights' outer scales to the caller.
template <class F>
void stream_fp8(const Product& p, const Patch& patch) {
  for (Index row = 0; row < patch.row_count; row += STREAM_ROWS)
    with_constant<STREAM_ROWS>(patch.row_count - row, [&](auto rows) { stream_fp8_rows<F, rows>(p, patch, row); });
}

}  // namespace
}  // namespace mx
