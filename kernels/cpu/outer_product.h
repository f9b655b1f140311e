// The product that is grouped along its contraction, as a weight gradient is. Each group is an
// ordinary product of two stretches of the packed columns.
#pragma once

#include "dual_cast.h"
#include "product.h"

namespace mx {
namespace {

// One group's values, from `position` and `block` on, of the columns from `first` on.
inline Packed stretch(Packed columns, Index group, Index first, Index position, Index block) {
  with_training_format(columns.type, [&](auto format) {
    columns.data += first * columns.data_row_stride + format.bytes(position);
  });
  columns.scale += first * columns.scale_row_stride + block;
  if (columns.global) columns.global += group * columns.global_group_stride;
  return columns;
}

void outer_product(const OuterProduct& job) {
  Index block_size = 0;
  with_training_format(job.a.type, [&](auto format) { block_size = format.BLOCK; });
  const Index for_threads = job.threads > 1 ? divide_up(8 * job.threads, job.groups) : 1;
  const Index parts = max(divide_up(job.rows, PATCH_ROWS), min(for_threads, job.rows / FEWEST_SHARED_ROWS));
  parallel_for(job.threads, job.groups * parts, [&](Index task) {
    const Index group = task / parts, part = task % parts, first = job.rows * part / parts;
    Index begin = 0, position = 0, block = 0;
    for (Index earlier = 0; earlier < group; begin = job.offsets[earlier++]) {
      position += round_up(job.offsets[earlier] - begin, job.align);
      block += divide_up(job.offsets[earlier] - begin, block_size);
    }
    Product p = {};
    p.threads = 1;
    p.rows = job.rows * (part + 1) / parts - first;
    p.columns = job.columns;
    p.depth = round_up(job.offsets[group] - begin, HADAMARD_SIZE);  // The transform spreads into the padding.
    p.groups = p.depth ? 1 : 0;  // With no group, every row is zeroed.
    p.alpha = 1;
    p.a_packed = stretch(job.a, group, first, position, block);
    p.b = stretch(job.b, group, 0, position, block);
    p.out = job.out;
    p.out.data = with_dtype(job.out.type, [&](auto dtype) { return address<decltype(dtype)>(job.out, group, first, 0); });
    product(p);
  });
}

}  // namespace
}  // namespace mx
