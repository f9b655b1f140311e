// The CPU kernels of the operators in mxtensor/_ops, registered with torch so that a call runs no Python.
// Each has an overload named `python`, which takes whatever is unusual and words the errors.
#include <atomic>
#include <cstring>
#include <iterator>

#include "layers.h"
#include "operands.h"
#include "runtime.h"
#include "training_operators.h"

#define MX_EXPORT extern "C" __attribute__((visibility("default")))

namespace mx {
namespace {

using torch::Call;
using torch::expect;
using torch::Kind;
using torch::Tensor;

std::atomic<bool> enabled{true};  // `use_backends` can forbid these kernels.

Rows make_rows(Call& call, Type type, Index count, Index length) { return rows_of(call.make(type, {count, length})); }

// Products of the same rows, which are prepared once unless each quantizes them in its own way.
void multiply(std::initializer_list<Product> list) {
  const auto is_alike = [&](const Product& p) { return p.a_packed.type == list.begin()->a_packed.type && !p.a_packed.global; };
  if (std::all_of(list.begin(), list.end(), is_alike)) return active_kernels().products(list.begin(), list.size());
  for (const Product& p : list) active_kernels().product(p);
}

void product(Call& call) {
  const Parts a = {call.tensor(), call.optional_tensor(), call.optional_tensor()};
  const Parts b = {call.tensor(), call.tensor(), call.optional_tensor()};
  const Tensor offsets = call.optional_tensor(), stand_in = call.optional_tensor();
  const ProductKind kind(call.integer());
  const Type out_type = call.dtype();
  const Tensor bias = call.optional_tensor();
  expect(a.data.dimensions > 0 && (!stand_in || stand_in.dimensions > 0));
  const Index length = stand_in ? stand_in.sizes[0] : a.data.size(-1);

  Product p = {};
  p.threads = torch::thread_count();
  p.alpha = call.real();
  p.beta = call.real();
  p.across = kind.across;
  p.columns = p.across ? length : b.rows();
  p.depth = p.across ? b.rows() : length;
  p.groups = b.groups();
  p.b = b.packed(facts_of(kind.format), length, offsets ? 3 : 2);
  if (a.scale) {
    p.rows = a.rows();
    p.a_packed = a.packed(facts_of(kind.left_format), p.depth, 2);
  } else {
    const Rows x = rows_of(a.data);
    expect(x.length == p.depth);
    p.rows = x.count;
    p.a = x.dense;
    if (kind.left_format) {
      p.a_packed.type = facts_of(kind.left_format).type;
      p.rule = facts_of(kind.left_format).rule;
    }
    if (a.global) {
      expect(facts_of(kind.left_format).has_global && a.global.type == Type::float32 && a.global.has_shape({p.rows, 1}));
      p.a_packed.global = reinterpret_cast<const float*>(a.global.data);
      p.a_packed.global_row_stride = a.global.stride(-2);
    }
  }
  p.offsets = checked_offsets(offsets, p.groups, p.rows);
  if (bias) {
    expect(!offsets && bias.dimensions <= 2 && bias.size(-1) == p.columns);
    expect(bias.size(-2) == 1 || bias.size(-2) == p.rows);
    p.bias = dense_of(bias);
  }
  const Tensor out = call.make(out_type, shape_with(a.data, p.columns));
  p.out = rows_of(out).dense;
  multiply({p});
  call.finish({out});
}

// Normalizes each stretch of `x`'s rows that is as long as `weight`.
void normalize(Rows x, const Tensor& weight, float epsilon, NormStyle style, Rows out) {
  const Index length = weight.size(-1);
  expect(weight.dimensions == 1 && length > 0 && x.length % length == 0);
  if (length != x.length) {  // Only for rows that this file made, which are contiguous.
    x.count *= x.length / length;
    x.dense.row_stride = out.dense.row_stride = length;
  }
  active_layers().norm({torch::thread_count(), x.count, length, style, epsilon, x.dense, dense_of(weight), out.dense});
}

void rms_norm(Call& call) {
  const Tensor x = call.tensor(), weight = call.tensor();
  const float epsilon = call.real();
  const NormStyle style = read_choice<NormStyle>(call);
  expect(x.dimensions > 0 && weight.has_shape({x.size(-1)}) && weight.type == x.type);
  const Tensor out = call.make(x.type, shape_with(x, x.size(-1)));
  normalize(rows_of(x), weight, epsilon, style, rows_of(out));
  call.finish({out});
}

void attention_inputs(Call& call) {
  const Tensor x = call.tensor();
  const Weight weights[] = {Weight::read(call), Weight::read(call), Weight::read(call)};
  const Tensor norms[] = {call.optional_tensor(), call.optional_tensor()};
  const float epsilon = call.real();
  const NormStyle style = read_choice<NormStyle>(call);
  const Tensor cos = call.optional_tensor(), sin = call.optional_tensor();
  const Index head_size = call.integer();
  expect(x.dimensions == 3 && head_size > 0 && bool(cos) == bool(sin));
  const Index batch = x.size(-3), tokens = x.size(-2), width = cos.size(-1);
  for (const Tensor& table : {cos, sin}) {
    if (!table) continue;
    expect(table.has_shape({1, tokens, width}) || table.has_shape({batch, tokens, width}));
    expect(table.type == cos.type && width % 2 == 0 && width <= head_size);
  }

  const Rows input = rows_of(x);
  Tensor results[3];
  Rows rows[3];
  for (int i = 0; i < 3; ++i) {
    const Index columns = weights[i].columns();
    expect(columns % head_size == 0);
    const std::vector<Index> strides = {tokens * columns, head_size, columns, 1};
    results[i] = call.make(x.type, {batch, columns / head_size, tokens, head_size}, strides);
    rows[i] = {{results[i].data, x.type, 0, columns, 1}, input.count, columns};
  }
  const auto projection = [&](int i) { return weights[i].product(call, input, rows[i]); };
  multiply({projection(0), projection(1), projection(2)});
  for (int i = 0; i < 2; ++i) {
    if (norms[i]) normalize(rows[i], norms[i], epsilon, style, rows[i]);
    if (!cos) continue;
    const Index heads = rows[i].length / head_size;
    active_layers().rotate({torch::thread_count(), batch, tokens, heads, head_size, width, rows[i].dense, dense_of(cos), dense_of(sin)});
  }
  call.finish({results[0], results[1], results[2]});
}

Heads heads_of(const Tensor& tensor) {
  if (!tensor) return {};
  expect(tensor.dimensions == 4 && tensor.has_unit_stride());
  if (tensor.kind != Kind::flags) return {dense_of(tensor), tensor.stride(-4)};
  return {{tensor.data, Type::none, tensor.stride(-3), tensor.stride(-2), 1}, tensor.stride(-4)};
}

void attention_output(Call& call) {
  const Tensor query = call.tensor(), keys = call.tensor(), values = call.tensor(), mask = call.optional_tensor();
  const float scale = call.real();
  const Weight weight = Weight::read(call);
  const Index batch = query.size(-4), heads = query.size(-3), tokens = query.size(-2), key_size = query.size(-1);
  const Index key_heads = keys.size(-3), positions = keys.size(-2), value_size = values.size(-1);
  expect(query.kind == Kind::floating && keys.type == query.type && values.type == query.type);
  expect(keys.has_shape({batch, key_heads, positions, key_size}) && key_heads > 0 && heads % key_heads == 0);
  expect(values.has_shape({batch, key_heads, positions, value_size}));
  if (mask) {
    const auto fits = [&](Index i, Index size) { return mask.size(i) == 1 || mask.size(i) == size; };
    expect(fits(-4, batch) && fits(-3, heads) && fits(-2, tokens) && mask.size(-1) == positions);
  }

  const Rows attended = make_rows(call, query.type, batch * tokens, heads * value_size);
  const Heads by_head = {{attended.dense.data, query.type, value_size, attended.length, 1}, tokens * attended.length};
  const Tensor out = call.make(query.type, {batch, tokens, weight.columns()});
  const Product projection = weight.product(call, attended, rows_of(out));
  active_layers().attend({torch::thread_count(), batch, heads, key_heads, tokens, positions, key_size, value_size, scale,
                   heads_of(query), heads_of(keys), heads_of(values), by_head, heads_of(mask)});
  multiply({projection});
  call.finish({out});
}

// Two layers with an activation between them: one set of weights, or a stack of experts.
struct Mlp {
  Weight gate, up, down;
  Gating gating;
  Activation activation;
  float slope, limit;

