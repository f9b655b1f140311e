// Integer forms of a product with FP4 weights, whose doubled values are whole numbers up to 12.
//
// One wide vector of FP4 codes is a chunk: eight consecutive elements in each 32-bit lane. A fixed row
// holds, chunk by chunk, VECTORS vectors of activations in the order that the weights decode to,
// and then one of steps, which turn integer sums into floats. The stream kernel reads these as
// vectors, and the tiled one a lane at a time. They are written a piece, of LANES lanes, at a time.
#pragma once

#include "formats.h"

namespace mx {
namespace {

constexpr Index CHUNK = 8 * WIDE_LANES, PIECE = 8 * LANES;

template <class Bytes>
struct Nibbles {
  Bytes even, odd;
};

// Twice each element, plus OFFSET.
template <int OFFSET = 0, class Bytes>
MX_INLINE Nibbles<Bytes> doubled_fp4(Bytes codes) {
  using Words = std::conditional_t<sizeof codes == sizeof(U16), U16, WideU16>;
  constexpr auto byte = [](int value) { return static_cast<Byte>(value + OFFSET); };
  static constexpr Byte TABLE[16] = {byte(0), byte(1),  byte(2),  byte(3),  byte(4),  byte(6),  byte(8),  byte(12),
                                     byte(0), byte(-1), byte(-2), byte(-3), byte(-4), byte(-6), byte(-8), byte(-12)};
  return {lookup(TABLE, codes & 15), lookup(TABLE, (Bytes)((Words)codes >> 4) & 15)};
}

// Gives every lane the result of combining the lanes of its block.
template <int BLOCK, class Combine>
MX_INLINE I32 across_block(I32 lanes, const Combine& combine) {
  MX_UNROLL
  for (int distance = 1; distance < BLOCK / 8; distance *= 2) {
    I32 partners;
    MX_UNROLL
    for (int i = 0; i < LANES; ++i) partners[i] = lanes[i ^ distance];
    lanes = combine(lanes, partners);
  }
  return lanes;
}

// Two 16-bit integers in each lane: the low bits of elements `first` and `first + 4`.
MX_INLINE U32 word_pair(const U32 (&integers)[8], int first) {
  return (integers[first] & 0xFFFF) | integers[first + 4] << 16;
}

// 15-bit activations in 16-bit words. The vectors hold elements (0, 4), (2, 6), (1, 5) and (3, 7).
struct Words {
  static constexpr int VECTORS = 4, WEIGHTS = 4, SUMS = 1, OFFSET = 0, CHUNK_VECTORS = VECTORS + 1;
  static constexpr float WEIGHT_UNIT = 0x1p-9f;

  static MX_INLINE void decode(WideU8 codes, WideI32 (&weights)[WEIGHTS]) {
    const auto [even, odd] = doubled_fp4(codes);
    weights[0] = (WideI32)((WideU16)even << 8);
    weights[1] = (WideI32)((WideU16)even & 0xFF00);
    weights[2] = (WideI32)((WideU16)odd << 8);
    weights[3] = (WideI32)((WideU16)odd & 0xFF00);
  }

  static MX_INLINE void encode(const U32 (&integers)[8], F32 step, Byte* piece) {
    constexpr int FIRST[VECTORS] = {0, 2, 1, 3};
    MX_UNROLL
    for (int i = 0; i < VECTORS; ++i) store(piece + i * WIDE_BYTES, word_pair(integers, FIRST[i]));
    store(piece + VECTORS * WIDE_BYTES, step);
  }

  template <class Vector>
  static MX_INLINE Vector add(Vector sum, Vector weights, Vector values) {
    return add_word_dots(sum, weights, values);
  }

