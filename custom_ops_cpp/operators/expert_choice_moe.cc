#include <algorithm>
#include <cmath>

#include "generated/signatures.h"
#include "operators/engine/feed_forward.h"
#include "operators/engine/rows.h"
#include "operators/engine/schedule.h"

namespace moespec {
namespace {

// A row with any value that is not finite becomes NaN.
void softmax(float* row, int64_t count) {
  if (!std::all_of(row, row + count, [](float logit) { return std::isfinite(logit); }))
    return std::fill(row, row + count, std::nanf(""));
  const float peak = *std::max_element(row, row + count);
  double sum = 0;
  for (int64_t e = 0; e < count; ++e) sum += row[e] = std::exp(row[e] - peak);
  for (int64_t e = 0; e < count; ++e) row[e] = static_cast<float>(row[e] / sum);
}

struct Candidate {
  float probability;  // Never NaN, which has no place in an order.
  int32_t token;

  bool operator<(const Candidate& other) const {
    return probability != other.probability ? probability > other.probability : token < other.token;
  }
};

// Gives every token one slot an expert, which holds the expert's id if it picked the token and -1 if not.
Routing pick_tokens(const ExpertChoiceMoE& call, Context& context) {
  const int64_t length = call.sizes.S, experts = call.sizes.E, tokens = call.sizes.B * length;
  float* probabilities = context.scratch<float>(tokens, experts);
  int32_t* ids = context.scratch<int32_t>(tokens, experts);
  for_row_ranges(tokens, experts, context, [&](int64_t first, int64_t end, int) {
    const void* logits = element_at(call.gate.memory, call.gate.dtype, first * experts);
    widen_row(call.gate.dtype, logits, probabilities + first * experts, (end - first) * experts);
    for (int64_t token = first; token < end; ++token) softmax(probabilities + token * experts, experts);
    std::fill(ids + first * experts, ids + end * experts, -1);
  });

  Candidate* all_candidates = context.scratch<Candidate>(context.thread_count(), length);
  for_row_ranges(call.sizes.B * experts, length, context, [&](int64_t first, int64_t end, int worker) {
    Candidate* candidates = all_candidates + worker * length;
    for (int64_t index = first; index < end; ++index) {
      const int64_t expert = index % experts, start = index / experts * length * experts + expert;
      for (int32_t token = 0; token < length; ++token) {
        const float probability = probabilities[start + token * experts];
        candidates[token] = {std::isnan(probability) ? -1.0f : probability, token};
        // Such a token takes no other's place. It goes to the expert all the same, so that its result is NaN.
        if (std::isnan(probability)) ids[start + token * experts] = static_cast<int32_t>(expert);
      }
      std::nth_element(candidates, candidates + call.sizes.C, candidates + length);
      for (int64_t pick = 0; pick < call.sizes.C; ++pick) {
        ids[start + candidates[pick].token * experts] = static_cast<int32_t>(expert);
      }
    }
  });
  return {experts, ids, probabilities};
}

}  // namespace

void compute(const ExpertChoiceMoE& call, Context& context) {
  const int64_t tokens = call.sizes.B * call.sizes.S;
  if (tokens == 0) return;
  const Nonlinearity function = call.attrs.act_type == "gelu" ? Nonlinearity::kGelu : Nonlinearity::kRelu;
  FeedForward layer{Weights::floats(call.bmm0, false).with_bias(call.bias0),
                    Weights::floats(call.bmm1, false).with_bias(call.bias1),
                    Gating::kNone,
                    {function, 1.0f, 0.0f, 0.0f, false}};
  layer.residual = true;
  run_feed_forward(layer, {tokens, call.x.dtype, call.x.memory}, pick_tokens(call, context), call.out.dtype,
                   call.out.memory, context);
}

}  // namespace moespec
