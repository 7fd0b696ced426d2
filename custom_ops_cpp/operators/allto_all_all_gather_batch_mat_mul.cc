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

using Call = AlltoAllAllGatherBatchMatMul;
using Element = uint16_t;  // float16 or bfloat16, only moved.

void activate(int64_t act_type, float* row, int64_t count) {
  constexpr float kFastGeluSlope = 1.702f;
  switch (act_type) {
    case 1:
      return activate_row(Nonlinearity::kGeluTanh, row, count);
    case 2:
      return activate_row(Nonlinearity::kSilu, row, count);
    case 3:
      return activate_row(Nonlinearity::kRelu, row, count);
    case 4:
      return activate_row(Nonlinearity::kSilu, row, count, kFastGeluSlope);
  }
}

// Every source's rows for this rank's experts, whole: y2.
const Element* gather_rows(const Call& call, Context& context) {
  const GridLayout grid{
      call.attrs.ep_world_size,    call.attrs.tp_world_size, call.sizes.L, call.sizes.c, call.sizes.h,
      call.attrs.x_shard_type == 0};
  // A collective may be left pending, so it never gets the caller's memory.
  Element* shard = context.scratch<Element>(call.x.size());
  std::memcpy(shard, call.x.memory, call.x.bytes());
  const Element* own_experts = call.group_ep->all_to_all(shard, call.x.size() / grid.ep);
  const Element* pieces = call.group_tp->all_gather(own_experts, call.x.size());

  Element* rows =
      call.y2.present() ? call.y2.data<Element>() : context.scratch<Element>(grid.tp, call.x.size());
  const int64_t piece_bytes = grid.shard_width * int64_t{sizeof(Element)};
  for_each_row(context, grid.pieces(), piece_bytes, [&](int64_t piece, int) {
    std::memcpy(rows + grid.offset_of(piece), pieces + piece * grid.shard_width, piece_bytes);
  });
  return rows;
}

void multiply(const Call& call, const Element* rows, Context& context) {
  const DType dtype = call.x.dtype;
  const Weights weights = Weights::floats(call.weight, call.attrs.transpose_weight).with_bias(call.bias);
  const std::vector<int64_t> counts(call.sizes.L, call.sizes.R);
  if (call.attrs.act_type == 0) {
    return grouped_matmul(weights, counts.data(), {dtype, rows}, dtype, call.y1.memory, context);
  }

  const int64_t width = call.sizes.m;
  float* sums = context.scratch<float>(call.y1.size());
  grouped_matmul(weights, counts.data(), {dtype, rows}, DType::kFloat32, sums, context);
  for_each_row(context, call.sizes.L * call.sizes.R, width * int64_t{sizeof(float)}, [&](int64_t row, int) {
    float* values = sums + row * width;
    if (call.y3.present()) narrow_row(dtype, values, call.y3.data<Element>() + row * width, width);
    activate(call.attrs.act_type, values, width);
    narrow_row(dtype, values, call.y1.data<Element>() + row * width, width);
  });
}

}  // namespace

void compute(const AlltoAllAllGatherBatchMatMul& call, Context& context) {
  multiply(call, gather_rows(call, context), context);
  call.group_ep->roll_call();  // A rank may have run out of memory since the last transfer.
}

}  // namespace moespec
