// Decides, once a rounded row's results are known, whether its rounding kept them within the error bound.
//
// The row alone cannot tell: its smallest values may meet the largest weights, and be the whole result. So the
// variance of each block's errors is weighed by the largest weights that the block's scales allow, and compared
// with the results. Most rows pass with one ceiling for all blocks, which costs one look at the scales' bytes.
#pragma once

#include "runtime.h"
#include "stream.h"

namespace mx {
namespace {

constexpr double LARGEST_FP4 = 6;
// In standard deviations of the errors, were every weight the largest of its block. Real ones give three times as many.
constexpr double MARGIN = 1.5;
constexpr Index CEILING_COLUMNS = 32, ENERGY_COLUMNS = 256;

// Sums of squares over one row's results.
struct Tally {
  float results, narrowing;
  double error;
  bool in_doubt;
};

// For totals that the tasks of one loop share.
template <class Number>
void add_atomically(Number& total, Number addend) {
  Number seen, sum;
  __atomic_load(&total, &seen, __ATOMIC_RELAXED);
  do sum = seen + addend;
  while (!__atomic_compare_exchange(&total, &seen, &sum, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
}

inline void tally_results(const Product& p, const Patch& patch, Tally* tallies) {
  for (Index r = 0; r < patch.row_count; ++r) {
    float* values = patch.sums + r * patch.pitch;
    fill_zeros(values, patch.columns, round_up(patch.columns, LANES));
    F32 results = {}, narrowing = {};
    for (Index i = 0; i < patch.columns; i += LANES) {
      const F32 value = load<F32>(values + i), lost = value - (F32)(((U32)value + 0x8000) & 0xFFFF0000);
      results = fma(value, value, results);
      narrowing = fma(lost, lost, narrowing);
    }
    add_atomically(tallies[r].results, sum_lanes(results));
    if (p.out.type == Type::bfloat16) add_atomically(tallies[r].narrowing, sum_lanes(narrowing));
  }
}

inline const RoundingError& error_of(const Product& p, const Byte* row) {
  return *reinterpret_cast<const RoundingError*>(row + error_offset(p.depth));
}

inline double squared_unit(const Product& p, const RoundingError& rounding) {
  const double unit = rounding.unit * p.alpha;
  return unit * unit;
}

// The squared error that rounding may add to a row's results. bfloat16 can use up the bound by its narrowing alone.
inline double allowed_error(const Product& p, const Byte* row, const Tally& tally) {
  if (!is_ordinary(tally.results)) return 0;  // The squares may have left float32's range.
  // Beside results this small, the blocks with the scale 2^-127 could count, which the stream kernel drops.
  if (tally.results < 0x1p-120 * squared_unit(p, error_of(p, row))) return 0;
  const double norm = __builtin_sqrt(tally.results), left = 3.95e-3 * norm - __builtin_sqrt(tally.narrowing);
  const double allowed = p.out.type == Type::float32 ? 5e-5 * norm : max(min(left, 3e-3 * norm), 0.0);
  return allowed * allowed / (MARGIN * MARGIN);
}

MX_INLINE U8 raise_to_codes(U8 highest, const Byte* codes, Index count) {
  if (count < VECTOR_BYTES) return max(highest, load_partial(codes, count));
  _Pragma("GCC unroll 8")
  for (Index i = 0; i < count - VECTOR_BYTES; i += VECTOR_BYTES) highest = max(highest, load<U8>(codes + i));
  return max(highest, load<U8>(codes + count - VECTOR_BYTES));
}

// The largest block scale and the largest global scale of some columns' weights.
struct Ceilings {
  float block, global;
  double squared_weight() const { return LARGEST_FP4 * LARGEST_FP4 * block * block * global * global; }
};

inline Ceilings ceilings_of(const Product& p, Index group, Index column, Index columns) {
  const bool two_level = p.b.type == Type::nvfp4;
  const Index blocks = two_level ? divide_up(p.depth, NVFP4::BLOCK) : divide_up(p.depth, MXFP4::BLOCK);
  const Byte* codes = packed_row(p.b, group, column).scale;
  U8 highest = {};
  if (p.b.scale_row_stride == blocks) highest = raise_to_codes(highest, codes, columns * blocks);
  else for (Index i = 0; i < columns; ++i) highest = raise_to_codes(highest, codes + i * p.b.scale_row_stride, blocks);
  highest = max(highest, (U8)((U32)highest >> 16));
  const Byte code = max_lane((I32)max(highest, (U8)((U32)highest >> 8)) & 0xFF);
  if (!two_level) return {MXFP4::scale(code), 1};
  alignas(64) float globals[ENERGY_COLUMNS];
  read_globals(p.b, group, column, columns, globals);
  // A negative scale from another tool fails the check, as NaN does: the stream kernel misreads both.
  return {code & 0x80 ? NOT_A_NUMBER : NVFP4::scale(code), largest_magnitude(globals, columns)};
}

// At least the sum of the squared weights that any one input meets in these columns.
inline double energy_ceiling(const Product& p, Index group, Index column, Index columns) {
  double energy = 0;
  for (Index i = 0; i < columns; i += CEILING_COLUMNS) {
    const Index count = min(CEILING_COLUMNS, columns - i);
    energy += count * ceilings_of(p, group, column + i, count).squared_weight();
  }
  return energy;
}

// Decodes `count` scales, and writes zeros for a vector's worth after them.
template <class F>
MX_INLINE void decode_scales(const Byte* from, Index count, float* to) {
  constexpr Index STEP = 2 * LANES;
  const auto decode_at = [&](Index i) MX_LAMBDA {
    const Pair scales = F::Scale::decode(from + i);
    store(to + i, scales.low);
    store(to + i + LANES, scales.high);
  };
  if (count < STEP) {
    for (Index i = 0; i < count; ++i) to[i] = F::scale(from[i]);
  } else {
    for (Index i = 0; i < count - STEP; i += STEP) decode_at(i);
    decode_at(count - STEP);
  }
  store(to + count, F32{});
}

// Adds the error of each row in doubt over some columns, block by block.
template <class F>
void add_errors(const Product& p, Index group, Index column, const Byte* const* rows, Tally* tallies, Index count) {
  const Index columns = min(ENERGY_COLUMNS, p.columns - column), blocks = divide_up(p.depth, F::BLOCK);
  const Ceilings ceilings = ceilings_of(p, group, column, columns);
  if (ceilings.squared_weight() == 0) return;
  const Index room = round_up(blocks, LANES) + LANES;
  float* scales = static_cast<float*>(scratch(Purpose::task, 2 * room * sizeof(float)));
  float* energies = scales + room;  // In squared ceilings.
  for (Index i = 0; i < room; i += LANES) store(energies + i, splat(LEAST_VARIANCE));
  for (Index j = column; j < column + columns; ++j) {
    const PackedRow weights = packed_row(p.b, group, j);
    const float factor = weights.global / ceilings.global / ceilings.block;
    decode_scales<F>(weights.scale, blocks, scales);
    for (Index i = 0; i < blocks; i += LANES) {
      const F32 scale = load<F32>(scales + i) * factor;
      store(energies + i, fma(scale, scale, load<F32>(energies + i)));
    }
  }
  for (Index r = 0; r < count; ++r) {
    if (!tallies[r].in_doubt) continue;
    const RoundingError& rounding = error_of(p, rows[r]);
    const F32* variances = reinterpret_cast<const F32*>(&rounding + 1);
    F32 error = {};
    for (Index i = 0; i < blocks; i += PIECE / F::BLOCK)
      error = fma(*variances++, load_repeated<F::BLOCK / 8>(energies + i), error);
    add_atomically(tallies[r].error, sum_lanes(error) * ceilings.squared_weight() * squared_unit(p, rounding));
  }
}

// Leaves `in_doubt` set for those of a group's rounded rows that fail. `energy` is `energy_ceiling` of all columns.
inline void check_rounding(const Product& p, Index group, const Byte* const* rows, Tally* tallies, Index count,
                           double energy) {
  bool any = false;
  for (Index r = 0; r < count; ++r) {
    const RoundingError& rounding = error_of(p, rows[r]);
    const double ceiling = rounding.variance * energy * squared_unit(p, rounding);
    tallies[r].in_doubt = !(ceiling <= allowed_error(p, rows[r], tallies[r]));
    any |= tallies[r].in_doubt;
  }
  if (!any) return;
  const auto add = p.b.type == Type::nvfp4 ? add_errors<NVFP4> : add_errors<MXFP4>;
  parallel_for(p.threads, divide_up(p.columns, ENERGY_COLUMNS),
               [&](Index task) { add(p, group, task * ENERGY_COLUMNS, rows, tallies, count); });
  for (Index r = 0; r < count; ++r)
    if (tallies[r].in_doubt) tallies[r].in_doubt = !(tallies[r].error <= allowed_error(p, rows[r], tallies[r]));
}

}  // namespace
}  // namespace mx
