// RaggedMatMul and QuantizedRaggedMatMul.
#include <cstring>
#include <numeric>

#include "generated/signatures.h"
#include "operators/engine/formats.h"
#include "operators/engine/grouped_matmul.h"
#include "operators/engine/rows.h"

namespace moespec {
namespace {

template <class Call>
void multiply(const Call& call, const Weights& weights, const Tensor* row_scales, Context& context) {
  const int64_t* counts = call.counts.template data<int64_t>();
  const int64_t rows = call.sizes.R, width = call.sizes.N;
  const OutputTensor& out = call.out;
  grouped_matmul(weights.with_bias(call.bias), counts,
                 {call.rows.dtype, call.rows.memory, row_scales, call.attrs.padded ? rows : 0}, out.dtype,
                 out.memory, context);

  // The other rows are unspecified, but should not show what the memory held before.
  const auto clear = [&](int64_t first, int64_t end) {
    if (first < end)
      std::memset(element_at(out.memory, out.dtype, first * width), 0,
                  static_cast<size_t>((end - first) * width) * size_of(out.dtype));
  };
  if (!call.attrs.padded) return clear(std::accumulate(counts, counts + call.sizes.E, int64_t{0}), rows);
  for (int64_t expert = 0; expert < call.sizes.E; ++expert)
    clear(expert * rows + counts[expert], (expert + 1) * rows);
}

}  // namespace

void compute(const RaggedMatMul& call, Context& context) {
  Weights weights = Weights::floats(call.weights, call.attrs.transB != 0);
  if (weights.scheme == kBFloat16Weights && call.rows.dtype == DType::kFloat32)
    weights.scheme = kBFloat16ByFloats;
  multiply(call, weights, nullptr, context);
}

void compute(const QuantizedRaggedMatMul& call, Context& context) {
  const StoredMatrices stored{call.weights, call.scales, call.zeros, call.tensor_scale, call.input_scale};
  multiply(call, quantized_weights(Format::of(call.attrs), stored), &call.row_scales, context);
}

}  // namespace moespec
