#include "operators/engine/schedule.h"

#include "microkernels/isa.h"

namespace moespec {
namespace {

// No task is smaller than a thread's share of the wave over this, unless it ends a group.
constexpr int64_t kMostTasksPerThread = 32;

// Reading a weight from memory takes about as long as multiplying it by this many rows.
constexpr double kMemoryCostInRows = 8;

// Shorter stretches of weights are read more slowly, so tasks shrink below this only to give every thread
// one.
constexpr int64_t kEfficientBytes = 128 << 10;

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

int64_t efficient_columns(const Weights& weights) {
  constexpr int64_t kEfficientRun = 512;  // In [K,N] weights, a range of columns is a stretch of each row.
  const int64_t stride = weights.first.stride;
  if (weights.strips.data) return divide_up(kEfficientBytes * weights.strips.columns, weights.strips.bytes);
  return weights.first.transposed ? divide_up(kEfficientBytes, stride)
                                  : kEfficientRun * weights.width / stride;
}

int64_t wave_capacity(int64_t row_bytes, int64_t threads) {
  // Threads wait for each other twice in a wave.
  constexpr int64_t kRowsPerThread = 4 * ResultBuffers::kMostRows;
  const int64_t wanted = std::min<int64_t>(kRowsPerThread * std::max<int64_t>(threads, 2), 8192);
  const int64_t affordable = (int64_t{64} << 20) / row_bytes;
  return std::max<int64_t>(1, std::min(wanted, affordable));
}

int64_t column_unit(const Weights& weights, int64_t rows) {
  constexpr int64_t kFloatsInLine = 16;  // Threads should not write to the same cache line.
  if (!weights.has_whole_columns()) return kColumnPadding;
  return weights.counts_as_few(rows)
             ? kFloatsInLine
             : std::max(kFloatsInLine, microkernels().products[weights.scheme].panel_columns);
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
    groups_[group_count_++] = {expert_, rows_, rows, taken_from_expert_};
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
  const double share = total / threads_;
  double remaining = total;
  size_ = 0;
  for (int64_t group = 0; group < wave.group_count(); ++group) {
    const int64_t rows = wave.group(group).rows, unit = column_unit(weights, rows);
    const double column_cost = kMemoryCostInRows + rows;
    const double efficient = std::min(share, kMemoryCostInRows * efficient_columns(weights));
    const double least = std::max(share / kMostTasksPerThread, efficient);
    for (int64_t column = 0; column < width;) {
      const double cost = threads_ == 1 ? total : std::max(least, remaining / (2 * threads_));
      const auto pieces = static_cast<int64_t>(std::max(1.0, (width - column) * column_cost / cost));
      const int64_t columns = std::min(width - column, divide_up(width - column, pieces * unit) * unit);
      tasks_[size_++] = {group, column, columns};
      column += columns;
      remaining -= columns * column_cost;
    }
  }
}

void TaskList::cut_across_groups(const Waves& wave, const Weights& weights) {
  int64_t unit = 1;
  for (int64_t group = 0; group < wave.group_count(); ++group) {
    unit = std::max(unit, column_unit(weights, wave.group(group).rows));
  }
  // The taller the groups, the less the length of a stretch matters. Wide tasks come first all the same, as
  // threads that add to neighbouring columns take cache lines from each other.
  const double height = 1 + wave.rows() / (kMemoryCostInRows * wave.group_count());
  const int64_t units = divide_up(weights.width, unit), share = divide_up(units, threads_);
  const auto efficient = static_cast<int64_t>(efficient_columns(weights) / height / unit);
  const int64_t least = std::clamp(efficient, divide_up(share, kMostTasksPerThread), share);
  size_ = 0;
  for (int64_t left = units; left > 0;) {
    // Rounds of equal tasks, one for each thread, that take half of what is left.
    const int64_t round = threads_ == 1 || left < 2 * least * threads_ ? left : left / 2;
    for (int64_t task = 0; task < threads_; ++task) {
      const int64_t first = (units - left + round * task / threads_) * unit;
      const int64_t end = std::min((units - left + round * (task + 1) / threads_) * unit, weights.width);
      if (first < end) tasks_[size_++] = {0, first, end - first};
    }
    left -= round;
  }
}

}  // namespace moespec
