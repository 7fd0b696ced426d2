// A copy of constant weights in the form that integer products read: microkernels/shared/integers/layout.h.
#pragma once

#include "core/context.h"
#include "operators/engine/weights.h"

namespace moespec {

// The same weights with their strips, if they have integer products and the context keeps a copy of them.
// Results have the same bits either way.
Weights packed_if_possible(const Weights& weights, Context& context);

}  // namespace moespec
