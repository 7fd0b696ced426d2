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
        ranks_by_logit_(call.attrs.bias_on_logits || (!call.bias.present() && !sums_top_two_)),
        // The denominator cancels in the normalisation, unless an epsilon stands beside it.
        needs_denominator_(is_softmax_ && (!call.attrs.normalize || call.attrs.epsilon > 0)),
        bias_is_finite_(std::all_of(call.bias.data<float>(),
                                    call.bias.data<float>() + (call.bias.present() ? experts_ : 0),
                                    [](float value) { return std::isfinite(value); })),
        score_(is_softmax_                     ? kernels_.routing.exponentials
               : call.attrs.score == "sigmoid" ? kernels_.routing.sigmoids
                                               : kernels_.routing.softplus_roots),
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
    const DType dtype = call_.logits.dtype;
    float peaks[kBatch];
    double totals[kBatch];
    for (int64_t row = 0; row < tokens; ++row) {
      float* logits = space.logits[row];
      widen_row(dtype, element_at(call_.logits.memory, dtype, (first + row) * experts_), logits, experts_);
      peaks[row] = kernels_.routing.largest(logits, experts_);
      // Scores rise with logits, so often only the chosen experts need theirs.
      totals[row] =
          needs_denominator_ || !ranks_by_logit_ ? score_all(logits, peaks[row], space.scores[row]) : 1;
    }

    int32_t* ids = call_.ids.data<int32_t>() + first * k_;
    if (call_.given_ids.present()) {
      std::copy_n(call_.given_ids.data<int32_t>() + first * k_, tokens * k_, ids);
    } else {
      const Keys keys = selection_scores(tokens, totals, space);
      if (call_.attrs.top_groups < call_.attrs.num_groups) strike_out_groups(keys, tokens, space);
      select(keys, tokens, experts_, k_, ids, space);
    }

    float* weights = call_.weights.data<float>() + first * k_;
    for (int64_t row = 0; row < tokens; ++row) {
      const float shift = is_softmax_ ? peaks[row] : 0.0f;
      for (int64_t slot = row * k_; slot < (row + 1) * k_; ++slot)
        weights[slot] = ids[slot] < 0 ? -kInfinity : space.logits[row][ids[slot]] - shift;
    }
    score_(weights, weights, tokens * k_);
    for (int64_t row = 0; row < tokens; ++row, weights += k_) {
      const double divisor =
          call_.attrs.normalize ? sum(weights, k_) + call_.attrs.epsilon * totals[row] : totals[row];
      const bool is_specified = bias_is_finite_ && std::isfinite(peaks[row]);
      const double factor = !is_specified ? std::nan("") : divisor > 0 ? call_.attrs.scale / divisor : 0;
      for (int64_t slot = 0; slot < k_; ++slot) weights[slot] = static_cast<float>(weights[slot] * factor);
    }
  }

 private:
  int64_t workers(const Context& context) const {
    return std::min<int64_t>(context.thread_count(), (call_.sizes.T + batch_ - 1) / batch_);
  }

  static double sum(const float* row, int64_t count) {
    return sum_of(row, count, [](double value) { return value; });
  }

  // Writes a row's scores, and returns the denominator that they still lack.
  double score_all(const float* logits, float peak, float* scores) const {
    if (!is_softmax_) {
      score_(logits, scores, experts_);
      return 1;
    }
    for (int64_t expert = 0; expert < experts_; ++expert) scores[expert] = logits[expert] - peak;
    score_(scores, scores, experts_);
    return sum(scores, experts_);
  }

  // What the experts are ranked by.
  Keys selection_scores(int64_t tokens, const double* totals, const Workspace& space) const {
    if (ranks_by_logit_ && !call_.bias.present()) return space.logits;
    for (int64_t row = 0; row < tokens; ++row) {
      if (ranks_by_logit_) std::copy_n(space.logits[row], experts_, space.scores[row]);
      const float factor = ranks_by_logit_ ? 1.0f : static_cast<float>(1 / totals[row]);
      kernels_.rows.scale_and_shift(space.scores[row], factor, call_.bias.data<float>(), experts_);
    }
    return space.scores;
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
  const bool is_softmax_, sums_top_two_, ranks_by_logit_, needs_denominator_, bias_is_finite_;
  void (*const score_)(const float* from, float* to, int64_t count);
  const int64_t batch_, stride_;
  float* const floats_;
  int32_t* const orders_;
};

}  // namespace

void compute(const TopKRouter& call, Context& context) {
  constexpr int64_t kCostOfAnExpert = 16;
  if (call.sizes.T == 0) return;
  const Router router(call, context);
  const int64_t tokens = call.sizes.T, batch = router.batch();
  for_each_row(context, (tokens + batch - 1) / batch, batch * call.sizes.E * kCostOfAnExpert,
               [&](int64_t index, int worker) {
                 router.route(index * batch, std::min(batch, tokens - index * batch), worker);
               });
}

}  // namespace moespec
