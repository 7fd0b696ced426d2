// Tokens are routed a batch at a time, because the selection runs across tokens.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "generated/signatures.h"
#include "operators/engine/rows.h"
#include "operators/row_runs.h"

namespace moespec {
namespace {

constexpr int64_t kBatch = kSelectionPadding;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Rows of keys, padded for the selection.
struct Keys {
  float* values;
  int64_t stride;

  float* operator[](int64_t row) const { return values + row * stride; }
};

// One worker's memory.
struct Workspace {
  Keys logits, scores, groups;
  int32_t* order;  // [kBatch, top_groups], and then room for E
};

// Whether the selection's own kernel serves. It works on a whole batch, whatever the number of tokens.
bool selects_in_batches(int64_t experts, int64_t k) { return k <= kMostSelected && experts <= 4096; }

class Router {
 public:
  Router(const TopKRouter& call, Context& context)
      : call_(call),
        kernels_(microkernels()),
        experts_(call.sizes.E),
        k_(call.attrs.k),
        is_softmax_(call.attrs.score == "softmax"),
        sums_top_two_(call.attrs.group_score == "top2_sum"),
        ranks_by_logit_(!call.bias.present() && !sums_top_two_),
        batch_(selects_in_batches(experts_, k_) ? kBatch : 1),
        stride_((experts_ + kSelectionPadding - 1) / kSelectionPadding * kSelectionPadding),
        floats_(context.scratch<float>(workers(context), 3, batch_, stride_)),
        orders_(context.scratch<int32_t>(workers(context), batch_ + 1, stride_)) {}

  int64_t batch() const { return batch_; }

  void route(int64_t first, int64_t tokens, int worker) const {
    float* floats = floats_ + worker * 3 * batch_ * stride_;
    const Workspace space{{floats, stride_},
                          {floats + batch_ * stride_, stride_},
                          {floats + 2 * batch_ * stride_, stride_},
                          orders_ + worker * (batch_ + 1) * stride_};
    // Scores rise with logits, so without a bias only the chosen experts need theirs.
    const bool needs_all_scores = !ranks_by_logit_ || (is_softmax_ && !call_.attrs.normalize);
    const DType dtype = call_.logits.dtype;
    float peaks[kBatch] = {};
    double totals[kBatch];
    for (int64_t row = 0; row < tokens; ++row) {
      widen_row(dtype, element_at(call_.logits.memory, dtype, (first + row) * experts_), space.logits[row],
                experts_);
      totals[row] = 1;
      if (needs_all_scores) score_all(space.logits[row], space.scores[row], peaks[row], totals[row]);
    }
    const Keys keys = ranks_by_logit_ ? space.logits : space.scores;
    if (call_.attrs.top_groups < call_.attrs.num_groups) strike_out_groups(keys, tokens, space);

    int32_t* ids = call_.ids.data<int32_t>() + first * k_;
    float* weights = call_.weights.data<float>() + first * k_;
    select(keys, tokens, experts_, k_, ids, space);
    for (int64_t row = 0; row < tokens; ++row) {
      const float* logits = space.logits[row];
      if (is_softmax_ && !needs_all_scores) peaks[row] = logits[ids[row * k_]];
      for (int64_t slot = row * k_; slot < (row + 1) * k_; ++slot)
        weights[slot] = logits[ids[slot]] - peaks[row];
    }
    (is_softmax_ ? kernels_.routing.exponentials : kernels_.routing.sigmoids)(weights, weights, tokens * k_);
    for (int64_t row = 0; row < tokens; ++row, weights += k_) {
      const double divisor = call_.attrs.normalize ? sum(weights, k_) : totals[row];
      const double factor = divisor > 0 ? call_.attrs.scale / divisor : 0;
      for (int64_t slot = 0; slot < k_; ++slot) weights[slot] = static_cast<float>(weights[slot] * factor);
    }
  }

 private:
  int64_t workers(const Context& context) const {
    return std::min<int64_t>(context.thread_count(), (call_.sizes.T + batch_ - 1) / batch_);
  }

  // Folds a row in several chains, which do not wait for each other.
  template <class T, class Fold>
  static T fold_row(const float* row, int64_t count, T start, const Fold& fold) {
    constexpr int64_t kChains = 8;
    T chains[kChains] = {start, start, start, start, start, start, start, start};
    int64_t index = 0;
    for (; index + kChains <= count; index += kChains) {
      for (int64_t chain = 0; chain < kChains; ++chain)
        chains[chain] = fold(chains[chain], T{row[index + chain]});
    }
    for (; index < count; ++index) start = fold(start, T{row[index]});
    return std::accumulate(chains, chains + kChains, start, fold);
  }

