// Products with many rows: weights are decoded a panel at a time into cache-sized scratch, and a
// register tile of TILE_ROWS by TILE_COLUMNS sums runs over each panel.
#pragma once

#include "stream.h"

namespace mx {
namespace {

constexpr int TILE_VECTORS = 2, TILE_ROWS = TILE_SUMS / TILE_VECTORS;
constexpr Index TILE_COLUMNS = TILE_VECTORS * WIDE_LANES;
constexpr int PARTS = TILE_COLUMNS / LANES;  // A panel is decoded LANES columns at a time.
constexpr Index STRIPE_COLUMNS = 128;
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
MX_INLINE void add_tile(const WideF32 (&totals)[ROWS][TILE_VECTORS], float* sums, Index pitch) {
  MX_UNROLL
  for (int r = 0; r < ROWS; ++r) {
    MX_UNROLL
    for (int v = 0; v < TILE_VECTORS; ++v) {
      float* to = sums + r * pitch + v * WIDE_LANES;
      store(to, load<WideF32>(to) + totals[r][v]);
    }
  }
}

template <int ROWS>
MX_INLINE void multiply_floats(const Byte* const* rows, Index start, Index depth, const Byte* panel, float* sums,
                               Index pitch) {
  WideF32 totals[ROWS][TILE_VECTORS] = {};
  const float* values[ROWS];
  MX_UNROLL
  for (int r = 0; r < ROWS; ++r) values[r] = reinterpret_cast<const float*>(rows[r]) + start;
  const WideF32* weights = reinterpret_cast<const WideF32*>(panel);
  _Pragma("GCC unroll 4")
  for (Index k = 0; k < depth; ++k) {
    MX_UNROLL
    for (int r = 0; r < ROWS; ++r) {
      const WideF32 value = values[r][k] - WideF32{};
      MX_UNROLL
      for (int v = 0; v < TILE_VECTORS; ++v) totals[r][v] = fma(value, weights[TILE_VECTORS * k + v], totals[r][v]);
    }
  }
  add_tile(totals, sums, pitch);
}

// True weight values, global scale included: panel[k][column].
struct FloatPanels {
  // AVX-512 has twice the registers. The integer tiles spend the rest on each block's sums.
  static constexpr Index ROWS = TILE_ROWS * WIDE_LANES / LANES, DEPTH = SPAN, ROW_BYTES = DEPTH * sizeof(float);

  template <class F>
  static void decode_along(const Packed& b, Window window, Byte* panel) {
    alignas(64) float decoded[LANES][SPAN];
    for (int part = 0; part < PARTS; ++part) {
      for (int i = 0; i < LANES; ++i) {
        // Columns past the edge repeat the last one, and their sums are dropped.
        const Index column = window.column + min<Index>(part * LANES + i, window.columns - 1);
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
        for (int i = 0; i < LANES; ++i) store(panel + (PARTS * (k + i) + part) * VECTOR_BYTES, square[i]);
      }
    }
  }

  // Here the blocks run along the outputs, so each packed row is one line of every panel.
  template <class F>
  static void decode_across(const Packed& b, Window window, Byte* panels) {
    constexpr Index LINE_BYTES = TILE_COLUMNS * sizeof(float);
    alignas(64) float decoded[SPAN] = {};  // The last panel may reach past the last block.
    for (Index k = 0; k < window.depth; ++k) {
      const PackedRow row = advance<F>(packed_row(b, window.group, window.start + k), window.column);
      prefetch_blocks<F>({row.data + 8 * b.data_row_stride, row.scale + 8 * b.scale_row_stride, 1}, 0, window.columns);
      decode_blocks<F>(row, window.columns, decoded);
      for (Index column = 0; column < window.columns; column += TILE_COLUMNS)
        std::memcpy(panels + column / TILE_COLUMNS * PANEL_BYTES + k * LINE_BYTES, decoded + column, LINE_BYTES);
    }
  }

