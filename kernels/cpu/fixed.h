// Integer forms of a product with FP4 weights, whose doubled values are whole numbers up to 12.
//
// One vector of FP4 codes is a chunk: eight consecutive elements in each 32-bit lane. A fixed row
// holds, chunk by chunk, VECTORS vectors of activations in the order that the weights decode to,
// and then one of steps, which turn each lane's integer sum into a float. The stream kernel reads
// these as vectors, and the tiled one a lane at a time.
#pragma once

#include "formats.h"

namespace mx {
namespace {

constexpr Index CHUNK = 8 * LANES;

struct Nibbles {
  U8 even, odd;
};

// Twice each element, plus OFFSET.
template <int OFFSET = 0>
MX_INLINE Nibbles doubled_fp4(U8 codes) {
  constexpr auto byte = [](int value) { return static_cast<Byte>(value + OFFSET); };
  static constexpr Byte TABLE[16] = {byte(0), byte(1),  byte(2),  byte(3),  byte(4),  byte(6),  byte(8),  byte(12),
                                     byte(0), byte(-1), byte(-2), byte(-3), byte(-4), byte(-6), byte(-8), byte(-12)};
  return {lookup(TABLE, codes & 15), lookup(TABLE, (U8)((U16)codes >> 4) & 15)};
}

// 15-bit activations in 16-bit words. The vectors hold elements (0, 4), (2, 6), (1, 5) and (3, 7).
struct Words {
  static constexpr int VECTORS = 4, WEIGHTS = 4, SUMS = 1, OFFSET = 0, CHUNK_VECTORS = VECTORS + 1;
  static constexpr float WEIGHT_UNIT = 0x1p-9f;

  static MX_INLINE void decode(U8 codes, I32 (&weights)[WEIGHTS]) {
    const auto [even, odd] = doubled_fp4(codes);
    weights[0] = (I32)((U16)even << 8);
    weights[1] = (I32)((U16)even & 0xFF00);
    weights[2] = (I32)((U16)odd << 8);
    weights[3] = (I32)((U16)odd & 0xFF00);
  }

  static MX_INLINE void encode(const U32 (&integers)[8], U32* to) {
    constexpr int FIRST[VECTORS] = {0, 2, 1, 3};
    MX_UNROLL
    for (int i = 0; i < VECTORS; ++i) to[i] = (integers[FIRST[i]] & 0xFFFF) | integers[FIRST[i] + 4] << 16;
  }

  template <class Vector>
  static MX_INLINE Vector add(Vector sum, Vector weights, Vector values) {
    return add_word_dots(sum, weights, values);
  }

  template <class Vector>
  static MX_INLINE Vector finish(const Vector (&sums)[SUMS]) {
    return sums[0];
  }
};

// Activations in one signed byte, or split over a low and a high one. The vectors hold even and
// odd elements in turn. Where the instruction wants unsigned weights they are offset, and two more
// vectors hold what a lane's sum, and a block's, must start from to cancel that.
template <int PLANES>
struct Bytes {
  static constexpr int VECTORS = 2 * PLANES, WEIGHTS = 2, SUMS = PLANES;
  static constexpr int OFFSET = BYTE_WEIGHTS_ARE_UNSIGNED ? 12 : 0, CHUNK_VECTORS = VECTORS + (OFFSET ? 3 : 1);
  static constexpr float WEIGHT_UNIT = 0.5f;

  static MX_INLINE void decode(U8 codes, I32 (&weights)[WEIGHTS]) {
    const auto [even, odd] = doubled_fp4<OFFSET>(codes);
    weights[0] = (I32)even;
    weights[1] = (I32)odd;
  }

  static MX_INLINE void encode(const U32 (&integers)[8], U32* to) {
    static_assert(PLANES == 2 && !OFFSET);
    for (int i = 0; i < VECTORS; ++i) {
      to[i] = U32{};
      for (int byte = 0; byte < 4; ++byte) {
        const U32 value = integers[2 * byte + i % 2];
        to[i] |= ((i < 2 ? value : (value + 128) >> 8) & 0xFF) << 8 * byte;
      }
    }
  }

  template <class Vector>
  static MX_INLINE Vector add(Vector sum, Vector weights, Vector values) {
    return add_byte_dots(sum, weights, values);
  }

  template <class Vector>
  static MX_INLINE Vector finish(const Vector (&sums)[SUMS]) {
    if constexpr (PLANES == 1) return finish_byte_dots(sums[0]);
    else return finish_byte_dots(sums[0]) + finish_byte_dots(sums[1]) * 256;
  }
};

using Rounded = std::conditional_t<HAS_WORD_DOTS, Words, Bytes<2>>;  // Any activations, to 15 bits.
using Exact = Bytes<1>;                                              // FP4 activations.

template <class Encoding>
constexpr Index CHUNK_BYTES = Encoding::CHUNK_VECTORS * VECTOR_BYTES;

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

// The next `available` bytes of a row, as far as they fit in a vector, and zeros after them.
MX_INLINE U8 load_partial(const Byte* from, Index available) {
  if (available >= VECTOR_BYTES) return load<U8>(from);
  U8 codes = {};
  std::memcpy(&codes, from, available);
  return codes;
}

}  // namespace
}  // namespace mx