  static double sum(const float* row, int64_t count) {
    return fold_row(row, count, 0.0, [](double a, double b) { return a + b; });
  }

  // Writes the selection scores. A softmax also gives its largest logit and its denominator.
  void score_all(const float* logits, float* scores, float& peak, double& total) const {
    if (is_softmax_) {
      const float largest =
          fold_row(logits, experts_, -kInfinity, [](float a, float b) { return a > b ? a : b; });
      for (int64_t expert = 0; expert < experts_; ++expert) scores[expert] = logits[expert] - largest;
      kernels_.routing.exponentials(scores, scores, experts_);
      peak = largest;
      total = sum(scores, experts_);
    } else {
      kernels_.routing.sigmoids(logits, scores, experts_);
    }
    if (ranks_by_logit_) return;
    kernels_.rows.scale_and_shift(scores, static_cast<float>(1 / total), call_.bias.data<float>(), experts_);
  }

  // Gives the experts of the groups that are not chosen NaN, which ranks last.
  void strike_out_groups(Keys keys, int64_t tokens, const Workspace& space) const {
    const int64_t groups = call_.attrs.num_groups, kept = call_.attrs.top_groups, width = experts_ / groups;
    for (int64_t row = 0; row < tokens; ++row) {
      for (int64_t group = 0; group < groups; ++group) {
        float first = -kInfinity, second = -kInfinity;
        for (const float* key = keys[row] + group * width; key < keys[row] + (group + 1) * width; ++key) {
          second = std::max(second, std::min(first, *key));
          first = std::max(first, *key);
        }
        space.groups[row][group] = sums_top_two_ ? first + second : first;
      }
    }
    select(space.groups, tokens, groups, kept, space.order, space);
    for (int64_t row = 0; row < tokens; ++row) {
      float* is_kept = space.groups[row];
      std::fill_n(is_kept, groups, 0.0f);
      for (int64_t place = 0; place < kept; ++place) is_kept[space.order[row * kept + place]] = 1;
      for (int64_t group = 0; group < groups; ++group) {
        if (is_kept[group] == 0) std::fill_n(keys[row] + group * width, width, std::nanf(""));
      }
    }
  }

  // As RoutingKernels::select, for any k.
  void select(Keys keys, int64_t tokens, int64_t count, int64_t k, int32_t* chosen,
              const Workspace& space) const {
    if (batch_ == kBatch && k <= kMostSelected) {
      // Rows past the last token are ranked too, and not written.
      std::fill(keys[tokens], keys[kBatch], 0.0f);
      return kernels_.routing.select(keys.values, keys.stride, tokens, count, k, chosen);
    }
    int32_t* order = space.order + batch_ * stride_;
    for (int64_t row = 0; row < tokens; ++row) {
      const float* values = keys[row];
      std::iota(order, order + count, 0);
      std::partial_sort(order, order + k, order + count, [&](int32_t a, int32_t b) {
        if (values[a] > values[b]) return true;
        if (values[a] < values[b]) return false;
        return std::isnan(values[a]) == std::isnan(values[b]) ? a < b : std::isnan(values[b]);
      });
      std::copy_n(order, k, chosen + row * k);
    }
  }

  const TopKRouter& call_;
  const Microkernels& kernels_;
  const int64_t experts_, k_;
  const bool is_softmax_, sums_top_two_, ranks_by_logit_;
  const int64_t batch_, stride_;
  float* const floats_;
  int32_t* const orders_;
};

}  // namespace

void compute(const TopKRouter& call, Context& context) {
  constexpr int64_t kCostOfAnExpert = 16;
  if (call.given_ids.present() || call.attrs.score == "sqrt_softplus" || call.attrs.bias_on_logits ||
      call.attrs.epsilon > 0)
    fail("the routers of opset 2 have no kernel yet");
  if (call.sizes.T == 0) return;
  const Router router(call, context);
  const int64_t tokens = call.sizes.T, batch = router.batch();
  for_each_row(context, (tokens + batch - 1) / batch, batch * call.sizes.E * kCostOfAnExpert,
               [&](int64_t index, int worker) {
                 router.route(index * batch, std::min(batch, tokens - index * batch), worker);
               });
}

}  // namespace moespec
