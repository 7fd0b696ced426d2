#include "binding/call_context.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <thread>
#include <utility>

#include "binding/ort_api.h"
#include "binding/sanitizers.h"
#include "binding/system_memory.h"

namespace moespec::ort {
namespace {

constexpr size_t kScratchAlignment = 64;

// Small requests share a block, as each visit to the arena takes a lock and searches.
constexpr size_t kSharedBlockBytes = 128 << 10;

// onnxruntime does not tell the size of its pool, so moespec.session repeats it in a configuration entry.
// Without one, work is cut for every processor, which a smaller pool then takes in turn.
int threads_of_session(const OrtKernelInfo* info) {
  const long stated = std::strtol(configuration_entry(info, "moespec.threads").c_str(), nullptr, 10);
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
    room_ = block.room_before;
    if (kSanitized) {
      operator delete(block.memory, std::align_val_t{kScratchAlignment});
    } else if (block.memory) {
      succeeded(api.AllocatorFree(session_.allocator.get(), block.memory));
    }
  }
}

Tensor CallContext::input(size_t index) const {
  size_t count = 0;
  require(api.KernelContext_GetInputCount(call_, &count));
  const OrtValue* value = nullptr;
  if (index < count) require(api.KernelContext_GetInput(call_, index, &value));
  return value ? view_of(value) : Tensor{};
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
  tensor.dtype = dtype;
  tensor.shape = shape;
  if (value == nullptr) {
    // The node does not name this output. Kernels need not know.
    tensor.memory = allocate_block(tensor.bytes());
    return tensor;
  }
  // onnxruntime takes the type from the graph, which may be wrong.
  if (const DType declared = view_of(value).dtype; declared != dtype) {
    fail("the graph declares output ", index, " as ", name_of(declared), ", but it is ", name_of(dtype));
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
  void*& block = scratch_.emplace_back(Block{nullptr, bytes, room_}).memory;
  if (kSanitized) return block = operator new(bytes, std::align_val_t{kScratchAlignment});
  Room room = room_;
  if (!room.start || !std::align(kScratchAlignment, bytes, room.start, room.bytes)) {
    room.bytes = std::max(bytes + kScratchAlignment, kSharedBlockBytes);
    if (!succeeded(api.AllocatorAlloc(session_.allocator.get(), room.bytes, &block)) || block == nullptr)
      fail("out of memory: ", bytes, " bytes more of working memory could not be had");
    room.start = block;
    std::align(kScratchAlignment, bytes, room.start, room.bytes);
    if (room.bytes - bytes < room_.bytes) return room.start;
  }
  room_ = {static_cast<char*>(room.start) + bytes, room.bytes - bytes};
  return room.start;
}

const uint8_t* CallContext::kept_copy(const CopyRequest& request, const std::function<void(uint8_t*)>& fill) {
  return copies_ ? copies_->find_or_make(request, fill) : nullptr;
}

void CallContext::abandon_scratch() {
  // The arena must outlive the session too.
  new std::shared_ptr(session_.allocator);
  scratch_.clear();
  room_ = {};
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
