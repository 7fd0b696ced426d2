#include "binding/call_context.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <fstream>
#include <thread>
#include <utility>

#include "binding/ort_api.h"
#include "binding/sanitizers.h"

namespace moespec::ort {
namespace {

constexpr size_t kScratchAlignment = 64;

// The machine's memory, or a container's limit if that is lower.
double memory_limit() {
  double bytes = static_cast<double>(sysconf(_SC_PHYS_PAGES)) * static_cast<double>(sysconf(_SC_PAGESIZE));
  for (const char* path : {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (double limit; std::ifstream(path) >> limit) bytes = std::min(bytes, limit);
  }
  return bytes;
}

template <class View>
void describe(const OrtValue* value, View& view) {
  int dtype = 0;
  const int64_t* extents = nullptr;
  size_t rank = 0;
  require(api.GetTensorElementTypeAndShapeDataReference(value, &dtype, &extents, &rank));
  view.dtype = static_cast<DType>(dtype);
  view.shape.assign(extents, extents + rank);
}

// onnxruntime does not tell the size of its pool, so moespec.session repeats it in a configuration entry.
// Without one, work is cut for every processor, which a smaller pool then takes in turn.
int threads_of_session(const OrtKernelInfo* info) {
  OrtKeyValuePairs* entries = nullptr;
  require(api.KernelInfo_GetConfigEntries(info, &entries));
  const char* entry = api.GetKeyValue(entries, "moespec.threads");
  const long stated = entry ? std::strtol(entry, nullptr, 10) : 0;
  api.ReleaseKeyValuePairs(entries);
  constexpr long kMostThreads = 1024;
  return static_cast<int>(
      std::clamp<long>(stated > 0 ? stated : std::thread::hardware_concurrency(), 1, kMostThreads));
}

}  // namespace

SessionResources::SessionResources(const OrtKernelInfo* info) : thread_count(threads_of_session(info)) {
  OrtAllocator* arena = nullptr;
  require(api.KernelInfoGetAllocator(info, kDefaultMemory, &arena));
  allocator.reset(arena, api.ReleaseAllocator);
}

CallContext::~CallContext() {
  for (const StandIn& output : stand_ins_) std::memcpy(output.real, output.watched, output.bytes);
  release_scratch(0);
}

void CallContext::release_scratch(size_t mark) {
  for (; scratch_.size() > mark; scratch_.pop_back()) {
    const Block& block = scratch_.back();
    bytes_taken_ -= static_cast<double>(block.bytes);
    if (kSanitized) {
      operator delete(block.memory, std::align_val_t{kScratchAlignment});
    } else {
      succeeded(api.AllocatorFree(session_.allocator.get(), block.memory));
    }
  }
}

Tensor CallContext::input(size_t index) const {
  size_t count = 0;
  require(api.KernelContext_GetInputCount(call_, &count));
  const OrtValue* value = nullptr;
  if (index < count) require(api.KernelContext_GetInput(call_, index, &value));
  Tensor tensor;
  if (value == nullptr) return tensor;
  describe(value, tensor);
  require(api.GetTensorData(value, &tensor.memory));
  return tensor;
}

// A system that overcommits grants such requests, and kills the process when the pages are written.
void CallContext::count_memory(double bytes) {
  static const double memory = memory_limit();
  constexpr double kGiB = 1 << 30;
  bytes_taken_ += bytes;
  if (memory > 0 && bytes_taken_ > memory) {
    fail("the outputs and working memory would take ", bytes_taken_ / kGiB,
         " GiB or more, and this machine has ", memory / kGiB);
  }
}

OutputTensor CallContext::allocate_output(size_t index, DType dtype, const Shape& shape) {
  double bytes = static_cast<double>(size_of(dtype));
  for (int64_t extent : shape) bytes *= static_cast<double>(extent);
  count_memory(bytes);

  size_t count = 0;
  require(api.KernelContext_GetOutputCount(call_, &count));
  OrtValue* value = nullptr;
  if (index < count) require(api.KernelContext_GetOutput(call_, index, shape.data(), shape.size(), &value));
  OutputTensor tensor;
  if (value == nullptr) {
    // The node does not name this output. Kernels need not know.
    tensor.dtype = dtype;
    tensor.shape = shape;
    tensor.memory = allocate_block(tensor.bytes());
    return tensor;
  }
  // onnxruntime takes the type from the graph, which may be wrong.
  describe(value, tensor);
  if (tensor.dtype != dtype) {
    fail("the graph declares output ", index, " as ", name_of(tensor.dtype), ", but it is ", name_of(dtype));
  }
  require(api.GetTensorMutableData(value, &tensor.memory));
  if (kSanitized) {
    void* real = std::exchange(tensor.memory, allocate_block(tensor.bytes()));
    if (tensor.bytes() > 0) stand_ins_.push_back({real, tensor.memory, tensor.bytes()});
  }
  return tensor;
}

void* CallContext::allocate_scratch(size_t bytes) {
  count_memory(static_cast<double>(bytes));
  return allocate_block(bytes);
}

void* CallContext::allocate_block(size_t bytes) {
  void*& block = scratch_.emplace_back(Block{nullptr, bytes}).memory;
  if (kSanitized) return block = operator new(bytes, std::align_val_t{kScratchAlignment});
  size_t room = bytes + kScratchAlignment;
  require(api.AllocatorAlloc(session_.allocator.get(), room, &block));
  if (block == nullptr) throw std::bad_alloc();
  void* start = block;
  return std::align(kScratchAlignment, bytes, start, room);
}

void CallContext::abandon_scratch() {
  // The arena must outlive the session too.
  new std::shared_ptr(session_.allocator);
  scratch_.clear();
}

void CallContext::run_tasks(int64_t tasks, const void* closure, Task task) {
  const int64_t workers = std::min<int64_t>(tasks, thread_count());
  if (workers <= 1) {
    for (int64_t index = 0; index < tasks; ++index) task(closure, index, 0);
    return;
  }
  struct Queue {
    int64_t tasks;
    const void* closure;
    Task task;
    std::atomic<int64_t> next{0};
    std::atomic<bool> failed{false};
    std::exception_ptr error{};
    // The pool's threads take the caller's mode, such as flushing subnormals. Otherwise results would depend
    // on the thread, and a weight that the checks saw as zero could be read as not zero.
    std::fenv_t arithmetic{};
    Handover started{}, finished{};

    // Relaxed, so that ThreadSanitizer sees no order between one task and the next.
    int64_t take() { return next.fetch_add(1, std::memory_order_relaxed); }
  } queue{tasks, closure, task};
  std::fegetenv(&queue.arithmetic);

  const auto drain = [](void* state, size_t worker) {
    Queue& shared = *static_cast<Queue*>(state);
    shared.started.receive();
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&shared.arithmetic);
    try {
      for (int64_t index = shared.take(); index < shared.tasks; index = shared.take()) {
        shared.task(shared.closure, index, static_cast<int>(worker));
      }
    } catch (...) {
      shared.next = shared.tasks;
      if (!shared.failed.exchange(true)) shared.error = std::current_exception();
    }
    std::fesetenv(&own);
    shared.finished.send();
  };
  queue.started.send();
  require(api.KernelContext_ParallelFor(call_, drain, static_cast<size_t>(workers), 0, &queue));
  queue.finished.receive();
  if (queue.error) std::rethrow_exception(queue.error);
}

}  // namespace moespec::ort
