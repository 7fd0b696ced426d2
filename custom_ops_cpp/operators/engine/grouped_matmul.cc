#include "operators/engine/grouped_matmul.h"

#include <numeric>

#include "operators/engine/packed_weights.h"
#include "operators/engine/prepared_rows.h"
#include "operators/engine/schedule.h"

namespace moespec {

void grouped_matmul(const Weights& stored, const int64_t* counts, const GroupedRows& rows, DType out_type,
                    void* out, Context& context) {
  const int64_t total = std::accumulate(counts, counts + stored.experts, int64_t{0});
  if (total == 0) return;
  const Weights weights = packed_if_possible(stored, context);
  const Microkernels& kernels = microkernels();
  const int64_t depth = weights.depth(), width = weights.width;

  Waves wave(total, PreparedRows::row_bytes(weights), context);
  const PreparedRows prepared(weights, wave.capacity(), context);
  const uint8_t* const* row_list = prepared.list(wave.capacity(), context);
  float* widened = context.scratch<float>(context.thread_count(), depth);
  const ResultBuffers results(context);
  const ScaleBuffers scales(weights.scale_buffer_floats(), context);
  TaskList tasks(wave.capacity(), context);
  struct Source {
    int64_t expert, row;
  };
  Source* sources = context.scratch<Source>(wave.capacity());

  const auto finish = [&](const Product& product, const Group& group) {
    float buffer[ResultBuffers::kMostColumns];
    const float* bias = weights.read_bias(group.expert, product.column, product.columns, buffer);
    for (int64_t r = 0; r < group.rows; ++r) {
      float* result = product.out + r * product.out_stride;
      if (bias) kernels.rows.scale_and_shift(result, 1.0f, bias, product.columns);
      const int64_t row = sources[group.first_row + r].row;
      narrow_row(out_type, result, element_at(out, out_type, row * width + product.column), product.columns);
    }
  };

  for (wave.start(counts, weights.experts); wave.advance();) {
    for (int64_t index = 0; index < wave.group_count(); ++index) {
      const Group& group = wave.group(index);
      const int64_t first = rows.capacity ? group.expert * rows.capacity + group.rows_before
                                          : wave.first_row() + group.first_row;
      for (int64_t r = 0; r < group.rows; ++r) sources[group.first_row + r] = {group.expert, first + r};
    }
    for_row_ranges(wave.rows(), depth, context, [&](int64_t first, int64_t end, int worker) {
      float* buffer = widened + worker * depth;
      for (int64_t index = first; index < end; ++index) {
        const auto [expert, row] = sources[index];
        if (rows.dtype == DType::kUInt8) {
          prepared.set_from_codes(index, expert, static_cast<const uint8_t*>(rows.values), *rows.scales, row,
                                  buffer);
        } else {
          prepared.set(index, expert, rows.dtype, element_at(rows.values, rows.dtype, row * depth), buffer);
        }
      }
    });
    tasks.cut_each_group(wave, weights, width);
    context.parallel_for(tasks.size(), [&](int64_t index, int worker) {
      const Task& task = tasks[index];
      const Group& group = wave.group(task.group);
      const int64_t step = ResultBuffers::columns_for(group.rows, weights), end = task.column + task.columns;
      Pipeline<Group, decltype(finish)> pipeline(weights, scales.of(worker), finish);
      for (int64_t column = task.column; column < end; column += step) {
        pipeline.push(group.expert,
                      {weights.matrix(group.expert), column, std::min(step, end - column),
                       row_list + group.first_row, group.rows, weights.counts_as_few(group.rows),
                       results.of(worker), ResultBuffers::stride_for(group.rows)},
                      group);
      }
      pipeline.drain();
    });
  }
}

}  // namespace moespec
