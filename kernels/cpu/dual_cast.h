// Training's cast: reads each tile once, and packs it both along its rows and down its columns.
// mxtensor/_backends/reference/training.py defines the bytes.
#pragma once

#include "blocks.h"
#include "cast_entries.h"
#include "runtime.h"

namespace mx {
namespace {

constexpr Index DUAL_TILE_ROWS = LARGEST_BLOCK;
constexpr Index RUN_ROWS = 4 * DUAL_TILE_ROWS;  // A task fills whole cache lines of each packed column.
constexpr int HADAMARD_SIZE = 16;
constexpr std::uint32_t HADAMARD_SIGNS = 0x9D38;

template <class Body>
MX_INLINE void with_training_format(Type type, const Body& body) {
  switch (type) {
    case Type::mxfp8: return body(MXFP8{});
    case Type::mxfp8_e5m2: return body(MXFP8E5M2{});
    case Type::mxfp4: return body(MXFP4{});
    default: return body(NVFP4{});
  }
}

// Rounds up with a probability equal to the distance from the code below.
template <class Element>
MX_INLINE I32 encode_stochastically(F32 values, std::uint32_t row_key, Index column) {
  constexpr int LOWEST = 127 + Element::MIN_EXPONENT;
  U32 columns;
  for (int i = 0; i < LANES; ++i) columns[i] = i;
  const U32 noise = scramble((columns + static_cast<std::uint32_t>(column)) ^ row_key);
  const I32 magnitude = min(magnitude_bits(values), splat(Element::MAX_BITS));
  const I32 binade = max(magnitude >> 23, splat(LOWEST));
  const F32 per_fraction = (F32)((254 + Element::MANTISSA + 24 - binade) << 23);
  const I32 steps = (__builtin_convertvector((F32)magnitude * per_fraction, I32) + (I32)(noise >> 8)) >> 24;
  return Element::with_sign(steps + ((binade - LOWEST) << Element::MANTISSA), values);
}

// Rows of one group. In the packed columns they start at value `position` and scale `block`.
struct Run {
  Index group, first, count, position, block;
  bool has_columns;
};

template <class F, bool STOCHASTIC>
struct DualTile {
  using Element = typename F::Element;
  using Scale = typename F::Scale;
  static constexpr int DOWN = DUAL_TILE_ROWS / F::BLOCK, ACROSS = SPAN / F::BLOCK;

  const DualCast& cast;
  const RowSource* source;  // Null where the values are those of `cast.dense`.
  Run run;  // At most DUAL_TILE_ROWS rows.
  Index column, width;
  alignas(64) float values[DUAL_TILE_ROWS][SPAN];
  std::int32_t square_maxima[DOWN][ACROSS];

  DualTile(const DualCast& cast, const RowSource* source) : cast(cast), source(source) {}

  Index matrix() const { return cast.offsets ? 0 : run.group; }

  std::uint32_t row_key(int axis, Index row) const {
    if constexpr (!STOCHASTIC) return 0;
    return scramble(cast.seeds[axis] + static_cast<std::uint32_t>(matrix() * cast.rows + run.first + row));
  }

  // What `encode_scaled` needs to take out the scales with these codes.
  static MX_INLINE F32 factors_for(I32 codes, float global) {
    const I32 usable = min(codes, splat(Scale::NAN_CODE - 1));
    return Scale::TWO_LEVEL ? Scale::from_codes(usable) * global : Scale::from_codes(254 - usable);
  }

  static MX_INLINE I32 encode_scaled(F32 value, F32 factor, std::uint32_t key, Index column) {
    const F32 scaled = Scale::TWO_LEVEL ? value / factor : value * factor;
    return STOCHASTIC ? encode_stochastically<Element>(scaled, key, column) : encode<Element>(scaled);
  }

  void read() {
    if (!source) read_tile(cast.dense, matrix(), run.first, run.count, column, width, values[0], SPAN);
    for (Index r = 0; source && r < run.count; ++r) source->read(source->job, run.first + r, column, width, values[r]);
    const Index padded = round_up(width, LANES * F::BLOCK);
    for (Index r = 0; r < DUAL_TILE_ROWS; ++r) fill_zeros(values[r], r < run.count ? width : 0, padded);
    if (!cast.square) return;
    for (int down = 0; down < DOWN; ++down)
      for (Index first = 0; first < padded / F::BLOCK; first += LANES) {
        I32 most = {};
        for (int r = 0; r < F::BLOCK; ++r)
          most = max(most, block_maxima<F::BLOCK>(values[down * F::BLOCK + r] + first * F::BLOCK));
        store(square_maxima[down] + first, most);
      }
  }

