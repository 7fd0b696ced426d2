#include <algorithm>

#include "generated/signatures.h"
#include "operators/row_runs.h"

namespace moespec {
namespace {

// The comparison is made in the tensor's type, where doubling may overflow to infinity.
template <class P>
bool is_dropped(P value, P prob) {
  return value + value < prob;
}

bool is_dropped(Float16 value, Float16 prob) {
  return static_cast<float>(Float16(2 * static_cast<float>(value))) < static_cast<float>(prob);
}

template <class P>
void route(const RandomRouting& call, Context& context) {
  constexpr int64_t kBlock = 1024;
  const int64_t tokens = call.sizes.T, k = call.sizes.k;
  const P* prob = call.prob.data<P>();
  const P* values = call.topk_value.data<P>();
  const int64_t* ids = call.topk_idx.data<int64_t>();
  int64_t* out = call.out.data<int64_t>();
  const int64_t block_bytes = kBlock * k * int64_t{sizeof *out};
  for_each_row(context, (tokens + kBlock - 1) / kBlock, block_bytes, [=](int64_t block, int) {
    const int64_t begin = block * kBlock, end = std::min(tokens, begin + kBlock);
    std::copy(ids + begin * k, ids + end * k, out + begin * k);
    if (k < 2) return;
    // All ones is -1. A branch here would be taken at random.
    for (int64_t token = begin; token < end; ++token) {
      out[token * k + 1] |= -int64_t{is_dropped(values[token * k + 1], prob[token])};
    }
  });
}

}  // namespace

void compute(const RandomRouting& call, Context& context) {
  if (call.prob.dtype == DType::kFloat16) return route<Float16>(call, context);
  if (call.prob.dtype == DType::kFloat32) return route<float>(call, context);
  route<double>(call, context);
}

}  // namespace moespec
