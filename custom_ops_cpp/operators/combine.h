#pragma once

#include <cstdint>

#include "core/context.h"

namespace moespec {

// out[t] = the sum over slots j, in order, of weights[t, j] * rows[index[t, j]]. `out` is [T, H], and `rows`
// has its width. A slot with index -1 or weight 0 is not read. `weights` may be null, for ones.
void combine_rows(DType dtype, const void* rows, const float* weights, const int32_t* index, int64_t k,
                  const OutputTensor& out, Context& context);

}  // namespace moespec
