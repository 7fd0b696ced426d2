// The form in which products read a row of activations.
#pragma once

#include "microkernels/shared/decoders.h"

namespace moespec {
namespace {

// The many-row kernel repacks this many steps of a panel of columns at a time, to fit the first cache.
constexpr int kChunkSteps = kLanes == 16 ? 128 : 256;

// The many-row kernel cuts a dot product into segments. Each is summed from zero, and folded into a float32
// total.
struct Segment {
  float scale;
  int32_t start;  // Where the integer sum starts, to cancel the offset of the weights' codes.
};

// The few-row kernel advances by units of whole vectors. In a unit of codes, each lane has a single scale.
template <class D, bool kSmallBlocks>
struct UnitOf {
  static constexpr int kVectorWeights = kLanes * D::kWeightsPerWord;
  static constexpr int kWeights = !D::kCodes     ? 16 * D::kWeightsPerWord
                                  : kSmallBlocks ? larger(32, kVectorWeights)
                                                 : 128;
  static constexpr int kVectors = kWeights / kVectorWeights;
  static constexpr int kParts = kSmallBlocks ? kWeights / 32 : 1;  // that may differ in scale
};

template <class D, class Visit>
MOESPEC_INLINE void with_unit(int64_t block, const Visit& visit) {
  block == 32 || block == 64 ? visit(UnitOf<D, D::kCodes>{}) : visit(UnitOf<D, false>{});
}

// A prepared row holds 32 bits for each step, padded with zeros. The steps that go with one vector of weights
// are sorted into planes: the first step of each word, then the second of each. A quantised row goes on with
//   - its Segments, and one more that holds the scale of a row that is one block;
//   - for each unit, a vector of the values at which the few-row kernel's lanes start.
template <class D>
struct RowLayout {
  int64_t words;          // of stored weights in a column
  int64_t segment_words;  // a power of two
  int64_t segments_at, lane_starts_at;
  int64_t units = 0;
  int64_t bytes;

  RowLayout(int64_t depth, int64_t block) {
    words = divide_up(depth, D::kWeightsPerWord);
    segment_words = D::kInteger && block ? block / D::kWeightsPerWord : kChunkSteps / D::kSteps;
    lane_starts_at = segments_at = round_up(words, UnitOf<D, false>::kVectors * kLanes) * D::kSteps * 4;
    if constexpr (D::kInteger) {
      lane_starts_at = round_up(row_scale_at() + int64_t{sizeof(Segment)}, kLineBytes);
      with_unit<D>(block, [&](auto unit) { units = divide_up(depth, unit.kWeights); });
    }
    // An odd number of cache lines spreads consecutive rows over all the cache's sets.
    bytes = (divide_up(lane_starts_at + units * kVectorBytes, kLineBytes) | 1) * kLineBytes;
  }

  int64_t segment_at(int64_t index) const { return segments_at + index * int64_t{sizeof(Segment)}; }
  int64_t row_scale_at() const { return segment_at(divide_up(words, segment_words)); }
};

// Quantises 32 values that are at most 127 / (boost * inverse), and returns the sum of their codes.
template <class D>
MOESPEC_INLINE int32_t quantize_32(const float* values, float boost, float inverse, uint8_t* to) {
  int8_t codes[32];
  _Pragma("GCC unroll 1") for (int i = 0; i < 32; ++i) {
    const float shifted = values[i] * boost * inverse + kRoundingShift;
    codes[i] = static_cast<int8_t>(load<int32_t>(&shifted));
  }
  int16_t sum = 0;
  _Pragma("GCC unroll 1") for (int8_t code : codes) sum = static_cast<int16_t>(sum + code);
  D::write_codes(codes, to);
  return sum;
}

template <class D>
void quantize_segments(const float* row, int64_t depth, int64_t block, const RowLayout<D>& layout,
                       uint8_t* to) {
  const int64_t length = layout.segment_words * D::kWeightsPerWord;
  const float row_peak = block ? 0.0f : largest_magnitude<Float32Values>(row, depth);
  store(to + layout.row_scale_at(), row_peak / 127.0f);
  for (int64_t first = 0, index = 0; first < depth; first += length, ++index) {
    const int64_t end = smaller(first + length, depth);
    const float peak = block ? largest_magnitude<Float32Values>(row + first, block) : row_peak;
    // A peak that is not finite gives meaningless codes, and a scale that says so in this row's results.
    const float boost = boost_for(peak), inverse = peak > 0.0f ? 127.0f / (peak * boost) : 0.0f;
    int32_t sum = 0;
    for (int64_t k = first; k < end; k += 32) {
      float padded[32];
      const float* values = row + k;
      if (end - k < 32) {
        for (int i = 0; i < 32; ++i) padded[i] = k + i < end ? values[i] : 0.0f;
        values = padded;
      }
      sum += quantize_32<D>(values, boost, inverse, to + k * 4 / D::Arithmetic::kCodesPerStep);
    }
    store(to + layout.segment_at(index), Segment{block ? peak / 127.0f : 1.0f, -D::kOffset * sum});
  }
}

template <int kPlanes>
void sort_into_planes(uint8_t* steps, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kPlanes * kVectorBytes) {
    int32_t in[kLanes][kPlanes], out[kPlanes][kLanes];
    __builtin_memcpy(in, steps + at, sizeof in);
    _Pragma("GCC unroll 1") for (int word = 0; word < kLanes; ++word) {
      MOESPEC_UNROLL
      for (int plane = 0; plane < kPlanes; ++plane) out[plane][word] = in[word][plane];
    }
    __builtin_memcpy(steps + at, out, sizeof out);
  }
}

template <class D, class Unit>
void write_lane_starts(const RowLayout<D>& layout, uint8_t* row) {
  constexpr int kUnitSteps = Unit::kVectors * D::kSteps;
  static_assert(!D::Arithmetic::kNarrow || kUnitSteps <= kTickSteps);
  for (int64_t unit = 0; unit < layout.units; ++unit) {
    typename D::Arithmetic::Partial sum{};
    for (int step = 0; step < kUnitSteps; ++step) {
      sum = D::Arithmetic::step(sum, D::zero_weights(),
                                load<Ints>(row + (unit * kUnitSteps + step) * kVectorBytes));
    }
    store(row + layout.lane_starts_at + unit * kVectorBytes, -sum);
  }
}

template <class D>
int64_t prepared_bytes(int64_t depth, int64_t block) {
  return RowLayout<D>(depth, block).bytes;
}

template <class D>
void prepare(const float* row, int64_t depth, int64_t block, uint8_t* prepared) {
  const RowLayout<D> layout(depth, block);
  const int64_t filled = depth * D::kSteps * 4 / D::kWeightsPerWord;
  if (filled < layout.segments_at) {
    __builtin_memset(prepared + filled, 0, static_cast<size_t>(layout.segments_at - filled));
  }
  if constexpr (D::kInteger) {
    quantize_segments<D>(row, depth, block, layout, prepared);
  } else {
    D::write_row(row, depth, prepared);
  }
  if constexpr (D::kPlanes > 1) sort_into_planes<D::kPlanes>(prepared, layout.segments_at);
  if constexpr (D::kInteger) {
    with_unit<D>(block, [&](auto unit) { write_lane_starts<D, decltype(unit)>(layout, prepared); });
  }
}

}  // namespace
}  // namespace moespec
