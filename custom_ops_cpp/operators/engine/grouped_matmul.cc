#include "operators/engine/grouped_matmul.h"

#include <numeric>

#include "operators/engine/prepared_rows.h"
#include "operators/engine/schedule.h"

namespace moespec {

void grouped_matmul(const Weights& weights, const int64_t* counts, DType row_type, const void* rows,
                    DType out_type, void* out, Context& context) {
  const int64_t total = std::accumulate(counts, counts + weights.experts, int64_t{0});
  if (total == 0) return;
  const Microkernels& kernels = microkernels();
  const int64_t depth = weights.depth(), width = weights.width;

  Waves wave(total, PreparedRows::row_bytes(weights), context);
  const PreparedRows prepared(weights, wave.capacity(), context);
  const uint8_t* const* row_list = prepared.list(wave.capacity(), context);
  float* widened = context.scratch<float>(context.thread_count(), depth);
  const ResultBuffers results(context);
  TaskList tasks(wave.capacity(), context);

  const auto finish = [&](const Product& product, const Group& group) {
    float buffer[ResultBuffers::kMostColumns];
    const float* bias = weights.read_bias(group.expert, product.column, product.columns, buffer);
    for (int64_t r = 0; r < group.rows; ++r) {
      float* result = product.out + r * product.out_stride;
      if (bias) kernels.rows.scale_and_shift(result, 1.0f, bias, product.columns);
      const int64_t row = wave.first_row() + group.first_row + r;
      narrow_row(out_type, result, element_at(out, out_type, row * width + product.column), product.columns);
    }
  };

  for (wave.start(counts, weights.experts); wave.advance();) {
    for_row_ranges(wave.rows(), depth, context, [&](int64_t first, int64_t end, int worker) {
      for (int64_t row = first; row < end; ++row) {
        const void* values = element_at(rows, row_type, (wave.first_row() + row) * depth);
        prepared.set(row, row_type, values, widened + worker * depth);
      }
    });
    tasks.cut_each_group(wave, weights, width);
    context.parallel_for(tasks.size(), [&](int64_t index, int worker) {
      const Task& task = tasks[index];
      const Group& group = wave.group(task.group);
      const int64_t step = ResultBuffers::columns_for(group.rows), end = task.column + task.columns;
      Pipeline<Group, decltype(finish)> pipeline(kernels.products[weights.scheme], finish);
      for (int64_t column = task.column; column < end; column += step) {
        pipeline.push({weights.matrix(group.expert), column, std::min(step, end - column),
                       row_list + group.first_row, group.rows, weights.counts_as_few(group.rows),
                       results.of(worker), ResultBuffers::stride_for(group.rows)},
                      group);
      }
      pipeline.drain();
    });
  }
}

}  // namespace moespec
