// Products with many rows: weights are decoded a panel at a time into cache-sized scratch, and a
// register tile of TILE_ROWS by TILE_COLUMNS sums runs over each panel.
#pragma once

#include "stream.h"

namespace mx {
namespace {

constexpr int TILE_ROWS = 6;
constexpr Index TILE_COLUMNS = 2 * LANES;
constexpr Index PANEL_BYTES = TILE_COLUMNS * SPAN * sizeof(float);

// The weights of TILE_COLUMNS outputs over a stretch of the contraction.
struct Window {
  Index group, column, columns, start, depth;
};

template <class F>
MX_INLINE void prefetch_blocks(PackedRow row, Index column, Index count) {
  for (Index byte = 0; byte < F::bytes(count); byte += 64) __builtin_prefetch(row.data + F::bytes(column) + byte);
  __builtin_prefetch(row.scale + column / F::BLOCK);
}

template <int ROWS>
MX_INLINE void multiply_floats(const Byte* const* rows, Index start, Index depth, const Byte* panel, float* sums,
                               Index pitch) {
  F32 totals[ROWS][2] = {};
  const float* values[ROWS];
  MX_UNROLL
  for (int r = 0; r < ROWS; ++r) values[r] = reinterpret_cast<const float*>(rows[r]) + start;
  const F32* weights = reinterpret_cast<const F32*>(panel);
  _Pragma("GCC unroll 4")
  for (Index k = 0; k < depth; ++k) {
    MX_UNROLL
    for (int r = 0; r < ROWS; ++r) {
      const F32 value = splat(values[r][k]);
      totals[r][0] = fma(value, weights[2 * k], totals[r][0]);
      totals[r][1] = fma(value, weights[2 * k + 1], totals[r][1]);
    }
  }
  MX_UNROLL
  for (int i = 0; i < 2 * ROWS; ++i) {
    float* to = sums + i / 2 * pitch + i % 2 * LANES;
    store(to, load<F32>(to) + totals[i / 2][i % 2]);
  }
}

// True weight values, global scale included: panel[k][column].
struct FloatPanels {
  static constexpr Index DEPTH = SPAN, BYTES_PER_VALUE = sizeof(float);

  template <class F>
  static void decode_along(const Packed& b, Window window, Byte* panel) {
    alignas(64) float decoded[LANES][SPAN];
    for (int half = 0; half < 2; ++half) {
      for (int i = 0; i < LANES; ++i) {
        // Columns past the edge repeat the last one, and their sums are dropped.
        const Index column = window.column + min<Index>(half * LANES + i, window.columns - 1);
        const PackedRow row = advance<F>(packed_row(b, window.group, column), window.start);
        prefetch_blocks<F>(row, DEPTH, DEPTH);
        decode_blocks<F>(row, window.depth, decoded[i]);
      }
      for (Index k = 0; k < window.depth; k += LANES) {
        F32 square[LANES];
        MX_UNROLL
        for (int i = 0; i < LANES; ++i) square[i] = load<F32>(decoded[i] + k);
        transpose(square);
        MX_UNROLL
        for (int i = 0; i < LANES; ++i) store(panel + (2 * (k + i) + half) * VECTOR_BYTES, square[i]);
      }
    }
  }

  // Here the blocks run along the outputs, so each packed row is one line of every panel.
  template <class F>
  static void decode_across(const Packed& b, Window window, Byte* panels) {
    alignas(64) float decoded[SPAN];
    for (Index k = 0; k < window.depth; ++k) {
      const PackedRow row = advance<F>(packed_row(b, window.group, window.start + k), window.column);
      prefetch_blocks<F>({row.data + 8 * b.data_row_stride, row.scale + 8 * b.scale_row_stride, 1}, 0, window.columns);
      decode_blocks<F>(row, window.columns, decoded);
      for (Index column = 0; column < window.columns; column += TILE_COLUMNS)
        store(panels + column / TILE_COLUMNS * PANEL_BYTES + k * sizeof(Pair), load<Pair>(decoded + column));
    }
  }