  void pack_row(Index r, Rounding rounding) {
    const PackedRow row = advance<F>(packed_row(cast.by_row, matrix(), run.first + r), column);
    const Index blocks = divide_up(width, F::BLOCK);
    const std::uint32_t key = row_key(0, r);
    float factors[ACROSS];
    std::int32_t scales[ACROSS];
    for (Index first = 0; first < blocks; first += LANES) {
      const I32 maxima = cast.square ? load<I32>(square_maxima[r / F::BLOCK] + first)
                                     : block_maxima<F::BLOCK>(values[r] + first * F::BLOCK);
      const I32 codes = choose_scales<F>(maxima, row.global, rounding);
      store(scales + first, codes);
      store(factors + first, factors_for(codes, row.global));
    }
    Byte short_row[F::bytes(SPAN)];
    Byte* data = blocks * F::BLOCK % (4 * LANES) ? short_row : row.data;
    for (Index c = 0; c < blocks * F::BLOCK; c += 4 * LANES) {
      I32 codes[4];
      MX_UNROLL
      for (int i = 0; i < 4; ++i) {
        const std::size_t at = c + i * LANES;
        codes[i] = encode_scaled(load<F32>(values[r] + at), splat(factors[at / F::BLOCK]), key, column + at);
      }
      store_codes<Element::BITS>(data + F::bytes(c), narrow_to_bytes(codes));
    }
    if (data == short_row) std::memcpy(row.data, short_row, F::bytes(blocks * F::BLOCK));
    for (Index block = 0; block < blocks; ++block) {
      row.scale[block] = scales[block];
      if (scales[block] == Scale::NAN_CODE) std::memset(row.data + F::bytes(block * F::BLOCK), 0, F::bytes(F::BLOCK));
    }
  }

  void rotate(Index top, Index c) {
    F32 v[HADAMARD_SIZE];
    MX_UNROLL
    for (int i = 0; i < HADAMARD_SIZE; ++i) v[i] = load<F32>(values[top + i] + c) * (HADAMARD_SIGNS >> i & 1 ? -0.25f : 0.25f);
    MX_UNROLL
    for (int distance = 1; distance < HADAMARD_SIZE; distance *= 2) {
      MX_UNROLL
      for (int i = 0; i < HADAMARD_SIZE; ++i) {
        if (i & distance) continue;
        const F32 sum = v[i] + v[i + distance];
        v[i + distance] = v[i] - v[i + distance];
        v[i] = sum;
      }
    }
    MX_UNROLL
    for (int i = 0; i < HADAMARD_SIZE; ++i) store(values[top + i] + c, v[i]);
  }

  // One block of each of LANES columns. Codes are gathered into words first, so that little is transposed.
  MX_INLINE void pack_column_block(int down, Index c, Rounding rounding, const std::uint32_t* keys) {
    constexpr int PER_WORD = 32 / Element::BITS, WORDS = F::BLOCK / PER_WORD, SQUARES = divide_up(WORDS, LANES);
    const int top = down * F::BLOCK;
    I32 maxima = {};
    if (cast.square) maxima = splat(square_maxima[down][c / F::BLOCK]);
    else
      for (int r = top; r < top + F::BLOCK; ++r) maxima = max(maxima, magnitude_bits(load<F32>(values[r] + c)));
    const PackedRow first = packed_row(cast.by_column, run.group, column + c);
    const I32 scales = choose_scales<F>(maxima, first.global, rounding);
    const F32 factors = factors_for(scales, first.global);
    U32 words[SQUARES][LANES] = {};
    for (int word = 0; word < WORDS; ++word) {
      U32 bits = {};
      MX_UNROLL
      for (int i = 0; i < PER_WORD; ++i) {
        const int r = top + word * PER_WORD + i;
        bits |= (U32)encode_scaled(load<F32>(values[r] + c), factors, keys[r], column + c) << (i * Element::BITS);
      }
      words[word / LANES][word % LANES] = bits & (U32)(scales != Scale::NAN_CODE);
    }
    for (auto& square : words) transpose(square);
    // The next group may start halfway through this block.
    const bool whole = round_up(run.count, cast.align) >= top + F::BLOCK;
    const Index data_stride = cast.by_column.data_row_stride, scale_stride = cast.by_column.scale_row_stride;
    Byte* data = first.data + F::bytes(run.position + top);
    Byte* scale = first.scale + run.block + down;
    for (Index lane = 0, lanes = min<Index>(LANES, width - c); lane < lanes; ++lane) {
      U32 line[SQUARES];
      for (int i = 0; i < SQUARES; ++i) line[i] = words[i][lane];
      if (whole) std::memcpy(data + lane * data_stride, line, F::bytes(F::BLOCK));
      else std::memcpy(data + lane * data_stride, line, F::bytes(F::BLOCK / 2));
      scale[lane * scale_stride] = scales[lane];
    }
  }

