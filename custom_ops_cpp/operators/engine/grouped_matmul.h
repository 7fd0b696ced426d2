#pragma once

#include <cstdint>

#include "core/context.h"
#include "operators/engine/weights.h"

namespace moespec {

// Multiplies consecutive runs of `rows` [sum(counts), K] by consecutive experts, and adds their bias.
// `out` [sum(counts), N] may be of any float type.
void grouped_matmul(const Weights& weights, const int64_t* counts, DType row_type, const void* rows,
                    DType out_type, void* out, Context& context);

}  // namespace moespec