  template <class F>
  static void decode(const Product& p, Window window, Byte* panels) {
    if (p.across) return decode_across<F>(p.b, window, panels);
    for (Index c = 0; c < window.columns; c += TILE_COLUMNS, panels += PANEL_BYTES)
      decode_along<F>(p.b, {window.group, window.column + c, window.columns - c, window.start, window.depth}, panels);
  }

  static __attribute__((noinline)) void multiply(const Byte* const* rows, Index count, Window window,
                                                 const Byte* panel, float* sums, Index pitch) {
    with_constant<ROWS>(count, [&](auto height) MX_LAMBDA {
      multiply_floats<height>(rows, window.start, window.depth, panel, sums, pitch);
    });
  }
};

// FP4 elements as integers, whose multiply-adds do two or four times the work of float ones. Each
// block is summed exactly and then scaled. The global scale is left to the caller.
template <class F, class Encoding>
struct FixedPanels {
  static constexpr Index ROWS = TILE_ROWS / Encoding::SUMS, DEPTH = SPAN, ROW_BYTES = DEPTH / CHUNK * CHUNK_BYTES<Encoding>;
  static constexpr int OCTETS = F::BLOCK / 8, CHUNK_BLOCKS = CHUNK / F::BLOCK;

  struct Block {
    I32 weights[OCTETS][Encoding::WEIGHTS][PARTS];
    F32 scales[PARTS];
  };
  static_assert(sizeof(Block) * (DEPTH / F::BLOCK) <= PANEL_BYTES);

