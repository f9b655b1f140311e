// Training's gated cast and row hashes, compiled once for each instruction set that the casts are.
// mxtensor/_backends/reference/training.py defines both.
#include "cast_entries.h"
#include "nonlinearity.h"
#include "runtime.h"

namespace mx {
namespace {

constexpr Index STRETCH = 256;  // Values that are worked on at a time.
constexpr Index HASHED_PER_TASK = 1 << 16;
constexpr std::uint32_t PLACE_FACTOR = 0x9E3779B1;

enum class Part { values, gate_gradient, up_gradient };

struct Settings {
  Activation activation;
  float slope, limit;
  Type type;
};

// The derivative of x * sigmoid(inner), where `rate` is that of `inner`.
MX_INLINE F32 swish_slope(F32 x, F32 inner, F32 rate) {
  const F32 share = sigmoid(inner);
  return share * (1 + x * rate * (1 - share));
}

// The gradient of `activated`'s argument, from that of its result.
MX_INLINE F32 through_activation(const Settings& s, F32 x, F32 grad) {
  switch (s.activation) {
    case Activation::silu: return grad * swish_slope(x, x, splat(1.f));
    case Activation::gelu: return grad * (normal_below(x) + x * 0.39894228f * exp(-0.5f * x * x));
    case Activation::gelu_tanh:
      return grad * swish_slope(x, 1.59576912f * x * (1 + 0.044715f * x * x), 1.59576912f * (1 + 0.134145f * x * x));
    case Activation::relu: return x <= 0 ? F32{} : grad;
    case Activation::relu_squared: return x <= 0 ? F32{} : grad * (2 * x);
    case Activation::clamped_swiglu: return x <= s.limit ? grad * swish_slope(x, s.slope * x, splat(s.slope)) : F32{};
    default: return grad;
  }
}

// What the activation is multiplied by.
MX_INLINE F32 factor_of(const Settings& s, F32 up) {
  return s.activation == Activation::clamped_swiglu ? narrowed(s.type, at_most(at_least(up, -s.limit), s.limit) + 1) : up;
}

MX_INLINE F32 through_factor(const Settings& s, F32 up, F32 grad) {
  return s.activation != Activation::clamped_swiglu ? grad : (F32)magnitude_bits(up) <= s.limit ? grad : F32{};
}

// At most STRETCH values, from `column` of the gate on.
void read_stretch(const GatedCast& job, Part part, Index row, Index column, Index count, float* to) {
  const Settings s = {job.activation, static_cast<float>(job.slope), static_cast<float>(job.limit), job.gate.type};
  alignas(64) float gates[STRETCH], ups[STRETCH], results[STRETCH];
  read_row(job.gate, 0, row, column, count, gates);
  read_row(job.up, 0, row, column, count, ups);
  if (part != Part::values) read_row(job.grad, 0, row, column, count, results);
  for (Index i = 0; i < count; i += LANES) {
    const F32 gate = load<F32>(gates + i), up = load<F32>(ups + i);
    F32 result;
    if (part == Part::gate_gradient) {
      result = through_activation(s, gate, narrowed(s.type, load<F32>(results + i) * factor_of(s, up)));
    } else {
      const F32 value = narrowed(s.type, activated(s, gate));
      result = part == Part::values ? value * factor_of(s, up) : through_factor(s, up, value * load<F32>(results + i));
    }
    store(results + i, narrowed(s.type, result));
  }
  std::memcpy(to, results, count * sizeof(float));
}

void read_gated(const void* context, Index row, Index column, Index count, float* to) {
  const GatedCast& job = *static_cast<const GatedCast*>(context);
  for (Index done = 0; done < count;) {
    const Index place = job.first + column + done;
    const bool is_up = place >= job.width;
    const Index from = is_up ? place - job.width : place;
    const Index step = min(min(STRETCH, count - done), job.width - from);
    const Part part = !job.grad.data ? Part::values : is_up ? Part::up_gradient : Part::gate_gradient;
    read_stretch(job, part, row, from, step, to + done);
    done += step;
  }
}

std::uint32_t hash_row(const RowHashes& job, Index group, Index row) {
  U32 lanes, sums = {};
  for (int i = 0; i < LANES; ++i) lanes[i] = i;
  U32 keys = lanes * PLACE_FACTOR;
  alignas(64) float values[STRETCH];
  for (Index column = 0; column < job.length; column += STRETCH) {
    const Index count = min(STRETCH, job.length - column);
    read_row(job.dense, group, row, column, count, values);
    for (Index i = 0; i < count; i += LANES, keys += LANES * PLACE_FACTOR) {
      const U32 hashes = scramble(load<U32>(values + i) ^ keys);
      if (i + LANES <= count) sums += hashes;
      else sums += hashes & (U32)(lanes < static_cast<std::uint32_t>(count - i));
    }
  }
  std::uint32_t sum = 0;
  for (int i = 0; i < LANES; ++i) sum += sums[i];
  return sum;
}

}  // namespace

void MX_CASTS::gated_cast(const GatedCast& job) {
  const RowSource source = {read_gated, &job};
  dual_cast_from(job.cast, &source);
}

void MX_CASTS::row_hashes(const RowHashes& job) {
  const Index rows = job.groups * job.rows, step = divide_up(HASHED_PER_TASK, max<Index>(job.length, 1));
  parallel_for(job.threads, divide_up(rows, step), [&](Index task) {
    for (Index row = task * step; row < min(rows, (task + 1) * step); ++row)
      job.hashes[row] = hash_row(job, row / job.rows, row % job.rows);
  });
}

}  // namespace mx
