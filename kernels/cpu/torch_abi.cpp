#include "torch_abi.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>

#include "runtime.h"

namespace mx::torch {
namespace {

using Error = std::int32_t;
using Handle = void*;

constexpr std::uint64_t VERSION = 2ULL << 56 | 11ULL << 48;  // The release whose conventions this file follows.

Error (*get_data)(Handle, void**);
Error (*get_dimensions)(Handle, Index*);
Error (*get_sizes)(Handle, const Index**);
Error (*get_strides)(Handle, const Index**);
Error (*get_dtype)(Handle, std::int32_t*);
Error (*get_storage_size)(Handle, Index*);
Error (*get_threads)(std::uint32_t*);
Error (*empty_strided)(Index, const Index*, const Index*, std::int32_t, std::int32_t, std::int32_t, Handle*);
Error (*delete_tensor)(Handle);
Error (*delete_value)(Value*);  // From torch 2.13. Before it, the callee uses `delete`.
Error (*open_library)(const char*, const char*, const char*, std::uint32_t, Handle*);
Error (*add_kernel)(Handle, const char*, BoxedKernel, std::uint64_t);
Error (*call_dispatcher)(const char*, const char*, Value*, std::uint64_t);

struct Dtype {
  const char* getter;
  Kind kind;
  Type type;
  std::int32_t code;
};

Dtype dtypes[] = {
    {"aoti_torch_dtype_uint8", Kind::bytes, Type::none, 0},
    {"aoti_torch_dtype_bfloat16", Kind::floating, Type::bfloat16, 0},
    {"aoti_torch_dtype_float32", Kind::floating, Type::float32, 0},
    {"aoti_torch_dtype_float16", Kind::floating, Type::float16, 0},
    {"aoti_torch_dtype_bool", Kind::flags, Type::none, 0},
    {"aoti_torch_dtype_int32", Kind::int32, Type::none, 0},
    {"aoti_torch_dtype_int64", Kind::int64, Type::none, 0},
};
std::int32_t cpu_code;
Handle library;
thread_local std::string last_error;

Dtype dtype_of(std::int32_t code) {
  for (const Dtype& dtype : dtypes)
    if (dtype.code == code) return dtype;
  throw Unusual{};
}

Tensor describe(Handle handle) {
  Tensor tensor;
  tensor.handle = handle;
  std::int32_t code;
  Index storage_bytes;
  expect(!get_dimensions(handle, &tensor.dimensions) && !get_sizes(handle, &tensor.sizes));
  expect(!get_strides(handle, &tensor.strides) && !get_dtype(handle, &code));
  tensor.kind = dtype_of(code).kind;
  tensor.type = dtype_of(code).type;
  if (tensor.count() == 0) return tensor;
  expect(!get_storage_size(handle, &storage_bytes) && storage_bytes > 0);  // Sharding frees storages between uses.
  expect(!get_data(handle, reinterpret_cast<void**>(&tensor.data)) && tensor.data);
  return tensor;
}

}  // namespace

bool bind(void* libtorch) {
  bool complete = true;
  const auto find = [&](auto& function, const char* name) {
    function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(dlsym(libtorch, name));
    complete &= function != nullptr;
  };
  find(delete_value, "torch_delete_stable_ivalue");
  complete = true;
  find(get_data, "torch_get_const_data_ptr");
  find(get_dimensions, "aoti_torch_get_dim");
  find(get_sizes, "aoti_torch_get_sizes");
  find(get_strides, "aoti_torch_get_strides");
  find(get_dtype, "aoti_torch_get_dtype");
  find(get_storage_size, "aoti_torch_get_storage_size");
  find(get_threads, "torch_get_num_threads");
  find(empty_strided, "aoti_torch_empty_strided");
  find(delete_tensor, "aoti_torch_delete_tensor_object");
  find(open_library, "aoti_torch_library_init_impl");
  find(add_kernel, "torch_library_impl");
  find(call_dispatcher, "torch_call_dispatcher");
  const auto constant = [&](const char* name) {
    std::int32_t (*getter)();
    find(getter, name);
    return getter ? getter() : -1;
  };
  for (Dtype& dtype : dtypes) dtype.code = constant(dtype.getter);
  cpu_code = constant("aoti_torch_device_type_cpu");
  return complete && !open_library("mxtensor", "CPU", "torch_abi.cpp", __LINE__, &library);
}

bool register_cpu_kernel(const char* name, BoxedKernel kernel) { return !add_kernel(library, name, kernel, VERSION); }

Index thread_count() {
  std::uint32_t threads = 1;
  get_threads(&threads);
  return threads;
}

void keep_error(const char* text) { last_error = text; }

bool Tensor::has_shape(std::initializer_list<Index> shape) const {
  return handle && std::equal(shape.begin(), shape.end(), sizes, sizes + dimensions);
}

Index Tensor::count() const {
  Index product = 1;
  for (Index i = 0; i < dimensions; ++i) product *= sizes[i];
  return product;
}

Call::~Call() {
  for (Handle handle : made)
    if (handle) delete_tensor(handle);
}

Tensor Call::tensor() {
  tensors |= 1ULL << next;
  return describe(reinterpret_cast<Handle>(stack[next++]));
}

Tensor Call::optional_tensor() {
  const Value* cell = reinterpret_cast<const Value*>(stack[next]);
  optionals |= std::uint64_t{cell != nullptr} << next++;
  return cell ? describe(reinterpret_cast<Handle>(*cell)) : Tensor{};
}

double Call::real() {
  double value;
  std::memcpy(&value, stack + next++, sizeof value);
  return value;
}

Type Call::dtype() { return dtype_of(static_cast<std::int32_t>(stack[next++])).type; }

Tensor Call::make(Type type, const std::vector<Index>& sizes, std::vector<Index> strides) {
  expect(type != Type::none);
  return allocate(type, sizes, std::move(strides));
}

// With no type, it holds bytes.
Tensor Call::allocate(Type type, const std::vector<Index>& sizes, std::vector<Index> strides) {
  if (strides.empty()) {
    strides.assign(sizes.size(), 1);
    for (std::size_t i = sizes.size() - 1; i > 0; --i) strides[i - 1] = strides[i] * sizes[i];
  }
  const Dtype* dtype = dtypes;
  while (dtype->type != type) ++dtype;
  made.push_back(nullptr);
  if (empty_strided(sizes.size(), sizes.data(), strides.data(), dtype->code, cpu_code, 0, &made.back()))
    throw OutOfMemory{};
  return describe(made.back());
}

void Call::finish(std::initializer_list<Tensor> results) {
  for (int i = 0; i < next; ++i) {
    if (tensors >> i & 1) delete_tensor(reinterpret_cast<Handle>(stack[i]));
    if (!(optionals >> i & 1)) continue;
    Value* cell = reinterpret_cast<Value*>(stack[i]);
    delete_tensor(reinterpret_cast<Handle>(*cell));
    if (delete_value) delete_value(cell);
    else delete cell;
  }
  Value* place = stack;
  for (const Tensor& result : results) {
    *std::find(made.begin(), made.end(), result.handle) = nullptr;
    *place++ = reinterpret_cast<Value>(result.handle);
  }
}

void Call::forward(const char* name, const char* overload) {
  last_error = std::string(name) + " failed";
  if (call_dispatcher(name, overload, stack, VERSION)) throw std::runtime_error(last_error);
}

}  // namespace mx::torch
