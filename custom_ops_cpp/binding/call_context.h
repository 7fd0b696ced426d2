#pragma once

#include <memory>
#include <vector>

#include "binding/kept_copies.h"
#include "binding/ort_abi.h"
#include "core/context.h"

namespace moespec::ort {

// What a session gives to all of its nodes.
struct SessionResources {
  explicit SessionResources(const OrtKernelInfo* info);

  // Its arena, so that scratch memory is reused across calls and nodes.
  std::shared_ptr<OrtAllocator> allocator;
  int thread_count;
};

// A Context on top of one onnxruntime call.
class CallContext final : public Context {
 public:
  CallContext(OrtKernelContext* call, const SessionResources& session, KeptCopies* copies = nullptr)
      : call_(call), session_(session), copies_(copies) {
    scratch_.reserve(32);
  }
  CallContext(const CallContext&) = delete;
  CallContext& operator=(const CallContext&) = delete;
  ~CallContext();

  // Not present if the node leaves it out.
  Tensor input(size_t index) const;

  int thread_count() const override { return session_.thread_count; }
  size_t scratch_mark() const override { return scratch_.size(); }
  void release_scratch(size_t mark) override;
  void abandon_scratch() override;
  const uint8_t* kept_copy(const CopyRequest& request, const std::function<void(uint8_t*)>& fill) override;
  OutputTensor allocate_output(size_t index, DType dtype, const Shape& shape) override;

 private:
  // The unused end of a block.
  struct Room {
    void* start = nullptr;
    size_t bytes = 0;
  };

  struct Block {
    void* memory;  // Null if it lies in an earlier one.
    size_t bytes;
    Room room_before;
  };

  // In a sanitized build, a kernel writes to `watched` in place of an output.
  struct StandIn {
    void* real;
    const void* watched;
    size_t bytes;
  };

  void run_tasks(int64_t tasks, const void* closure, Task task) override;
  void* allocate_scratch(size_t bytes) override;
  void* allocate_block(size_t bytes);
  void count_memory(double bytes);

  OrtKernelContext* call_;
  const SessionResources& session_;
  KeptCopies* copies_;
  Room room_;
  std::vector<Block> scratch_;
  std::vector<StandIn> stand_ins_;
  double bytes_taken_ = 0;
};

}  // namespace moespec::ort
