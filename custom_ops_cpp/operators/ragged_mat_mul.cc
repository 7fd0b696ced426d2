#include <cstring>
#include <numeric>

#include "generated/signatures.h"
#include "operators/engine/grouped_matmul.h"
#include "operators/engine/rows.h"

namespace moespec {

void compute(const RaggedMatMul& call, Context& context) {
  if (call.attrs.padded) fail("the padded layout has no kernel yet");
  const int64_t* counts = call.counts.data<int64_t>();
  const Weights weights = Weights::floats(call.weights, call.attrs.transB != 0).with_bias(call.bias);
  grouped_matmul(weights, counts, call.rows.dtype, call.rows.memory, call.out.dtype, call.out.memory,
                 context);

  // The later rows are unspecified, but should not show what the memory held before.
  const int64_t used = std::accumulate(counts, counts + call.sizes.E, int64_t{0});
  if (used == call.sizes.R) return;
  std::memset(element_at(call.out.memory, call.out.dtype, used * call.sizes.N), 0,
              static_cast<size_t>((call.sizes.R - used) * call.sizes.N) * size_of(call.out.dtype));
}

}  // namespace moespec
