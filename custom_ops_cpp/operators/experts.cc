// Experts and QuantizedExperts, which differ only in their weights.
#include <string>

#include "generated/signatures.h"
#include "operators/engine/feed_forward.h"
#include "operators/engine/formats.h"

namespace moespec {
namespace {

Nonlinearity nonlinearity_named(const std::string& name) {
  if (name == "silu") return Nonlinearity::kSilu;
  if (name == "gelu") return Nonlinearity::kGelu;
  if (name == "gelu_tanh") return Nonlinearity::kGeluTanh;
  return name == "relu" ? Nonlinearity::kRelu : Nonlinearity::kRelu2;
}

Gating gating_named(const std::string& name) {
  return name == "concat" ? Gating::kConcat : name == "interleaved" ? Gating::kInterleaved : Gating::kNone;
}

template <class Call>
void run_layer(const Call& call, const Weights& first, const Weights& second, Context& context) {
  const auto& attrs = call.attrs;
  const Activation activation{
      nonlinearity_named(attrs.activation), attrs.alpha,        attrs.up_offset, attrs.limit,
      attrs.limit_after_activation != 0,    attrs.gate_softcap, attrs.up_softcap};
  FeedForward layer{first.with_bias(call.b1), second.with_bias(call.b2), gating_named(attrs.gating),
                    activation, attrs.weight_on_input != 0};
  layer.gamma = call.gamma.template data<float>();
  layer.norm_epsilon = attrs.norm_epsilon;
  const Routing routing{call.sizes.k, call.ids.template data<int32_t>(), call.weights.template data<float>(),
                        attrs.expert_start, call.expert_map.template data<int32_t>()};
  run_feed_forward(layer, {call.sizes.T, call.x.dtype, call.x.memory}, routing, call.out.dtype,
                   call.out.memory, context);
}

}  // namespace

void compute(const Experts& call, Context& context) {
  run_layer(call, Weights::floats(call.w1, true), Weights::floats(call.w2, true), context);
}

void compute(const QuantizedExperts& call, Context& context) {
  const Format format = Format::of(call.attrs);
  run_layer(call,
            quantized_weights(format, {call.w1, call.s1, call.z1, call.t1, call.a1},
                              gating_named(call.attrs.gating)),
            quantized_weights(format, {call.w2, call.s2, call.z2, call.t2, call.a2}), context);
}

}  // namespace moespec
