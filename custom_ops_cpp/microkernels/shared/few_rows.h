// The product of a few rows with [N,K] weights, which go from memory through the registers once.
#pragma once

#include "microkernels/shared/lookahead.h"
#include "microkernels/shared/weight_reader.h"

namespace moespec {
namespace {

// The sums of kRows rows with one strip.
template <class D, int kRows>
class StripSums {
  using Arithmetic = typename D::Arithmetic;
  using Sum = typename Arithmetic::Sum;
  using Partial = typename Arithmetic::Partial;

 public:
  // Four words, from `word` on. No block is shorter.
  MOESPEC_INLINE void add(const Strip<D>& strip, const Ints* words, int64_t word,
                          const uint8_t* const* rows) {
    if constexpr (D::kCodes && !D::kInteger) {
      if (strip.starts_block(word)) scales_ = strip.scales(word);
    }
    // Integer sums are exact, so they can start afresh here and need not wait for the last ones.
    Partial partials[kRows] = {};
    if constexpr (!D::kInteger) {
      MOESPEC_UNROLL
      for (int r = 0; r < kRows; ++r) partials[r] = sums_[r];
    }
    MOESPEC_UNROLL
    for (int w = 0; w < 4; ++w) {
      Ints steps[D::kSteps];
      D::decode(words[w], scales_, steps);
      MOESPEC_UNROLL
      for (int step = 0; step < D::kSteps; ++step) {
        MOESPEC_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const int32_t row = load<int32_t>(rows[r] + 4 * ((word + w) * D::kSteps + step));
          partials[r] = Arithmetic::step(partials[r], steps[step], splat(row));
          pin(partials[r]);
        }
      }
    }
    MOESPEC_UNROLL
    for (int r = 0; r < kRows; ++r) {
      if constexpr (D::kInteger) {
        sums_[r] += Arithmetic::to_sum(partials[r]);
      } else {
        sums_[r] = partials[r];
      }
    }
  }

  // `segment_at` is where the rows describe the segment that ends here.
  MOESPEC_INLINE void end_segment(Floats column_scales, const uint8_t* const* rows, int64_t segment_at) {
    MOESPEC_UNROLL
    for (int r = 0; r < kRows; ++r) {
      Segment segment{};
      if constexpr (D::kInteger) {
        segment = load<Segment>(rows[r] + segment_at);
        sums_[r] += segment.start;
      }
      totals_[r] = fold<Arithmetic>(totals_[r], sums_[r], column_scales, splat(segment.scale));
      sums_[r] = Sum{};
    }
  }

  MOESPEC_INLINE void write(float* out, int64_t stride) const {
    MOESPEC_UNROLL
    for (int r = 0; r < kRows; ++r) store(out + r * stride, totals_[r]);
  }

 private:
  Sum sums_[kRows] = {};
  Floats totals_[kRows] = {};
  Floats scales_{};
};

template <class D, int kRows>
void stream_slab(const Slab<D>& slab, Lookahead ahead) {
  // A float sum is one chain of dependent steps. Where a chain is slower than memory, two run side by side.
  constexpr int kStrips = !D::kInteger && kRows <= 2 && kLanes < 8 * D::kSteps ? 2 : 1;
  const Product& product = *slab.product;
  const RowLayout<D> layout(product.weights.depth, product.weights.block);
  const bool has_blocks = product.weights.block != 0;
  const uint8_t* rows[kRows];
  for (int r = 0; r < kRows; ++r) rows[r] = product.rows[r];

  for (int64_t column = slab.column, end = column + slab.columns(); column < end;
       column += kStrips * kLanes) {
    Strip<D> strips[kStrips];
    for (int s = 0; s < kStrips; ++s) strips[s] = Strip<D>(product, column + s * kLanes);
    StripSums<D, kRows> sums[kStrips];
    Square squares[kStrips];
    int64_t segment_at = layout.segments_at;

    const auto add_four = [&](int64_t word, int w) __attribute__((always_inline)) {
      if (word >= layout.words) return;
      MOESPEC_UNROLL
      for (int s = 0; s < kStrips; ++s) sums[s].add(strips[s], squares[s] + w, word, rows);
      if ((word + 4) & (layout.segment_words - 1) && word + 4 < layout.words) return;
      MOESPEC_UNROLL
      for (int s = 0; s < kStrips; ++s) {
        sums[s].end_segment(D::kInteger && has_blocks ? strips[s].scales(word) : splat(1.0f), rows,
                            segment_at);
      }
      segment_at += sizeof(Segment);
    };

    for (int64_t word = 0; word < layout.words; word += kLanes) {
      MOESPEC_UNROLL
      for (int s = 0; s < kStrips; ++s) {
        ahead.fetch_straight<sizeof(Square) / kLineBytes>();
        strips[s].read_transposed(word, squares[s]);
      }
      if constexpr (D::kSteps <= 2) {  // Unrolled, so that the square stays in registers.
        MOESPEC_UNROLL
        for (int w = 0; w < kLanes; w += 4) add_four(word + w, w);
      } else {
        _Pragma("GCC unroll 1") for (int w = 0; w < kLanes; w += 4) add_four(word + w, w);
      }
    }
    MOESPEC_UNROLL
    for (int s = 0; s < kStrips; ++s) sums[s].write(product.out + column + s * kLanes, product.out_stride);
  }
}

template <class D>
void multiply_few_rows(const Slab<D>& slab, const Lookahead& ahead) {
  constexpr void (*kByRows[kFewRows])(const Slab<D>&, Lookahead) = {stream_slab<D, 1>, stream_slab<D, 2>,
                                                                    stream_slab<D, 3>, stream_slab<D, 4>};
  kByRows[slab.product->row_count - 1](slab, ahead);
}

}  // namespace
}  // namespace moespec
