// The integer form of a product of two MXFP8 operands, which rounds nothing.
//
// A value has four significant bits, so all but the smallest in a block are 16-bit multiples of one step. Those
// words are multiplied in pairs. What is left of the others, about one value in a thousand, is listed apart:
//     a @ b = words of a @ words of b + words of a @ remainders of b + remainders of a @ b
// Steps follow the blocks' norms, whose product bounds their sum, and keep that within 31 bits.
#pragma once

#include "panels.h"

namespace mx {
namespace {

constexpr bool SPLITS_PRODUCTS = HAS_WORD_DOTS && ROUNDS_FOR_TILES;
constexpr int SPLIT_BLOCK = 32, SPLIT_BLOCKS = SPAN / SPLIT_BLOCK;
constexpr int WORD_PAIRS = SPLIT_BLOCK / 2;  // Pair i holds values i and i + WORD_PAIRS.
constexpr float LARGEST_SQUARES = 0x1p100f;  // With steps of 2^-60 or more, no sum leaves float32's normal range.
constexpr float WORD_PIVOT = 0x1.8p23f;      // Adding it leaves the nearest integer in the low bits.

MX_INLINE bool is_mxfp8(Type type) { return type == Type::mxfp8 || type == Type::mxfp8_e5m2; }

// The exponent bits of the least power of two in which the root of `squares` is safely under 2^15.
template <class Integers, class Floats>
MX_INLINE Integers word_step_bits(Floats squares) {
  const Integers exponent = ((((Integers)(squares * 1.002f) >> 23) + 129) >> 1) - 15;
  return max(exponent, 67 - Integers{}) << 23;
}

// SPAN values of a row of the left operand.
struct SplitSpan {
  static constexpr int MOST_REMAINDERS = 32;  // With more, floats are faster.

  struct Remainder {
    int place;
    float value;
  };
  std::int32_t pairs[SPLIT_BLOCKS * WORD_PAIRS];
  float steps[SPLIT_BLOCKS];
  int count;
  Remainder remainders[MOST_REMAINDERS];

  // From so many blocks of values, which it overwrites. Returns whether they suit this form.
  MX_INLINE bool fill(float* values, Index blocks) {
    count = 0;
    if (!choose_steps(values, blocks)) return false;
    // The blocks' marks are gathered at once, since a branch on each would often be mispredicted.
    std::uint32_t marks[SPLIT_BLOCKS];
    for (int first = 0; first < SPLIT_BLOCKS; first += LANES) {
      U32 lanes[LANES];
      MX_UNROLL
      for (int i = 0; i < LANES; ++i) lanes[i] = first + i < blocks ? split_block(values, first + i) : U32{};
      transpose(lanes);
      MX_UNROLL
      for (int i = 1; i < LANES; ++i) lanes[0] |= lanes[i];
      store(marks + first, lanes[0]);
    }
    for (int first = 0; first < SPAN; first += 64)
      for (auto left = load<std::uint64_t>(marks + first / SPLIT_BLOCK); left; left &= left - 1) {
        if (count == MOST_REMAINDERS) return false;
        const int place = first + __builtin_ctzll(left);
        remainders[count++] = {place, values[place]};
      }
    return true;
  }

  // Where the word of the value at `place` is among the words.
  static MX_INLINE int word_index(unsigned place) {
    return place / SPLIT_BLOCK * SPLIT_BLOCK + place % WORD_PAIRS * 2 + place % SPLIT_BLOCK / WORD_PAIRS;
  }

  MX_INLINE float word_value(std::size_t index) const {
    return load<std::int16_t>(reinterpret_cast<const Byte*>(pairs) + 2 * index) * steps[index / SPLIT_BLOCK];
  }

  void write_floats(Index depth, float* to) const {
    for (int block = 0; block * SPLIT_BLOCK < depth; ++block)
      for (int i = 0; i < WORD_PAIRS; i += LANES) {
        const I32 both = load<I32>(pairs + block * WORD_PAIRS + i);
        store(to + block * SPLIT_BLOCK + i, to_float((I32)((U32)both << 16) >> 16) * steps[block]);
        store(to + block * SPLIT_BLOCK + WORD_PAIRS + i, to_float(both >> 16) * steps[block]);
      }
    for (int i = 0; i < count; ++i) to[remainders[i].place] += remainders[i].value;
  }

 private:
  MX_INLINE bool choose_steps(const float* values, Index blocks) {
    for (int first = 0; first < SPLIT_BLOCKS; first += LANES) {
      F32 squares[LANES];
      MX_UNROLL
      for (int block = 0; block < LANES; ++block) {
        squares[block] = F32{};
        if (first + block >= blocks) continue;
        MX_UNROLL
        for (int i = 0; i < SPLIT_BLOCK; i += LANES) {
          const F32 value = load<F32>(values + (first + block) * SPLIT_BLOCK + i);
          squares[block] = fma(value, value, squares[block]);
        }
      }
      transpose(squares);
      MX_UNROLL
      for (int i = 1; i < LANES; ++i) squares[0] += squares[i];
      if (max_lane(magnitude_bits(squares[0])) > ((I32)splat(LARGEST_SQUARES))[0]) return false;
      store(steps + first, word_step_bits<I32>(squares[0]));
    }
    return true;
  }

