// The routed two-layer network behind every operator that runs whole experts.
#pragma once

#include <cstdint>

#include "core/context.h"
#include "operators/engine/weights.h"

namespace moespec {

struct FeedForward {
  Weights first;
  Weights second;
  Gating gating;
  Activation activation;
  bool weight_on_input = false;
  bool residual = false;         // Adds x to the result.
  const float* gamma = nullptr;  // [experts, H]: the gain of an RMS norm after each expert, if there is one.
  float norm_epsilon = 0.0f;
};

struct Tokens {
  int64_t count;
  DType dtype;                    // A float type, or int8 with `scales`.
  const void* values;             // [count, H]
  const float* scales = nullptr;  // [count]
};

struct Routing {
  int64_t slots;                 // k
  const int32_t* ids;            // [count, k]. An id that is not a local expert's adds nothing.
  const float* weights;          // [count, k], or null for ones.
  int64_t first_expert = 0;      // The id of local expert 0. Not negative.
  const int32_t* map = nullptr;  // If given, each id's local expert or -1, and it covers every id.
};

// Writes `out` [count, H], of any float type. A token's terms are summed in the order of their experts, so
// the result does not depend on the threads.
void run_feed_forward(const FeedForward& layer, const Tokens& tokens, const Routing& routing, DType out_type,
                      void* out, Context& context);

// DispatchFFNCombine's experts. Give them tokens from quantize_row.
inline FeedForward int8_swiglu(const Tensor& weight1, const Tensor& scale1, const Tensor& weight2,
                               const Tensor& scale2, bool transposed, float limit) {
  return {Weights::int8(weight1, scale1, transposed),
          Weights::int8(weight2, scale2, transposed),
          Gating::kConcat,
          {Nonlinearity::kSilu, 1.0f, 0.0f, limit, false}};
}

}  // namespace moespec
