// The layer that a call of Experts, QuantizedExperts or ExpertParallelExperts describes. Their attributes and
// inputs have the same names.
#pragma once

#include <string>

#include "operators/engine/feed_forward.h"
#include "operators/engine/formats.h"

namespace moespec {

Nonlinearity nonlinearity_named(const std::string& name);
Gating gating_named(const std::string& name);

template <class Call>
FeedForward layer_with(const Call& call, const Weights& first, const Weights& second) {
  const auto& attrs = call.attrs;
  const Activation activation{
      nonlinearity_named(attrs.activation), attrs.alpha,        attrs.up_offset, attrs.limit,
      attrs.limit_after_activation != 0,    attrs.gate_softcap, attrs.up_softcap};
  FeedForward layer{first.with_bias(call.b1), second.with_bias(call.b2), gating_named(attrs.gating),
                    activation, attrs.weight_on_input != 0};
  layer.gamma = call.gamma.template data<float>();
  layer.norm_epsilon = attrs.norm_epsilon;
  return layer;
}

template <class Call>
FeedForward float_layer(const Call& call) {
  return layer_with(call, Weights::floats(call.w1, true), Weights::floats(call.w2, true));
}

template <class Call>
FeedForward quantized_layer(const Call& call) {
  const Format format = Format::of(call.attrs);
  return layer_with(call,
                    quantized_weights(format, {call.w1, call.s1, call.z1, call.t1, call.a1},
                                      gating_named(call.attrs.gating)),
                    quantized_weights(format, {call.w2, call.s2, call.z2, call.t2, call.a2}));
}

}  // namespace moespec
