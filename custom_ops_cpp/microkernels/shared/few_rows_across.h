// The product of a few rows with [K,N] weights. The lanes of a vector run along N. A band of neighbouring
// stored rows is read from end to end, each row as a stream, and its share is added to the results.
#pragma once

#include "microkernels/shared/lookahead.h"
#include "microkernels/shared/prepared_row.h"

namespace moespec {
namespace {

constexpr int kMostRowsAcross = 12;

template <class D>
struct Band {
  static constexpr int kWords = 8 / D::kSteps;
  static constexpr int kSteps = kWords * D::kSteps;
  static constexpr int kDepth = kWords * D::kWeightsPerWord;
  static constexpr int kValueBytes = D::kBits / 8;

  int32_t words[kWords][kColumnPadding];

  // Puts the words of kColumnPadding columns together from their stored rows.
  MOESPEC_INLINE void read(const uint8_t* __restrict from, int64_t stride) {
    uint8_t* __restrict to = reinterpret_cast<uint8_t*>(words);
    for (int word = 0; word < kWords; ++word, to += 4 * kColumnPadding, from += D::kWeightsPerWord * stride) {
      _Pragma("GCC unroll 1") for (int column = 0; column < kColumnPadding; ++column) {
        MOESPEC_UNROLL
        for (int part = 0; part < D::kWeightsPerWord; ++part) {
          __builtin_memcpy(to + 4 * column + part * kValueBytes, from + part * stride + column * kValueBytes,
                           kValueBytes);
        }
      }
    }
  }

  // The same where the weights end, with zeros for what is missing.
  __attribute__((noinline)) void read_edge(const uint8_t* from, int64_t stride, int64_t depth,
                                           int64_t columns) {
    uint8_t padded[kDepth][kColumnPadding * kValueBytes];
    for (int row = 0; row < kDepth; ++row) {
      copy_padded<D>(row < depth ? from + row * stride : from, row < depth ? columns * kValueBytes : 0,
                     padded[row], sizeof padded[row]);
    }
    read(padded[0], sizeof padded[0]);
  }
};

// Where a prepared row holds the step that goes with a word of weights.
template <class D>
MOESPEC_INLINE int64_t step_at(int64_t word, int step) {
  return 4 * (word / kLanes * kLanes * D::kSteps + D::place_of(static_cast<int>(word % kLanes), step));
}

// Adds one band to the results.
template <class D>
void add_band(const Product& product, int64_t first_word) {
  using B = Band<D>;
  const Matrix& weights = product.weights;
  const int64_t first_row = first_word * D::kWeightsPerWord, rows = product.row_count,
                stride = weights.stride, columns = product.columns;
  int32_t values[kMostRowsAcross][B::kSteps];
  for (int64_t r = 0; r < rows; ++r) {
    for (int step = 0; step < B::kSteps; ++step) {
      values[r][step] =
          load<int32_t>(product.rows[r] + step_at<D>(first_word + step / D::kSteps, step % D::kSteps));
    }
  }
  const uint8_t* start = weights.data + first_row * stride + product.column * B::kValueBytes;
  for (int64_t at = 0; at < columns; at += kColumnPadding) {
    const uint8_t* from = start + at * B::kValueBytes;
    alignas(kLineBytes) B band;
    if (first_row + B::kDepth <= weights.depth && at + kColumnPadding <= columns) {
      band.read(from, stride);
    } else {
      band.read_edge(from, stride, weights.depth - first_row, smaller(kColumnPadding, columns - at));
    }
    for (int lane = 0; lane < kColumnPadding; lane += kLanes) {
      // Each vector of columns fetches its share of the lines that the next band has here.
      constexpr int kLines = B::kDepth * B::kValueBytes * kLanes / kColumnPadding;
      MOESPEC_UNROLL
      for (int index = 0; index < kLines; ++index) {
        const int line = lane / kLanes * kLines + index;
        prefetch_near(address_of(from) + static_cast<uintptr_t>((B::kDepth + line % B::kDepth) * stride +
                                                                line / B::kDepth * kLineBytes));
      }
      Ints steps[B::kWords][D::kSteps];
      MOESPEC_UNROLL
      for (int word = 0; word < B::kWords; ++word)
        D::decode(load<Ints>(band.words[word] + lane), Block{}, steps[word]);
      for (int64_t r = 0; r < rows; ++r) {
        Floats sum{};
        MOESPEC_UNROLL
        for (int step = 0; step < B::kSteps; ++step) {
          sum = D::Arithmetic::step(sum, steps[step / D::kSteps][step % D::kSteps], splat(values[r][step]));
        }
        float* total = product.out + r * product.out_stride + at + lane;
        store(total, load<Floats>(total) + sum);
      }
    }
  }
}

template <class D>
void multiply_few_rows_across(const Product& product) {
  for (int64_t r = 0; r < product.row_count; ++r) {
    __builtin_memset(product.out + r * product.out_stride, 0,
                     sizeof(float) * round_up(product.columns, kColumnPadding));
  }
  for (int64_t word = 0; word * D::kWeightsPerWord < product.weights.depth; word += Band<D>::kWords)
    add_band<D>(product, word);
}

}  // namespace
}  // namespace moespec
