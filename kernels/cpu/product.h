// Plans a dense or grouped product: prepares the rows, cuts the output into patches, gives each
// patch the kernel that suits its rows, and applies scales and bias before the one narrowing.
// Rounded rows that fail their check go round again, as floats.
#pragma once

#include "fp8_stream.h"
#include "rounding_check.h"
#include "runtime.h"
#include "tiled.h"

namespace mx {
namespace {

constexpr Index PREPARED_BYTES = 16 << 20;  // Rows are prepared in batches of at most this size.
constexpr Index PATCH_ROWS = 512;
constexpr Index PATCH_COLUMNS = 256;
constexpr Index SMALLEST_SHARED_WORK = 1 << 16;  // In multiply-adds.

// Rows of one group and one form, which share their decoded weights.
struct Segment {
  RowForm form;
  Index group, first, count;  // `first` counts in the batch's sorted order.
  Index patch_columns, first_patch;
  double weight_energy;  // For rounded rows: the sum of `energy_ceiling` over the patches.
};

struct Batch {
  Index first_row, row_count;
  Byte* prepared;
  RowForm* forms;
  Index* sorted_rows;
  const Byte** sorted_prepared;
  Tally* tallies;  // In sorted order.
  Segment* segments;
  Index segment_count;
};

inline Batch allocate_batch(const Product& p, Index first_row, Index rows) {
  Batch batch = {};
  batch.first_row = first_row;
  batch.row_count = rows;
  batch.prepared = static_cast<Byte*>(scratch(Purpose::operand_rows, rows * prepared_row_bytes(p.depth)));
  constexpr Index PLAN_BYTES = sizeof(Segment) + sizeof(Index) + sizeof(Byte*) + sizeof(Tally) + sizeof(RowForm);
  batch.segments = static_cast<Segment*>(scratch(Purpose::plan, rows * PLAN_BYTES));
  batch.sorted_rows = reinterpret_cast<Index*>(batch.segments + rows);
  batch.sorted_prepared = reinterpret_cast<const Byte**>(batch.sorted_rows + rows);
  batch.tallies = reinterpret_cast<Tally*>(batch.sorted_prepared + rows);
  batch.forms = reinterpret_cast<RowForm*>(batch.tallies + rows);
  return batch;
}

inline void prepare_batch(const Product& p, const Batch& batch, bool first_pass) {
  const Index bytes = prepared_row_bytes(p.depth), rows_per_task = divide_up(1 << 16, bytes);
  const bool rounds = first_pass && may_round(p);
  parallel_for(p.threads, divide_up(batch.row_count, rows_per_task), [&](Index task) {
    Byte* work = static_cast<Byte*>(scratch(Purpose::task, preparation_bytes(p.depth)));
    for (Index i = task * rows_per_task; i < min((task + 1) * rows_per_task, batch.row_count); ++i)
      if (first_pass || batch.forms[i] != RowForm::done)
        batch.forms[i] = prepare_row(p, batch.first_row + i, rounds, work, batch.prepared + i * bytes);
  });
}

inline Index group_end(const Product& p, Index group) { return p.offsets ? p.offsets[group] : p.rows; }

inline void sort_into_segments(const Product& p, Batch& batch) {
  Index sorted = batch.segment_count = 0;
  for (Index group = 0, begin = 0; group < p.groups && begin < batch.row_count; ++group) {
    const Index end = min(group_end(p, group) - batch.first_row, batch.row_count);
    if (end <= begin) continue;
    for (RowForm form : {RowForm::exact, RowForm::rounded, RowForm::floats, RowForm::extreme}) {
      const Index first = sorted;
      for (Index i = begin; i < end; ++i) {
        if (batch.forms[i] != form) continue;
        batch.sorted_rows[sorted] = batch.first_row + i;
        batch.tallies[sorted] = {};
        batch.sorted_prepared[sorted++] = batch.prepared + i * prepared_row_bytes(p.depth);
      }
      const Index count = sorted - first, parts = divide_up(count, PATCH_ROWS);
      for (Index part = 0; part < parts; ++part) {
        const Index from = count * part / parts, to = count * (part + 1) / parts;
        batch.segments[batch.segment_count++] = {form, group, first + from, to - from, 0, 0, 0};
      }
    }
    begin = end;
  }
}

inline bool streams(const Product& p, const Segment& segment) {
  return !p.across && segment.form != RowForm::extreme && segment.count <= 2 * STREAM_ROWS;
}

// Sizes each segment's patches, and returns how many there are in all.
inline Index cut_into_patches(const Product& p, Batch& batch) {
  // Several patches a thread, so that one slow core does not hold up the rest.
  const Index wanted = p.threads > 1 ? divide_up(4 * p.threads, batch.segment_count) : 1;
  const Index block = p.b.type == Type::fp8_block ? FP8_TILE : LARGEST_BLOCK;
  const Index share = round_up(divide_up(p.columns, wanted), p.across ? block : TILE_COLUMNS);
  Index patches = 0;
  for (Index i = 0; i < batch.segment_count; ++i) {
    Segment& segment = batch.segments[i];
    // Streamed weights that a second pass reads again must still be in cache.
    const bool one_pass = streams(p, segment) && segment.count <= STREAM_ROWS;
    const Index widest = !streams(p, segment) ? STRIPE_COLUMNS : one_pass ? PATCH_COLUMNS : 4 * LANES;
    segment.patch_columns = min(share, widest);
    segment.first_patch = patches;
    patches += divide_up(p.columns, segment.patch_columns);
  }
  return patches;
}

template <class F, class Encoding>
void sum_fixed(const Product& p, const Patch& patch, bool streamed) {
  streamed ? stream_product<F, Encoding>(p, patch) : tiled_product<F, FixedPanels<F, Encoding>>(p, patch);
}

// Returns whether the weights' global scales are in the sums already.
inline bool sum_patch(const Product& p, const Segment& segment, const Patch& patch) {
  const bool streamed = streams(p, segment);
  if (is_fp8(p.b.type)) {
    with_fp8(p.b.type, [&](auto format) {
      streamed ? stream_fp8<decltype(format)>(p, patch) : tiled_product<decltype(format), FloatPanels>(p, patch);
    });
    return !streamed;
  }
  with_format(p.b.type, [&](auto format) {
    using F = decltype(format);
    if constexpr (F::Element::BITS == 4) {
      if (segment.form == RowForm::exact) return sum_fixed<F, Exact>(p, patch, streamed);
      if (segment.form == RowForm::rounded) return sum_fixed<F, Rounded>(p, patch, streamed);
    }
    streamed ? stream_product<F, void>(p, patch) : tiled_product<F, FloatPanels>(p, patch);
  });
  return !streamed && segment.form >= RowForm::floats;
}

inline void finish_patch(const Product& p, const Patch& patch, const Index* rows, bool has_globals) {
  alignas(64) float globals[PATCH_COLUMNS], bias[PATCH_COLUMNS];
  const bool scaled = p.b.global && !has_globals, biased = p.bias.data && p.beta != 0;
  if (scaled) read_globals(p.b, patch.group, patch.column, patch.columns, globals);
  const float alpha = p.alpha, beta = p.beta;
  for (Index r = 0; r < patch.row_count; ++r) {
    if (biased && (r == 0 || p.bias.row_stride)) read_row(p.bias, 0, rows[r], patch.column, patch.columns, bias);
    float* sums = patch.sums + r * patch.pitch;
    for (Index i = 0; i < patch.columns; i += LANES) {
      F32 values = load<F32>(sums + i);
      if (scaled) values *= load<F32>(globals + i);
      values *= alpha;
      store(sums + i, biased ? fma(load<F32>(bias + i), splat(beta), values) : values);
    }
    write_row(p.out, 0, rows[r], patch.column, patch.columns, sums);
  }
}

inline Segment& segment_of(const Batch& batch, Index patch) {
  Index low = 0, high = batch.segment_count;
  while (high - low > 1) {
    const Index middle = (low + high) / 2;
    (batch.segments[middle].first_patch <= patch ? low : high) = middle;
  }
  return batch.segments[low];
}

inline void run_patch(const Product& p, const Batch& batch, Index index) {
  Segment& segment = segment_of(batch, index);
  const Index column = (index - segment.first_patch) * segment.patch_columns;
  const Index columns = min(segment.patch_columns, p.columns - column), pitch = round_up(columns, TILE_COLUMNS);
  const Index kernel_bytes = round_up(max(TILED_SCRATCH_BYTES, stream_scratch_bytes(p.depth)), 64);
  Byte* memory = static_cast<Byte*>(scratch(Purpose::task, kernel_bytes + segment.count * pitch * sizeof(float)));
  const Patch patch = {batch.sorted_prepared + segment.first, segment.count, segment.group, column, columns,
                       reinterpret_cast<float*>(memory + kernel_bytes), pitch, memory};
  finish_patch(p, patch, batch.sorted_rows + segment.first, sum_patch(p, segment, patch));
  if (segment.form != RowForm::rounded) return;
  add_atomically(segment.weight_energy, energy_ceiling(p, segment.group, column, columns));
  tally_results(p, patch, batch.tallies + segment.first);
}

inline void run_pass(const Product& p, Batch& batch, bool first_pass) {
  prepare_batch(p, batch, first_pass);
  sort_into_segments(p, batch);
  parallel_for(p.threads, cut_into_patches(p, batch), [&](Index patch) { run_patch(p, batch, patch); });
}

// Marks every row as done, but those whose rounding may have broken the error bound. Returns whether there are any.
inline bool find_failed_rows(const Product& p, Batch& batch) {
  std::memset(batch.forms, static_cast<int>(RowForm::done), batch.row_count);
  bool any = false;
  for (const Segment* segment = batch.segments; segment < batch.segments + batch.segment_count; ++segment) {
    if (segment->form != RowForm::rounded) continue;
    Tally* tallies = batch.tallies + segment->first;
    const Byte* const* rows = batch.sorted_prepared + segment->first;
    check_rounding(p, segment->group, rows, tallies, segment->count, segment->weight_energy);
    for (Index i = 0; i < segment->count; ++i) {
      if (!tallies[i].in_doubt) continue;
      batch.forms[batch.sorted_rows[segment->first + i] - batch.first_row] = RowForm::floats;
      any = true;
    }
  }
  return any;
}

void product(const Product& given) {
  Product p = given;
  if (p.rows * p.columns * p.depth < SMALLEST_SHARED_WORK) p.threads = 1;
  const Index used = p.groups ? group_end(p, p.groups - 1) : 0;
  const Index batches = divide_up(used, max<Index>(PREPARED_BYTES / prepared_row_bytes(p.depth), 8 * TILE_ROWS));
  for (Index i = 0; i < batches; ++i) {
    const Index first = used * i / batches;
    Batch batch = allocate_batch(p, first, used * (i + 1) / batches - first);
    run_pass(p, batch, true);
    if (may_round(p) && find_failed_rows(p, batch)) run_pass(p, batch, false);
  }
  // Rows past the last group belong to no expert.
  with_dtype(p.out.type, [&](auto dtype) {
    std::memset(address<decltype(dtype)>(p.out, 0, used, 0), 0, (p.rows - used) * p.columns * dtype.SIZE);
  });
}

}  // namespace
}  // namespace mx
