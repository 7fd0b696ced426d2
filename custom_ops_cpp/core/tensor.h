#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/dtype.h"

namespace moespec {

using Shape = std::vector<int64_t>;

// A view of a dense row-major tensor. Its memory is aligned to its element only, may be null when the
// tensor is empty, and is valid until the call returns.
template <class Memory>
struct TensorView {
  DType dtype = DType::kUndefined;
  Shape shape;
  Memory* memory = nullptr;

  // False for an optional input or output that the node leaves out.
  bool present() const { return dtype != DType::kUndefined; }

  int64_t dim(size_t axis) const { return shape[axis]; }

  int64_t size() const {
    uint64_t count = 1;  // Unsigned: an empty tensor's other sizes may be anything.
    for (int64_t extent : shape) count *= static_cast<uint64_t>(extent);
    return static_cast<int64_t>(count);
  }

  size_t bytes() const { return static_cast<size_t>(size()) * size_of(dtype); }
};

struct Tensor : TensorView<const void> {
  template <class T>
  const T* data() const {
    return static_cast<const T*>(memory);
  }
};

struct OutputTensor : TensorView<void> {
  template <class T>
  T* data() const {
    return static_cast<T*>(memory);
  }
};

}  // namespace moespec
