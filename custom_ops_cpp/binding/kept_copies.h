#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "binding/ort_abi.h"
#include "core/context.h"

namespace moespec::ort {

// A node's rearranged copies of its constant inputs. An operator cannot free what onnxruntime holds, so by
// default only inputs that are mapped from a file are copied, and their pages are then released.
class KeptCopies {
 public:
  // Reads the session's configuration entry moespec.pack_weights, or else the variable MOESPEC_PACK_WEIGHTS.
  KeptCopies(const OrtKernelInfo* info, size_t input_count);
  KeptCopies(const KeptCopies&) = delete;
  KeptCopies& operator=(const KeptCopies&) = delete;
  ~KeptCopies();

  // As Context::kept_copy. The answer to a request never changes.
  const uint8_t* find_or_make(const CopyRequest& request, const std::function<void(uint8_t*)>& fill);

 private:
  struct Constant {
    const void* memory;
    size_t bytes;
    bool is_copied;
  };

  struct Copy {
    CopyRequest request;
    std::shared_ptr<uint8_t> memory;
  };

  Constant* constant_at(const void* memory);
  bool is_worth_making(const CopyRequest& request);

  bool always_ = false;
  std::vector<Constant> constants_;
  std::mutex mutex_;
  std::vector<Copy> copies_;
};

}  // namespace moespec::ort