  static void decode_panel(const Packed& b, Window window, Block* blocks) {
    const Index block_count = divide_up(window.depth, F::BLOCK), bytes = F::bytes(block_count * F::BLOCK);
    for (int part = 0; part < PARTS; ++part) {
      const Byte* codes[LANES];
      alignas(64) float scales[LANES][DEPTH / F::BLOCK + LANES];
      for (int i = 0; i < LANES; ++i) {
        const Index column = window.column + min<Index>(part * LANES + i, window.columns - 1);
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
        for (int i = 0; i < LANES; ++i) blocks[first + i].scales[part] = square[i];
      }
      for (Index byte = 0; byte < bytes; byte += VECTOR_BYTES) {
        U32 square[LANES];
        MX_UNROLL
        for (int i = 0; i < LANES; ++i) square[i] = (U32)load_partial(codes[i] + byte, bytes - byte);
        transpose(square);
        Block* chunk = blocks + byte / VECTOR_BYTES * CHUNK_BLOCKS;
        MX_UNROLL
        for (int octet = 0; octet < LANES; ++octet) {
          I32 weights[Encoding::WEIGHTS];
          Encoding::decode((U8)square[octet], weights);
          MX_UNROLL
          for (int i = 0; i < Encoding::WEIGHTS; ++i) chunk[octet / OCTETS].weights[octet % OCTETS][i][part] = weights[i];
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

  // `offset` leads from the start of a row to the block's first lane.
  template <int HEIGHT>
  static MX_INLINE void add_block(const Byte* const (&rows)[HEIGHT], std::size_t offset, const Block& block,
                                  WideF32 (&totals)[HEIGHT][TILE_VECTORS]) {
    const auto lane = [&](int r, int vector, int octet) MX_LAMBDA {
      return load<std::int32_t>(rows[r] + offset + vector * VECTOR_BYTES + octet * 4) - WideI32{};
    };
    WideI32 dots[HEIGHT][TILE_VECTORS][Encoding::SUMS];
    MX_UNROLL
    for (int step = 0; step < OCTETS * Encoding::VECTORS; ++step) {
      const int octet = step / Encoding::VECTORS, i = step % Encoding::VECTORS;
      const WideI32* weights = reinterpret_cast<const WideI32*>(block.weights[octet][i % Encoding::WEIGHTS]);
      MX_UNROLL
      for (int r = 0; r < HEIGHT; ++r) {
        const WideI32 values = lane(r, i, octet);
        MX_UNROLL
        for (int v = 0; v < TILE_VECTORS; ++v) {
          WideI32& sum = dots[r][v][i / Encoding::WEIGHTS];
          if (octet == 0 && i % Encoding::WEIGHTS == 0)
            sum = Encoding::OFFSET ? lane(r, Encoding::VECTORS + 2, 0) : WideI32{};
          sum = Encoding::add(sum, weights[v], values);
          keep_in_register(sum);
        }
      }
    }
    const WideF32* scales = reinterpret_cast<const WideF32*>(block.scales);
    MX_UNROLL
    for (int r = 0; r < HEIGHT; ++r) {
      const WideF32 step = (WideF32)lane(r, Encoding::VECTORS, 0);
      MX_UNROLL
      for (int v = 0; v < TILE_VECTORS; ++v)
        totals[r][v] = fma(to_float(Encoding::finish(dots[r][v])) * step, scales[v], totals[r][v]);
    }
  }

  static __attribute__((noinline)) void multiply(const Byte* const* rows, Index count, Window window,
                                                 const Byte* panel, float* sums, Index pitch) {
    with_constant<ROWS>(count, [&](auto height) MX_LAMBDA {
      const Byte* values[height];
      WideF32 totals[height][TILE_VECTORS] = {};
      MX_UNROLL
      for (int r = 0; r < decltype(height)::value; ++r) values[r] = rows[r] + window.start / DEPTH * ROW_BYTES;
      const std::size_t blocks = divide_up(window.depth, F::BLOCK);
      for (std::size_t i = 0; i < blocks; ++i)
        add_block(values, i / CHUNK_BLOCKS * CHUNK_BYTES<Encoding> + i % CHUNK_BLOCKS * OCTETS * 4,
                  reinterpret_cast<const Block*>(panel)[i], totals);
      add_tile(totals, sums, pitch);
    });
  }
};

// With few rows the decoded panel stays in the first-level cache and few weight rows stream at
// once. With many, a wide stripe reuses each tile of activations while that is in cache.
inline Index stripe_columns(const Product& p, Index rows) {
  return p.across || rows > 48 ? STRIPE_COLUMNS : TILE_COLUMNS;
}

constexpr Index TILED_SCRATCH_BYTES = STRIPE_COLUMNS / TILE_COLUMNS * PANEL_BYTES;
static_assert(STRIPE_COLUMNS <= SPAN && STRIPE_COLUMNS % LARGEST_BLOCK == 0 && STRIPE_COLUMNS % FP8_TILE == 0);

template <class F, class Panels>
void tiled_product(const Product& p, const Patch& patch) {
  fill_zeros(patch.sums, 0, patch.row_count * patch.pitch);
  const Index stripe = stripe_columns(p, patch.row_count);
  // Tiles of even height: a last tile of one or two rows could not keep the multipliers busy.
  const Index tiles = divide_up(patch.row_count, Panels::ROWS);
  const Index height = patch.row_count / tiles, taller = patch.row_count % tiles;
  for (Index column = 0; column < patch.columns; column += stripe)
    for (Index start = 0; start < p.depth; start += Panels::DEPTH) {
      const Window window = {patch.group, patch.column + column, min(stripe, patch.columns - column), start,
                             min(Panels::DEPTH, p.depth - start)};
      Panels::template decode<F>(p, window, patch.scratch);
      for (Index tile = 0, row = 0; tile < tiles; ++tile) {
        const Index count = height + (tile < taller);
        for (Index c = 0, ahead = row + count; c < window.columns; c += TILE_COLUMNS, ++ahead) {
          if (stripe > TILE_COLUMNS && ahead < min(row + count + Panels::ROWS, patch.row_count))
            for (Index byte = 0; byte < Panels::ROW_BYTES; byte += 64)
              __builtin_prefetch(patch.rows[ahead] + start / Panels::DEPTH * Panels::ROW_BYTES + byte);
          Panels::multiply(patch.rows + row, count, window, patch.scratch + c / TILE_COLUMNS * PANEL_BYTES,
                           patch.sums + row * patch.pitch + column + c, patch.pitch);
        }
        row += count;
      }
    }
}

}  // namespace
}  // namespace mx
