// The form in which products read a row of activations.
#pragma once

#include "microkernels/shared/decoders.h"

namespace moespec {
namespace {

// The many-row kernel repacks this many steps of a panel of columns at a time: at most 32 KiB.
constexpr int kChunkSteps = kLanes == 16 ? 128 : 256;

// The many-row kernel cuts a dot product into segments. Each is summed from zero, and folded into a float32
// total.
struct Segment {
  float scale;
  int32_t start;  // Where a lane's integer sum starts, to cancel the offset of the weights' codes.
  float sum;      // of the row's codes, if the weights have zero points
};

// The few-row kernel advances by units of whole vectors. In a unit of codes, each lane has a single scale.
template <class D, bool kSmallBlocks>
struct UnitOf {
  static constexpr bool kIsSmall = kSmallBlocks, kHasZeros = false;
  static constexpr int kVectorWeights = kLanes * D::kWeightsPerWord;
  static constexpr int kWeights = !D::kCodes                              ? 16 * D::kWeightsPerWord
                                  : kSmallBlocks                          ? larger(32, kVectorWeights)
                                  : D::Arithmetic::kNarrow && kLanes == 4 ? 64
                                                                          : 128;
  static constexpr int kVectors = kWeights / kVectorWeights;
  static constexpr int kParts = kSmallBlocks ? kWeights / D::kSmallestBlock : 1;  // that may differ in scale
};

// For zero points in float arithmetic, which cost each weight a subtraction. It serves any block size.
template <class D>
struct UnitWithZeros : UnitOf<D, true> {
  static constexpr bool kHasZeros = true;
};

template <class D, class Visit>
MOESPEC_INLINE void with_unit(int64_t block, const Visit& visit) {
  block == 32 || block == 64 ? visit(UnitOf<D, D::kSmallBlocks>{}) : visit(UnitOf<D, !D::kLargeBlocks>{});
}

// Whether a quad of lanes spans two blocks, whose integer sums must stay apart.
template <class D>
constexpr bool kSplitsQuads = D::kInteger && D::kSmallestBlock < 4 * D::kWeightsPerWord;

// What the few-row kernel needs of a quantised row for one unit, lane by lane.
struct UnitLanes {
  Ints starts;
  Floats scales;
};

// A prepared row holds 32 bits for each step, padded with zeros. The steps that go with one vector of weights
// are sorted into planes: the first step of each word, then the second of each. A quantised row goes on with
// its Segments, one more that holds the scale of a row that is one block, and its UnitLanes. For weights
// with zero points, each unit's sums of codes follow, lane by lane.
template <class D>
struct RowLayout {
  int64_t words;          // of stored weights in a column
  int64_t segment_words;  // a power of two
  int64_t segments_at, units_at, sums_at;
  int64_t units = 0;
  int64_t bytes;

  explicit RowLayout(const Matrix& weights) {
    const int64_t depth = weights.depth, block = weights.block;
    words = divide_up(depth, D::kWeightsPerWord);
    segment_words = D::kInteger ? (block ? block : 128) / D::kWeightsPerWord : kChunkSteps / D::kSteps;
    units_at = segments_at = round_up(words, UnitOf<D, false>::kVectors * kLanes) * D::kSteps * 4;
    if constexpr (D::kInteger) {
      segment_words = smaller(segment_words, D::Arithmetic::kMostSteps / D::kSteps);
      units_at = round_up(row_scale_at() + int64_t{sizeof(Segment)}, kLineBytes);
      with_unit<D>(block, [&](auto unit) { units = divide_up(depth, unit.kWeights); });
    }
    sums_at = units_at + units * int64_t{sizeof(UnitLanes)};
    // An odd number of cache lines spreads consecutive rows over all the cache's sets.
    bytes =
        (divide_up(sums_at + (weights.has_zeros ? units * kVectorBytes : 0), kLineBytes) | 1) * kLineBytes;
  }

  // For powers of two, where a shift saves a division.
  int64_t segment_of(int64_t word) const { return word >> __builtin_ctzll(segment_words); }
  int64_t segment_at(int64_t index) const { return segments_at + index * int64_t{sizeof(Segment)}; }
  int64_t row_scale_at() const { return segment_at(segment_of(words - 1) + 1); }
};

template <class D>
int64_t prepared_bytes(const Matrix& weights) {
  return RowLayout<D>(weights).bytes;
}

}  // namespace
}  // namespace moespec
