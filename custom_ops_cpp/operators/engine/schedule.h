// How products are cut up for the threads. No cut changes a result's bits.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/context.h"
#include "microkernels/isa.h"
#include "operators/engine/weights.h"

namespace moespec {

// Rows of one expert that are multiplied together.
struct Group {
  int64_t expert;
  int64_t first_row;  // within the wave
  int64_t rows;
  int64_t rows_before;  // of the same expert
};

// Rows that are sorted by expert, taken a bounded number at a time so that their intermediates stay in the
// cache.
class Waves {
 public:
  // Room for sequences of up to `most_rows` rows, of which a wave keeps `row_bytes` bytes each.
  Waves(int64_t most_rows, int64_t row_bytes, Context& context);

  // `counts` holds each expert's rows, and must outlive the walk.
  void start(const int64_t* counts, int64_t experts);
  // Moves to the next wave, or returns false after the last.
  bool advance();

  int64_t capacity() const { return capacity_; }
  int64_t first_row() const { return first_row_; }  // within the sequence
  int64_t rows() const { return rows_; }
  int64_t group_count() const { return group_count_; }
  const Group& group(int64_t index) const { return groups_[index]; }

 private:
  int64_t capacity_;
  Group* groups_;
  const int64_t* counts_ = nullptr;
  int64_t experts_ = 0, expert_ = 0, taken_from_expert_ = 0;
  int64_t first_row_ = 0, rows_ = 0, group_count_ = 0;
};

// A range of output columns of one group.
struct Task {
  int64_t group;
  int64_t column;
  int64_t columns;
};

// Tasks that shrink as the work runs out, so that they are long for the memory's sake and the threads still
// finish together.
class TaskList {
 public:
  TaskList(int64_t most_groups, Context& context);

  // Covers `width` columns of each group of the wave.
  void cut_each_group(const Waves& wave, const Weights& weights, int64_t width);
  // Covers the columns once, for tasks that each visit all groups.
  void cut_across_groups(const Waves& wave, const Weights& weights);

  int64_t size() const { return size_; }
  const Task& operator[](int64_t index) const { return tasks_[index]; }

 private:
  int64_t threads_;
  Task* tasks_;
  int64_t size_ = 0;
};

// Each thread's buffer for the results of products, sized for the second cache.
class ResultBuffers {
 public:
  static constexpr int64_t kMostRows = 256;
  static constexpr int64_t kMostColumns = 512;

  // The widest product for so many rows. A row of the buffer has room for two such, side by side.
  static int64_t columns_for(int64_t rows, const Weights& weights) {
    return std::min(room_for(rows), weights.most_columns());
  }
  static int64_t stride_for(int64_t rows) { return 2 * room_for(rows) + kSkew; }

  explicit ResultBuffers(Context& context) : memory_(context.scratch<float>(context.thread_count(), kSize)) {}
  float* of(int worker) const { return memory_ + worker * kSize; }

 private:
  static int64_t room_for(int64_t rows) { return rows <= kFewRows ? kMostColumns : kFewestColumns; }

  static constexpr int64_t kFewRows = 32, kFewestColumns = 128;
  static constexpr int64_t kSkew = 16;  // Keeps the rows out of each other's cache sets.
  static constexpr int64_t kSize =
      std::max(kFewRows * (2 * kMostColumns + kSkew), (2 * kFewestColumns + kSkew) * kMostRows);

  float* memory_;
};

// Calls body(first, end, worker) on ranges that cover [0, rows). Little work is not worth waking a thread
// for.
template <class Body>
void for_row_ranges(int64_t rows, int64_t row_length, Context& context, const Body& body) {
  const int64_t step = std::max<int64_t>(1, (16 << 10) / row_length);
  if (rows <= step) return body(int64_t{0}, rows, 0);
  context.parallel_for((rows + step - 1) / step, [&](int64_t task, int worker) {
    body(task * step, std::min(rows, (task + 1) * step), worker);
  });
}

// Multiplies a series of products, each one step late so that the weights of the next are known and can be
// fetched. `finish(product, tag)` consumes a result.
template <class Tag, class Finish>
class Pipeline {
 public:
  Pipeline(const Weights& weights, float* scale_buffer, const Finish& finish)
      : kernels_(microkernels().products[weights.scheme]),
        weights_(weights),
        scale_buffer_(scale_buffer),
        finish_(finish) {}

  // The product lacks only its scales and its strips.
  void push(int64_t expert, Product product, const Tag& tag) {
    const BlockScales& scales = weights_.scales;
    const Strips& strips = weights_.strips;
    if (strips.data) product.strips = strips.data + strips.offset(expert, product.column);
    if (weights_.has_packed_scales()) {
      for (int parity = 0; parity < 2; ++parity)
        product.factors[parity] =
            scales.factor_of(expert, product.column + (product.columns > 1 ? parity : 0));
      run_pending(&product);
    } else {
      scales.locate(expert, scale_buffer_, product);
      run_pending(&product);
      scales.decode(expert, scale_buffer_, product);
    }
    pending_ = product;
    tag_ = tag;
  }

  void drain() { run_pending(nullptr); }

 private:
  void run_pending(const Product* next) {
    if (pending_.row_count == 0) return;
    kernels_.multiply(pending_, previous_.row_count ? &previous_ : nullptr, next);
    finish_(pending_, tag_);
    previous_ = pending_;
  }

  const ProductKernels& kernels_;
  const Weights& weights_;
  float* const scale_buffer_;
  const Finish& finish_;
  Product previous_{}, pending_{};
  Tag tag_{};
};

}  // namespace moespec
