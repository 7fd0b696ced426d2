#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>

#include "generated/signatures.h"
#include "operators/engine/rows.h"
#include "operators/row_runs.h"

namespace moespec {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// A key and an index in one integer. Larger is better: the higher key, then the lower index. NaN ranks last.
using Candidate = uint64_t;

Candidate candidate(float key, int64_t index) {
  const uint32_t bits = bit_cast<uint32_t>(key + 0.0f);  // -0 ties with 0.
  const uint32_t ordered = (bits ^ (-(bits >> 31) | 0x80000000u)) & -uint32_t{!std::isnan(key)};
  return uint64_t{ordered} << 32 | ~static_cast<uint32_t>(index);
}

int32_t index_of(Candidate chosen) { return static_cast<int32_t>(~static_cast<uint32_t>(chosen)); }

// Moves the best `k` to the front, best first.
void select_best(Candidate* candidates, int64_t count, int64_t k) {
  constexpr int64_t kFew = 16;
  if (k > kFew) return std::partial_sort(candidates, candidates + k, candidates + count, std::greater<>());
  // Branches on random scores are what a sort costs here, and this has none. Each of k lanes has a best, so
  // the least of those is a floor under the k-th; the few that reach it are then ranked by counting.
  Candidate best[kFew + 1] = {};
  for (int64_t start = 0; start + k <= count; start += k) {
    for (int64_t lane = 0; lane < k; ++lane) best[lane] = std::max(best[lane], candidates[start + lane]);
  }
  const Candidate floor = *std::min_element(best, best + k);
  int64_t kept = 0;
  for (int64_t index = 0; index < count; ++index) {
    const Candidate each = candidates[index];
    candidates[kept] = each;
    kept += each >= floor;
  }
  if (kept > 4 * kFew)
    return std::partial_sort(candidates, candidates + k, candidates + kept, std::greater<>());
  for (int64_t index = 0; index < kept; ++index) {
    int64_t place = 0;
    for (int64_t other = 0; other < kept; ++other) place += candidates[other] > candidates[index];
    best[std::min(place, k)] = candidates[index];
  }
  std::copy(best, best + k, candidates);
}

class Router {
 public:
  Router(const TopKRouter& call, Context& context)
      : call_(call),
        experts_(call.sizes.E),
        is_softmax_(call.attrs.score == "softmax"),
        sums_top_two_(call.attrs.group_score == "top2_sum"),
        ranks_by_logit_(!call.bias.present() && !sums_top_two_),
        // Whole cache lines apart, so that workers do not contend.
        stride_((experts_ + 15) / 16 * 16),
        floats_(context.scratch<float>(context.thread_count(), 2, stride_)),
        candidates_(context.scratch<Candidate>(context.thread_count(), 2, stride_)) {}

  void route(int64_t token, int worker) const {
    float* logits = floats_ + worker * 2 * stride_;
    float* selection = logits + stride_;
    Candidate* candidates = candidates_ + worker * 2 * stride_;
    const DType dtype = call_.logits.dtype;
    widen_row(dtype, element_at(call_.logits.memory, dtype, token * experts_), logits, experts_);

    // Scores rise with logits, so without a bias only the chosen experts need theirs.
    const float peak = is_softmax_ ? largest(logits) : 0.0f;
    const auto raw_score = [&](int64_t expert) {
      return is_softmax_ ? std::exp(logits[expert] - peak) : sigmoid(logits[expert]);
    };
    double total = 1;
    if (!ranks_by_logit_ || (is_softmax_ && !call_.attrs.normalize)) {
      double sum = 0;
      for (int64_t expert = 0; expert < experts_; ++expert) selection[expert] = raw_score(expert);
      for (int64_t expert = 0; expert < experts_; ++expert) sum += selection[expert];
      if (is_softmax_) total = sum;
    }
    if (!ranks_by_logit_) add_bias(selection, static_cast<float>(1 / total));

    const int64_t k = call_.attrs.k;
    select_best(candidates, list_candidates(ranks_by_logit_ ? logits : selection, candidates), k);

    int32_t* ids = call_.ids.data<int32_t>() + token * k;
    float* weights = call_.weights.data<float>() + token * k;
    double chosen = 0;
    for (int64_t slot = 0; slot < k; ++slot) {
      ids[slot] = index_of(candidates[slot]);
      chosen += weights[slot] = raw_score(ids[slot]);
    }
    const double divisor = call_.attrs.normalize ? chosen : total;
    const double factor = divisor > 0 ? call_.attrs.scale / divisor : 0;
    for (int64_t slot = 0; slot < k; ++slot) weights[slot] = static_cast<float>(weights[slot] * factor);
  }

 private:
  static float sigmoid(float logit) { return 1.0f / (1.0f + std::exp(-logit)); }

  float largest(const float* logits) const {
    float peak = -kInfinity;
    for (int64_t expert = 0; expert < experts_; ++expert) peak = std::max(peak, logits[expert]);
    return peak;
  }

  void add_bias(float* scores, float scale) const {
    microkernels().rows.scale_and_shift(scores, scale, call_.bias.data<float>(), experts_);
  }

  // Writes the experts that may be chosen, and returns their number.
  int64_t list_candidates(const float* keys, Candidate* candidates) const {
    const int64_t group_count = call_.attrs.num_groups, kept_groups = call_.attrs.top_groups;
    if (kept_groups == group_count) {
      for (int64_t expert = 0; expert < experts_; ++expert)
        candidates[expert] = candidate(keys[expert], expert);
      return experts_;
    }
    const int64_t width = experts_ / group_count;
    Candidate* groups = candidates + stride_;
    for (int64_t group = 0; group < group_count; ++group) {
      float first = -kInfinity, second = -kInfinity;
      for (const float* key = keys + group * width; key < keys + (group + 1) * width; ++key) {
        second = std::max(second, std::min(first, *key));
        first = std::max(first, *key);
      }
      groups[group] = candidate(sums_top_two_ ? first + second : first, group);
    }
    select_best(groups, group_count, kept_groups);
    int64_t count = 0;
    for (int64_t place = 0; place < kept_groups; ++place) {
      const int64_t start = index_of(groups[place]) * width;
      for (int64_t expert = start; expert < start + width; ++expert) {
        candidates[count++] = candidate(keys[expert], expert);
      }
    }
    return count;
  }

  const TopKRouter& call_;
  int64_t experts_;
  bool is_softmax_;
  bool sums_top_two_;
  bool ranks_by_logit_;
  int64_t stride_;
  float* floats_;
  Candidate* candidates_;
};

}  // namespace

void compute(const TopKRouter& call, Context& context) {
  constexpr int64_t kCostOfAnExpert = 64;
  const Router router(call, context);
  for_each_row(context, call.sizes.T, call.sizes.E * kCostOfAnExpert,
               [&](int64_t token, int worker) { router.route(token, worker); });
}

}  // namespace moespec
