// The forms in which integer products read their operands.
//
// A column is cut into segments: its blocks, or runs of 256 weights if it is one block. A segment is summed
// exactly, and then scaled and added to a float32 total. Where sums are narrow, it is summed in several
// parts.
//
// - A strip is kLanes columns. For each segment it holds vectors of 32-bit words of codes, a column in each
//   lane. A vector of scales follows, and then one of the middle code less the zero points, if there are any.
// - A row holds a Part for each part, and after it that part's ticks. A tick has the first step of each word
//   of weights, and then the second of each.
#pragma once

#include "microkernels/shared/integers/arithmetic.h"

namespace moespec {
namespace {

constexpr int kMostSegmentWeights = 256;

struct Part {
  int32_t start;          // Where a lane's sum starts.
  int32_t crossed_start;  // The same in crossed arithmetic.
  float scale, sum;       // of the row's codes in the segment. They count in its last part.
};

// Where a row is one block, its scale and the column's multiply the total, which is then a whole number.
inline bool scales_come_last(const Matrix& weights) { return weights.block == 0 && !weights.has_zeros; }

template <class C>
struct Layout {
  using Arithmetic = typename C::Arithmetic;
  static constexpr int kRowTickBytes = 4 * kStepsInTick<Arithmetic>;
  static constexpr int kStripTickBytes = C::kWordsInTick * kVectorBytes;

  int64_t ticks, segment_ticks, part_ticks;  // The last two are powers of two.
  StoredType scale_type;
  int64_t scale_bytes;  // of a strip's vector of scales, or 0 if they come last
  bool has_zeros;

  explicit Layout(const Matrix& weights)
      : ticks(divide_up(weights.depth, kTickWeights)),
        segment_ticks((weights.block ? weights.block : kMostSegmentWeights) / kTickWeights),
        part_ticks(smaller(segment_ticks, Arithmetic::kMostSteps / kStepsInTick<Arithmetic>)),
        scale_type(weights.strip_scales),
        scale_bytes(scales_come_last(weights)      ? 0
                    : scale_type == kStoredFloat32 ? kVectorBytes
                                                   : kVectorBytes / 2),
        has_zeros(weights.has_zeros) {}

  int64_t segments_in(int64_t count) const { return pieces(count, segment_ticks); }
  // The size of so many ticks from the start of a segment.
  int64_t row_bytes(int64_t count) const {
    return count * kRowTickBytes + pieces(count, part_ticks) * int64_t{sizeof(Part)};
  }
  int64_t strip_bytes(int64_t count) const {
    return count * kStripTickBytes + segments_in(count) * scale_bytes * (has_zeros ? 2 : 1);
  }
  // Where a row that is one block holds its scale.
  int64_t row_scale_at() const { return row_bytes(ticks); }

 private:
  static int64_t pieces(int64_t count, int64_t size) { return (count + size - 1) >> __builtin_ctzll(size); }
};

// An odd number of cache lines spreads consecutive rows over all the cache's sets.
template <class C>
int64_t quantized_row_bytes(const Matrix& weights) {
  return (divide_up(Layout<C>(weights).row_scale_at() + 4, kLineBytes) | 1) * kLineBytes;
}

template <class C>
int64_t strip_bytes(const Matrix& weights) {
  const Layout<C> layout(weights);
  return layout.strip_bytes(layout.ticks);
}

}  // namespace
}  // namespace moespec