  template <class F>
  static void decode(const Product& p, Window window, Byte* panels) {
    if (p.across) return decode_across<F>(p.b, window, panels);
    for (Index c = 0; c < window.columns; c += TILE_COLUMNS, panels += PANEL_BYTES)
      decode_along<F>(p.b, {window.group, window.column + c, window.columns - c, window.start, window.depth}, panels);
  }

  static __attribute__((noinline)) void multiply(const Product&, const Byte* const* rows, Index count, Window window,
                                                 const Byte* panel, float* sums, Index pitch) {
    with_constant<TILE_ROWS>(count, [&](auto height) MX_LAMBDA {
      multiply_floats<height>(rows, window.start, window.depth, panel, sums, pitch);
    });
  }
};

// FP4 elements as 16-bit integers, whose multiply-adds do twice the work of float ones. Each block
// is summed exactly and then scaled. The global scale is left to the caller.
template <class F>
struct FixedPanels {
  static constexpr Index DEPTH = SPAN, BYTES_PER_VALUE = sizeof(std::int16_t);
  static constexpr int PAIRS = F::BLOCK / 2, CHUNK_BLOCKS = CHUNK / F::BLOCK;

  struct Block {
    I16 pairs[PAIRS][2];
    F32 scales[2];
  };
  static_assert(sizeof(Block) * (DEPTH / F::BLOCK) <= PANEL_BYTES);

  static void decode_panel(const Packed& b, Window window, Block* blocks) {
    const Index block_count = divide_up(window.depth, F::BLOCK), bytes = F::bytes(block_count * F::BLOCK);
    for (int half = 0; half < 2; ++half) {
      const Byte* codes[LANES];
      alignas(64) float scales[LANES][DEPTH / F::BLOCK + LANES];
      for (int i = 0; i < LANES; ++i) {
        const Index column = window.column + min<Index>(half * LANES + i, window.columns - 1);
        const PackedRow row = advance<F>(packed_row(b, window.group, column), window.start);
        prefetch_blocks<F>(row, DEPTH, DEPTH);
        codes[i] = row.data;
        decode_scales<F>(row.scale, block_count, scales[i]);
      }
      for (Index first = 0; first < block_count; first += LANES) {
        F32 square[LANES];
        MX_UNROLL
        for (int i = 0; i < LANES; ++i) square[i] = load<F32>(scales[i] + first);
        transpose(square);
        MX_UNROLL
        for (int i = 0; i < LANES; ++i) blocks[first + i].scales[half] = square[i];
      }
      for (Index byte = 0; byte < bytes; byte += VECTOR_BYTES) {
        U32 square[LANES];
        MX_UNROLL
        for (int i = 0; i < LANES; ++i) square[i] = (U32)load_partial(codes[i] + byte, bytes - byte);
        transpose(square);
        Block* chunk = blocks + byte / VECTOR_BYTES * CHUNK_BLOCKS;
        MX_UNROLL
        for (int octet = 0; octet < LANES; ++octet) {
          I16 words[4];
          fp4_to_words((U8)square[octet], words);
          // Halved, so that a block of 32 cannot overflow its 32-bit sum.
          MX_UNROLL
          for (int i = 0; i < 4; ++i) chunk[octet * 4 / PAIRS].pairs[octet * 4 % PAIRS + i][half] = words[i] >> 1;
        }
      }
    }
  }

  template <class>
  static void decode(const Product& p, Window window, Byte* panels) {
    for (Index c = 0; c < window.columns; c += TILE_COLUMNS, panels += PANEL_BYTES)
      decode_panel(p.b, {window.group, window.column + c, window.columns - c, window.start, window.depth},
                   reinterpret_cast<Block*>(panels));
  }

