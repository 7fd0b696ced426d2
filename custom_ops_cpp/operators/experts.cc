// Experts and QuantizedExperts, which differ only in their weights.
#include "operators/experts.h"

#include "generated/signatures.h"

namespace moespec {
namespace {

template <class Call>
void run_layer(const Call& call, const FeedForward& layer, Context& context) {
  const Routing routing{call.sizes.k, call.ids.template data<int32_t>(), call.weights.template data<float>(),
                        call.attrs.expert_start, call.expert_map.template data<int32_t>()};
  run_feed_forward(layer, {call.sizes.T, call.x.dtype, call.x.memory}, routing, call.out.dtype,
                   call.out.memory, context);
}

}  // namespace

Nonlinearity nonlinearity_named(const std::string& name) {
  if (name == "silu") return Nonlinearity::kSilu;
  if (name == "gelu") return Nonlinearity::kGelu;
  if (name == "gelu_tanh") return Nonlinearity::kGeluTanh;
  return name == "relu" ? Nonlinearity::kRelu : Nonlinearity::kRelu2;
}

Gating gating_named(const std::string& name) {
  return name == "concat" ? Gating::kConcat : name == "interleaved" ? Gating::kInterleaved : Gating::kNone;
}

void compute(const Experts& call, Context& context) { run_layer(call, float_layer(call), context); }

void compute(const QuantizedExperts& call, Context& context) {
  run_layer(call, quantized_layer(call), context);
}

}  // namespace moespec
