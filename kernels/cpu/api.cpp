// The exported functions: choose an instruction set, run its kernel, report allocation failures.
#include "api.h"

#include <cstring>
#if defined(MX_HAS_NEON) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "layers.h"
#include "runtime.h"

#define MX_EXPORT extern "C" __attribute__((visibility("default")))

namespace mx {

extern const Kernels portable_kernels, avx2_kernels, avx512bw_kernels, avx512_kernels, neon_kernels;
extern const LayerKernels portable_layers, avx2_layers, avx512bw_layers, neon_layers;

namespace {

// The builds that this processor can run, fastest first, and then null.
const Kernels* runnable(Index rank) {
#ifdef MX_HAS_AVX2
  __builtin_cpu_init();
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq");
  if (has_avx512 && __builtin_cpu_supports("avx512vnni") && rank-- == 0) return &avx512_kernels;
  if (has_avx512 && rank-- == 0) return &avx512bw_kernels;
  if (has_avx2 && rank-- == 0) return &avx2_kernels;
#endif
#if defined(MX_HAS_NEON) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP && rank-- == 0) return &neon_kernels;
#elif defined(MX_HAS_NEON) && defined(__APPLE__)
  if (rank-- == 0) return &neon_kernels;
#endif
  return rank == 0 ? &portable_kernels : nullptr;
}

const Kernels* active = runnable(0);

template <class Arguments>
Status run(void (*kernel)(const Arguments&), const void* bytes) {
  Arguments arguments;
  std::memcpy(&arguments, bytes, sizeof arguments);
  try {
    kernel(arguments);
  } catch (const OutOfMemory&) {
    return Status::out_of_memory;
  }
  return Status::ok;
}

}  // namespace

const Kernels& active_kernels() { return *active; }

const LayerKernels& active_layers() {
#ifdef MX_HAS_AVX2
  if (active == &avx2_kernels) return avx2_layers;
  if (active != &portable_kernels) return avx512bw_layers;  // They have no integer dot products to gain from VNNI.
#elif defined(MX_HAS_NEON)
  if (active == &neon_kernels) return neon_layers;
#endif
  return portable_layers;
}

MX_EXPORT int mx_abi_version() { return ABI_VERSION; }

MX_EXPORT const char* mx_instruction_set(int rank) {
  const Kernels* kernels = runnable(rank);
  return kernels ? kernels->name : nullptr;
}

MX_EXPORT void mx_use_instruction_set(int rank) {
  if (const Kernels* kernels = runnable(rank)) active = kernels;
}

MX_EXPORT void mx_use_thread_pool(ThreadPool pool) { use_thread_pool(pool); }

MX_EXPORT Status mx_quantize(const void* cast) { return run(active->quantize, cast); }
MX_EXPORT Status mx_dequantize(const void* cast) { return run(active->dequantize, cast); }
MX_EXPORT Status mx_row_maxima(const void* rows) { return run(active->row_maxima, rows); }
MX_EXPORT Status mx_product(const void* product) { return run(active->product, product); }
MX_EXPORT Status mx_dual_cast(const void* cast) { return run(active->dual_cast, cast); }
MX_EXPORT Status mx_outer_product(const void* product) { return run(active->outer_product, product); }
MX_EXPORT Status mx_gated_cast(const void* cast) { return run(active->gated_cast, cast); }
MX_EXPORT Status mx_row_hashes(const void* rows) { return run(active->row_hashes, rows); }

}  // namespace mx
