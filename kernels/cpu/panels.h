// Decodes a window of the weights into a panel, in which each column of the output has one lane.
#pragma once

#include "fixed.h"
#include "fp8.h"
#include "wide_formats.h"

namespace mx {
namespace {

// The weights of some outputs over a stretch of the contraction, which is at most SPAN long.
struct Window {
  Index group, column, columns, start, depth;
};

// Lanes past the edge repeat the last row, and their sums are dropped.
template <class F>
MX_INLINE PackedRow lane_row(const Packed& b, const Window& window, Index lane) {
  return advance<F>(packed_row(b, window.group, window.column + min(lane, window.columns - 1)), window.start);
}

// The weight rows behind one vector of a panel.
template <class F>
struct LaneRows {
  const Byte* data[WIDE_LANES];
  alignas(WIDE_BYTES) Byte scale_codes[SPAN / F::BLOCK / 4][WIDE_LANES][4];
  alignas(WIDE_BYTES) float globals[WIDE_LANES];

  MX_INLINE LaneRows(const Packed& b, const Window& window, int vector) : scale_codes{} {
    const Index blocks = divide_up(window.depth, F::BLOCK);
    for (int i = 0; i < WIDE_LANES; ++i) {
      const PackedRow row = lane_row<F>(b, window, vector * WIDE_LANES + i);
      data[i] = row.data;
      globals[i] = row.global;
      Index block = 0;
      for (; block + 4 <= blocks; block += 4) std::memcpy(scale_codes[block / 4][i], row.scale + block, 4);
      for (; block < blocks; ++block) scale_codes[block / 4][i][block % 4] = row.scale[block];
    }
  }

  MX_INLINE WideF32 scales(std::size_t block) const {
    return any_scales<typename F::Scale>(load<WideI32>(scale_codes[block / 4]) >> int(block % 4 * 8) & 0xFF);
  }

  // Word i of each row's codes from `byte` on goes to that row's lane of `words[i]`. The rows end at `bytes`.
  MX_INLINE void read(Index byte, Index bytes, WideU32 (&words)[WIDE_LANES]) const {
    MX_UNROLL
    for (int i = 0; i < WIDE_LANES; ++i) words[i] = (WideU32)load_wide_partial(data[i] + byte, bytes - byte);
    transpose(words);
  }
};

// The integer in each lane's byte number `index`.
MX_INLINE WideF32 byte_to_float(WideU32 words, int index) { return to_float((WideI32)(words << (24 - 8 * index)) >> 24); }

// Twice the FP4 element in the low bits of each lane.
MX_INLINE WideF32 doubled_fp4_floats(WideU32 codes) {
  static constexpr float TABLE[8] = {0, 1, 2, 3, 4, 6, 8, 12};
  return signed_lookup(TABLE, codes);
}

// True weight values, global scale included: panel[k][column].
struct FloatPanel {
  static constexpr int VECTORS = REGISTERS / 8;
  static constexpr Index COLUMNS = VECTORS * WIDE_LANES, ROW_BYTES = SPAN * sizeof(float);
  WideF32 lines[SPAN][VECTORS];

  // Elements that are integers times a unit change places while they are still packed.
  template <class F>
  void decode_packed(const Packed& b, const Window& window, int vector) {
    constexpr int BITS = F::Element::BITS, PER_WORD = 32 / BITS, BLOCK_WORDS = F::BLOCK / PER_WORD;
    const LaneRows<F> rows(b, window, vector);
    const Index blocks = divide_up(window.depth, F::BLOCK);
    WideU32 words[F::bytes(SPAN) / WIDE_BYTES][WIDE_LANES];
    for (Index byte = 0; byte < F::bytes(blocks * F::BLOCK); byte += WIDE_BYTES)
      rows.read(byte, F::bytes(blocks * F::BLOCK), words[byte / WIDE_BYTES]);
    for (Index block = 0; block < blocks; ++block) {
      const WideF32 scale = rows.scales(block) * (BITS == 4 ? 0.5f : F::Element::UNIT);
      for (Index word = block * BLOCK_WORDS; word < (block + 1) * BLOCK_WORDS; ++word) {
        const WideU32 codes = reinterpret_cast<const WideU32*>(words)[word];
        MX_UNROLL
        for (int i = 0; i < PER_WORD; ++i) {
          WideF32 value;
          if constexpr (BITS == 4) value = doubled_fp4_floats(codes >> 4 * i) * scale;
          else value = byte_to_float(codes, i) * scale;
          lines[word * PER_WORD + i][vector] = F::Scale::TWO_LEVEL ? value * load<WideF32>(rows.globals) : value;
        }
      }
    }
  }

