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
    return microkernels().products[weights.scheme].prepared_bytes(weights.first);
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

  // For this expert, from values that it may overwrite.
  void set(int64_t index, int64_t expert, float* values) const {
    if (weights_.quantizer)
      microkernels().rows.coarsen(*weights_.quantizer, weights_.calibrated_scale(expert), values,
                                  weights_.depth());
    prepare(index, values);
  }

  // From `factor` times a row of any float type or int8, through a `buffer` of K floats.
  void set(int64_t index, int64_t expert, DType dtype, const void* values, float* buffer,
           float factor = 1.0f) const {
    if (dtype == DType::kFloat32 && factor == 1.0f && !weights_.quantizer)
      return prepare(index, static_cast<const float*>(values));
    if (dtype == DType::kInt8) {
      std::copy_n(static_cast<const int8_t*>(values), weights_.depth(), buffer);
    } else {
      widen_row(dtype, values, buffer, weights_.depth());
    }
    if (factor != 1.0f) microkernels().rows.scale_and_shift(buffer, factor, nullptr, weights_.depth());
    set(index, expert, buffer);
  }

  // From row `source` of the codes of the weights' scheme, and of their scales if the scheme has any.
  void set_from_codes(int64_t index, int64_t expert, const uint8_t* codes, const Tensor& scales,
                      int64_t source, float* buffer) const {
    const RowKernels& rows = microkernels().rows;
    const Quantizer& quantizer = *weights_.quantizer;
    const int64_t depth = weights_.depth(), block = quantizer.block ? quantizer.block : depth,
                  blocks = (depth + block - 1) / block;
    const float calibrated = weights_.calibrated_scale(expert);
    rows.decode[quantizer.codes](codes + source * (quantizer.codes == kStoredE2m1 ? depth / 2 : depth),
                                 scales.present() ? 1.0f : calibrated, buffer, depth);
    if (kernels_.pack) return prepare(index, buffer, scales.data<float>() + source);
    constexpr int64_t kAtOnce = 64;
    for (int64_t first = 0; scales.present() && first < blocks; first += kAtOnce) {
      const int64_t count = std::min(kAtOnce, blocks - first);
      float factors[kAtOnce];
      rows.decode[scale_type_of(scales.dtype)](
          element_at(scales.memory, scales.dtype, source * blocks + first), calibrated, factors, count);
      for (int64_t each = 0, start = first * block; each < count; ++each, start += block) {
        rows.scale_and_shift(buffer + start, factors[each], nullptr, std::min(block, depth - start));
      }
    }
    prepare(index, buffer);
  }

 private:
  void prepare(int64_t index, const float* values, const float* given_scale = nullptr) const {
    kernels_.prepare(values, given_scale, weights_.first, memory_ + index * row_bytes_);
  }

  const Weights& weights_;
  const ProductKernels& kernels_;
  int64_t row_bytes_;
  uint8_t* memory_;
};

}  // namespace moespec
