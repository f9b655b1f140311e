// The CPU kernels of the operators in mxtensor/_ops/quick.py. mxtensor/_backends/training.py gives the shapes.
#pragma once

#include "layers.h"
#include "operands.h"

namespace mx {
namespace {

enum class GatedPart : Index { values, gate_gradient, up_gradient, gradients, count };

inline Index steps_in(Index length, Index step) { return (length + step - 1) / step; }

inline const FormatFacts& trained_format(Index code) {
  const FormatFacts& format = facts_of(code);
  const Type type = format.type;
  torch::expect(type == Type::mxfp8 || type == Type::mxfp8_e5m2 || type == Type::mxfp4 || type == Type::nvfp4);
  return format;
}

// The bytes of codes and of scales in one packed row or column.
struct Room {
  Index data, scales;
};

inline Room room_for(const FormatFacts& format, Index length) {
  return {steps_in(length, format.padding) * format.padding * format.element_bits / 8, steps_in(length, format.block)};
}

inline Room grouped_room(const FormatFacts& format, Index tokens, Index groups, Index align) {
  torch::expect(align == 16 || align == format.block);
  const Index values = (tokens + groups * (align - 1)) / align * align + format.block - align;
  return {values * format.element_bits / 8, (tokens + groups * (format.block - 1)) / format.block};
}

inline Parts make_parts(torch::Call& call, const torch::Tensor& like, Index rows, Room room) {
  const auto make = [&](Index width) {
    return call.make_bytes(like.dimensions == 3 ? std::vector{like.size(-3), rows, width} : std::vector{rows, width});
  };
  return {make(room.data), make(room.scales), {}};
}

// With the outer scales of so many groups and rows, if the format has them.
inline Packed packed_of(const FormatFacts& format, const Parts& parts, const torch::Tensor& global, Index groups, Index rows) {
  const auto& [data, scale, unused] = parts;
  if (!data.data) return {format.type, nullptr, 0, 0, nullptr, 0, 0, nullptr, 0, 0};
  torch::expect(bool(global) == bool(format.has_global));
  torch::expect(!global || (global.type == Type::float32 && global.size(-3) == groups && global.size(-2) == rows));
  torch::expect(!global || global.count() == groups * rows);
  // A grouped column is zeroed as far as its stride, so one that stands alone needs a true one too.
  return {format.type, data.data, data.stride(-3), data.strides[data.dimensions - 2],
          scale.data, scale.stride(-3), scale.strides[scale.dimensions - 2],
          reinterpret_cast<const float*>(global.data), global.stride(-3), global.stride(-2)};
}

inline void read_gating(torch::Call& call, GatedCast& job, const torch::Tensor& gate) {
  const torch::Tensor up = call.optional_tensor(), grad = call.optional_tensor();
  const GatedPart part = read_choice<GatedPart>(call);
  job.activation = read_choice<Activation>(call);
  job.slope = call.real();
  job.limit = call.real();
  if (!up) return;
  const auto is_alike = [&](const torch::Tensor& other) {
    return other.type == gate.type && other.has_shape({gate.size(-2), gate.size(-1)});
  };
  torch::expect(gate.dimensions == 2 && is_alike(up) && (part == GatedPart::values ? !grad : is_alike(grad)));
  job.width = gate.size(-1);
  job.first = part == GatedPart::up_gradient ? job.width : 0;
  job.cast.length = part == GatedPart::gradients ? 2 * job.width : job.width;
  job.gate = dense_of(gate);
  job.up = dense_of(up);
  job.grad = dense_of(grad);
}

inline void quick_cast(torch::Call& call) {
  const torch::Tensor x = call.tensor(), offsets = call.optional_tensor();
  const torch::Tensor row_global = call.optional_tensor(), column_global = call.optional_tensor();
  const torch::Tensor seeds = call.optional_tensor();
  const FormatFacts& format = trained_format(call.integer());
  const Index rule = call.integer(), by_row = call.integer(), by_column = call.integer();
  GatedCast job = {};
  DualCast& cast = job.cast;
  cast.square = call.integer();
  cast.hadamard = call.integer();
  cast.align = call.integer();
  torch::expect((x.dimensions == 2 || (x.dimensions == 3 && !offsets)) && rule >= 0 && rule < Index(Rule::search));
  torch::expect(!cast.square || (!cast.hadamard && !offsets));
  torch::expect(!seeds || (seeds.kind == torch::Kind::int32 && seeds.has_shape({2}) && seeds.has_unit_stride()));
  cast.threads = torch::thread_count();
  cast.groups = offsets ? offsets.count() : x.size(-3);
  cast.rows = x.size(-2);
  cast.length = x.size(-1);
  cast.offsets = checked_offsets(offsets, cast.groups, cast.rows);
  cast.rule = static_cast<Rule>(rule);
  cast.seeds = reinterpret_cast<const std::uint32_t*>(seeds.data);
  cast.dense = dense_of(x);
  if (!offsets) cast.align = format.block;
  read_gating(call, job, x);
  torch::expect(cast.groups > 0 && !(job.up.data && (format.has_global || cast.square)));

  const Room column = offsets ? grouped_room(format, cast.rows, cast.groups, cast.align) : room_for(format, cast.rows);
  const Parts rows = make_parts(call, x, by_row ? cast.rows : 0, room_for(format, cast.length));
  const Parts columns = make_parts(call, x, by_column ? cast.length : 0, column);
  cast.by_row = packed_of(format, rows, row_global, x.size(-3), cast.rows);
  cast.by_column = packed_of(format, columns, column_global, cast.groups, 1);
  job.up.data ? active_kernels().gated_cast(job) : active_kernels().dual_cast(cast);
  call.finish({rows.data, rows.scale, columns.data, columns.scale});
}

inline void quick_outer_product(torch::Call& call) {
  const Parts a = {call.tensor(), call.tensor(), call.optional_tensor()};
  const Parts b = {call.tensor(), call.tensor(), call.optional_tensor()};
  const torch::Tensor offsets = call.tensor();
  const FormatFacts &a_format = trained_format(call.integer()), &b_format = trained_format(call.integer());
  const Index tokens = call.integer(), align = call.integer(), groups = offsets.count();
  torch::expect(groups > 0 && a_format.block == b_format.block);
  const auto columns = [&](const FormatFacts& format, const Parts& parts) {
    const Room room = grouped_room(format, tokens, groups, align);
    torch::expect(parts.data.has_shape({parts.rows(), room.data}) && parts.scale.has_shape({parts.rows(), room.scales}));
    for (const torch::Tensor& part : {parts.data, parts.scale})
      torch::expect(part.kind == torch::Kind::bytes && part.data && part.has_unit_stride());
    return packed_of(format, parts, parts.global, groups, 1);
  };
  OuterProduct job = {torch::thread_count(), groups, a.rows(), b.rows(), checked_offsets(offsets, groups, tokens), align,
                      columns(a_format, a), columns(b_format, b), {}};
  const torch::Tensor out = call.make(call.dtype(), {groups, job.rows, job.columns});
  job.out = {out.data, out.type, job.rows * job.columns, job.columns, 1};
  active_kernels().outer_product(job);
  call.finish({out});
}

}  // namespace
}  // namespace mx
