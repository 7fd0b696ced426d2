#pragma once

#include <algorithm>
#include <cstdint>

#include "core/context.h"
#include "operators/engine/rows.h"
#include "operators/engine/weights.h"

namespace moespec {

// Scratch memory for rows of activations, in the form that a product with these weights reads.
class PreparedRows {
 public:
  static int64_t row_bytes(const Weights& weights) {
    return microkernels().products[weights.scheme].prepared_bytes(weights.depth(), weights.first.block);
  }

  PreparedRows(const Weights& weights, int64_t capacity, Context& context)
      : weights_(weights),
        kernels_(microkernels().products[weights.scheme]),
        row_bytes_(row_bytes(weights)),
        memory_(context.scratch<uint8_t>(capacity, row_bytes_)) {}

  const uint8_t* row(int64_t index) const { return memory_ + index * row_bytes_; }

  // The addresses of all rows, in scratch memory.
  const uint8_t* const* list(int64_t count, Context& context) const {
    const uint8_t** rows = context.scratch<const uint8_t*>(count);
    for (int64_t index = 0; index < count; ++index) rows[index] = row(index);
    return rows;
  }

  void set(int64_t index, const float* values) const {
    kernels_.prepare(values, weights_.depth(), weights_.first.block, memory_ + index * row_bytes_);
  }

  // From `factor` times a row of any float type or int8, through a `buffer` of K floats.
  void set(int64_t index, DType dtype, const void* values, float* buffer, float factor = 1.0f) const {
    if (dtype == DType::kFloat32 && factor == 1.0f) return set(index, static_cast<const float*>(values));
    if (dtype == DType::kInt8) {
      std::copy_n(static_cast<const int8_t*>(values), weights_.depth(), buffer);
    } else {
      widen_row(dtype, values, buffer, weights_.depth());
    }
    if (factor != 1.0f) microkernels().rows.scale_and_shift(buffer, factor, nullptr, weights_.depth());
    set(index, buffer);
  }

 private:
  const Weights& weights_;
  const ProductKernels& kernels_;
  int64_t row_bytes_;
  uint8_t* memory_;
};

}  // namespace moespec
