// From the attributes and inputs of a quantised operator to the engine's view of its weights:
// spec/quantization.md.
#pragma once

#include <string_view>

#include "operators/engine/weights.h"

namespace moespec {

struct Format {
  std::string_view weight_type;
  int64_t bits, block_size, block_rows, activation_bits;
  std::string_view activation_scheme;

  template <class Attrs>
  static Format of(const Attrs& attrs) {
    return {attrs.weight_type,      attrs.bits, attrs.block_size, attrs.block_rows, attrs.activation_bits,
            attrs.activation_scheme};
  }
};

// The last three may be absent.
struct StoredMatrices {
  const Tensor &codes, &scales, &zeros, &tensor_scales, &calibrated_scales;
};

Weights quantized_weights(const Format& format, const StoredMatrices& stored, Gating gating = Gating::kNone);

}  // namespace moespec
