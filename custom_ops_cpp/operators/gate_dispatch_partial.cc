#include <algorithm>
#include <cstring>

#include "generated/signatures.h"
#include "operators/row_runs.h"

namespace moespec {
namespace {

constexpr size_t kYOutput = 0;
constexpr size_t kReverseIndexOutput = 3;

// The entries of one local expert, in the order (slot, token).
struct Queue {
  int64_t first_kept;
  int64_t end_kept;
  int64_t seen;
  int64_t next_row;
};

// Fills in the two counting outputs and the queues, and returns the number of rows.
int64_t plan_queues(const GateDispatchPartial& call, Queue* queues) {
  const auto& attrs = call.attrs;
  const int32_t* ids = call.expert_id.data<int32_t>();
  int64_t* histogram = call.expert_offset.data<int64_t>();
  int64_t* local_counts = call.expert_nums_local.data<int64_t>();
  std::fill_n(histogram, attrs.num_experts, 0);
  std::fill_n(local_counts, attrs.num_experts, 0);
  for (int64_t entry = 0; entry < call.sizes.T * attrs.k; ++entry) {
    if (ids[entry] >= 0) ++histogram[ids[entry]];
  }
  int64_t rows = 0;
  for (int64_t expert = attrs.expert_start_index; expert < attrs.expert_end_index; ++expert) {
    const int64_t length = histogram[expert], kept = std::min(length, attrs.capacity);
    const int64_t first = attrs.reverse_token_drop ? length - kept : 0;
    *queues++ = {first, first + kept, 0, rows};
    local_counts[expert] = attrs.use_pad ? length : kept;
    rows += attrs.use_pad ? attrs.capacity : kept;
  }
  return rows;
}

}  // namespace

void compute(const GateDispatchPartial& call, Context& context) {
  const int64_t tokens = call.sizes.T, k = call.attrs.k, first_expert = call.attrs.expert_start_index;
  const int32_t* ids = call.expert_id.data<int32_t>();
  Queue* queues = context.scratch<Queue>(call.sizes.L);
  const int64_t rows = plan_queues(call, queues);

  // Without padding, the number of rows was not known until now.
  const bool padded = call.attrs.use_pad;
  char* y =
      (padded ? call.y : context.allocate_output(kYOutput, call.x.dtype, {rows, call.sizes.H})).data<char>();
  int32_t* token_of_row =
      (padded ? call.scatter_index_rev : context.allocate_output(kReverseIndexOutput, DType::kInt32, {rows}))
          .data<int32_t>();

  // Who survives is decided slot by slot...
  bool* is_kept = context.scratch<bool>(tokens, k);
  for (int64_t slot = 0; slot < k; ++slot) {
    for (int64_t entry = slot; entry < tokens * k; entry += k) {
      const int64_t local = ids[entry] - first_expert;
      is_kept[entry] = 0 <= local && local < call.sizes.L;
      if (!is_kept[entry]) continue;
      const int64_t position = queues[local].seen++;
      is_kept[entry] = queues[local].first_kept <= position && position < queues[local].end_kept;
    }
  }

  // ...but the survivors are laid out token by token.
  int32_t* row_of_entry = call.scatter_index.data<int32_t>();
  std::fill_n(token_of_row, rows, static_cast<int32_t>(tokens));
  for (int64_t token = 0; token < tokens; ++token) {
    for (int64_t slot = 0; slot < k; ++slot) {
      const int64_t entry = token * k + slot;
      const int64_t row = is_kept[entry] ? queues[ids[entry] - first_expert].next_row++ : 0;
      row_of_entry[slot * tokens + token] = static_cast<int32_t>(row);
      call.combine_weights_out.data<float>()[entry] =
          is_kept[entry] ? call.combine_weights.data<float>()[entry] : 0;
      if (is_kept[entry]) token_of_row[row] = static_cast<int32_t>(token);
    }
  }

  const int64_t row_bytes = call.sizes.H * static_cast<int64_t>(size_of(call.x.dtype));
  for_each_row(context, rows, row_bytes, [&](int64_t row, int) {
    if (token_of_row[row] == tokens) {
      std::memset(y + row * row_bytes, 0, row_bytes);
    } else {
      std::memcpy(y + row * row_bytes, call.x.data<char>() + token_of_row[row] * row_bytes, row_bytes);
    }
  });
}

}  // namespace moespec
