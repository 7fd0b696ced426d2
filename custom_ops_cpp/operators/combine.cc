#include "operators/combine.h"

#include <algorithm>

#include "generated/signatures.h"
#include "operators/engine/rows.h"
#include "operators/row_runs.h"

namespace moespec {

void combine_rows(DType dtype, const void* rows, const float* weights, const int32_t* index, int64_t k,
                  const OutputTensor& out, Context& context) {
  constexpr int64_t kColumns = 2048;  // The sums stay in the first-level cache.
  const int64_t width = out.dim(1);
  const int64_t token_bytes = (k + 1) * width * static_cast<int64_t>(size_of(dtype));
  for_each_row(context, out.dim(0), token_bytes, [&](int64_t token, int) {
    alignas(64) float sums[kColumns];
    for (int64_t column = 0; column < width; column += kColumns) {
      const int64_t count = std::min(kColumns, width - column);
      std::fill_n(sums, count, 0.0f);
      for (int64_t slot = token * k; slot < (token + 1) * k; ++slot) {
        const float weight = weights ? weights[slot] : 1.0f;
        if (index[slot] == -1 || weight == 0) continue;
        accumulate_row(dtype, element_at(rows, dtype, index[slot] * width + column), weight, sums, count);
      }
      narrow_row(out.dtype, sums, element_at(out.memory, out.dtype, token * width + column), count);
    }
  });
}

void compute(const Combine& call, Context& context) {
  combine_rows(call.rows.dtype, call.rows.memory, call.weights.data<float>(), call.index.data<int32_t>(),
               call.sizes.k, call.out, context);
}

}  // namespace moespec
