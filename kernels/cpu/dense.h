// Moves dense rows of any dtype and stride to and from float buffers.
#pragma once

#include "simd.h"

namespace mx {
namespace {

struct Float32 {
  static constexpr Index SIZE = 4;
  static constexpr float LARGEST = 0x1.fffffep127f;
  static MX_INLINE F32 read(const Byte* from) { return load<F32>(from); }
  static MX_INLINE void write(Byte* to, F32 values) { store(to, values); }
};

struct BFloat16 {
  static constexpr Index SIZE = 2;
  static constexpr float LARGEST = 0x1.fep127f;
  static MX_INLINE F32 read(const Byte* from) { return (F32)((U32)load_u16(from) << 16); }
  static MX_INLINE void write(Byte* to, F32 values) {
    const U32 rounded = ((U32)values + 0x7FFF + ((U32)values >> 16 & 1)) >> 16;
    store_u16(to, values == values ? (I32)rounded : splat(0x7FC0));
  }
};

struct Float16 {
  static constexpr Index SIZE = 2;
  static constexpr float LARGEST = 65504;
  static MX_INLINE F32 read(const Byte* from) { return load_halves(from); }
  static MX_INLINE void write(Byte* to, F32 values) { store_halves(to, values); }
};

template <class Body>
MX_INLINE auto with_dtype(Type type, const Body& body) {
  if (type == Type::bfloat16) return body(BFloat16{});
  if (type == Type::float16) return body(Float16{});
  return body(Float32{});
}

inline float largest_finite(Type type) {
  return with_dtype(type, [](auto dtype) { return dtype.LARGEST; });
}

template <class Dtype>
MX_INLINE Byte* address(const Dense& dense, Index group, Index row, Index column) {
  const Index offset = group * dense.group_stride + row * dense.row_stride + column * dense.column_stride;
  return static_cast<Byte*>(dense.data) + offset * Dtype::SIZE;
}

// Reads `count` values, and writes zeros after them up to a multiple of LANES.
inline void read_row(const Dense& dense, Index group, Index row, Index column, Index count, float* to) {
  with_dtype(dense.type, [&](auto dtype) {
    const Byte* from = address<decltype(dtype)>(dense, group, row, column);
    const Index stride = dense.column_stride;
    Index i = 0;
    if (stride == 1)
      for (; i + LANES <= count; i += LANES) store(to + i, dtype.read(from + i * dtype.SIZE));
    for (; i < count; i += LANES) {
      Byte gathered[VECTOR_BYTES] = {};
      for (Index j = 0; j < min<Index>(LANES, count - i); ++j)
        std::memcpy(gathered + j * dtype.SIZE, from + (i + j) * stride * dtype.SIZE, dtype.SIZE);
      store(to + i, dtype.read(gathered));
    }
  });
}

inline bool is_transposed(const Dense& dense) { return dense.row_stride == 1 && dense.column_stride > 1; }

// `read_row` for several rows, `pitch` floats apart in `to`. Transposed sources stay vectorized.
inline void read_tile(const Dense& dense, Index group, Index row, Index rows, Index column, Index count,
                      float* to, Index pitch) {
  const Index turned = is_transposed(dense) ? rows / LANES * LANES : 0;
  with_dtype(dense.type, [&](auto dtype) {
    for (Index c = 0; turned && c < count; c += LANES)
      for (Index r = 0; r < turned; r += LANES) {
        F32 square[LANES];
        MX_UNROLL
        for (int i = 0; i < LANES; ++i)
          square[i] = c + i < count
                          ? dtype.read(address<decltype(dtype)>(dense, group, row + r, column + c + i))
                          : F32{};
        transpose(square);
        MX_UNROLL
        for (int i = 0; i < LANES; ++i) store(to + (r + i) * pitch + c, square[i]);
      }
  });
  for (Index r = turned; r < rows; ++r) read_row(dense, group, row + r, column, count, to + r * pitch);
}

// Writes `count` values to a contiguous row. `from` is readable up to a multiple of LANES.
inline void write_row(const Dense& dense, Index group, Index row, Index column, Index count,
                      const float* from) {
  with_dtype(dense.type, [&](auto dtype) {
    Byte* to = address<decltype(dtype)>(dense, group, row, column);
    Index i = 0;
    for (; i + LANES <= count; i += LANES) dtype.write(to + i * dtype.SIZE, load<F32>(from + i));
    if (i == count) return;
    Byte tail[VECTOR_BYTES];
    dtype.write(tail, load<F32>(from + i));
    std::memcpy(to + i * dtype.SIZE, tail, (count - i) * dtype.SIZE);
  });
}

inline void fill_zeros(float* values, Index begin, Index end) {
  if (begin < end) std::memset(values + begin, 0, (end - begin) * sizeof(float));
}

}  // namespace
}  // namespace mx