  template <int ROWS>
  static MX_INLINE void multiply_rows(const Byte* const* rows, Index steps, Window window, const Block* block,
                                      float* sums, Index pitch) {
    const Byte* values[ROWS];
    F32 totals[ROWS][2];
    MX_UNROLL
    for (int r = 0; r < ROWS; ++r) values[r] = rows[r], totals[r][0] = totals[r][1] = F32{};
    const std::size_t first = window.start / F::BLOCK, end = first + divide_up(window.depth, F::BLOCK);
    for (std::size_t index = first; index < end; ++index, ++block) {
      const std::size_t chunk = index / CHUNK_BLOCKS;
      const std::size_t offset = chunk * 4 * VECTOR_BYTES + index % CHUNK_BLOCKS * PAIRS;
      I32 dots[ROWS][2];
      MX_UNROLL
      for (int pair = 0; pair < PAIRS; ++pair) {
        MX_UNROLL
        for (int r = 0; r < ROWS; ++r) {
          const I16 value = (I16)splat(load<std::int32_t>(values[r] + offset + pair % 4 * VECTOR_BYTES + pair / 4 * 4));
          MX_UNROLL
          for (int half = 0; half < 2; ++half) {
            const I32 products = dot_pairs(value, block->pairs[pair][half]);
            dots[r][half] = pair ? dots[r][half] + products : products;
            keep_in_register(dots[r][half]);
          }
        }
      }
      MX_UNROLL
      for (int r = 0; r < ROWS; ++r) {
        const float step = load<float>(values[r] + steps + 4 * chunk);
        MX_UNROLL
        for (int half = 0; half < 2; ++half)
          totals[r][half] = fma(to_float(dots[r][half]) * step, block->scales[half], totals[r][half]);
      }
    }
    MX_UNROLL
    for (int i = 0; i < 2 * ROWS; ++i) {
      float* to = sums + i / 2 * pitch + i % 2 * LANES;
      store(to, fma(totals[i / 2][i % 2], splat(2.0f), load<F32>(to)));
    }
  }

  static __attribute__((noinline)) void multiply(const Product& p, const Byte* const* rows, Index count,
                                                 Window window, const Byte* panel, float* sums, Index pitch) {
    with_constant<TILE_ROWS>(count, [&](auto height) MX_LAMBDA {
      multiply_rows<height>(rows, steps_offset(p.depth), window, reinterpret_cast<const Block*>(panel), sums, pitch);
    });
  }
};

// With few rows the decoded panel stays in the first-level cache and few weight rows stream at
// once. With many, a wide stripe reuses each tile of activations while that is in cache.
inline Index stripe_columns(const Product& p, Index rows) {
  return p.across || rows > 8 * TILE_ROWS ? 8 * TILE_COLUMNS : TILE_COLUMNS;
}

constexpr Index TILED_SCRATCH_BYTES = 8 * PANEL_BYTES;
static_assert(8 * TILE_COLUMNS <= SPAN && 8 * TILE_COLUMNS % LARGEST_BLOCK == 0);

template <class F, class Panels>
void tiled_product(const Product& p, const Patch& patch) {
  fill_zeros(patch.sums, 0, patch.row_count * patch.pitch);
  const Index stripe = stripe_columns(p, patch.row_count);
  // Tiles of even height: a last tile of one or two rows could not keep the multipliers busy.
  const Index tiles = divide_up(patch.row_count, TILE_ROWS);
  const Index height = patch.row_count / tiles, taller = patch.row_count % tiles;
  for (Index column = 0; column < patch.columns; column += stripe)
    for (Index start = 0; start < p.depth; start += Panels::DEPTH) {
      const Window window = {patch.group, patch.column + column, min(stripe, patch.columns - column), start,
                             min(Panels::DEPTH, p.depth - start)};
      Panels::template decode<F>(p, window, patch.scratch);
      for (Index tile = 0, row = 0; tile < tiles; ++tile) {
        const Index count = height + (tile < taller);
        for (Index c = 0, ahead = row + count; c < window.columns; c += TILE_COLUMNS, ++ahead) {
          if (stripe > TILE_COLUMNS && ahead < min(row + count + TILE_ROWS, patch.row_count))
            for (Index byte = 0; byte < Panels::DEPTH * Panels::BYTES_PER_VALUE; byte += 64)
              __builtin_prefetch(patch.rows[ahead] + start * Panels::BYTES_PER_VALUE + byte);
          Panels::multiply(p, patch.rows + row, count, window, patch.scratch + c / TILE_COLUMNS * PANEL_BYTES,
                           patch.sums + row * patch.pitch + column + c, patch.pitch);
        }
        row += count;
      }
    }
}

}  // namespace
}  // namespace mx
