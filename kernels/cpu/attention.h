// Attention in float32, a block of positions at a time, with a running softmax.
// The heads that share a key head are rows of one tile, so its keys and values are read once.
#pragma once

#include "elementwise.h"

namespace mx {
namespace {

constexpr Index KEY_BLOCK = 64, QUERY_BLOCK = 96;
constexpr int SCORE_ROWS = 6;
constexpr Index SCORE_COLUMNS = 2 * WIDE_LANES;
constexpr Index SMALLEST_SHARED_ATTENTION = 1 << 15;  // In multiply-adds.

struct Floats {
  float* data;
  Index pitch;
  float* row(Index i) const { return data + i * pitch; }
};

template <int ROWS>
MX_INLINE void add_products(Floats a, Floats b, Floats sums, Index depth) {
  WideF32 totals[ROWS][2];
  MX_UNROLL
  for (int i = 0; i < 2 * ROWS; ++i) totals[i / 2][i % 2] = load<WideF32>(sums.row(i / 2) + i % 2 * WIDE_LANES);
  for (Index k = 0; k < depth; ++k) {
    const WideF32 low = load<WideF32>(b.row(k)), high = load<WideF32>(b.row(k) + WIDE_LANES);
    MX_UNROLL
    for (int r = 0; r < ROWS; ++r) {
      const WideF32 value = a.row(r)[k] - WideF32{};
      totals[r][0] = fma(value, low, totals[r][0]);
      totals[r][1] = fma(value, high, totals[r][1]);
    }
  }
  MX_UNROLL
  for (int i = 0; i < 2 * ROWS; ++i) store(sums.row(i / 2) + i % 2 * WIDE_LANES, totals[i / 2][i % 2]);
}

// sums += a @ b, where both have room for whole tiles of columns.
inline void multiply_into(Floats a, Floats b, Floats sums, Index rows, Index columns, Index depth) {
  for (Index row = 0; row < rows; row += SCORE_ROWS)
    with_constant<SCORE_ROWS>(rows - row, [&](auto height) MX_LAMBDA {
      for (Index c = 0; c < columns; c += SCORE_COLUMNS)
        add_products<height>({a.row(row), a.pitch}, {b.data + c, b.pitch}, {sums.row(row) + c, sums.pitch}, depth);
    });
}

inline Dense sequence_of(const Heads& heads, Index sequence) {
  Dense dense = heads.positions;
  const Index size = dense.type == Type::none ? 1 : dense.type == Type::float32 ? 4 : 2;
  if (dense.data) dense.data = static_cast<Byte*>(dense.data) + sequence * heads.batch_stride * size;
  return dense;
}

// Some of the queries that one key head of one sequence serves: token by token, and head by head within a token.
class Queries {
 public:
  Queries(const Attend& a, Index sequence, Index key_head, Index first, Index count)
      : a(a), sequence(sequence), key_head(key_head), first(first), count(count), sharing(a.heads / a.key_heads) {
    const Index key_room = round_up(a.key_size, LANES), value_room = round_up(a.value_size, SCORE_COLUMNS);
    const Index floats = count * (key_room + value_room + KEY_BLOCK + 2) + KEY_BLOCK * (key_room + value_room);
    keys = {static_cast<float*>(scratch(Purpose::task, floats * sizeof(float))), KEY_BLOCK};
    values = {keys.row(key_room), value_room};
    scores = {values.row(KEY_BLOCK), KEY_BLOCK};
    sums = {scores.row(count), value_room};
    queries = {sums.row(count), key_room};
    largest = queries.row(count);
    totals = largest + count;
    fill_zeros(keys.data, 0, floats);
  }

  void run() {
    for (Index r = 0; r < count; ++r) {
      read_row(sequence_of(a.query, sequence), head(r), token(r), 0, a.key_size, queries.row(r));
      largest[r] = -INFINITE;
    }
    const Index end = visible(count - 1);
    for (Index start = 0; start < end; start += KEY_BLOCK) add_block(start, min(KEY_BLOCK, end - start));
    for (Index r = 0; r < count; ++r) {
      scale_sums(r, totals[r] == 0 ? 0 : 1 / totals[r]);  // As in torch, a token that sees nothing gives zeros.
      write_row(sequence_of(a.out, sequence), head(r), token(r), 0, a.value_size, sums.row(r));
    }
  }

 private:
  Index head(Index r) const { return key_head * sharing + (first + r) % sharing; }
  Index token(Index r) const { return (first + r) / sharing; }

  Index visible(Index r) const {
    return a.mask.positions.data || a.tokens == 1 ? a.positions : min(token(r) + 1, a.positions);
  }

