#include "runtime.h"

#include <atomic>
#include <cstdlib>

namespace mx {
namespace {

constexpr Index CACHE_LINE = 64;

ThreadPool thread_pool = nullptr;

struct Buffer {
  void* memory = nullptr;
  Index size = 0;
  ~Buffer() { std::free(memory); }
};

struct Queue {
  Index count;
  void (*task)(const void*, Index);
  const void* context;
  alignas(CACHE_LINE) std::atomic<Index> next{0};
  std::atomic<bool> out_of_memory{false};
};

void drain(void* data) {
  Queue& queue = *static_cast<Queue*>(data);
  try {
    for (Index i; (i = queue.next.fetch_add(1, std::memory_order_relaxed)) < queue.count;)
      queue.task(queue.context, i);
  } catch (const OutOfMemory&) {  // An exception must not unwind through the pool.
    queue.out_of_memory = true;
  }
}

}  // namespace

void use_thread_pool(ThreadPool pool) { thread_pool = pool; }

void run_tasks(Index threads, Index count, void (*task)(const void*, Index), const void* context) {
  if (threads < 2 || count < 2 || !thread_pool) {
    for (Index i = 0; i < count; ++i) task(context, i);
    return;
  }
  Queue queue{count, task, context};
  // Always the whole team: libgomp destroys the threads that a smaller one leaves out.
  thread_pool(drain, &queue, static_cast<unsigned>(threads), 0);
  if (queue.out_of_memory) throw OutOfMemory{};
}

void* scratch(Purpose purpose, Index bytes) {
  thread_local Buffer buffers[static_cast<int>(Purpose::count)];
  Buffer& buffer = buffers[static_cast<int>(purpose)];
  if (bytes > buffer.size) {
    const Index size = (bytes + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
    std::free(buffer.memory);
    buffer.memory = std::aligned_alloc(CACHE_LINE, size);
    buffer.size = buffer.memory ? size : 0;
    if (!buffer.memory) throw OutOfMemory{};
  }
  return buffer.memory;
}

}  // namespace mx