  // Leaves the remainders in place of the values. Returns a bit for each that is not zero, spread over the lanes.
  MX_INLINE U32 split_block(float* values, int block) {
    const F32 step = splat(steps[block]), per_step = (F32)((254 << 23) - (I32)step);
    U32 marks = {}, bits;
    for (int lane = 0; lane < LANES; ++lane) bits[lane] = 1 << lane;
    const auto words = [&](int i) MX_LAMBDA {
      float* from = values + block * SPLIT_BLOCK + i;
      const F32 value = load<F32>(from), shifted = fma(value, per_step, splat(WORD_PIVOT));
      const F32 rest = fma(WORD_PIVOT - shifted, step, value);
      store(from, rest);
      marks |= (U32)(rest != 0) & bits << i;
      return (U32)shifted;
    };
    MX_UNROLL
    for (int i = 0; i < WORD_PAIRS; i += LANES)
      store(pairs + block * WORD_PAIRS + i, (words(i) & 0xFFFF) | words(i + WORD_PAIRS) << 16);
    return marks;
  }
};

static_assert(sizeof(SplitSpan) <= FloatPanel::ROW_BYTES);

// Writes an MXFP8 row as spans, each where its floats would be. Returns whether it suits that form.
template <class F>
bool to_split(PackedRow source, Index depth, Byte* row) {
  alignas(64) float values[SPAN];
  for (Index start = 0; start < depth; start += SPAN, row += FloatPanel::ROW_BYTES) {
    const Index count = min(SPAN, depth - start);
    decode_blocks<F>(advance<F>(source, start), count, values);
    if (!reinterpret_cast<SplitSpan*>(row)->fill(values, divide_up(count, SPLIT_BLOCK))) return false;
  }
  return true;
}

// A window of the right operand, as floats and as words.
struct SplitPanel {
  static constexpr int VECTORS = FloatPanel::VECTORS;
  static constexpr Index COLUMNS = FloatPanel::COLUMNS, ROW_BYTES = FloatPanel::ROW_BYTES;
  static constexpr int MOST_REMAINDERS = 4 * COLUMNS;

  struct Remainder {
    int word, column;
    float value;
  };
  FloatPanel floats;
  WideI32 pairs[SPLIT_BLOCKS * WORD_PAIRS][VECTORS];
  WideF32 steps[SPLIT_BLOCKS][VECTORS];
  Remainder remainders[MOST_REMAINDERS];
  int count;
  bool has_words;  // Not if it has too many remainders, or values that are huge or infinite.

  template <class F>
  void decode(const Packed& b, const Window& window) {
    floats.decode<F>(b, window);
    split(window.depth);
  }

 private:
  void split(Index depth) {
    const Index padding = round_up(depth, SPLIT_BLOCK) - depth;
    if (padding) std::memset(floats.lines + depth, 0, padding * sizeof floats.lines[0]);
    count = 0;
    has_words = true;
    for (int block = 0; block * SPLIT_BLOCK < depth; ++block)
      for (int vector = 0; has_words && vector < VECTORS; ++vector) has_words = split_block(block, vector);
  }

  static MX_INLINE bool is_any(WideI32 mask) {
    I32 any = {};
    for (int i = 0; i < WIDE_LANES; i += LANES) any |= load<I32>(reinterpret_cast<const std::int32_t*>(&mask) + i);
    return max_lane(any & 1);
  }

  // Only a word must be under 2^15 here. The norm may be twice that, since the other operand's is not.
  MX_INLINE WideF32 bounded_squares(int block, int vector) const {
    WideF32 sums[4] = {}, most[4] = {};
    MX_UNROLL
    for (int i = 0; i < SPLIT_BLOCK; i += 4) {
      MX_UNROLL
      for (int j = 0; j < 4; ++j) {
        const WideF32 value = floats.lines[block * SPLIT_BLOCK + i + j][vector], square = value * value;
        sums[j] += square;
        most[j] = max(most[j], square);
      }
    }
    const WideF32 quarter = 0.25f * ((sums[0] + sums[1]) + (sums[2] + sums[3]));
    return max(max(max(most[0], most[1]), max(most[2], most[3])), quarter);  // It keeps a NaN of the last.
  }

  // A NaN goes into its block's step, and so spoils only its own column.
  MX_INLINE bool split_block(int block, int vector) {
    const WideF32 squares = bounded_squares(block, vector);
    if (is_any(squares > LARGEST_SQUARES)) return false;
    const WideI32 step_bits = word_step_bits<WideI32>(squares);
    const WideF32 step = squares == squares ? (WideF32)step_bits : squares, per_step = (WideF32)((254 << 23) - step_bits);
    steps[block][vector] = step;
    WideF32 rests[SPLIT_BLOCK];
    WideU32 places = {};  // A bit for each remainder of each column.
    const auto words = [&](int i) MX_LAMBDA {
      const WideF32 value = floats.lines[block * SPLIT_BLOCK + i][vector];
      const WideF32 shifted = fma(value, per_step, WORD_PIVOT - WideF32{});
      rests[i] = fma(WORD_PIVOT - shifted, step, value);
      places |= (WideU32)(rests[i] != 0) & 1u << i;
      return (WideU32)shifted;
    };
    MX_UNROLL
    for (int i = 0; i < WORD_PAIRS; ++i)
      pairs[block * WORD_PAIRS + i][vector] = (WideI32)((words(i) & 0xFFFF) | words(i + WORD_PAIRS) << 16);
    places &= (WideU32)(squares == squares);
    if (!is_any(places != 0)) return true;
    for (int first = 0; first < WIDE_LANES; first += 2)
      for (auto left = load<std::uint64_t>(reinterpret_cast<Byte*>(&places) + 4 * first); left; left &= left - 1) {
        if (count == MOST_REMAINDERS) return false;
        const int lane = first + __builtin_ctzll(left) / 32, i = __builtin_ctzll(left) % 32;
        remainders[count++] = {SplitSpan::word_index(block * SPLIT_BLOCK + i), vector * WIDE_LANES + lane, rests[i][lane]};
      }
    return true;
  }
};

}  // namespace
}  // namespace mx
