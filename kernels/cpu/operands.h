// Checks an operator's tensors, and describes them as the kernels take them. Whatever does not fit is `Unusual`.
#pragma once

#include <algorithm>

#include "torch_abi.h"

namespace mx {

// A format as mxtensor/_formats.py declares it. Python enters each under its code.
struct FormatFacts {
  Type type;
  Rule rule;
  Index padding, element_bits;
  Index block, scale_bytes;  // A format without block scales has no bytes for them.
  Index has_global;
};

inline FormatFacts format_facts[256];

inline const FormatFacts& facts_of(Index code) {
  torch::expect(format_facts[code & 255].type != Type::none);
  return format_facts[code & 255];
}

inline Index size_of(Type type) { return type == Type::float32 ? 4 : 2; }

// The last three dimensions, or fewer.
inline Dense dense_of(const torch::Tensor& tensor) {
  if (!tensor) return {};
  torch::expect(tensor.kind == torch::Kind::floating && tensor.data);
  return {tensor.data, tensor.type, tensor.stride(-3), tensor.stride(-2), tensor.size(-1) == 1 ? 1 : tensor.stride(-1)};
}

template <class Enum>
Enum read_choice(torch::Call& call) {
  const Index code = call.integer();
  torch::expect(code >= 0 && code < static_cast<Index>(Enum::count));
  return static_cast<Enum>(code);
}

inline const std::int32_t* checked_offsets(const torch::Tensor& offsets, Index groups, Index rows) {
  if (!offsets) return nullptr;
  torch::expect(offsets.kind == torch::Kind::int32 && offsets.has_shape({groups}) && offsets.has_unit_stride());
  const auto* ends = reinterpret_cast<const std::int32_t*>(offsets.data);
  for (Index i = 0; i < groups; ++i) torch::expect(ends[i] >= (i ? ends[i - 1] : 0) && ends[i] <= rows);
  return ends;
}

// A tensor of any rank, as one matrix.
struct Rows {
  Dense dense;
  Index count, length;
};

inline Rows rows_of(const torch::Tensor& tensor) {
  torch::expect(tensor.dimensions > 0);
  Rows rows = {dense_of(tensor), 1, tensor.size(-1)};
  rows.dense.group_stride = 0;
  rows.dense.row_stride = rows.length;
  for (Index i = -2; i >= -tensor.dimensions; --i) {
    if (tensor.size(i) == 1) continue;
    if (rows.count == 1) rows.dense.row_stride = tensor.stride(i);
    torch::expect(tensor.stride(i) == rows.count * rows.dense.row_stride);
    rows.count *= tensor.size(i);
  }
  return rows;
}

// `tensor`'s shape with another last dimension.
inline std::vector<Index> shape_with(const torch::Tensor& tensor, Index last) {
  std::vector<Index> shape(tensor.sizes, tensor.sizes + tensor.dimensions);
  shape.back() = last;
  return shape;
}

struct Parts {
  torch::Tensor data, scale, global;

  Index rows() const { return data.size(-2); }
  Index groups() const { return data.size(-3); }

  Packed packed(const FormatFacts& format, Index length, Index dimensions) const {
    const auto steps = [&](Index step) { return (length + step - 1) / step; };
    const Index unit = format.scale_bytes;
    expect_part(data, dimensions, steps(format.padding) * format.padding * format.element_bits / 8);
    expect_part(scale, dimensions, unit ? steps(format.block) : 0);
    torch::expect(data.data && data.kind == torch::Kind::bytes);
    torch::expect(unit == sizeof(float) ? scale.type == Type::float32 : scale.kind == torch::Kind::bytes);
    torch::expect(bool(global) == bool(format.has_global));
    if (global) expect_part(global, dimensions, 1);
    torch::expect(!global || global.type == Type::float32);
    return {format.type, data.data, data.stride(-3), data.stride(-2),
            scale.data, scale.stride(-3) * unit, scale.stride(-2) * unit,
            reinterpret_cast<const float*>(global.data), global.stride(-3), global.stride(-2)};
  }

 private:
  void expect_part(const torch::Tensor& part, Index dimensions, Index width) const {
    torch::expect(part.dimensions == dimensions && part.size(-3) == groups() && part.size(-2) == rows());
    torch::expect(part.size(-1) == width && (width == 0 || part.has_unit_stride()));
  }
};

// The bytes of the `kind` argument, which mxtensor/_ops/product.py writes.
struct ProductKind {
  Index format, layout, left_format, across;
  explicit ProductKind(Index code)
      : format(code & 255), layout(code >> 8 & 255), left_format(code >> 16 & 255), across(code >> 24) {
    torch::expect(layout == 0 && (across == 0 || across == 1));
  }
};

// A layer's packed weight, or its stack of experts, and its bias.
struct Weight {
  Parts parts;
  torch::Tensor input_scale, bias;
  ProductKind kind;

  static Weight read(torch::Call& call, bool optional = false) {
    const auto part = [&] { return optional ? call.optional_tensor() : call.tensor(); };
    const Parts parts = {part(), part(), call.optional_tensor()};
    return {parts, call.optional_tensor(), call.optional_tensor(), ProductKind(call.integer())};
  }

  explicit operator bool() const { return bool(parts.data); }
  Index columns() const { return parts.rows(); }

  // The static scale of each row of activations: the largest that its matrix holds.
  const float* static_scales(torch::Call& call, Index rows, const std::int32_t* offsets) const {
    torch::expect(facts_of(kind.left_format).has_global && input_scale.type == Type::float32);
    torch::expect(input_scale.size(-3) == parts.groups() && input_scale.size(-1) == 1 && input_scale.data);
    float* scales = reinterpret_cast<float*>(call.make(Type::float32, {rows}).data);
    for (Index group = 0, row = 0; row < rows; ++group) {
      const Index end = offsets ? offsets[group] : rows;
      const float* held = reinterpret_cast<const float*>(input_scale.data) + group * input_scale.stride(-3);
      float largest = *held;
      for (Index i = 1; row < end && i < input_scale.size(-2); ++i) largest = std::max(largest, held[i * input_scale.stride(-2)]);
      while (row < end) scales[row++] = largest;
    }
    return scales;
  }

  // `x` times this, into `out`. A stack leaves its bias out.
  Product product(torch::Call& call, const Rows& x, const Rows& out, const std::int32_t* offsets = nullptr) const {
    torch::expect(!kind.across);
    torch::expect(!bias || (offsets ? bias.has_shape({parts.groups(), columns()}) : bias.has_shape({columns()})));
    Product p = {};
    p.threads = torch::thread_count();
    p.rows = x.count;
    p.columns = columns();
    p.depth = x.length;
    p.groups = parts.groups();
    p.offsets = offsets;
    p.alpha = p.beta = 1;
    p.a = x.dense;
    p.b = parts.packed(facts_of(kind.format), x.length, offsets ? 3 : 2);
    if (kind.left_format) {
      p.a_packed.type = facts_of(kind.left_format).type;
      p.rule = facts_of(kind.left_format).rule;
      p.a_packed.global = input_scale ? static_scales(call, x.count, offsets) : nullptr;
      p.a_packed.global_row_stride = 1;
    }
    if (!offsets) p.bias = dense_of(bias);
    p.out = out.dense;
    return p;
  }
};

}  // namespace mx
