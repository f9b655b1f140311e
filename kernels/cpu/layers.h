// What a transformer layer computes between its products. operators.cpp strings these together.
// Each step narrows where transformers' own code does, so that fused and unfused layers agree closely.
#pragma once

#include "api.h"

namespace mx {

// The codes of mxtensor/_backends/nonlinearity.py and mxtensor/_ops/steps.py.
enum class Gating : Index { none, separate, halves, interleaved, count };
enum class NormStyle : Index { narrow_first, narrow_last, one_plus, count };

// Divides each row by its root mean square, and multiplies it by `weight`. `out` may be `x`.
struct Norm {
  Index threads, rows, length;
  NormStyle style;
  float epsilon;
  Dense x, weight, out;
};

// out = activation(gate) * up, or activation(up) where there is no gate.
struct Activate {
  Index threads, rows, columns;
  Activation activation;
  float slope, limit;  // Of clamped_swiglu.
  Dense gate, up, out;
};

// Turns the first `width` values of each head in place, each with its partner half of `width` away.
struct Rotate {
  Index threads, batch, tokens, heads, head_size, width;
  Dense x;         // Its rows are the tokens of the whole batch.
  Dense cos, sin;  // (batch, tokens, width)
};

// (batch, heads, positions, values), with contiguous values.
struct Heads {
  Dense positions;  // Of the first sequence: a group is a head.
  Index batch_stride;
};

// Softmax attention. Without a mask, several tokens attend causally, and a lone one to everything.
struct Attend {
  Index threads, batch, heads, key_heads, tokens, positions, key_size, value_size;
  float scale;
  Heads query, keys, values, out;
  Heads mask;  // Added to the scores; or with no type, bytes that are zero where a position is hidden.
};

// Adds to each row the bias of its group.
struct AddBias {
  Index threads, groups, columns;
  const std::int32_t* offsets;
  Dense bias, x;
};

// out[t] = the sum over c of shares[t][c] * x[places[t][c]]. A negative place adds nothing.
struct Combine {
  Index threads, tokens, choices, columns;
  const Index* places;
  Dense shares, x, out;
};

// One instruction set's build of every step.
struct LayerKernels {
  void (*norm)(const Norm&);
  void (*activate)(const Activate&);
  void (*rotate)(const Rotate&);
  void (*attend)(const Attend&);
  void (*add_bias)(const AddBias&);
  void (*combine)(const Combine&);
};

// The builds that api.cpp has chosen.
const Kernels& active_kernels();
const LayerKernels& active_layers();

}  // namespace mx
