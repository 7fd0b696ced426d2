#pragma once

#include <algorithm>
#include <cstdint>

#include "core/context.h"

namespace moespec {

// Runs `body(row, worker)` for each row, in runs that are long enough to be worth another thread. `row_cost`
// is about the bytes that one row moves.
template <class Body>
void for_each_row(Context& context, int64_t rows, int64_t row_cost, const Body& body) {
  constexpr int64_t kRunCost = 128 * 1024;
  const int64_t run = std::max<int64_t>(1, kRunCost / std::max<int64_t>(1, row_cost));
  context.parallel_for((rows + run - 1) / run, [&](int64_t task, int worker) {
    for (int64_t row = task * run, end = std::min(rows, row + run); row < end; ++row) body(row, worker);
  });
}

}  // namespace moespec
