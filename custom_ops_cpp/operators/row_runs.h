#pragma once

#include <algorithm>
#include <cstdint>

#include "core/context.h"
#include "operators/engine/schedule.h"

namespace moespec {

// Runs `body(row, worker)` for each row, on as many threads as the work is worth. `row_bytes` is about what
// one row moves.
template <class Body>
void for_each_row(Context& context, int64_t rows, int64_t row_bytes, const Body& body) {
  constexpr int64_t kBytesAsSlowAsAnElement = 8;
  const int64_t length = std::max<int64_t>(1, row_bytes / kBytesAsSlowAsAnElement);
  for_row_ranges(rows, length, context, [&](int64_t first, int64_t end, int worker) {
    for (int64_t row = first; row < end; ++row) body(row, worker);
  });
}

}  // namespace moespec
