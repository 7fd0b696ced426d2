// A product is walked in slabs. While one is multiplied, the next is fetched from memory a few lines at a
// time, so that neither the arithmetic nor the memory waits for the other.
#pragma once

#include "microkernels/shared/prepared_row.h"

namespace moespec {
namespace {

constexpr int kFewRows = 4;  // Up to this many rows are multiplied without repacking the weights.
constexpr int kPanelColumns = kTileVectors * kLanes;
constexpr int kStreamColumns = 2 * kLanes;
constexpr int kLineBytes = 64;

inline bool streams(int64_t row_count, bool transposed) { return transposed && row_count <= kFewRows; }

inline int64_t column_unit(int64_t row_count, bool transposed) {
  return streams(row_count, transposed) ? kStreamColumns : kPanelColumns;
}

// Some words of some columns, counted from the product's first.
template <class D>
struct Slab {
  const Product* product = nullptr;  // Null after the last slab.
  int64_t column = 0, word = 0;
  int64_t full_columns = 0, full_words = 0, total_words = 0;

  explicit Slab(const Product* of) : product(of) {
    if (!product) return;
    constexpr int64_t kStreamBytes = 8 << 10, kPackedBytes = 64 << 10, kChunkWords = kChunkSteps / D::kSteps;
    const Matrix& weights = product->weights;
    full_words = total_words = divide_up(weights.depth, D::kWeightsPerWord);
    if (!weights.transposed) {
      full_columns = product->columns;
      full_words = kChunkWords;
    } else if (streams(product->row_count, true)) {
      full_columns = round_up(divide_up(kStreamBytes, weights.stride), kStreamColumns);
    } else {
      full_columns = round_up(divide_up(kPackedBytes, weights.stride), kPanelColumns);
      if (kPanelColumns * weights.stride > 2 * kPackedBytes) {
        full_words = round_up(2 * kPackedBytes / (4 * kPanelColumns), kChunkWords);
      }
    }
  }

  int64_t columns() const { return smaller(full_columns, product->columns - column); }
  int64_t words() const { return smaller(full_words, total_words - word); }

  Slab following(const Product* next_product) const {
    Slab slab = *this;
    slab.word += full_words;
    if (slab.word < total_words) return slab;
    slab.word = 0;
    slab.column += full_columns;
    return slab.column < product->columns ? slab : Slab(next_product);
  }
};

MOESPEC_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

// Walks the cache lines of a slab: one run of bytes, or several at a stride.
class Lookahead {
 public:
  // Also fetches the slab's scales, all at once.
  template <class D>
  explicit Lookahead(const Slab<D>& slab) {
    if (!slab.product) return;
    const Matrix& weights = slab.product->weights;
    const int64_t column = slab.product->column + slab.column;
    int64_t start, run = 0;
    if (weights.transposed) {
      start = column * weights.stride + 4 * slab.word;
      run = smaller(4 * slab.words(), weights.stride - 4 * slab.word);
      runs_ = slab.columns();
    } else {
      const int64_t row = slab.word * D::kWeightsPerWord;
      start = row * weights.stride + column * D::kBits / 8;
      run = slab.columns() * D::kBits / 8;
      runs_ = smaller(slab.words() * D::kWeightsPerWord, weights.depth - row);
    }
    if (run == weights.stride) {
      run *= runs_;
      runs_ = 1;
    }
    stride_ = static_cast<uintptr_t>(weights.stride);
    run_ = static_cast<uintptr_t>(run);
    end_ = reinterpret_cast<uintptr_t>(weights.data + start) + run_;
    line_ = (end_ - run_) / kLineBytes * kLineBytes;
    if (D::kCodes && slab.word == 0) {
      const int64_t blocks = weights.block ? weights.depth / weights.block : 1;
      const uintptr_t end = reinterpret_cast<uintptr_t>(weights.scales + (column + slab.columns()) * blocks);
      uintptr_t line =
          reinterpret_cast<uintptr_t>(weights.scales + column * blocks) / kLineBytes * kLineBytes;
      for (; line < end; line += kLineBytes) prefetch(line);
    }
  }

  // How many there are, roughly, before any is fetched.
  int64_t lines() const { return runs_ * static_cast<int64_t>((end_ - line_ + kLineBytes - 1) / kLineBytes); }

  MOESPEC_INLINE void fetch(int64_t lines) {
    for (; lines > 0; --lines) {
      if (line_ >= end_) {
        if (runs_ <= 1) return;
        --runs_;
        end_ += stride_;
        line_ = (end_ - run_) / kLineBytes * kLineBytes;
      }
      prefetch(line_);
      line_ += kLineBytes;
    }
  }

  // Cheaper, but keeps to the first run and may pass its end.
  template <int kLines>
  MOESPEC_INLINE void fetch_straight() {
    if (line_ >= end_) return;
    MOESPEC_UNROLL
    for (int i = 0; i < kLines; ++i) prefetch(line_ + i * kLineBytes);
    line_ += kLines * kLineBytes;
  }

 private:
  uintptr_t line_ = 0, end_ = 0, run_ = 0, stride_ = 0;
  int64_t runs_ = 0;
};

}  // namespace
}  // namespace moespec
