// Products with a few rows: each weight row is read once and decoded in registers.
#pragma once

#include "activations.h"
#include "wide_formats.h"

namespace mx {
namespace {

// Weight rows that are read at once, from places far apart. One stream leaves a quarter of the bandwidth unused.
constexpr int STREAMS = 4;
// Far enough ahead to hide memory latency and to cross the page boundaries where hardware stops.
constexpr Index PREFETCH_BYTES = 512;
constexpr int STREAM_ROWS = 4;  // Rows of activations that one pass takes.
constexpr Index MOST_STREAMED_ROWS = 2 * STREAM_ROWS;

// The global scales of `count` weight rows, and zeros after them up to a multiple of LANES.
inline void read_globals(const Packed& b, Index group, Index first, Index count, float* to) {
  const Dense source = {const_cast<float*>(b.global), Type::float32, b.global_group_stride, 0, b.global_row_stride};
  read_row(source, group, 0, first, count, to);
}

struct Streams {
  const Byte* data[STREAMS];
  const Byte* scale[STREAMS];
};

// Adds the products of decoded weights with a chunk of a fixed row.
template <class Encoding>
MX_INLINE void add_chunk_dots(WideI32 (&dots)[Encoding::SUMS], const WideI32 (&weights)[Encoding::WEIGHTS],
                              const WideI32* values) {
  MX_UNROLL
  for (int i = 0; i < Encoding::VECTORS; ++i) {
    WideI32& sum = dots[i / Encoding::WEIGHTS];
    sum = Encoding::add(sum, weights[i % Encoding::WEIGHTS], values[i]);
    keep_in_register(sum);
    load_again(values + i);
  }
}

// Adds a chunk of each stream times the same chunk of ROWS fixed rows, `offset` bytes into them.
//
// Streams go in pairs, one summed in the even lanes and one in the odd, so that a lane has 16 products before it
// pays for becoming a float. The check of rounded rows rejects the scales that `usual_scales` gets wrong.
template <class F, class Encoding, int ROWS>
MX_INLINE void add_chunk(const Byte* const (&rows)[ROWS], Index offset, const Streams& streams, Index chunk,
                         WideF32 (&totals)[ROWS][2]) {
  using Scale = typename F::Scale;
  constexpr int BLOCKS = CHUNK / F::BLOCK;
  MX_UNROLL
  for (int s = 0; s < STREAMS; s += 2) {
    const WideI32 first = load<WideI32>(streams.data[s] + chunk * WIDE_BYTES);
    const WideI32 second = load<WideI32>(streams.data[s + 1] + chunk * WIDE_BYTES);
    WideI32 in_place[Encoding::WEIGHTS], swapped[Encoding::WEIGHTS];
    Encoding::decode((WideU8)alternate(first, second), in_place);
    Encoding::decode((WideU8)alternate(second, first), swapped);
    const WideI32 codes = spread_bytes<BLOCKS>(streams.scale[s] + chunk * BLOCKS, streams.scale[s + 1] + chunk * BLOCKS);
    const WideF32 scales = std::is_same_v<Encoding, Exact> ? any_scales<Scale>(codes) : usual_scales<Scale>(codes);
    MX_UNROLL
    for (int r = 0; r < ROWS; ++r) {
      const WideI32* values = reinterpret_cast<const WideI32*>(rows[r] + offset);
      WideI32 dots[Encoding::SUMS] = {};
      add_chunk_dots<Encoding>(dots, swapped, values);
      for (WideI32& sum : dots) sum = swap_neighbours(sum);
      add_chunk_dots<Encoding>(dots, in_place, values);
      WideI32 sum = Encoding::finish(dots);
      if constexpr (Encoding::OFFSET != 0) sum += values[Encoding::VECTORS + 1];
      // The step goes first: its product with a tiny scale would underflow.
      totals[r][s / 2] = fma(to_float(sum) * (WideF32)values[Encoding::VECTORS], scales, totals[r][s / 2]);
    }
  }
}

// Dot products of ROWS fixed rows with each FP4 stream, short of its global scale.
template <class F, class Encoding, int ROWS>
MX_INLINE void dot_fixed(const Byte* const (&rows)[ROWS], const Streams& streams, Index depth, Quad (&sums)[ROWS]) {
  const Index blocks = divide_up(depth, F::BLOCK), whole = blocks / (CHUNK / F::BLOCK);
  const Index rest = blocks % (CHUNK / F::BLOCK);
  WideF32 totals[ROWS][2] = {};
  for (Index chunk = 0; chunk < whole; ++chunk) {
    MX_UNROLL
    for (const Byte* codes : streams.data) __builtin_prefetch(codes + chunk * WIDE_BYTES + PREFETCH_BYTES);
    add_chunk<F, Encoding>(rows, chunk * CHUNK_BYTES<Encoding>, streams, chunk, totals);
  }
  if (rest) {
    WideU8 data[STREAMS], scale[STREAMS];
    Streams padded;
    MX_UNROLL
    for (int s = 0; s < STREAMS; ++s) {
      __builtin_prefetch(streams.data[s] + whole * WIDE_BYTES + PREFETCH_BYTES);
      data[s] = load_wide_partial(streams.data[s] + whole * WIDE_BYTES, F::bytes(rest * F::BLOCK));
      scale[s] = load_wide_partial(streams.scale[s] + blocks - rest, rest);
      padded.data[s] = reinterpret_cast<Byte*>(data + s);
      padded.scale[s] = reinterpret_cast<Byte*>(scale + s);
    }
    add_chunk<F, Encoding>(rows, whole * CHUNK_BYTES<Encoding>, padded, 0, totals);
  }
  MX_UNROLL
  for (int r = 0; r < ROWS; ++r) sums[r] = sum_alternate_lanes(totals[r][0], totals[r][1]);
}

// Float rows meet a stream this many elements at a time: whole vectors of 8-bit codes, in runs that have one scale.
template <class F>
constexpr int STRIDE = max(min<int>(F::BLOCK, LARGEST_BLOCK), WIDE_BYTES);

// What the vector loop leaves of a float row's dot product with one stream: the elements from `begin` on.
template <class F>
__attribute__((noinline)) float dot_rest(const Byte* row, const Byte* data, const Byte* scale, Index begin, Index depth) {
  F32 weights[STRIDE<F> / LANES], total = {};
  const PackedRow packed = {const_cast<Byte*>(data), const_cast<Byte*>(scale), 1};
  decode_blocks<F>(advance<F>(packed, begin), depth - begin, reinterpret_cast<float*>(weights));
  const F32* values = reinterpret_cast<const F32*>(row) + begin / LANES;
  for (Index i = 0; i < divide_up(depth - begin, LANES); ++i) total = fma(weights[i], values[i], total);
  return sum_lanes(total);
}

// Adds one stride of a stream, whose codes are at `data`, times that of ROWS float rows.
template <class F, int ROWS>
MX_INLINE void add_stride(const Byte* const (&rows)[ROWS], const Byte* data, const Byte* scale, Index stride,
                          WideF32 (&totals)[ROWS]) {
  constexpr int RUN = min(F::BLOCK, STRIDE<F>), VECTORS = RUN / WIDE_LANES;
  constexpr bool IS_INT8 = std::is_same_v<typename F::Element, Int8>;
  WideF32 elements[STRIDE<F> / WIDE_LANES];
  MX_UNROLL
  for (int i = 0; i < STRIDE<F> / WIDE_LANES; i += 2) {
    const WidePair raw = decode_wide<typename F::Element>(data + F::bytes(i * WIDE_LANES));
    elements[i] = raw.low;
    elements[i + 1] = raw.high;
  }
  MX_UNROLL
  for (int run = 0; run < STRIDE<F> / RUN; ++run) {
    const Index block = stride * STRIDE<F> / F::BLOCK + run;
    const WideF32 factor = (IS_INT8 ? INT8_STEPS.values[scale[block]] : F::block_scale(scale, block)) - WideF32{};
    MX_UNROLL
    for (int r = 0; r < ROWS; ++r) {
      const WideF32* values = reinterpret_cast<const WideF32*>(rows[r]) + stride * (STRIDE<F> / WIDE_LANES) + run * VECTORS;
      WideF32 dots = elements[run * VECTORS] * values[0];
      MX_UNROLL
      for (int i = 1; i < VECTORS; ++i) dots = fma(elements[run * VECTORS + i], values[i], dots);
      totals[r] = fma(IS_INT8 ? dots : dots * F::Element::UNIT, factor, totals[r]);
    }
  }
}

// Dot products of ROWS float rows with each stream, short of its global scale.
template <class F, int ROWS>
MX_INLINE void dot_floats(const Byte* const (&rows)[ROWS], const Streams& streams, Index depth, Quad (&sums)[ROWS]) {
  constexpr Index BYTES = F::bytes(STRIDE<F>);
  WideF32 totals[STREAMS][ROWS] = {};
  WideU8 highest[STREAMS] = {};
  const Index whole = depth / STRIDE<F>;
  for (Index i = 0; i < whole; ++i) {
    MX_UNROLL
    for (int s = 0; s < STREAMS; ++s) {
      const Byte* codes = streams.data[s] + i * BYTES;
      __builtin_prefetch(codes + PREFETCH_BYTES);
      add_stride<F>(rows, codes, streams.scale[s], i, totals[s]);
      if constexpr (F::Element::HIDES_NAN)
        for (int byte = 0; byte < BYTES; byte += WIDE_BYTES)
          highest[s] = max(highest[s], load<WideU8>(codes + byte) | 0x80);
    }
  }
  MX_UNROLL
  for (int r = 0; r < ROWS; ++r) {
    const auto total = [&](int s) MX_LAMBDA {
      // All ones is a NaN, in the lanes that met a NaN code.
      return (WideI32)totals[s][r] | ((WideI32)(highest[s] == 0xFF) != 0);
    };
    const auto pair = [&](WideI32 first, WideI32 second) MX_LAMBDA {
      return (WideF32)alternate(first, second) + (WideF32)swap_neighbours(alternate(second, first));
    };
    sums[r] = sum_alternate_lanes(pair(total(0), total(1)), pair(total(2), total(3)));
  }
  if (depth % STRIDE<F> == 0) return;
  for (int r = 0; r < ROWS; ++r) {
    for (int s = 0; s < STREAMS; ++s)
      sums[r][s] += dot_rest<F>(rows[r], streams.data[s], streams.scale[s], whole * STRIDE<F>, depth);
  }
}

// A rectangle of the output within one group, and where its float32 sums go.
struct Patch {
  const Byte* const* rows;  // Prepared rows, all in one form.
  Index row_count, group, column, columns;
  float* sums;
  Index pitch;
  Byte* scratch;
};

// Each stream takes a quarter of the columns. Where they do not divide, the last ones overlap.
template <class F, class Encoding, int ROWS>
void stream_rows(const Product& p, const Patch& patch, Index first_row) {
  const Byte* rows[ROWS];
  for (int r = 0; r < ROWS; ++r) rows[r] = patch.rows[first_row + r];
  const Index share = divide_up(patch.columns, STREAMS), depth = p.depth, blocks = divide_up(depth, F::BLOCK);
  const Index data_stride = p.b.data_row_stride, scale_stride = p.b.scale_row_stride, pitch = patch.pitch;
  Streams streams;
  float* outputs[STREAMS];
  for (int s = 0; s < STREAMS; ++s) {
    const Index column = min(s * share, patch.columns - share);
    const PackedRow weights = packed_row(p.b, patch.group, patch.column + column);
    streams.data[s] = weights.data;
    streams.scale[s] = weights.scale;
    outputs[s] = patch.sums + first_row * pitch + column;
  }
  for (Index i = 0; i < share; ++i) {
    _Pragma("GCC unroll 1")
    for (Index block = 0; block < blocks; block += 64) {
      MX_UNROLL
      for (const Byte* scale : streams.scale) __builtin_prefetch(scale + max<Index>(blocks, 128) + block);
    }
    Quad sums[ROWS];
    if constexpr (std::is_void_v<Encoding>) dot_floats<F>(rows, streams, depth, sums);
    else dot_fixed<F, Encoding>(rows, streams, depth, sums);
    MX_UNROLL
    for (int s = 0; s < STREAMS; ++s) {
      MX_UNROLL
      for (int r = 0; r < ROWS; ++r) outputs[s][r * pitch + i] = sums[r][s];
      streams.data[s] += data_stride;
      streams.scale[s] += scale_stride;
      asm("" : "+r"(streams.data[s]), "+r"(streams.scale[s]));  // Or the compiler keeps the pointers in a vector.
    }
  }
}

// For rows in `Encoding`, or floats where that is void. Leaves the weights' global scales to the caller.
template <class F, class Encoding>
void stream_product(const Product& p, const Patch& patch) {
  for (Index row = 0; row < patch.row_count; row += STREAM_ROWS)
    with_constant<STREAM_ROWS>(patch.row_count - row, [&](auto rows) { stream_rows<F, Encoding, rows>(p, patch, row); });
}

}  // namespace
}  // namespace mx
