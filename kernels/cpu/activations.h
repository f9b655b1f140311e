// Prepares the left operand of a product, row by row, in the form that its kernel reads.
#pragma once

#include "blocks.h"
#include "fixed.h"

namespace mx {
namespace {

// How a prepared row is held, which decides the kernels that may take it.
enum class RowForm : Byte {
  exact,    // See fixed.h.
  rounded,  // Likewise.
  floats,
  extreme,  // Floats so large or small that partial sums could leave float32's range.
};

// The odd cache line keeps the rows of a tile out of each other's cache sets.
MX_INLINE Index prepared_row_bytes(Index depth) { return round_up(depth, SPAN) * sizeof(float) + 64; }

// Room for a row as floats, and again packed.
MX_INLINE Index preparation_bytes(Index depth) { return 2 * prepared_row_bytes(depth); }

MX_INLINE bool is_ordinary(float magnitude) { return magnitude > 0x1p-80f && magnitude < 0x1p80f; }
MX_INLINE bool is_fp4(Type type) { return type == Type::mxfp4 || type == Type::nvfp4; }

struct RowStatistics {
  float largest;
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
  const float exponent = sum_lanes(logarithms) / max(sum_lanes(to_float(nonzero)), 1.0f);
  const std::int32_t bits[] = {max_lane(largest), min(static_cast<int>(exponent) + 1, 254) << 23};
  return load<RowStatistics>(bits);
}

// Writes `values * factor` as a rounded row. Returns whether the rounding error is within
// `tolerance` of the row's norm with its outliers clipped: a huge activation may meet zero
// weights, and then the values beside it are the whole result.
template <int BLOCK>
bool to_rounded(const float* values, Index depth, float factor, float typical, float tolerance, Byte* row) {
  constexpr float PIVOT = 0x1.8p23f, CLIP = 8;
  constexpr int SQUARES = 8 / LANES;
  const float per_typical = 1 / typical;
  F32 error = {}, norm = {};
  for (Index column = 0; column < depth; column += CHUNK, row += CHUNK_BYTES<Rounded>) {
    F32 elements[SQUARES][LANES];
    MX_UNROLL
    for (int i = 0; i < 8; ++i) elements[i % SQUARES][i / SQUARES] = load<F32>(values + column + i * LANES);
    for (auto& square : elements) transpose(square);
    I32 largest = {};
    MX_UNROLL
    for (int i = 0; i < 8; ++i) largest = max(largest, magnitude_bits(elements[i / LANES][i % LANES]));
    largest = across_block<BLOCK>(largest, [](I32 a, I32 b) MX_LAMBDA { return max(a, b); });
    // A power of two keeps most 16-bit inputs exact. With 15 bits, a block's sum fits in 32.
    const I32 exponent = max(largest >> 23, splat(32)) - 13;
    const F32 step = (F32)(exponent << 23), per_step = (F32)((254 - exponent) << 23);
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
    Rounded::encode(integers, reinterpret_cast<U32*>(row));
    store(row + Rounded::VECTORS * VECTOR_BYTES, step * (factor * Rounded::WEIGHT_UNIT));
  }
  return sum_lanes(error) <= tolerance * tolerance * sum_lanes(norm);
}

// Writes an FP4 row as an exact one, for weights whose blocks lie within its own.
// Returns whether its scales are ordinary.
template <class F, int WEIGHT_BLOCK>
bool to_exact(PackedRow source, Index depth, Byte* row) {
  const Index blocks = divide_up(depth, F::BLOCK), bytes = divide_up(depth, 2);
  I32 largest = {};
  for (Index byte = 0; byte < bytes; byte += VECTOR_BYTES, row += CHUNK_BYTES<Exact>) {
    U8 codes = load_partial(source.data + byte, bytes - byte);
    if (depth % 2 && bytes - byte <= VECTOR_BYTES) codes[bytes - byte - 1] &= 15;
    float scales[4] = {};
    const Index first = 2 * byte / F::BLOCK;
    for (Index i = 0; i < min(CHUNK / F::BLOCK, blocks - first); ++i) scales[i] = F::scale(source.scale[first + i]);
    const F32 scale = load_repeated<F::BLOCK / 8>(scales) * source.global;
    largest = max(largest, magnitude_bits(scale));
    const auto [even, odd] = doubled_fp4(codes);
    I32* to = reinterpret_cast<I32*>(row);
    to[0] = (I32)even;
    to[1] = (I32)odd;
    to[2] = (I32)(scale * (0.5f * Exact::WEIGHT_UNIT));
    if constexpr (Exact::OFFSET != 0) {
      const I32 offsets = splat(Exact::OFFSET * 0x01010101);
      const I32 excess = finish_byte_dots(add_byte_dots(add_byte_dots(I32{}, offsets, to[0]), offsets, to[1]));
      to[3] = start_byte_dots(-excess);
      to[4] = start_byte_dots(-across_block<WEIGHT_BLOCK>(excess, [](I32 a, I32 b) MX_LAMBDA { return a + b; }));
    }
  }
  const std::int32_t bits = max_lane(largest);
  return is_ordinary(load<float>(&bits));
}

inline bool prepare_exact(const Product& p, PackedRow source, Byte* row) {
  const Type left = p.a_packed.type, right = p.b.type;
  if (p.across) return false;
  if (left == Type::mxfp4 && right == Type::mxfp4) return to_exact<MXFP4, MXFP4::BLOCK>(source, p.depth, row);
  if (left == Type::mxfp4 && right == Type::nvfp4) return to_exact<MXFP4, NVFP4::BLOCK>(source, p.depth, row);
  return left == Type::nvfp4 && right == left && to_exact<NVFP4, NVFP4::BLOCK>(source, p.depth, row);
}

// Quantizes the dense row at `values`, which it overwrites, into the memory at `spare`.
inline PackedRow quantize_row(const Product& p, Index row, float* values, Byte* spare) {
  const Packed& target = p.a_packed;
  PackedRow packed = {spare, spare + round_up(p.depth, SPAN), 1};
  if (target.global) {
    packed.global = target.global[row * target.global_row_stride];
  } else if (target.type == Type::nvfp4) {
    const std::int32_t largest = largest_finite_bits(values, p.depth);
    packed.global = global_scale_for(load<float>(&largest));
  }
  with_format(target.type, [&](auto format) {
    using F = decltype(format);
    for (Index column = 0; column < p.depth; column += SPAN)
      encode_span<F>(values + column, min(SPAN, p.depth - column), {p.rule, largest_finite(p.a.type)},
                     advance<F>(packed, column));
  });
  return packed;
}

// How much error a rounded row may carry, or a negative number where there can be no such rows.
inline float rounding_tolerance(const Product& p) {
  // With few outputs, one that happens to cancel would show the rounding.
  if (!is_fp4(p.b.type) || p.across || p.columns < 16) return -1;
  if (p.out.type != Type::float32) return 5e-4f;
  return p.a_packed.type == Type::none ? -1 : 1e-6f;
}

// Prepares one row at `prepared`, with `preparation_bytes` of scratch at `work`.
inline RowForm prepare_row(const Product& p, Index row, Byte* work, Byte* prepared) {
  const float tolerance = rounding_tolerance(p);
  float* floats = reinterpret_cast<float*>(prepared);
  float* values = tolerance < 0 ? floats : reinterpret_cast<float*>(work);
  float global = 1;
  if (p.a.type != Type::none) read_row(p.a, 0, row, 0, p.depth, values);
  if (p.a_packed.type != Type::none) {
    const PackedRow packed = p.a.type == Type::none ? packed_row(p.a_packed, 0, row)
                                                    : quantize_row(p, row, values, work + prepared_row_bytes(p.depth));
    if (prepare_exact(p, packed, prepared)) return RowForm::exact;
    // Short of their global scale, the values have few enough bits to round exactly.
    global = packed.global;
    with_format(p.a_packed.type, [&](auto format) {
      decode_blocks<decltype(format)>({packed.data, packed.scale, 1}, p.depth, values);
    });
  }
  const Index padded = round_up(p.depth, max(CHUNK, LARGEST_BLOCK));
  fill_zeros(values, p.depth, padded);

  const auto [largest, typical] = measure_row(values, padded);
  const bool ordinary = largest == 0 ? global == global : is_ordinary(largest * __builtin_fabsf(global));
  const auto round = p.b.type == Type::nvfp4 ? to_rounded<NVFP4::BLOCK> : to_rounded<MXFP4::BLOCK>;
  if (ordinary && tolerance >= 0 && round(values, p.depth, global, typical, tolerance, prepared)) return RowForm::rounded;
  if (values != floats || global != 1)
    for (Index i = 0; i < padded; i += LANES) store(floats + i, load<F32>(values + i) * global);
  return ordinary ? RowForm::floats : RowForm::extreme;
}

}  // namespace
}  // namespace mx
