#include <algorithm>
#include <cstring>
#include <vector>

#include "collectives/group.h"
#include "generated/signatures.h"
#include "operators/engine/grouped_matmul.h"
#include "operators/engine/rows.h"
#include "operators/grid_layout.h"
#include "operators/row_runs.h"

namespace moespec {
namespace {

using Call = BatchMatMulReduceScatterAlltoAll;
using Element = uint16_t;  // float16 or bfloat16.

// This rank's partial product, cut into pieces in the order of the ranks that will sum them.
const Element* partial_product(const Call& call, const GridLayout& grid, Context& context) {
  const DType dtype = call.x.dtype;
  const std::vector<int64_t> counts(call.sizes.L, call.sizes.R);
  Element* whole = context.scratch<Element>(grid.pieces(), grid.shard_width);
  grouped_matmul(Weights::floats(call.weight, call.attrs.transpose_weight), counts.data(),
                 {dtype, call.x.memory}, dtype, whole, context);

  Element* pieces = context.scratch<Element>(grid.pieces(), grid.shard_width);
  const int64_t piece_bytes = grid.shard_width * int64_t{sizeof(Element)};
  for_each_row(context, grid.pieces(), piece_bytes, [&](int64_t piece, int) {
    std::memcpy(pieces + piece * grid.shard_width, whole + grid.offset_of(piece), piece_bytes);
  });
  return pieces;
}

// The sum is taken here rather than by the communication library: in float32, in the order of the ranks, with
// the bias, and rounded once.
const Element* sum_partials(const Call& call, const GridLayout& grid, const Element* partials,
                            Context& context) {
  const DType dtype = call.x.dtype;
  const int64_t width = grid.shard_width, stride = (width + 15) / 16 * 16;
  Element* result = context.scratch<Element>(grid.pieces_a_rank(), width);
  float* workspace = context.scratch<float>(context.thread_count(), stride);
  const int64_t cost = grid.tp * width * int64_t{sizeof(Element)};
  for_each_row(context, grid.pieces_a_rank(), cost, [&](int64_t piece, int worker) {
    float* sums = workspace + worker * stride;
    widen_row(dtype, partials + piece * width, sums, width);
    for (int64_t rank = 1; rank < grid.tp; ++rank) {
      accumulate_row(dtype, partials + (rank * grid.pieces_a_rank() + piece) * width, 1.0f, sums, width);
    }
    if (call.bias.present()) {
      const void* bias = element_at(call.bias.memory, call.bias.dtype, grid.expert_of(piece) * width);
      accumulate_row(call.bias.dtype, bias, 1.0f, sums, width);
    }
    narrow_row(dtype, sums, result + piece * width, width);
  });
  return result;
}

}  // namespace

void compute(const BatchMatMulReduceScatterAlltoAll& call, Context& context) {
  const GridLayout grid{
      call.attrs.ep_world_size,    call.attrs.tp_world_size, call.sizes.L, call.sizes.c, call.sizes.h,
      call.attrs.y_shard_type == 0};
  const Element* partials = call.group_tp->all_to_all(partial_product(call, grid, context), call.y.size());
  const Element* shard =
      call.group_ep->all_to_all(sum_partials(call, grid, partials, context), call.y.size() / grid.ep);
  std::memcpy(call.y.memory, shard, call.y.bytes());
}

}  // namespace moespec
