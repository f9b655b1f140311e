// Encodes and decodes runs of blocks within one packed row.
#pragma once

#include "dense.h"
#include "formats.h"

namespace mx {
namespace {

// Rows are encoded this many values at a time: whole vectors of scales in every format.
constexpr Index SPAN = 256;
constexpr Index LARGEST_BLOCK = 32;
constexpr std::int32_t SEARCH_ERROR_LIMIT = 8191;  // 32 squares of it still fit 31 bits.

struct PackedRow {
  Byte* data;
  Byte* scale;
  float global;
};

MX_INLINE PackedRow packed_row(const Packed& packed, Index group, Index row) {
  const Index global = group * packed.global_group_stride + row * packed.global_row_stride;
  return {packed.data + group * packed.data_group_stride + row * packed.data_row_stride,
          packed.scale + group * packed.scale_group_stride + row * packed.scale_row_stride,
          packed.global ? packed.global[global] : 1.0f};
}

// The row from `column` on, which is a multiple of the block size.
template <class F>
MX_INLINE PackedRow advance(PackedRow row, Index column) {
  return {row.data + F::bytes(column), row.scale + column / F::BLOCK, row.global};
}

// Writes `count` values, and zeros after them to the end of their last block.
template <class F>
MX_INLINE void decode_blocks(PackedRow row, Index count, float* to) {
  const Index blocks = divide_up(count, F::BLOCK);
  for (Index block = 0; block < blocks; ++block) {
    const F32 scale = splat(F::scale(row.scale[block]));
    MX_UNROLL
    for (int i = 0; i < F::BLOCK; i += 2 * LANES) {
      const Index column = block * F::BLOCK + i;
      const Pair elements = F::Element::decode(row.data + F::bytes(column));
      Pair values = {elements.low * scale, elements.high * scale};
      if constexpr (F::Scale::TWO_LEVEL) values = {values.low * row.global, values.high * row.global};
      store(to + column, values.low);
      store(to + column + LANES, values.high);
    }
  }
  fill_zeros(to, count, blocks * F::BLOCK);
}

inline std::int32_t largest_finite_bits(const float* values, Index count) {
  I32 most = {};
  for (Index i = 0; i < count; i += LANES) {
    const I32 magnitude = magnitude_bits(load<F32>(values + i));
    most = max(most, magnitude & (magnitude < INFINITY_BITS));
  }
  return max_lane(most);
}

// The NVFP4 global scale that maps `largest` to the top of the range.
inline float global_scale_for(float largest) {
  return largest > 0 ? max(largest / (6.0f * 448.0f), 0x1p-126f) : 1.0f;
}

struct Rounding {
  Rule rule;
  float largest;  // No decoded value may pass the source dtype's largest.
};

// The scale codes for blocks with these largest magnitudes.
template <class F>
MX_INLINE I32 choose_scales(I32 maxima, float global, Rounding rounding) {
  using Element = typename F::Element;
  const I32 finite = min(maxima, splat(INFINITY_BITS - 1));
  I32 codes;
  if constexpr (F::Scale::TWO_LEVEL) {
    const F32 wanted = (F32)finite / 6.0f / global;
    codes = encode_magnitude<E4M3>((I32)wanted);
    const F32 nearest = F::Scale::from_codes(codes);
    // A true comparison is -1.
    if (rounding.rule == Rule::floor) codes += nearest > wanted;
    else if (rounding.rule != Rule::even) codes -= nearest < wanted;
    codes = min(codes, splat(0x7E));
    codes += F::Scale::from_codes(codes) * 6.0f * global > rounding.largest;
    codes = max(codes, splat(1));
  } else {
    // Each rule is a threshold on the mantissa, past which this addend carries into the exponent.
    constexpr std::int32_t ADDENDS[] = {0, 0x7FFFFF - (Element::MAX_BITS & 0x7FFFFF),
                                        1 << (22 - Element::MANTISSA), 0x7FFFFF};
    const I32 top = splat(load<std::int32_t>(&rounding.largest) >> 23);
    const I32 exponent = min((finite + ADDENDS[static_cast<Index>(rounding.rule)]) >> 23, top);
    codes = max(exponent - Element::MAX_EXPONENT, I32{});
  }
  return maxima >= INFINITY_BITS ? splat(F::Scale::NAN_CODE) : codes;
}

// The largest magnitude in each of LANES consecutive blocks.
template <int BLOCK>
MX_INLINE I32 block_maxima(const float* values) {
  I32 partial[LANES];
  MX_UNROLL
  for (int block = 0; block < LANES; ++block) {
    partial[block] = I32{};
    MX_UNROLL
    for (int i = 0; i < BLOCK; i += LANES)
      partial[block] = max(partial[block], magnitude_bits(load<F32>(values + block * BLOCK + i)));
  }
  transpose(partial);
  MX_UNROLL
  for (int i = 1; i < LANES; ++i) partial[0] = max(partial[0], partial[i]);
  return partial[0];
}

// The value of the code nearest to each magnitude.
template <class Element>
MX_INLINE F32 nearest_magnitude(F32 magnitudes) {
  constexpr int LOWEST = (127 + Element::MIN_EXPONENT) << 23;
  const I32 bounded = min((I32)magnitudes, splat(Element::MAX_BITS));
  const F32 pivot = (F32)(max(bounded & INFINITY_BITS, splat(LOWEST)) + ((23 - Element::MANTISSA) << 23));
  return (F32)bounded + pivot - pivot;
}

// `codes + offset`, except where that is no positive scale or could decode past the largest value.
template <class F>
MX_INLINE I32 shifted_codes(I32 codes, int offset, float global, float largest) {
  const I32 shifted = codes + offset;
  if constexpr (F::Scale::TWO_LEVEL) {
    const I32 fits = F::Scale::from_codes(max(shifted, I32{})) * 6.0f * global <= largest;
    return (shifted >= 1) & (shifted <= 0x7E) & fits ? shifted : codes;
  } else {
    const int top = (load<std::int32_t>(&largest) >> 23) - F::Element::MAX_EXPONENT;
    return (shifted >= 0) & (shifted <= top) ? shifted : codes;
  }
}

// The scale codes with the least squared error for LANES consecutive blocks, one block to a lane. Errors are
// whole numbers, as `searched_codes` in the reference defines them, so that every backend makes the same choice.
template <class F>
I32 search_scales(const float* values, I32 maxima, float global, float largest) {
  using Element = typename F::Element;
  constexpr bool TWO_LEVEL = F::Scale::TWO_LEVEL;
  constexpr int FIRST_OFFSET = TWO_LEVEL ? -2 : -1, LAST_OFFSET = TWO_LEVEL ? 7 : 1;
  constexpr int LARGEST_SIZE_BITS = (127 + Element::MAX_EXPONENT + 2) << 23;
  constexpr float UNIT = power_of_two(10 + Element::MANTISSA - Element::MAX_EXPONENT);
  const I32 start = choose_scales<F>(min(maxima, splat(INFINITY_BITS - 1)), global, {Rule::even, largest});
  const F32 start_scale = F::Scale::from_codes(start), step = TWO_LEVEL ? start_scale * global : start_scale;

  F32 sizes[F::BLOCK];
  I32 wanted[F::BLOCK];
  for (int first = 0; first < F::BLOCK; first += LANES) {
    F32 columns[LANES];
    MX_UNROLL
    for (int block = 0; block < LANES; ++block) columns[block] = load<F32>(values + block * F::BLOCK + first);
    transpose(columns);
    MX_UNROLL
    for (int i = 0; i < LANES; ++i) {
      sizes[first + i] = (F32)min(magnitude_bits(columns[i] / step), splat(LARGEST_SIZE_BITS));
      wanted[first + i] = __builtin_convertvector(sizes[first + i] * UNIT, I32);
    }
  }

  const auto errors_under = [&](I32 codes) MX_LAMBDA {
    const F32 scale = F::Scale::from_codes(codes), down = start_scale / scale, up = scale / start_scale * UNIT;
    I32 sum = {};
    MX_UNROLL
    for (int i = 0; i < F::BLOCK; ++i) {
      I32 error = __builtin_convertvector(nearest_magnitude<Element>(sizes[i] * down) * up, I32) - wanted[i];
      // FP4's sizes are too small to reach the limit.
      if constexpr (Element::BITS > 4) error = min(max(error, -error), splat(SEARCH_ERROR_LIMIT));
      sum += error * error;
      keep_in_register(sum);
    }
    return sum;
  };
  I32 best = start, least = errors_under(start);
  for (int offset = FIRST_OFFSET; offset <= LAST_OFFSET; ++offset) {
    if (offset == 0) continue;
    const I32 codes = shifted_codes<F>(start, offset, global, largest), errors = errors_under(codes);
    best = errors < least ? codes : best;
    least = min(errors, least);
  }
  return maxima >= INFINITY_BITS ? splat(F::Scale::NAN_CODE) : best;
}

// Encodes SPAN values, of which the blocks that hold NaN or infinity are overwritten.
template <class F>
MX_INLINE void encode_whole_span(float* values, Rounding rounding, PackedRow row) {
  constexpr int BLOCKS = SPAN / F::BLOCK;
  float factors[BLOCKS];
  for (int first = 0; first < BLOCKS; first += LANES) {
    const float* blocks = values + first * F::BLOCK;
    const I32 maxima = block_maxima<F::BLOCK>(blocks);
    const I32 codes = rounding.rule == Rule::search ? search_scales<F>(blocks, maxima, row.global, rounding.largest)
                                                    : choose_scales<F>(maxima, row.global, rounding);
    const I32 usable = min(codes, splat(F::Scale::NAN_CODE - 1));
    if constexpr (F::Scale::TWO_LEVEL) store(factors + first, F::Scale::from_codes(usable) * row.global);
    else store(factors + first, F::Scale::from_codes(254 - usable));
    const U8 bytes = narrow_to_bytes({codes, codes, codes, codes});
    std::memcpy(row.scale + first, &bytes, LANES);
    if (max_lane(codes) != F::Scale::NAN_CODE) continue;
    for (int block = first; block < first + LANES; ++block)
      if (row.scale[block] == F::Scale::NAN_CODE) fill_zeros(values, block * F::BLOCK, (block + 1) * F::BLOCK);
  }
  for (int column = 0; column < SPAN; column += 4 * LANES) {
    I32 codes[4];
    MX_UNROLL
    for (int i = 0; i < 4; ++i) {
      const F32 value = load<F32>(values + column + i * LANES);
      const float factor = factors[(column + i * LANES) / F::BLOCK];
      codes[i] = encode<typename F::Element>(F::Scale::TWO_LEVEL ? value / factor : value * factor);
    }
    store_codes<F::Element::BITS>(row.data + F::bytes(column), narrow_to_bytes(codes));
  }
}

// Encodes the first `count` of the SPAN floats at `values`, which it may overwrite.
template <class F>
void encode_span(float* values, Index count, Rounding rounding, PackedRow row) {
  Byte data[F::bytes(SPAN)], scale[SPAN / F::BLOCK];
  fill_zeros(values, count, SPAN);
  encode_whole_span<F>(values, rounding, count == SPAN ? row : PackedRow{data, scale, row.global});
  if (count == SPAN) return;
  const Index blocks = divide_up(count, F::BLOCK);
  std::memcpy(row.data, data, F::bytes(blocks * F::BLOCK));
  std::memcpy(row.scale, scale, blocks);
}

}  // namespace
}  // namespace mx
