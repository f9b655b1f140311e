// The C interface of the CPU core. mxtensor/_backends/cpu/core.py packs these structs, so every
// field is eight bytes wide and their order is the contract. Bump ABI_VERSION when it changes.
#pragma once

#include <cstdint>

namespace mx {

using Index = std::int64_t;
using Byte = std::uint8_t;

constexpr Index ABI_VERSION = 5;

enum class Type : Index {
  none,
  float32,
  bfloat16,
  float16,
  mxfp8,
  mxfp8_e5m2,
  mxfp6_e2m3,
  mxfp6_e3m2,
  mxfp4,
  mxint8,
  nvfp4,
  fp8,
  fp8_tensor,
  fp8_block,
};

enum class Rule : Index { floor, rceil, even, ceil, search };

enum class Activation : Index { none, silu, gelu, gelu_tanh, relu, relu_squared, clamped_swiglu, count };

enum class Status : int { ok, out_of_memory };

// A stack of matrices. Strides count elements.
struct Dense {
  void* data;
  Type type;
  Index group_stride, row_stride, column_stride;
};

// A stack of matrices in canonical order, blocked along their rows' length. Strides count bytes, or for
// `global` floats.
struct Packed {
  Type type;
  Byte* data;
  Index data_group_stride, data_row_stride;
  Byte* scale;
  Index scale_group_stride, scale_row_stride;
  const float* global;  // One per row, or null.
  Index global_group_stride, global_row_stride;
};

// Quantize reads `dense` and writes `packed`; dequantize does the reverse.
struct Cast {
  Index threads, groups, rows, length;
  Rule rule;
  Dense dense;
  Packed packed;
};

// The largest finite magnitude of each row of `dense`.
struct RowMaxima {
  Index threads, groups, rows, length;
  Dense dense;
  float* maxima;
};

// out = alpha * a @ b^T + beta * bias, or a @ b where `across` is set.
struct Product {
  Index threads, rows, columns, depth;
  Index across;
  Index groups;
  const std::int32_t* offsets;  // Where each group's rows end, or null for one group.
  double alpha, beta;
  Rule rule;
  Dense a;  // With `a_packed.type` set too, it is quantized to that type on the way in.
  Packed a_packed;
  Packed b;
  Dense bias;
  Dense out;
};

// Packs `dense` along its rows, down its columns, or both: an output with no data is left out.
// With `offsets`, `dense` is one matrix whose rows are grouped, and the groups share `by_column`.
struct DualCast {
  Index threads, groups, rows, length;
  const std::int32_t* offsets;
  Index align;  // Each group's packed columns are padded to a multiple of this many values.
  Rule rule;
  Index square, hadamard;
  const std::uint32_t* seeds;  // One for each output, or null to round to nearest.
  Dense dense;
  Packed by_row, by_column;
};

// A dual cast of values that are never stored, so `cast.dense` gives only their type. They are activation(gate) * up,
// or with `grad` the columns from `first` on of the gradients of `gate` and of `up`, side by side.
struct GatedCast {
  DualCast cast;
  Index width, first;  // `width` is that of `gate`.
  Activation activation;
  double slope, limit;  // Of clamped_swiglu.
  Dense gate, up, grad;
};

// A hash of the bits of each row of `dense`.
struct RowHashes {
  Index threads, groups, rows, length;
  Dense dense;
  std::uint32_t* hashes;
};

// out[g] = a_g @ b_g^T, where `a` and `b` are the `by_column` of two grouped casts.
struct OuterProduct {
  Index threads, groups, rows, columns;
  const std::int32_t* offsets;
  Index align;
  Packed a, b;
  Dense out;
};

// One instruction set's build of every kernel.
struct Kernels {
  const char* name;
  void (*quantize)(const Cast&);
  void (*dequantize)(const Cast&);
  void (*row_maxima)(const RowMaxima&);
  void (*product)(const Product&);
  // Products that differ only in `b`, `columns`, `bias`, `alpha`, `beta` and `out`. They share the work on their rows.
  void (*products)(const Product* list, Index count);
  void (*dual_cast)(const DualCast&);
  void (*outer_product)(const OuterProduct&);
  void (*gated_cast)(const GatedCast&);
  void (*row_hashes)(const RowHashes&);
};

}  // namespace mx