  static MX_INLINE WideI32 finish(const WideI32 (&sums)[SUMS]) { return sums[0]; }
};

// Activations in one signed byte, or split over a low and a high one. The vectors hold even and odd
// elements in turn. Where the instruction wants unsigned weights they are offset, and a vector after the
// steps holds what cancels that in the sum of each lane and its neighbour. Tiles take an offset only
// with one plane, and read what a whole block's sum must start from in one more vector.
template <int PLANES>
struct Bytes {
  static constexpr int VECTORS = 2 * PLANES, WEIGHTS = 2, SUMS = PLANES;
  static constexpr int OFFSET = BYTE_WEIGHTS_ARE_UNSIGNED ? 12 : 0;
  static constexpr int CHUNK_VECTORS = VECTORS + (!OFFSET ? 1 : PLANES == 1 ? 3 : 2);
  static constexpr float WEIGHT_UNIT = 0.5f;

  static MX_INLINE void decode(WideU8 codes, WideI32 (&weights)[WEIGHTS]) {
    const auto [even, odd] = doubled_fp4<OFFSET>(codes);
    weights[0] = (WideI32)even;
    weights[1] = (WideI32)odd;
  }

  template <int WEIGHT_BLOCK = 16>
  static MX_INLINE void write(const I32 (&values)[VECTORS], F32 step, Byte* piece) {
    MX_UNROLL
    for (int i = 0; i < VECTORS; ++i) store(piece + i * WIDE_BYTES, values[i]);
    store(piece + VECTORS * WIDE_BYTES, step);
    if constexpr (OFFSET != 0) {
      I32 sums[SUMS] = {};
      MX_UNROLL
      for (int i = 0; i < VECTORS; ++i) sums[i / WEIGHTS] = add(sums[i / WEIGHTS], splat(OFFSET * 0x01010101), values[i]);
      const auto plus = [](I32 a, I32 b) MX_LAMBDA { return a + b; };
      const I32 excess = finish(sums);
      store(piece + (VECTORS + 1) * WIDE_BYTES, -across_block<16>(excess, plus));
      if constexpr (PLANES == 1)
        store(piece + (VECTORS + 2) * WIDE_BYTES, start_byte_dots(-across_block<WEIGHT_BLOCK>(excess, plus)));
    }
  }

  static MX_INLINE void encode(const U32 (&integers)[8], F32 step, Byte* piece) {
    I32 values[VECTORS];
    MX_UNROLL
    for (int i = 0; i < 2; ++i) {
      const U16 first = (U16)word_pair(integers, i), second = (U16)word_pair(integers, i + 2);
      values[i] = (I32)((first & 0xFF) | second << 8);
      values[i + 2] = (I32)((first + 128) >> 8 | ((second + 128) & 0xFF00));
    }
    write(values, step, piece);
  }

  template <class Vector>
  static MX_INLINE Vector add(Vector sum, Vector weights, Vector values) {
    return add_byte_dots(sum, weights, values);
  }

  template <class Vector>
  static MX_INLINE Vector finish(const Vector (&sums)[SUMS]) {
    if constexpr (PLANES == 1) return finish_byte_dots(sums[0]);
    else return finish_byte_dots(sums[0]) + finish_byte_dots<256>(sums[1]);
  }
};

// Any activations, to 15 bits, for one row and for several. Bytes take fewer instructions to decode, and words
// fewer to multiply.
using RoundedOne = std::conditional_t<HAS_BYTE_DOTS, Bytes<2>, Words>;
using RoundedMany = std::conditional_t<HAS_WORD_DOTS, Words, Bytes<2>>;
using Exact = Bytes<1>;  // FP4 activations.

template <class Encoding>
constexpr Index CHUNK_BYTES = Encoding::CHUNK_VECTORS * WIDE_BYTES;

// From the start of a fixed row to the lane that holds `column`, in the first vector of its chunk.
template <class Encoding>
MX_INLINE std::size_t lane_offset(std::size_t column) {
  return column / CHUNK * CHUNK_BYTES<Encoding> + column % CHUNK / 8 * 4;
}

}  // namespace
}  // namespace mx
