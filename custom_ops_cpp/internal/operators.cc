#include "internal/operators.h"

#include "internal/attention.h"
#include "internal/recurrence.h"

namespace moespec {

const std::vector<InternalOperator>& internal_operators() {
  // Sessions point into it, so it is never destroyed.
  static const auto& table = *new std::vector<InternalOperator>{
      {"CachedAttention",
       10,
       {"num_heads", "scale", "window", "ring", "interleaved"},
       {{0, 2}, {3, 4}, {4, 4}},
       cached_attention},
      {"GatedRecurrence", 6, {}, {{2, 3}, {3, 4}}, gated_recurrence},
      {"SelectiveScan", 6, {}, {{3, 4}, {0, 3}}, selective_scan},
  };
  return table;
}

}  // namespace moespec
