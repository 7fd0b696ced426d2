// Recurrent layers. Every tensor is float32, and the outputs are shaped like value and state.
//
// GatedRecurrence is com.microsoft.LinearAttention with a scale of 1, for gated delta rules and Mamba 2:
//   query, key   [batch, new, groups * K], where the groups divide the heads
//   value        [batch, new, heads * V]
//   state        [batch, heads, K, V]
//   log_decay    [batch, new, heads] or [batch, new, heads * K]
//   beta         [batch, new, heads], for the delta rule only
//
// SelectiveScan is the Scan that an export has for Mamba 1, whose decay is exp(rates * step):
//   state        [batch, K, V]
//   query, key   [batch, new, 1, K] and [batch, new, K, 1]
//   value, step  [batch, new, 1, V]
//   rates        [K, V]
#pragma once

#include "internal/operators.h"

namespace moespec {

void gated_recurrence(const InternalCall& call, Context& context);
void selective_scan(const InternalCall& call, Context& context);

}  // namespace moespec
