// Prepares the left operand of a product, row by row, in the form that its kernel reads.
#pragma once

#include "blocks.h"

namespace mx {
namespace {

// One vector of FP4 codes holds a chunk: eight consecutive elements in each 32-bit lane.
constexpr Index CHUNK = 8 * LANES;

// How a prepared row is held, which decides the kernels that may take it.
enum class RowForm : Byte {
  fixed,    // 16-bit integers and one step per chunk, for FP4 weights.
  floats,
  extreme,  // Floats so large or small that partial sums could leave float32's range.
};

// A fixed row is its chunks, each four vectors in the order of `fp4_to_words`, and then its steps.
MX_INLINE Index steps_offset(Index depth) { return round_up(depth, CHUNK) * sizeof(std::int16_t); }

// The odd cache line keeps the rows of a tile out of each other's cache sets.
MX_INLINE Index prepared_row_bytes(Index depth) { return round_up(depth, SPAN) * sizeof(float) + 64; }

// Doubled E2M1 values are integers. Lane by lane, the four results hold elements (0, 4), (2, 6),
// (1, 5) and (3, 7), each times 512.
MX_INLINE void fp4_to_words(U8 codes, I16 (&words)[4]) {
  static constexpr Byte DOUBLED[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, 255, 254, 253, 252, 250, 248, 244};
  const U16 even = (U16)lookup(DOUBLED, codes & 15);
  const U16 odd = (U16)lookup(DOUBLED, (U8)((U16)codes >> 4) & 15);
  words[0] = (I16)(even << 8);
  words[1] = (I16)(even & 0xFF00);
  words[2] = (I16)(odd << 8);
  words[3] = (I16)(odd & 0xFF00);
}
constexpr float WORD_UNIT = 0x1p-9f;

struct RowStatistics {
  std::int32_t largest_bits;
  float typical;  // About the geometric mean of the nonzero magnitudes, which outliers barely move.
};

inline RowStatistics measure_row(const float* values, Index count) {
  I32 largest = {}, nonzero = {};
  F32 logarithms = {};
  for (Index i = 0; i < count; i += LANES) {
    const I32 magnitude = magnitude_bits(load<F32>(values + i));
    largest = max(largest, magnitude);
    nonzero -= magnitude != 0;
    logarithms += to_float(magnitude >> 23);
  }
  const auto exponent = static_cast<std::int32_t>(sum_lanes(logarithms) / max(sum_lanes(to_float(nonzero)), 1.0f));
  const std::int32_t bits = min(max(exponent + 1, 1), 254) << 23;
  return {max_lane(largest), load<float>(&bits)};
}

// Writes `values * factor` as a fixed row. Returns whether the rounding error is within
// `tolerance` of the row's norm with its outliers clipped: a huge activation may meet zero
// weights, and then the values beside it are the whole result.
inline bool to_fixed(const float* values, Index depth, float factor, float typical, float tolerance, Byte* row) {
  constexpr float PIVOT = 0x1.8p23f, CLIP = 8;
  constexpr int FIRST_ELEMENTS[4] = {0, 2, 1, 3};
  float* steps = reinterpret_cast<float*>(row + steps_offset(depth));
  const float per_typical = 1 / typical;
  F32 error = {}, norm = {};
  for (Index chunk = 0; chunk * CHUNK < depth; ++chunk) {
    F32 elements[8 / LANES][LANES];
    I32 largest = {};
    MX_UNROLL
    for (int i = 0; i < 8; ++i) {
      const F32 loaded = load<F32>(values + chunk * CHUNK + i * LANES);
      elements[i % (8 / LANES)][i / (8 / LANES)] = loaded;
      largest = max(largest, magnitude_bits(loaded));
    }
    for (auto& square : elements) transpose(square);
    // A power of two keeps 16-bit inputs exact. The addend stops a value from rounding to 32768.
    const std::int32_t exponent = max((max_lane(largest) + 0x200) >> 23, 32) - 14;
    const F32 step = (F32)splat(exponent << 23), per_step = (F32)splat((254 - exponent) << 23);
    U32 integers[8];
    MX_UNROLL
    for (int i = 0; i < 8; ++i) {
      const F32 value = elements[i / LANES][i % LANES], shifted = fma(value, per_step, splat(PIVOT));
      const F32 lost = fma(PIVOT - shifted, step, value) * per_typical;
      const F32 clipped = min((F32)magnitude_bits(value) * per_typical, splat(CLIP));
      error = fma(lost, lost, error);
      norm = fma(clipped, clipped, norm);
      integers[i] = (U32)shifted;
    }
    MX_UNROLL
    for (int i = 0; i < 4; ++i)
      store(row + (chunk * 4 + i) * VECTOR_BYTES,
            (integers[FIRST_ELEMENTS[i]] & 0xFFFF) | integers[FIRST_ELEMENTS[i] + 4] << 16);
    steps[chunk] = step[0] * factor * WORD_UNIT;
  }
  return sum_lanes(error) <= tolerance * tolerance * sum_lanes(norm);
}

// Fills `values` with the row as the product sees it, short of the returned global scale.
inline float read_operand(const Product& p, Index row, float* values) {
  const Packed& packed = p.a_packed;
  if (p.a.data) read_row(p.a, 0, row, 0, p.depth, values);
  if (packed.type == Type::none) return 1;
  float global = packed.global ? packed.global[row * packed.global_row_stride] : 1.0f;
  with_format(packed.type, [&](auto format) {
    using F = decltype(format);
    if (!p.a.data) {
      const PackedRow source = packed_row(packed, 0, row);
      return decode_blocks<F>({source.data, source.scale, 1}, p.depth, values);
    }
    if (F::Scale::TWO_LEVEL && !packed.global) {
      const std::int32_t largest = largest_finite_bits(values, p.depth);
      global = global_scale_for(load<float>(&largest));
    }
    Byte data[F::bytes(SPAN)], scale[SPAN / F::BLOCK];
    for (Index column = 0; column < p.depth; column += SPAN) {
      const Index count = min(SPAN, p.depth - column);
      encode_span<F>(values + column, count, {p.rule, largest_finite(p.a.type)}, {data, scale, global});
      decode_blocks<F>({data, scale, 1}, count, values + column);
    }
  });
  return global;
}

// How much rounding a fixed row may carry, or a negative number where there can be no fixed rows.
inline float fixed_tolerance(const Product& p) {
  const bool fp4 = p.b.type == Type::mxfp4 || p.b.type == Type::nvfp4;
  // With few outputs, one that happens to cancel would show the rounding.
  if (!fp4 || p.across || p.columns < 16) return -1;
  if (p.out.type != Type::float32) return 5e-4f;
  return p.a_packed.type == Type::none ? -1 : 1e-6f;
}

// Prepares one row at `prepared`. `values` is scratch of the same size.
inline RowForm prepare_row(const Product& p, Index row, float* values, Byte* prepared) {
  const float tolerance = fixed_tolerance(p);
  float* floats = reinterpret_cast<float*>(prepared);
  if (tolerance < 0) values = floats;
  const float global = read_operand(p, row, values);
  const Index padded = round_up(p.depth, max(CHUNK, LARGEST_BLOCK));
  fill_zeros(values, p.depth, padded);

  const RowStatistics statistics = measure_row(values, padded);
  const float largest = load<float>(&statistics.largest_bits) * __builtin_fabsf(global);
  const bool ordinary = statistics.largest_bits == 0 ? global == global : largest > 0x1p-80f && largest < 0x1p80f;
  if (ordinary && tolerance >= 0 && to_fixed(values, p.depth, global, statistics.typical, tolerance, prepared))
    return RowForm::fixed;
  if (values != floats || global != 1)
    for (Index i = 0; i < padded; i += LANES) store(floats + i, load<F32>(values + i) * global);
  return ordinary ? RowForm::floats : RowForm::extreme;
}

}  // namespace
}  // namespace mx
