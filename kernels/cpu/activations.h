// Prepares the left operand of a product, row by row, in the form that its kernel reads.
#pragma once

#include "cast_entries.h"
#include "fixed.h"
#include "fp8.h"
#include "split.h"

namespace mx {
namespace {

// How a prepared row is held, which decides the kernels that may take it.
enum class RowForm : Byte {
  exact,  // These three are the encodings of fixed.h.
  rounded_one,
  rounded_many,
  split,  // That of split.h.
  floats,
  extreme,  // Floats so large or small that partial sums could leave float32's range.
  done,     // Its results are written, and need no second pass.
};

MX_INLINE bool is_rounded(RowForm form) { return form == RowForm::rounded_one || form == RowForm::rounded_many; }

// The odd cache line keeps the rows of a tile out of each other's cache sets.
MX_INLINE Index prepared_row_bytes(Index depth) { return round_up(depth, SPAN) * sizeof(float) + 64; }

// Room for a row as floats, and again packed.
MX_INLINE Index preparation_bytes(Index depth) { return 2 * prepared_row_bytes(depth); }

MX_INLINE bool is_ordinary(float magnitude) { return magnitude > 0x1p-80f && magnitude < 0x1p80f; }
MX_INLINE bool is_fp4(Type type) { return type == Type::mxfp4 || type == Type::nvfp4; }

inline float largest_magnitude(const float* values, Index count) {
  I32 largest = {};
  for (Index i = 0; i < count; i += LANES) largest = max(largest, magnitude_bits(load<F32>(values + i)));
  const std::int32_t bits = max_lane(largest);
  return load<float>(&bits);
}

// What rounding did to a row. It follows the row's chunks, and a vector for each piece follows it:
// the variance of each lane's eight errors, in squared `unit`s.
struct alignas(VECTOR_BYTES) RoundingError {
  float unit;
  float variance;  // Of the whole row.
};

// Stands for whatever is too small to survive being squared.
constexpr float LEAST_VARIANCE = 0x1p-60f;

MX_INLINE Index error_offset(Index depth) {
  return divide_up(depth, CHUNK) * max(CHUNK_BYTES<RoundedOne>, CHUNK_BYTES<RoundedMany>);
}

// A power of two keeps most 16-bit inputs exact. With 15 bits, a block's sum fits in 32.
MX_INLINE I32 step_exponent(I32 largest) { return max(largest >> 23, splat(32)) - 13; }

// Rounds `value * per_step` to the integer in the low bits of the result, and adds to `variance`.
//
// It goes up with the probability of its fraction, as `dither` decides. Errors of rounding to nearest
// can all lean one way, as when small values vanish beside a large one, and then add up far faster
// than their variance says. These are unbiased, whatever the values and the weights.
MX_INLINE U32 round_dithered(F32 value, F32 per_step, U32 dither, F32& variance) {
  constexpr float PIVOT = 0x1.8p23f;
  const F32 nearest = fma(value, per_step, splat(PIVOT));
  const F32 fraction = fma(value, per_step, PIVOT - nearest);
  const F32 offset = to_float((I32)dither) * 0x1.fffp-33f;  // Less than a half, so exact values stay so.
  const F32 rounded = nearest + (fraction + (F32)((U32)offset ^ ((U32)value & 0x80000000)));
  const F32 lost = (F32)magnitude_bits(fma(value, per_step, PIVOT - rounded));
  // The variance of this fraction, or the squared error where that came out larger.
  variance = fma(lost, max(lost, 1 - lost), variance);
  return (U32)rounded;
}

// Writes `values * factor` as a rounded row, and its `RoundingError`.
template <class Encoding, int BLOCK>
void round_blocks(const float* values, Index depth, float factor, float largest_in_row, Byte* row) {
  constexpr int SQUARES = 8 / LANES;
  constexpr std::uint32_t GOLDEN = 0x9E3779B9;  // Its multiples spread evenly, over any stretch of columns.
  const I32 top = step_exponent((I32)splat(largest_in_row));
  const F32 unit = (F32)(top << 23), per_unit = (F32)((254 - top) << 23);
  RoundingError* rounding = reinterpret_cast<RoundingError*>(row + error_offset(depth));
  F32* variances = reinterpret_cast<F32*>(rounding + 1);
  F32 total = {};
  U32 dither;
  for (int lane = 0; lane < LANES; ++lane) dither[lane] = GOLDEN * 8 * lane;
  for (Index column = 0; column < round_up(depth, CHUNK); column += PIECE) {
    F32 elements[SQUARES][LANES];
    MX_UNROLL
    for (int i = 0; i < 8; ++i) elements[i % SQUARES][i / SQUARES] = load<F32>(values + column + i * LANES);
    for (auto& square : elements) transpose(square);
    I32 largest = {};
    MX_UNROLL
    for (int i = 0; i < 8; ++i) largest = max(largest, magnitude_bits(elements[i / LANES][i % LANES]));
    const I32 exponent = step_exponent(across_block<BLOCK>(largest, [](I32 a, I32 b) MX_LAMBDA { return max(a, b); }));
    const F32 step = (F32)(exponent << 23), per_step = (F32)((254 - exponent) << 23);
    U32 integers[8];
    F32 variance = {};
    MX_UNROLL
    for (int i = 0; i < 8; ++i)
      integers[i] = round_dithered(elements[i / LANES][i % LANES], per_step, dither += GOLDEN, variance);
    dither += GOLDEN * std::uint32_t{PIECE - 8};
    Encoding::encode(integers, step * (factor * Encoding::WEIGHT_UNIT), row + lane_offset<Encoding>(column));
    const F32 units = step * per_unit;
    total += *variances++ = fma(variance * units, units, splat(LEAST_VARIANCE));
  }
  *rounding = {unit[0] * __builtin_fabsf(factor), largest_in_row == 0 ? 0 : sum_lanes(total)};
}

template <class Encoding>
void to_rounded(const Product& p, const float* values, float factor, float largest_in_row, Byte* row) {
  const auto round = p.b.type == Type::nvfp4 ? round_blocks<Encoding, NVFP4::BLOCK> : round_blocks<Encoding, MXFP4::BLOCK>;
  round(values, p.depth, factor, largest_in_row, row);
}

// Writes an FP4 row as an exact one, for weights whose blocks lie within its own.
// Returns whether its scales are ordinary.
template <class F, int WEIGHT_BLOCK>
bool to_exact(PackedRow source, Index depth, Byte* row) {
  const Index blocks = divide_up(depth, F::BLOCK), bytes = divide_up(depth, 2);
  I32 largest = {};
  for (Index column = 0; column < round_up(depth, CHUNK); column += PIECE) {
    const Index left = bytes - column / 2, first = column / F::BLOCK;
    U8 codes = left > 0 ? load_partial(source.data + column / 2, left) : U8{};
    if (depth % 2 && left > 0 && left <= VECTOR_BYTES) codes[left - 1] &= 15;
    float scales[4] = {};
    for (Index i = 0; i < min(PIECE / F::BLOCK, blocks - first); ++i) scales[i] = F::scale(source.scale[first + i]);
    const F32 scale = load_repeated<F::BLOCK / 8>(scales) * source.global;
    largest = max(largest, magnitude_bits(scale));
    const auto [even, odd] = doubled_fp4(codes);
    const F32 step = scale * (0.5f * Exact::WEIGHT_UNIT);
    Exact::write<WEIGHT_BLOCK>({(I32)even, (I32)odd}, step, row + lane_offset<Exact>(column));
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

// Quantizes the dense row, which has been read to `values`, into the memory at `spare`.
inline PackedRow quantize_row(const Product& p, Index row, const float* values, Byte* spare) {
  const Packed& target = p.a_packed;
  PackedRow packed = {spare, spare + round_up(p.depth, SPAN), 1};
  if (is_fp8(target.type)) {
    const float* given = target.global ? target.global + row * target.global_row_stride : nullptr;
    return quantize_fp8_row(target.type, values, p.depth, given, packed);
  }
  if (target.global) {
    packed.global = target.global[row * target.global_row_stride];
  } else if (target.type == Type::nvfp4) {
    const std::int32_t largest = largest_finite_bits(values, p.depth);
    packed.global = global_scale_for(load<float>(&largest));
  }
  Cast cast = {1, 1, 1, p.depth, p.rule, p.a, {target.type, packed.data, 0, 0, packed.scale, 0, 0, &packed.global, 0, 0}};
  cast.dense.data = with_dtype(p.a.type, [&](auto dtype) { return address<decltype(dtype)>(p.a, 0, row, 0); });
  MX_CASTS::quantize(cast);
  return packed;
}

inline bool may_round(const Product& p) {
  // With few outputs, one that happens to cancel would too often cost a second pass.
  if (!is_fp4(p.b.type) || p.across || p.columns < 16 || p.depth == 0) return false;
  return p.out.type != Type::float32 || p.a_packed.type != Type::none;
}

// In a smaller product, splitting the operands would cost more than it saves.
inline bool may_split(const Product& p, Index rows) {
  const bool is_large = rows >= 64 && p.columns >= 96;
  return SPLITS_PRODUCTS && is_large && is_mxfp8(p.a_packed.type) && is_mxfp8(p.b.type) && !p.across;
}

inline bool prepare_split(const Product& p, PackedRow source, Byte* row) {
  return (p.a_packed.type == Type::mxfp8 ? to_split<MXFP8> : to_split<MXFP8E5M2>)(source, p.depth, row);
}

// Prepares one row at `prepared`, with `preparation_bytes` of scratch at `work`. It takes the form `wanted`,
// unless it can be exact or is not ordinary.
inline RowForm prepare_row(const Product& p, Index row, RowForm wanted, Byte* work, Byte* prepared) {
  const bool rounds = is_rounded(wanted);
  float* floats = reinterpret_cast<float*>(prepared);
  float* values = rounds ? reinterpret_cast<float*>(work) : floats;
  float global = 1;
  if (p.a.type != Type::none) read_row(p.a, 0, row, 0, p.depth, values);
  if (p.a_packed.type != Type::none) {
    const PackedRow packed = p.a.type == Type::none ? packed_row(p.a_packed, 0, row)
                                                    : quantize_row(p, row, values, work + prepared_row_bytes(p.depth));
    if (SPLITS_PRODUCTS && wanted == RowForm::split && prepare_split(p, packed, prepared)) return wanted;
    if (prepare_exact(p, packed, prepared)) return RowForm::exact;
    // Short of their global scale, the values have few enough bits to round exactly.
    global = packed.global;
    with_any_format(p.a_packed.type, [&](auto format) {
      decode_blocks<decltype(format)>({packed.data, packed.scale, 1}, p.depth, values);
    });
  }
  const Index padded = round_up(p.depth, max(CHUNK, LARGEST_BLOCK));
  fill_zeros(values, p.depth, padded);

  const float largest = largest_magnitude(values, padded);
  const bool ordinary = largest == 0 ? global == global : is_ordinary(largest * __builtin_fabsf(global));
  if (ordinary && rounds) {
    const auto round = wanted == RowForm::rounded_one ? to_rounded<RoundedOne> : to_rounded<RoundedMany>;
    round(p, values, global, largest, prepared);
    return wanted;
  }
  if (values != floats || global != 1)
    for (Index i = 0; i < padded; i += LANES) store(floats + i, load<F32>(values + i) * global);
  return ordinary ? RowForm::floats : RowForm::extreme;
}

}  // namespace
}  // namespace mx