  void pack_columns(Rounding rounding) {
    std::uint32_t keys[DUAL_TILE_ROWS];
    for (Index r = 0; r < DUAL_TILE_ROWS; ++r) keys[r] = row_key(1, r);
    if (cast.hadamard) rounding.largest = Float32::LARGEST;
    for (Index c = 0; c < width; c += LANES) {
      if (cast.hadamard)
        for (Index top = 0; top < DUAL_TILE_ROWS; top += HADAMARD_SIZE) rotate(top, c);
      for (int down = 0; down * F::BLOCK < run.count; ++down) pack_column_block(down, c, rounding, keys);
    }
  }

  void pack(const Run& rows, Index first_column) {
    const Rounding rounding = {cast.rule, largest_finite(cast.dense.type)};
    column = first_column;
    width = min(SPAN, cast.length - column);
    for (Index top = 0; top < rows.count; top += DUAL_TILE_ROWS) {
      run = {rows.group, rows.first + top, min(DUAL_TILE_ROWS, rows.count - top), rows.position + top,
             rows.block + top / F::BLOCK, rows.has_columns};
      read();
      if (cast.by_row.data)
        for (Index r = 0; r < run.count; ++r) pack_row(r, rounding);
      if (run.has_columns) pack_columns(rounding);
    }
  }
};

// Cuts the groups into runs, and returns how many there are. It zeroes the room that no group takes.
template <class F>
Index plan_runs(const DualCast& cast, Run* runs) {
  const Packed& columns = cast.by_column;
  Index count = 0, begin = 0, position = 0, block = 0;
  const auto add = [&](Index group, Index end, bool has_columns) {
    for (Index done = 0; begin + done < end; done += RUN_ROWS)
      runs[count++] = {group, begin + done, min(RUN_ROWS, end - begin - done), position + done,
                       block + done / F::BLOCK, has_columns};
  };
  for (Index group = 0; group < cast.groups; ++group) {
    add(group, cast.offsets ? cast.offsets[group] : cast.rows, columns.data);
    if (!cast.offsets) continue;
    position += round_up(cast.offsets[group] - begin, cast.align);
    block += divide_up(cast.offsets[group] - begin, F::BLOCK);
    begin = cast.offsets[group];
  }
  if (!cast.offsets) return count;
  if (cast.by_row.data) add(0, cast.rows, false);
  for (Index c = 0; columns.data && c < cast.length; ++c) {
    std::memset(columns.data + c * columns.data_row_stride + F::bytes(position), 0,
                columns.data_row_stride - F::bytes(position));
    std::memset(columns.scale + c * columns.scale_row_stride + block, 0, columns.scale_row_stride - block);
  }
  return count;
}

inline void dual_cast(const DualCast& cast, const RowSource* source) {
  const Index rows = cast.offsets ? cast.rows : cast.groups * cast.rows, spans = divide_up(cast.length, SPAN);
  Run* runs = static_cast<Run*>(scratch(Purpose::plan, (rows / RUN_ROWS + cast.groups + 1) * sizeof(Run)));
  const Index threads = rows * cast.length > RUN_ROWS * SPAN ? cast.threads : 1;
  with_training_format(cast.by_row.type, [&](auto format) {
    using F = decltype(format);
    parallel_for(threads, plan_runs<F>(cast, runs) * spans, [&](Index task) {
      if (cast.seeds) DualTile<F, true>(cast, source).pack(runs[task / spans], task % spans * SPAN);
      else DualTile<F, false>(cast, source).pack(runs[task / spans], task % spans * SPAN);
    });
  });
}

}  // namespace
}  // namespace mx
