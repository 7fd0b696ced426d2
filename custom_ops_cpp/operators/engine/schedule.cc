#include "operators/engine/schedule.h"

#include "microkernels/isa.h"

namespace moespec {
namespace {

// No task is smaller than a thread's share of the wave over this, unless it ends a group.
constexpr int64_t kMostTasksPerThread = 32;

// Reading a weight from memory takes about as long as multiplying it by this many rows.
constexpr double kMemoryCostInRows = 8;

int64_t wave_capacity(int64_t row_bytes, int64_t threads) {
  const int64_t wanted = std::min<int64_t>(ResultBuffers::kMostRows * std::max<int64_t>(threads, 2), 8192);
  const int64_t affordable = (int64_t{64} << 20) / row_bytes;
  return std::max<int64_t>(1, std::min(wanted, affordable));
}

int64_t column_unit(const Weights& weights, int64_t rows) {
  return microkernels().products[weights.scheme].column_unit(rows, weights.first.transposed);
}

}  // namespace

Waves::Waves(int64_t most_rows, int64_t row_bytes, Context& context)
    : capacity_(std::min(most_rows, wave_capacity(row_bytes, context.thread_count()))),
      groups_(context.scratch<Group>(capacity_)) {}

void Waves::start(const int64_t* counts, int64_t experts) {
  counts_ = counts;
  experts_ = experts;
  expert_ = taken_from_expert_ = first_row_ = rows_ = 0;
}

bool Waves::advance() {
  first_row_ += rows_;
  rows_ = group_count_ = 0;
  const int64_t most_rows = std::min(capacity_, ResultBuffers::kMostRows);
  while (expert_ < experts_) {
    const int64_t left = counts_[expert_] - taken_from_expert_;
    if (left == 0) {
      ++expert_;
      taken_from_expert_ = 0;
      continue;
    }
    const int64_t rows = left / ((left + most_rows - 1) / most_rows);
    if (rows_ + rows > capacity_) break;
    groups_[group_count_++] = {expert_, rows_, rows};
    rows_ += rows;
    taken_from_expert_ += rows;
  }
  return rows_ > 0;
}

TaskList::TaskList(int64_t most_groups, Context& context)
    : threads_(context.thread_count()),
      tasks_(context.scratch<Task>(most_groups + kMostTasksPerThread * threads_ + 1)) {}

void TaskList::cut_each_group(const Waves& wave, const Weights& weights, int64_t width) {
  const double total = (kMemoryCostInRows * wave.group_count() + wave.rows()) * width;
  double remaining = total;
  size_ = 0;
  for (int64_t index = 0; index < wave.group_count(); ++index) {
    const int64_t rows = wave.group(index).rows;
    cut(index, width, column_unit(weights, rows), kMemoryCostInRows + rows, total, remaining);
  }
}

void TaskList::cut_across_groups(const Waves& wave, const Weights& weights) {
  int64_t unit = 1;
  for (int64_t index = 0; index < wave.group_count(); ++index) {
    unit = std::max(unit, column_unit(weights, wave.group(index).rows));
  }
  double remaining = weights.width;
  size_ = 0;
  cut(0, weights.width, unit, 1, remaining, remaining);
}

void TaskList::cut(int64_t group, int64_t width, int64_t unit, double column_cost, double total,
                   double& remaining) {
  for (int64_t column = 0; column < width;) {
    const double least = total / (kMostTasksPerThread * threads_);
    const double share = threads_ == 1 ? total : std::max(least, remaining / (2 * threads_));
    const double wanted = std::min<double>(width, share / column_cost);
    const int64_t columns = std::min(width - column, (static_cast<int64_t>(wanted) / unit + 1) * unit);
    tasks_[size_++] = {group, column, columns};
    column += columns;
    remaining -= columns * column_cost;
  }
}

}  // namespace moespec
