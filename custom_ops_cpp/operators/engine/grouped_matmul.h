#pragma once

#include <cstdint>

#include "core/context.h"
#include "operators/engine/weights.h"

namespace moespec {

// Rows of K values, sorted by expert.
struct GroupedRows {
  DType dtype;  // A float type, or uint8 for the codes of the weights' scheme.
  const void* values;
  const Tensor* scales = nullptr;  // With codes. The tensor is absent if the scheme has none.
  int64_t capacity = 0;  // The distance between the first rows of two experts, or 0 if there are no gaps.
};

// Multiplies `counts[e]` rows by each expert e, and adds its bias. Each row has a row of N values in `out`,
// which may be of any float type. Rows that no expert owns are neither read nor written.
void grouped_matmul(const Weights& weights, const int64_t* counts, const GroupedRows& rows, DType out_type,
                    void* out, Context& context);

}  // namespace moespec
