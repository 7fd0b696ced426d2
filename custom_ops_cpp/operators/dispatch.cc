#include <algorithm>
#include <cstring>
#include <numeric>

#include "generated/signatures.h"
#include "operators/row_runs.h"

namespace moespec {

void compute(const Dispatch& call, Context& context) {
  const int64_t k = call.sizes.k, slots = call.sizes.T * k, experts = call.attrs.num_experts;
  const int32_t* ids = call.ids.data<int32_t>();
  int32_t* index = call.index.data<int32_t>();
  int64_t* counts = call.counts.data<int64_t>();

  // A counting sort, which is stable.
  std::fill_n(counts, experts, 0);
  for (int64_t slot = 0; slot < slots; ++slot) {
    if (ids[slot] >= 0) ++counts[ids[slot]];
  }
  int64_t* next_row = context.scratch<int64_t>(experts);
  std::exclusive_scan(counts, counts + experts, next_row, int64_t{0});
  for (int64_t slot = 0; slot < slots; ++slot) {
    index[slot] = ids[slot] < 0 ? -1 : static_cast<int32_t>(next_row[ids[slot]]++);
  }
  if (slots == 0) return;

  // Token by token, so that x is read from memory once.
  const int64_t row_bytes = call.sizes.H * static_cast<int64_t>(size_of(call.x.dtype));
  char* rows = call.rows.data<char>();
  for_each_row(context, call.sizes.T, k * row_bytes, [&](int64_t token, int) {
    for (int64_t slot = token * k; slot < (token + 1) * k; ++slot) {
      if (index[slot] < 0) continue;
      std::memcpy(rows + index[slot] * row_bytes, call.x.data<char>() + token * row_bytes, row_bytes);
    }
  });

  // The other rows are unspecified, but must not show what the memory held before.
  const int64_t used = next_row[experts - 1];
  for_each_row(context, slots - used, row_bytes,
               [&](int64_t row, int) { std::memset(rows + (used + row) * row_bytes, 0, row_bytes); });
}

}  // namespace moespec