  static Mlp read(Call& call) {
    const Mlp mlp = {Weight::read(call, true), Weight::read(call), Weight::read(call), read_choice<Gating>(call),
                     read_choice<Activation>(call), float(call.real()), float(call.real())};
    expect(bool(mlp.gate) == (mlp.gating == Gating::separate) && mlp.down.parts.groups() == mlp.up.parts.groups());
    expect(!mlp.gate || (mlp.gate.columns() == mlp.up.columns() && mlp.gate.parts.groups() == mlp.up.parts.groups()));
    return mlp;
  }

  void add_bias(const Weight& weight, const Rows& x, const std::int32_t* offsets) const {
    if (!offsets || !weight.bias) return;
    active_layers().add_bias({torch::thread_count(), weight.parts.groups(), x.length, offsets, dense_of(weight.bias), x.dense});
  }

  void run(Call& call, const Rows& x, const Rows& out, const std::int32_t* offsets) const {
    const Type type = x.dense.type;
    const bool joined = gating == Gating::halves || gating == Gating::interleaved;
    expect(!joined || up.columns() % 2 == 0);
    const Rows wide = make_rows(call, type, x.count, up.columns());
    const Rows hidden = gating == Gating::none ? wide : make_rows(call, type, x.count, up.columns() / (1 + joined));
    Activate step = {torch::thread_count(), x.count, hidden.length, activation, slope, limit, {}, wide.dense, hidden.dense};
    if (gate) {
      multiply({gate.product(call, x, hidden, offsets), up.product(call, x, wide, offsets)});
      add_bias(gate, hidden, offsets);
      step.gate = hidden.dense;
    } else {
      multiply({up.product(call, x, wide, offsets)});
    }
    add_bias(up, wide, offsets);
    if (joined) {
      step.up.column_stride = gating == Gating::halves ? 1 : 2;
      step.gate = step.up;
      step.up.data = static_cast<Byte*>(step.up.data) + (gating == Gating::halves ? hidden.length : 1) * size_of(type);
    }
    active_layers().activate(step);
    multiply({down.product(call, hidden, out, offsets)});
    add_bias(down, out, offsets);
  }
};

void mlp(Call& call) {
  const Tensor x = call.tensor();
  const Mlp layer = Mlp::read(call);
  const Rows input = rows_of(x);
  const Tensor out = call.make(x.type, shape_with(x, layer.down.columns()));
  layer.run(call, input, rows_of(out), nullptr);
  call.finish({out});
}

// Where each choice of each token goes among the rows, once they are sorted by expert.
struct Routes {
  std::vector<std::int32_t> ends;
  std::vector<Index> places;

