// Threads and scratch memory, shared by the builds for every instruction set.
#pragma once

#include "api.h"

namespace mx {

struct OutOfMemory {};

// The signature of GOMP_parallel. Python hands over the one that torch itself calls, so the core
// links no OpenMP runtime and never starts a second pool.
using ThreadPool = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
void use_thread_pool(ThreadPool pool);

// Runs tasks 0 to count - 1, each once, on up to `threads` threads.
void run_tasks(Index threads, Index count, void (*task)(const void*, Index), const void* context);

template <class Task>
void parallel_for(Index threads, Index count, const Task& task) {
  const auto call = [](const void* context, Index i) { (*static_cast<const Task*>(context))(i); };
  run_tasks(threads, count, call, &task);
}

// Each thread keeps one buffer per purpose: faulting fresh pages in costs more than a small product.
enum class Purpose { operand_rows, plan, task, count };

// At least `bytes` bytes aligned to a cache line, valid until this thread asks for `purpose` again.
void* scratch(Purpose purpose, Index bytes);

}  // namespace mx