  template <class F>
  void decode_unpacked(const Packed& b, const Window& window, int vector) {
    alignas(64) float decoded[WIDE_LANES][SPAN];
    for (int i = 0; i < WIDE_LANES; ++i)
      decode_blocks<F>(lane_row<F>(b, window, vector * WIDE_LANES + i), window.depth, decoded[i]);
    for (Index k = 0; k < window.depth; k += WIDE_LANES) {
      WideF32 square[WIDE_LANES];
      MX_UNROLL
      for (int i = 0; i < WIDE_LANES; ++i) square[i] = load<WideF32>(decoded[i] + k);
      transpose(square);
      MX_UNROLL
      for (int i = 0; i < WIDE_LANES; ++i) lines[k + i][vector] = square[i];
    }
  }

  template <class F>
  void decode(const Packed& b, const Window& window) {
    for (int vector = 0; vector < VECTORS; ++vector) {
      if constexpr (F::Element::BITS == 4 || std::is_same_v<typename F::Element, Int8>) decode_packed<F>(b, window, vector);
      else decode_unpacked<F>(b, window, vector);
    }
  }

  // Here the blocks run along the outputs, so each packed row is one line of every panel.
  template <class F>
  static void decode_across(const Packed& b, const Window& window, FloatPanel* panels) {
    alignas(64) float decoded[SPAN] = {};  // The last panel may reach past the last block.
    for (Index k = 0; k < window.depth; ++k) {
      const PackedRow row = advance<F>(packed_row(b, window.group, window.start + k), window.column);
      for (Index byte = 0; byte < F::bytes(window.columns); byte += 64)
        __builtin_prefetch(row.data + 8 * b.data_row_stride + byte);
      __builtin_prefetch(row.scale + 8 * b.scale_row_stride);
      decode_blocks<F>(row, window.columns, decoded);
      for (Index column = 0; column < window.columns; column += COLUMNS)
        std::memcpy(panels[column / COLUMNS].lines[k], decoded + column, sizeof lines[0]);
    }
  }
};

// FP4 elements as integers, and their blocks' scales. The global scale is left to the caller.
template <class F, class Encoding>
struct FixedPanel {
  static constexpr int VECTORS = 2, OCTETS = F::BLOCK / 8;
  static constexpr Index COLUMNS = VECTORS * WIDE_LANES, ROW_BYTES = SPAN / CHUNK * CHUNK_BYTES<Encoding>;

  struct Block {
    WideI32 weights[OCTETS][Encoding::WEIGHTS][VECTORS];
    WideF32 scales[VECTORS];
  };
  Block blocks[SPAN / F::BLOCK];

  template <class>
  void decode(const Packed& b, const Window& window) {
    const Index count = divide_up(window.depth, F::BLOCK), bytes = F::bytes(count * F::BLOCK);
    for (int vector = 0; vector < VECTORS; ++vector) {
      const LaneRows<F> rows(b, window, vector);
      for (Index block = 0; block < count; ++block) blocks[block].scales[vector] = rows.scales(block);
      for (Index byte = 0; byte < bytes; byte += WIDE_BYTES) {
        WideU32 words[WIDE_LANES];
        rows.read(byte, bytes, words);
        Block* chunk = blocks + byte / F::bytes(F::BLOCK);
        MX_UNROLL
        for (int octet = 0; octet < WIDE_LANES; ++octet) {
          WideI32 weights[Encoding::WEIGHTS];
          Encoding::decode((WideU8)words[octet], weights);
          MX_UNROLL
          for (int i = 0; i < Encoding::WEIGHTS; ++i) chunk[octet / OCTETS].weights[octet % OCTETS][i][vector] = weights[i];
        }
      }
    }
  }
};

}  // namespace
}  // namespace mx
