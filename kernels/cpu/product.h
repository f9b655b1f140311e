// Plans a dense or grouped product: prepares the rows, cuts the output into patches, gives each
// patch the kernel that suits its rows, and applies scales and bias before the one narrowing.
// Rounded rows that fail their check go round again, as floats.
#pragma once

#include "rounding_check.h"
#include "runtime.h"
#include "tiled.h"

namespace mx {
namespace {

constexpr Index PREPARED_BYTES = 16 << 20;  // Rows are prepared in batches of at most this size.
constexpr Index FEWEST_BATCH_ROWS = 48;
constexpr Index MOST_PRODUCTS = 3;  // That share their prepared rows.
constexpr Index PATCH_ROWS = 512;
constexpr Index FEWEST_SHARED_ROWS = 96;  // With fewer, a patch would spend much of its time decoding.
constexpr Index PATCH_COLUMNS = 1024, TILED_PATCH_COLUMNS = 256;
constexpr Index STREAMED_PATCH_BYTES = 256 << 10;  // Of weights. Each patch begins with a wait for memory.
constexpr Index SMALLEST_SHARED_WORK = 1 << 16;  // In multiply-adds.

// Rows of one group and one form, which share their decoded weights.
struct Segment {
  RowForm form;
  Index group, first, count;  // `first` counts in the batch's sorted order.
  Index patch_columns, first_patch;
  double weight_energy;  // For rounded rows: the sum of `energy_ceiling` over the patches.
};

// One product's plan for some rows. Products with the same left operand share `prepared`.
struct Batch {
  Product p;
  Index first_row, row_count;
  Byte* prepared;
  RowForm* forms;
  Index* sorted_rows;
  const Byte** sorted_prepared;
  Tally* tallies;  // In sorted order.
  Segment* segments;
  Index segment_count, patch_count;
};

inline void allocate_batches(Batch* batches, Index count, Index first_row, Index rows) {
  constexpr Index ROW_BYTES = sizeof(Segment) + sizeof(Index) + sizeof(Byte*) + sizeof(Tally) + sizeof(RowForm);
  const Index plan_bytes = round_up(rows * ROW_BYTES, 64);
  Byte* prepared = static_cast<Byte*>(scratch(Purpose::operand_rows, rows * prepared_row_bytes(batches->p.depth)));
  Byte* plans = static_cast<Byte*>(scratch(Purpose::plan, count * plan_bytes));
  for (Index i = 0; i < count; ++i) {
    Batch& batch = batches[i];
    batch.first_row = first_row;
    batch.row_count = rows;
    batch.prepared = prepared;
    batch.segments = reinterpret_cast<Segment*>(plans + i * plan_bytes);
    batch.sorted_rows = reinterpret_cast<Index*>(batch.segments + rows);
    batch.sorted_prepared = reinterpret_cast<const Byte**>(batch.sorted_rows + rows);
    batch.tallies = reinterpret_cast<Tally*>(batch.sorted_prepared + rows);
    batch.forms = reinterpret_cast<RowForm*>(batch.tallies + rows);
  }
}

inline Index group_end(const Product& p, Index group) { return p.offsets ? p.offsets[group] : p.rows; }

// Calls `body(group, begin, end)` for each group that has rows in the batch, counted from the batch's first.
template <class Body>
MX_INLINE void for_each_group(const Batch& batch, const Body& body) {
  for (Index group = 0, begin = 0; group < batch.p.groups && begin < batch.row_count; ++group) {
    const Index end = min(group_end(batch.p, group) - batch.first_row, batch.row_count);
    if (end <= begin) continue;
    body(group, begin, end);
    begin = end;
  }
}

inline void choose_forms(const Batch& batch) {
  for_each_group(batch, [&](Index, Index begin, Index end) {
    const bool rounds = may_round(batch.p) && (ROUNDS_FOR_TILES || end - begin <= MOST_STREAMED_ROWS);
    const RowForm unrounded = may_split(batch.p, end - begin) ? RowForm::split : RowForm::floats;
    const RowForm form = !rounds ? unrounded : end - begin == 1 ? RowForm::rounded_one : RowForm::rounded_many;
    std::memset(batch.forms + begin, static_cast<int>(form), end - begin);
  });
}

// Short rows leave gaps between their writes, which the processor's own prefetching does not follow.
MX_INLINE void prefetch_prepared(const Byte* row, RowForm form, Index depth) {
  const Index bytes = min(depth, SPAN) * (form == RowForm::split ? 2 : 4);
  for (Index byte = 0; byte < bytes; byte += CACHE_LINE_BYTES) __builtin_prefetch(row + byte, 1);
  if (form == RowForm::split) __builtin_prefetch(reinterpret_cast<const SplitSpan*>(row)->steps, 1);
}

// Turns each row's wanted form into the one that it has.
inline void prepare_batch(const Batch& batch) {
  const Product& p = batch.p;
  const Index bytes = prepared_row_bytes(p.depth), rows_per_task = divide_up(1 << 16, bytes);
  parallel_for(p.threads, divide_up(batch.row_count, rows_per_task), [&](Index task) {
    Byte* work = static_cast<Byte*>(scratch(Purpose::task, preparation_bytes(p.depth)));
    for (Index i = task * rows_per_task; i < min((task + 1) * rows_per_task, batch.row_count); ++i) {
      if (batch.forms[i] == RowForm::done) continue;
      if (i + 2 < batch.row_count) prefetch_prepared(batch.prepared + (i + 2) * bytes, batch.forms[i], p.depth);
      batch.forms[i] = prepare_row(p, batch.first_row + i, batch.forms[i], work, batch.prepared + i * bytes);
    }
  });
}

// Into how many segments these rows are cut. Where the columns make too few panels for the threads to share evenly,
// the rows are shared too, though each part then decodes the weights.
inline Index segments_for(const Product& p, Index rows) {
  const Index panels = p.groups * divide_up(p.columns, FloatPanel::COLUMNS);
  const Index for_threads = p.threads > 1 ? divide_up(8 * p.threads, max<Index>(panels, 1)) : 1;
  return max(divide_up(rows, PATCH_ROWS), min(for_threads, rows / FEWEST_SHARED_ROWS));
}

inline void sort_into_segments(Batch& batch, const RowForm* forms) {
  Index sorted = batch.segment_count = 0;
  for_each_group(batch, [&](Index group, Index begin, Index end) {
    for (RowForm form : {RowForm::exact, RowForm::rounded_one, RowForm::rounded_many, RowForm::split, RowForm::floats,
                         RowForm::extreme}) {
      const Index first = sorted;
      for (Index i = begin; i < end; ++i) {
        if (forms[i] != form) continue;
        batch.sorted_rows[sorted] = batch.first_row + i;
        batch.tallies[sorted] = {};
        batch.sorted_prepared[sorted++] = batch.prepared + i * prepared_row_bytes(batch.p.depth);
      }
      const Index count = sorted - first, parts = segments_for(batch.p, count);
      for (Index part = 0; part < parts; ++part) {
        const Index from = count * part / parts, to = count * (part + 1) / parts;
        batch.segments[batch.segment_count++] = {form, group, first + from, to - from, 0, 0, 0};
      }
    }
  });
}

inline bool streams(const Product& p, const Segment& segment) {
  const bool needs_tiles = p.across || segment.form == RowForm::extreme || segment.form == RowForm::split;
  return !needs_tiles && segment.count <= MOST_STREAMED_ROWS;
}

// Patches begin at multiples of this many columns.
inline Index column_step(const Product& p, const Segment& segment) {
  if (p.across) return ACROSS_COLUMNS;
  return streams(p, segment) ? CEILING_COLUMNS : max(CEILING_COLUMNS, FloatPanel::COLUMNS);
}

inline Index patch_columns(const Batch& batch, const Segment& segment) {
  const Product& p = batch.p;
  Index widest = TILED_PATCH_COLUMNS;
  Index per_thread = 4;  // Several patches a thread, so that a slow core holds up little.
  if (streams(p, segment)) {
    // The weights are then also still in cache when a second pass reads them.
    const Index row_bytes = is_fp4(p.b.type) ? p.depth / 2 : p.depth;
    widest = min(divide_up(STREAMED_PATCH_BYTES, max<Index>(row_bytes, 1)), PATCH_COLUMNS);
    per_thread = 1;
  }
  const Index wanted = p.threads > 1 ? divide_up(per_thread * p.threads, batch.segment_count) : 1;
  const Index patches = round_up(max(wanted, divide_up(p.columns, widest)), divide_up(p.threads, batch.segment_count));
  return round_up(max<Index>(divide_up(p.columns, patches), 1), column_step(p, segment));
}

inline void cut_into_patches(Batch& batch) {
  batch.patch_count = 0;
  for (Index i = 0; i < batch.segment_count; ++i) {
    Segment& segment = batch.segments[i];
    segment.patch_columns = patch_columns(batch, segment);
    segment.first_patch = batch.patch_count;
    batch.patch_count += divide_up(batch.p.columns, segment.patch_columns);
  }
}

// Returns whether the weights' global scales are in the sums already.
inline bool sum_patch(const Product& p, const Segment& segment, const Patch& patch) {
  const bool streamed = streams(p, segment);
  with_any_format(p.b.type, [&](auto format) {
    using F = decltype(format);
    if constexpr (F::Element::BITS == 4) {
      if (segment.form == RowForm::exact)
        return streamed ? stream_product<F, Exact>(p, patch) : tiled_product<F, FixedPanel<F, Exact>>(p, patch);
      if (segment.form == RowForm::rounded_one) return stream_rows<F, RoundedOne, 1>(p, patch, 0);
      if (segment.form == RowForm::rounded_many && streamed) return stream_product<F, RoundedMany>(p, patch);
      if constexpr (ROUNDS_FOR_TILES)
        if (segment.form == RowForm::rounded_many) return tiled_product<F, FixedPanel<F, RoundedMany>>(p, patch);
    }
    if constexpr (SPLITS_PRODUCTS && (std::is_same_v<F, MXFP8> || std::is_same_v<F, MXFP8E5M2>))
      if (segment.form == RowForm::split) return tiled_product<F, SplitPanel>(p, patch);
    if (p.across) return tiled_product_across<F>(p, patch);
    streamed ? stream_product<F, void>(p, patch) : tiled_product<F, FloatPanel>(p, patch);
  });
  return !streamed && segment.form >= RowForm::floats;
}

inline void finish_patch(const Product& p, const Patch& patch, const Index* rows, bool has_globals) {
  alignas(64) float globals[PATCH_COLUMNS], bias[PATCH_COLUMNS];
  const bool scaled = p.b.global && !has_globals, biased = p.bias.data && p.beta != 0;
  if (scaled) read_globals(p.b, patch.group, patch.column, patch.columns, globals);
  const float alpha = p.alpha, beta = p.beta;
  const Index changed = scaled || biased || alpha != 1 ? patch.columns : 0;
  for (Index r = 0; r < patch.row_count; ++r) {
    if (biased && (r == 0 || p.bias.row_stride)) read_row(p.bias, 0, rows[r], patch.column, patch.columns, bias);
    float* sums = patch.sums + r * patch.pitch;
    for (Index i = 0; i < changed; i += LANES) {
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

// Whether tiles may write straight to the result, which hides its cache misses. Over a long contraction, the
// compact sums are worth their copy.
inline bool sums_in_place(const Product& p, const Segment& segment, const Index* rows, Index columns) {
  const bool is_final = p.out.type == Type::float32 && !p.bias.data && p.alpha == 1;
  const bool is_whole = columns % FloatPanel::COLUMNS == 0 && rows[segment.count - 1] - rows[0] == segment.count - 1;
  return is_final && is_whole && segment.form >= RowForm::split && !streams(p, segment) && p.depth > 0 && p.depth <= 2 * SPAN;
}

inline void run_patch(const Batch& batch, Index index) {
  const Product& p = batch.p;
  Segment& segment = segment_of(batch, index);
  const Index column = (index - segment.first_patch) * segment.patch_columns;
  const Index columns = min(segment.patch_columns, p.columns - column);
  const Index pitch = round_up(columns, FloatPanel::COLUMNS) + 16;  // The odd cache line spreads a tile's rows over the sets.
  const Index sum_bytes = segment.count * pitch * sizeof(float);
  Byte* memory = static_cast<Byte*>(scratch(Purpose::task, TILED_SCRATCH_BYTES + sum_bytes));
  const Index* rows = batch.sorted_rows + segment.first;
  Patch patch = {batch.sorted_prepared + segment.first, segment.count, segment.group, column, columns,
                 reinterpret_cast<float*>(memory + TILED_SCRATCH_BYTES), pitch, memory};
  if (sums_in_place(p, segment, rows, columns)) {
    patch.sums = reinterpret_cast<float*>(address<Float32>(p.out, 0, rows[0], column));
    patch.pitch = p.out.row_stride;
    sum_patch(p, segment, patch);
    return;
  }
  finish_patch(p, patch, rows, sum_patch(p, segment, patch));
  if (!is_rounded(segment.form)) return;
  add_atomically(segment.weight_energy, energy_ceiling(p, segment.group, column, columns));
  tally_results(p, patch, batch.tallies + segment.first);
}

// Prepares the rows as the first batch wants them, and runs the patches of all batches in one loop.
inline void run_pass(Batch* batches, Index count) {
  prepare_batch(batches[0]);
  Index patches = 0;
  for (Batch* batch = batches; batch < batches + count; ++batch) {
    sort_into_segments(*batch, batches[0].forms);
    cut_into_patches(*batch);
    patches += batch->patch_count;
  }
  parallel_for(batches[0].p.threads, patches, [&](Index patch) {
    const Batch* batch = batches;
    for (; patch >= batch->patch_count; ++batch) patch -= batch->patch_count;
    run_patch(*batch, patch);
  });
}

// Marks every row as done, but those whose rounding may have broken the error bound. Returns whether there are any.
inline bool find_failed_rows(Batch& batch) {
  std::memset(batch.forms, static_cast<int>(RowForm::done), batch.row_count);
  bool any = false;
  for (const Segment* segment = batch.segments; segment < batch.segments + batch.segment_count; ++segment) {
    if (!is_rounded(segment->form)) continue;
    Tally* tallies = batch.tallies + segment->first;
    const Byte* const* rows = batch.sorted_prepared + segment->first;
    check_rounding(batch.p, segment->group, rows, tallies, segment->count, segment->weight_energy);
    for (Index i = 0; i < segment->count; ++i) {
      if (!tallies[i].in_doubt) continue;
      batch.forms[batch.sorted_rows[segment->first + i] - batch.first_row] = RowForm::floats;
      any = true;
    }
  }
  return any;
}

inline void run_batches(Batch* batches, Index count) {
  choose_forms(batches[0]);
  run_pass(batches, count);
  // Every check comes first, since a second pass overwrites the prepared rows.
  bool failed[MOST_PRODUCTS];
  for (Index i = 0; i < count; ++i) failed[i] = find_failed_rows(batches[i]);
  for (Index i = 0; i < count; ++i)
    if (failed[i]) run_pass(batches + i, 1);
}

inline void multiply_together(const Product* list, Index count) {
  Batch batches[MOST_PRODUCTS];
  for (Index i = 0; i < count; ++i) {
    Product& p = batches[i].p = list[i];
    if (p.rows * p.columns * p.depth < SMALLEST_SHARED_WORK) p.threads = 1;
  }
  const Index used = list->groups ? group_end(*list, list->groups - 1) : 0;
  const Index parts = divide_up(used, max(PREPARED_BYTES / prepared_row_bytes(list->depth), FEWEST_BATCH_ROWS));
  for (Index part = 0; part < parts; ++part) {
    const Index first = used * part / parts;
    allocate_batches(batches, count, first, used * (part + 1) / parts - first);
    run_batches(batches, count);
  }
  // Rows past the last group belong to no expert.
  for (const Product* p = list; p < list + count; ++p)
    with_dtype(p->out.type, [&](auto dtype) {
      std::memset(address<decltype(dtype)>(p->out, 0, used, 0), 0, (p->rows - used) * p->columns * dtype.SIZE);
    });
}

void product(const Product& p) { multiply_together(&p, 1); }

// Neighbours that would prepare their rows alike do so once.
void products(const Product* list, Index count) {
  for (Index i = 0, end = 0; i < count; i = end) {
    const auto is_alike = [&](const Product& p) { return p.b.type == list[i].b.type && may_round(p) == may_round(list[i]); };
    while (end < min(count, i + MOST_PRODUCTS) && is_alike(list[end])) ++end;
    multiply_together(list + i, end - i);
  }
}

}  // namespace
}  // namespace mx