  void scale_sums(Index r, float factor) {
    for (Index i = 0; i < sums.pitch; i += LANES) store(sums.row(r) + i, load<F32>(sums.row(r) + i) * factor);
  }

  // Starts a row of scores from its mask, and returns whether the row sees any of the block.
  bool start_scores(Index r, Index start, Index width) {
    const Dense mask = sequence_of(a.mask, sequence);
    float* row = scores.row(r);
    Index shown = max<Index>(min(width, visible(r) - start), 0);
    fill_zeros(row, 0, KEY_BLOCK);
    if (mask.type != Type::none) read_row(mask, head(r), token(r), start, width, row);
    for (Index i = shown; i < KEY_BLOCK; ++i) row[i] = -INFINITE;
    if (mask.data && mask.type == Type::none) {
      const Byte* flags = static_cast<Byte*>(mask.data) + head(r) * mask.group_stride + token(r) * mask.row_stride;
      for (Index i = 0; i < width; ++i) {
        row[i] = flags[start + i] ? 0 : -INFINITE;
        shown -= !flags[start + i];
      }
    }
    return shown > 0;
  }

  // Turns a row's scores into weights, and brings its earlier sums to the same footing.
  void weigh(Index r, const float* products) {
    float* row = scores.row(r);
    F32 highest = splat(largest[r]);
    for (Index i = 0; i < KEY_BLOCK; i += LANES) {
      const F32 mask = load<F32>(row + i);
      const F32 score = mask == -INFINITE ? mask : fma(load<F32>(products + i), splat(a.scale), mask);
      store(row + i, score);
      highest = max(score, highest);
    }
    float top = largest[r];
    for (int lane = 0; lane < LANES; ++lane) top = max(highest[lane], top);
    const float origin = top == -INFINITE ? 0 : top;
    F32 total = {};
    for (Index i = 0; i < KEY_BLOCK; i += LANES) {
      const F32 weight = exp(load<F32>(row + i) - origin);
      store(row + i, weight);
      total += weight;
    }
    if (top != largest[r]) {
      const float shrink = exp(splat(largest[r] - origin))[0];
      scale_sums(r, shrink);
      totals[r] *= shrink;
      largest[r] = top;
    }
    totals[r] += sum_lanes(total);
  }

  void add_block(Index start, Index width) {
    bool any = false;
    for (Index r = 0; r < count; ++r) any |= start_scores(r, start, width);
    if (!any) return;
    const Dense rows = sequence_of(a.keys, sequence);
    const Dense columns = {rows.data, rows.type, rows.group_stride, 1, rows.row_stride};
    read_tile(columns, key_head, 0, a.key_size, start, width, keys.data, keys.pitch);
    const Dense source = sequence_of(a.values, sequence);
    for (Index i = 0; i < width; ++i) read_row(source, key_head, start + i, 0, a.value_size, values.row(i));
    for (Index row = 0; row < count; row += SCORE_ROWS) {
      const Index height = min<Index>(SCORE_ROWS, count - row);
      alignas(64) float products[SCORE_ROWS * KEY_BLOCK];
      fill_zeros(products, 0, height * KEY_BLOCK);
      multiply_into({queries.row(row), queries.pitch}, keys, {products, KEY_BLOCK}, height, width, a.key_size);
      for (Index r = 0; r < height; ++r) weigh(row + r, products + r * KEY_BLOCK);
      multiply_into({scores.row(row), KEY_BLOCK}, values, {sums.row(row), sums.pitch}, height, a.value_size, width);
    }
  }

  const Attend& a;
  const Index sequence, key_head, first, count, sharing;
  Floats keys, values, scores, sums, queries;
  float *largest, *totals;
};

void attend(const Attend& a) {
  const Index queries = a.tokens * (a.heads / a.key_heads), key_heads = a.batch * a.key_heads;
  const Index threads = key_heads * queries * a.positions * a.key_size < SMALLEST_SHARED_ATTENTION ? 1 : a.threads;
  const Index block = min(QUERY_BLOCK, divide_up(queries, divide_up(threads, key_heads)));
  const Index blocks = divide_up(queries, block);
  parallel_for(threads, key_heads * blocks, [&](Index task) {
    const Index first = (blocks - 1 - task / key_heads) * block;  // The last tokens see the most, so they go first.
    const Index key_head = task % key_heads;
    Queries(a, key_head / a.key_heads, key_head % a.key_heads, first, min(block, queries - first)).run();
  });
}

}  // namespace
}  // namespace mx
