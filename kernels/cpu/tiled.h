// Products with many rows: weights are decoded a panel at a time into cache-sized scratch, and a
// register tile of sums, up to TILE_ROWS tall and as wide as the panel, runs over each panel.
#pragma once

#include "split.h"
#include "stream.h"

namespace mx {
namespace {

constexpr int TILE_ROWS = 6;
constexpr Index CACHE_LINE_BYTES = 64;

template <int ROWS>
MX_INLINE void multiply(const Byte* const (&rows)[ROWS], Index depth, const FloatPanel& panel,
                        WideF32 (&totals)[ROWS][FloatPanel::VECTORS]) {
  _Pragma("GCC unroll 4")
  for (Index k = 0; k < depth; ++k) {
    MX_UNROLL
    for (int r = 0; r < ROWS; ++r) {
      const WideF32 value = reinterpret_cast<const float*>(rows[r])[k] - WideF32{};
      MX_UNROLL
      for (int v = 0; v < FloatPanel::VECTORS; ++v) totals[r][v] = fma(value, panel.lines[k][v], totals[r][v]);
    }
  }
}

// Integer multiply-adds do two or four times the work of float ones. Each block is summed exactly and then scaled.
template <int ROWS, int VECTORS, class F, class Encoding>
MX_INLINE void multiply(const Byte* const (&rows)[ROWS], Index depth, const FixedPanel<F, Encoding>& panel,
                        WideF32 (&totals)[ROWS][VECTORS]) {
  for (Index column = 0; column < depth; column += F::BLOCK) {
    const auto& block = panel.blocks[column / F::BLOCK];
    const std::size_t offset = lane_offset<Encoding>(column);
    const auto lane = [&](int r, int vector, int octet) MX_LAMBDA {
      return load<std::int32_t>(rows[r] + offset + vector * WIDE_BYTES + octet * 4) - WideI32{};
    };
    WideI32 dots[ROWS][VECTORS][Encoding::SUMS];
    MX_UNROLL
    for (int step = 0; step < F::BLOCK / 8 * Encoding::VECTORS; ++step) {
      const int octet = step / Encoding::VECTORS, i = step % Encoding::VECTORS;
      MX_UNROLL
      for (int r = 0; r < ROWS; ++r) {
        const WideI32 values = lane(r, i, octet);
        MX_UNROLL
        for (int v = 0; v < VECTORS; ++v) {
          WideI32& sum = dots[r][v][i / Encoding::WEIGHTS];
          if (octet == 0 && i % Encoding::WEIGHTS == 0)
            sum = Encoding::OFFSET ? lane(r, Encoding::VECTORS + 2, 0) : WideI32{};
          sum = Encoding::add(sum, block.weights[octet][i % Encoding::WEIGHTS][v], values);
          keep_in_register(sum);
        }
      }
    }
    MX_UNROLL
    for (int r = 0; r < ROWS; ++r) {
      const WideF32 step = (WideF32)lane(r, Encoding::VECTORS, 0);
      MX_UNROLL
      for (int v = 0; v < VECTORS; ++v)
        totals[r][v] = fma(to_float(Encoding::finish(dots[r][v])) * step, block.scales[v], totals[r][v]);
    }
  }
}

// Everything but the remainders of the panel.
template <int ROWS, int VECTORS>
MX_INLINE void multiply(const Byte* const (&rows)[ROWS], Index depth, const SplitPanel& panel,
                        WideF32 (&totals)[ROWS][VECTORS]) {
  const auto span = [&](int r) MX_LAMBDA -> const SplitSpan& { return *reinterpret_cast<const SplitSpan*>(rows[r]); };
  const Index ahead = ROWS > 1 ? ROWS * (rows[ROWS - 1] - rows[max(ROWS - 2, 0)]) : 0;  // Most often the next tile.
  MX_UNROLL
  for (int r = 0; r < ROWS; ++r) __builtin_prefetch(reinterpret_cast<const Byte*>(span(r).steps) + ahead);
  for (Index block = 0; block * SPLIT_BLOCK < depth; ++block) {
    WideI32 dots[ROWS][VECTORS] = {};
    MX_UNROLL
    for (int i = 0; i < WORD_PAIRS; ++i) {
      MX_UNROLL
      for (int r = 0; r < ROWS; ++r) {
        const WideI32 values = span(r).pairs[block * WORD_PAIRS + i] - WideI32{};
        MX_UNROLL
        for (int v = 0; v < VECTORS; ++v) {
          dots[r][v] = Words::add(dots[r][v], panel.pairs[block * WORD_PAIRS + i][v], values);
          keep_in_register(dots[r][v]);
        }
        if (i == 2 * r) __builtin_prefetch(rows[r] + ahead + block * WORD_PAIRS * 4);
      }
    }
    MX_UNROLL
    for (int r = 0; r < ROWS; ++r) {
      MX_UNROLL
      for (int v = 0; v < VECTORS; ++v)
        totals[r][v] = fma(to_float(dots[r][v]) * span(r).steps[block], panel.steps[block][v], totals[r][v]);
    }
  }
  MX_UNROLL
  for (int r = 0; r < ROWS; ++r)
    for (int i = 0; i < span(r).count; ++i) {
      const auto [place, value] = span(r).remainders[i];
      MX_UNROLL
      for (int v = 0; v < VECTORS; ++v) totals[r][v] = fma(value - WideF32{}, panel.floats.lines[place][v], totals[r][v]);
    }
}

template <int ROWS>
MX_INLINE void add_remainders(const Byte* const (&rows)[ROWS], const SplitPanel& panel, float* sums, Index pitch) {
  for (int i = 0; i < panel.count; ++i) {
    const auto [word, column, value] = panel.remainders[i];
    MX_UNROLL
    for (int r = 0; r < ROWS; ++r) {
      float& sum = sums[r * pitch + column];
      sum = __builtin_fmaf(reinterpret_cast<const SplitSpan*>(rows[r])->word_value(word), value, sum);
    }
  }
}

// Adds the products of `count` rows with a panel to their sums, which the first window starts.
template <class Panel>
__attribute__((noinline)) void add_tile(const Byte* const* rows, Index count, Index offset, const Window& window,
                                        const Panel& panel, float* sums, Index pitch) {
  with_constant<TILE_ROWS>(count, [&](auto height) MX_LAMBDA {
    constexpr int ROWS = decltype(height)::value;
    const Byte* values[ROWS];
    MX_UNROLL
    for (int r = 0; r < ROWS; ++r) values[r] = rows[r] + offset;
    WideF32 totals[ROWS][Panel::VECTORS] = {};
    MX_UNROLL
    for (int r = 0; r < ROWS; ++r) __builtin_prefetch(sums + r * pitch, 1);
    multiply(values, window.depth, panel, totals);
    MX_UNROLL
    for (int r = 0; r < ROWS; ++r) {
      MX_UNROLL
      for (int v = 0; v < Panel::VECTORS; ++v) {
        float* to = sums + r * pitch + v * WIDE_LANES;
        store(to, window.start ? load<WideF32>(to) + totals[r][v] : totals[r][v]);
      }
    }
    if constexpr (std::is_same_v<Panel, SplitPanel>) add_remainders(values, panel, sums, pitch);
  });
}

// `add_tile` for split rows and a panel that has no words.
inline void add_tile_as_floats(const Byte* const* rows, Index count, const Window& window, const FloatPanel& panel,
                               float* sums, Index pitch) {
  alignas(64) float values[TILE_ROWS][SPAN + 16];
  const Byte* floats[TILE_ROWS];
  for (Index r = 0; r < count; ++r) {
    const Byte* span = rows[r] + window.start / SPAN * SplitPanel::ROW_BYTES;
    reinterpret_cast<const SplitSpan*>(span)->write_floats(window.depth, values[r]);
    floats[r] = reinterpret_cast<const Byte*>(values[r]);
  }
  add_tile(floats, count, 0, window, panel, sums, pitch);
}

// Fetches a window's columns `begin` to `end`. Half a line more covers most rows that straddle lines.
template <class F>
MX_INLINE void prefetch_weights(const Packed& b, const Window& window, Index begin, Index end) {
  for (Index column = window.column + begin; column < window.column + end; ++column) {
    const PackedRow row = advance<F>(packed_row(b, window.group, column), window.start);
    for (Index byte = 0; byte < F::bytes(SPAN) + CACHE_LINE_BYTES / 2; byte += CACHE_LINE_BYTES)
      __builtin_prefetch(row.data + byte, 0, 2);
    __builtin_prefetch(row.scale, 0, 2);
  }
}

// Runs the patch's rows over the panel of `window`, while the weights of `next` arrive.
template <class F, class Panel>
MX_INLINE void add_panel(const Product& p, const Patch& patch, const Window& window, const Panel& panel,
                         const Window& next) {
  // Tiles of even height: a last tile of one or two rows could not keep the multipliers busy.
  const Index tiles = divide_up(patch.row_count, TILE_ROWS);
  const Index height = patch.row_count / tiles, taller = patch.row_count % tiles;
  const Index share = divide_up(next.columns, tiles);
  float* sums = patch.sums + (window.column - patch.column);
  for (Index tile = 0, row = 0; tile < tiles; ++tile) {
    prefetch_weights<F>(p.b, next, tile * share, min((tile + 1) * share, next.columns));
    const Index count = height + (tile < taller);
    const Byte* const* rows = patch.rows + row;
    float* to = sums + row * patch.pitch;
    row += count;
    if constexpr (std::is_same_v<Panel, SplitPanel>)
      if (!panel.has_words) {
        add_tile_as_floats(rows, count, window, panel.floats, to, patch.pitch);
        continue;
      }
    add_tile(rows, count, window.start / SPAN * Panel::ROW_BYTES, window, panel, to, patch.pitch);
  }
}

// The window that follows another in a patch: the next columns, or else the next stretch of the contraction.
inline Window next_window(const Product& p, const Patch& patch, Index width, Window window) {
  const Index end = patch.column + patch.columns;
  window.column += width;
  if (window.column >= end) {
    window.column = patch.column;
    window.start += SPAN;
  }
  window.depth = min(SPAN, p.depth - window.start);
  window.columns = window.depth > 0 ? min(width, end - window.column) : 0;
  return window;
}

constexpr Index ACROSS_COLUMNS = 128;  // Decoded at once where the blocks run along the outputs.
constexpr Index TILED_SCRATCH_BYTES = ACROSS_COLUMNS / FloatPanel::COLUMNS * sizeof(FloatPanel);
static_assert(ACROSS_COLUMNS <= SPAN && ACROSS_COLUMNS % LARGEST_BLOCK == 0 && ACROSS_COLUMNS % FP8_TILE == 0);

inline Window first_window(const Product& p, const Patch& patch, Index width) {
  return next_window(p, patch, width, {patch.group, patch.column - width, 0, 0, 0});
}

template <class F, class Panel>
void tiled_product(const Product& p, const Patch& patch) {
  static_assert(sizeof(Panel) <= TILED_SCRATCH_BYTES);
  Panel& panel = *reinterpret_cast<Panel*>(patch.scratch);
  if (p.depth == 0) fill_zeros(patch.sums, 0, patch.row_count * patch.pitch);
  for (Window window = first_window(p, patch, Panel::COLUMNS), next; window.depth > 0; window = next) {
    next = next_window(p, patch, Panel::COLUMNS, window);
    panel.template decode<F>(p.b, window);
    add_panel<F>(p, patch, window, panel, next);
  }
}

template <class F>
void tiled_product_across(const Product& p, const Patch& patch) {
  FloatPanel* panels = reinterpret_cast<FloatPanel*>(patch.scratch);
  if (p.depth == 0) fill_zeros(patch.sums, 0, patch.row_count * patch.pitch);
  for (Window window = first_window(p, patch, ACROSS_COLUMNS); window.depth > 0;) {
    FloatPanel::decode_across<F>(p.b, window, panels);
    for (Index c = 0; c < window.columns; c += FloatPanel::COLUMNS) {
      const Window part = {window.group, window.column + c, FloatPanel::COLUMNS, window.start, window.depth};
      add_panel<F>(p, patch, part, panels[c / FloatPanel::COLUMNS], {});
    }
    window = next_window(p, patch, ACROSS_COLUMNS, window);
  }
}

}  // namespace
}  // namespace mx