  Routes(const Tensor& chosen, Index experts) : ends(experts), places(chosen.count(), -1) {
    expect(chosen.kind == Kind::int64 && chosen.dimensions == 2 && experts > 0 && chosen.count() < INT32_MAX);
    const auto expert_of = [&](Index i) {
      const Index at = i / chosen.size(-1) * chosen.stride(-2) + i % chosen.size(-1) * chosen.stride(-1);
      return reinterpret_cast<const Index*>(chosen.data)[at];
    };
    std::vector<std::int32_t> counts(experts);
    for (std::size_t i = 0; i < places.size(); ++i) {
      expect(expert_of(i) >= 0);
      if (expert_of(i) < experts) ++counts[expert_of(i)];  // A higher one is on another rank.
    }
    for (Index expert = 1; expert < experts; ++expert) ends[expert] = ends[expert - 1] + counts[expert - 1];
    for (std::size_t i = 0; i < places.size(); ++i)
      if (expert_of(i) < experts) places[i] = ends[expert_of(i)]++;
  }
};

void experts(Call& call) {
  const Tensor x = call.tensor(), chosen = call.tensor(), shares = call.tensor();
  const Mlp layer = Mlp::read(call);
  const Rows input = rows_of(x);
  const Index choices = chosen.size(-1);
  expect(x.dimensions == 2 && x.has_unit_stride());
  expect(chosen.has_shape({input.count, choices}) && shares.has_shape({input.count, choices}));
  const Routes routes(chosen, layer.up.parts.groups());

  const Rows sorted = make_rows(call, x.type, routes.ends.back(), input.length);
  const Index bytes = input.length * size_of(x.type);
  for (std::size_t i = 0; i < routes.places.size(); ++i) {
    const Byte* token = x.data + i / choices * input.dense.row_stride * size_of(x.type);
    if (routes.places[i] >= 0) std::memcpy(static_cast<Byte*>(sorted.dense.data) + routes.places[i] * bytes, token, bytes);
  }
  const Rows results = make_rows(call, x.type, sorted.count, layer.down.columns());
  layer.run(call, sorted, results, routes.ends.data());
  const Tensor out = call.make(x.type, {input.count, results.length});
  active_layers().combine({torch::thread_count(), input.count, choices, results.length, routes.places.data(), dense_of(shares),
                    results.dense, dense_of(out)});
  call.finish({out});
}

struct Operator {
  const char* name;
  void (*run)(Call&);
};

constexpr Operator OPERATORS[] = {
    {"mxtensor::frozen_product", product},
    {"mxtensor::rms_norm", rms_norm},
    {"mxtensor::attention_inputs", attention_inputs},
    {"mxtensor::attention_output", attention_output},
    {"mxtensor::mlp", mlp},
    {"mxtensor::experts", experts},
    {"mxtensor::quick_cast", quick_cast},
    {"mxtensor::quick_outer_product", quick_outer_product},
};
constexpr int FIRST_OF_TRAINING = std::size(OPERATORS) - 2;  // Python defines those later, if at all.

template <int INDEX>
void boxed(torch::Value* stack, std::uint64_t, std::uint64_t) {
  Call call(stack);
  try {
    if (enabled.load(std::memory_order_relaxed)) return OPERATORS[INDEX].run(call);
  } catch (const torch::Unusual&) {
  } catch (const OutOfMemory&) {  // Python tries again, and says what to do.
  }
  call.forward(OPERATORS[INDEX].name, "python");
}

template <int INDEX, int END>
bool register_from() {
  if constexpr (INDEX == END) return true;
  else return torch::register_cpu_kernel(OPERATORS[INDEX].name, boxed<INDEX>) && register_from<INDEX + 1, END>();
}

}  // namespace

MX_EXPORT int mx_register_operators(void* libtorch) { return torch::bind(libtorch) && register_from<0, FIRST_OF_TRAINING>(); }
MX_EXPORT int mx_register_training_operators() { return register_from<FIRST_OF_TRAINING, std::size(OPERATORS)>(); }
MX_EXPORT void mx_enable_operators(int on) { enabled = on; }
MX_EXPORT void mx_keep_error(const char* text) { torch::keep_error(text); }

MX_EXPORT void mx_declare_format(int code, const void* facts) {
  std::memcpy(&format_facts[code & 255], facts, sizeof(FormatFacts));
}

}  // namespace mx
