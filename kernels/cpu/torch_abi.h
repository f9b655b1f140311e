// The part of torch's stable C interface that the operators use. Its functions are looked up in the running
// libtorch, so the core needs neither torch's headers to build nor one torch version to run.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <vector>

#include "api.h"

namespace mx::torch {

using Value = std::uint64_t;  // torch's StableIValue.
using BoxedKernel = void (*)(Value* stack, std::uint64_t inputs, std::uint64_t outputs);

// Thrown for a call that only Python can serve or explain: a bad argument, or a rare kind of operand.
struct Unusual {};

inline void expect(bool condition) {
  if (!condition) throw Unusual{};
}

// Finds the functions in the library that `dlopen` gave. Returns whether they are all there.
bool bind(void* libtorch);
bool register_cpu_kernel(const char* name, BoxedKernel kernel);
Index thread_count();

enum class Kind { other, floating, bytes, flags, int32, int64 };

// A borrowed tensor, or an absent one.
struct Tensor {
  void* handle = nullptr;
  Byte* data = nullptr;
  Index dimensions = 0;
  const Index *sizes = nullptr, *strides = nullptr;
  Kind kind = Kind::other;
  Type type = Type::none;  // For the floating kinds that kernels read.

  explicit operator bool() const { return handle; }
  // Dimensions count from the end, from -1. One that is missing has size 1.
  Index size(Index i) const { return dimensions + i < 0 ? 1 : sizes[dimensions + i]; }
  Index stride(Index i) const { return size(i) == 1 ? 0 : strides[dimensions + i]; }
  bool has_unit_stride() const { return size(-1) == 1 || stride(-1) == 1; }
  bool has_shape(std::initializer_list<Index> shape) const;
  Index count() const;
};

// One call of an operator: reads its arguments in order, and owns the tensors that it makes.
class Call {
 public:
  explicit Call(Value* stack) : stack(stack) {}
  ~Call();

  Tensor tensor();
  Tensor optional_tensor();
  Index integer() { return static_cast<Index>(stack[next++]); }
  double real();
  Type dtype();

  // Contiguous, unless strides are given.
  Tensor make(Type type, const std::vector<Index>& sizes, std::vector<Index> strides = {});
  Tensor make_bytes(const std::vector<Index>& sizes) { return allocate(Type::none, sizes, {}); }
  // Releases the arguments, and leaves these tensors, which `make` gave, in their place.
  void finish(std::initializer_list<Tensor> results);
  // Hands the untouched arguments to another operator.
  void forward(const char* name, const char* overload);

 private:
  Tensor allocate(Type type, const std::vector<Index>& sizes, std::vector<Index> strides);

  Value* stack;
  int next = 0;
  std::uint64_t tensors = 0, optionals = 0;  // A bit for each argument of that kind.
  std::vector<void*> made;
};

// torch's C interface drops the text of an exception, so Python leaves it here for `forward` to throw.
void keep_error(const char* text);

}  // namespace mx::torch
