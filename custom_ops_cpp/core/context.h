#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <type_traits>

#include "core/error.h"
#include "core/tensor.h"

namespace moespec {

// Names a rearranged copy of some of a node's inputs.
struct CopyRequest {
  std::array<const void*, 3> inputs;  // The memory of each, or null.
  std::array<int64_t, 3> form;        // Tells copies apart. Two shapes may view the same memory.
  size_t bytes;
};

// What the runtime lends to one call: threads and memory. Concurrent calls have separate contexts.
// Use it only from the thread that entered the kernel, never from inside a parallel_for.
class Context {
 public:
  // An upper bound on the threads that parallel_for uses. The session may have fewer.
  virtual int thread_count() const = 0;

  // Runs `body(task, worker)` for each task in [0, tasks), handed out in order to whichever thread is free.
  // `worker` is below min(tasks, thread_count()) and no two threads hold the same one, so it can index
  // scratch memory. The first exception is rethrown here.
  template <class Body>
  void parallel_for(int64_t tasks, const Body& body) {
    run_tasks(tasks, &body, [](const void* closure, int64_t task, int worker) {
      (*static_cast<const Body*>(closure))(task, worker);
    });
  }

  // Uninitialised memory for the product of `extents` values, aligned to 64 bytes, freed when the call
  // returns. Throws if the product overflows or the memory cannot be had.
  template <class T, class... Extents>
  T* scratch(Extents... extents) {
    static_assert(std::is_trivially_copyable_v<T>);
    size_t bytes = sizeof(T);
    for (size_t extent : {static_cast<size_t>(extents)...}) {
      if (extent != 0 && bytes > kMaxScratchBytes / extent) fail("the working memory would exceed 1 TiB");
      bytes *= extent;
    }
    return static_cast<T*>(allocate_scratch(bytes));
  }

  // Frees, ahead of time, the scratch memory that was taken since the mark. No output may be allocated
  // between the two.
  virtual size_t scratch_mark() const = 0;
  virtual void release_scratch(size_t mark) = 0;

  // Never frees this call's scratch memory. For when a transfer was given up and may still be using it.
  virtual void abandon_scratch() = 0;

  // The node's copy, which `fill` writes when it is first asked for. Null if an input may change from call to
  // call, or if the runtime does not spare the memory.
  virtual const uint8_t* kept_copy(const CopyRequest& request, const std::function<void(uint8_t*)>& fill) = 0;

  // Only for an output whose shape depends on data. The others arrive allocated.
  virtual OutputTensor allocate_output(size_t index, DType dtype, const Shape& shape) = 0;

 protected:
  using Task = void (*)(const void* closure, int64_t task, int worker);
  static constexpr size_t kMaxScratchBytes = size_t{1} << 40;

  ~Context() = default;
  virtual void run_tasks(int64_t tasks, const void* closure, Task task) = 0;
  virtual void* allocate_scratch(size_t bytes) = 0;
};

}  // namespace moespec
