#include "operators/engine/weights.h"

#include "operators/engine/rows.h"

namespace moespec {
namespace {

Weights dense(Scheme scheme, const Tensor& values, bool transposed) {
  Matrix first{};
  first.data = values.data<uint8_t>();
  first.depth = values.dim(transposed ? 2 : 1);
  first.stride = values.dim(2) * static_cast<int64_t>(size_of(values.dtype));
  first.transposed = transposed;
  first.blocks = 1;
  return {scheme, first, values.dim(0), values.dim(transposed ? 1 : 2)};
}

}  // namespace

Weights Weights::floats(const Tensor& values, bool transposed) {
  constexpr Scheme kSchemeOf[kFloatFormats] = {kFloat32Weights, kFloat16Weights, kBFloat16Weights};
  return dense(kSchemeOf[format_of(values.dtype)], values, transposed);
}

Weights Weights::codes(Scheme scheme, const Tensor& codes, int64_t bits, int64_t block) {
  Weights weights = dense(scheme, codes, true);
  weights.first.depth *= 8 / bits;
  weights.first.block = block;
  if (block) weights.first.blocks = (weights.depth() + block - 1) / block;
  return weights;
}

Weights Weights::int8(const Tensor& values, const Tensor& scales, bool transposed) {
  Weights weights = dense(kCodes8ByCodes, values, transposed);
  weights.first.is_signed = true;
  weights.scales = {scales.memory, DType::kFloat32, weights.width};
  return weights;
}

Weights Weights::with_bias(const Tensor& values) const {
  Weights weights = *this;
  weights.bias = values.present() ? values.memory : nullptr;
  weights.bias_type = values.dtype;
  return weights;
}

Matrix Weights::matrix(int64_t expert) const {
  Matrix matrix = first;
  matrix.data += expert * (first.transposed ? width : first.depth) * first.stride;
  return matrix;
}

bool Weights::counts_as_few(int64_t rows) const {
  const auto most_few_rows = microkernels().products[scheme].most_few_rows;
  return most_few_rows && rows <= most_few_rows(first);
}

const float* Weights::read_bias(int64_t expert, int64_t column, int64_t columns, float* buffer) const {
  if (!bias) return nullptr;
  widen_row(bias_type, element_at(bias, bias_type, expert * width + column), buffer, columns);
  return buffer;
}

}  // namespace moespec
