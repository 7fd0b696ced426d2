// Writes a row of activations in the form that prepared_row.h describes.
#pragma once

#include "microkernels/shared/weight_reader.h"

namespace moespec {
namespace {

template <int kPlanes>
void sort_into_planes(uint8_t* steps, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kPlanes * kVectorBytes) {
    int32_t in[kLanes * kPlanes];
    __builtin_memcpy(in, steps + at, sizeof in);
    _Pragma("GCC unroll 1") for (int word = 0; word < kLanes; ++word) {
      MOESPEC_UNROLL
      for (int plane = 0; plane < kPlanes; ++plane) {
        store(steps + at + plane * kVectorBytes + 4 * word, in[word * kPlanes + plane]);
      }
    }
  }
}

// A row is quantised a piece at a time: a whole number of blocks, of units and of segments.
constexpr int kPieceWeights = 2048;

struct Piece {
  static constexpr int kCodesPerScale = 16;
  int8_t codes[kPieceWeights];
  float scales[kPieceWeights / kCodesPerScale];
};

// Quantises `count` values, and pads them with zeros to whole units. `row_peak` serves if `block` is 0. With
// a `given_scale`, the values are codes already.
inline void quantize_piece(const float* __restrict values, int64_t count, int64_t block, float row_peak,
                           bool scales_come_last, const float* given_scale, Piece& __restrict piece) {
  constexpr int kEach = Piece::kCodesPerScale;
  for (int64_t first = 0, end; first < count; first = end) {
    end = block ? smaller(first + block, count) : count;
    const float peak = given_scale ? 127.0f
                       : block     ? largest_magnitude<Float32Values>(values + first, end - first)
                                   : row_peak;
    // A peak that is not finite gives meaningless codes, and a scale that says so in this row's results.
    const float boost = boost_for(peak), inverse = peak > 0.0f ? 127.0f / (peak * boost) : 0.0f;
    for (int64_t k = first; k < end; ++k) {
      const float shifted = values[k] * boost * inverse + kRoundingShift;
      piece.codes[k] = static_cast<int8_t>(load<int32_t>(&shifted));
    }
    const float scale = scales_come_last ? 1.0f : given_scale ? *given_scale : peak / 127.0f;
    for (int64_t k = first; k < end; k += kEach) piece.scales[k / kEach] = scale;
  }
  for (int64_t k = count; k % 128; ++k) piece.codes[k] = 0;
  for (int64_t k = divide_up(count, kEach); k % (128 / kEach); ++k) piece.scales[k] = 0.0f;
}

// The sum of `count` lanes from `first`, as one lane.
template <class Sum>
MOESPEC_INLINE int32_t add_lanes(Sum sum, int64_t first, int64_t count) {
  uint32_t lanes[kLanes], whole = 0, high = 0;
  store(lanes, sum);
  for (int64_t lane = first; lane < first + count; ++lane) {
    whole += lanes[lane];
    high += lanes[lane] & 0xffff0000;
  }
  return static_cast<int32_t>(sizeof sum[0] == 2 ? high | (whole & 0xffff) : whole);
}

// The piece starts at weight `first` of the row.
template <class D, class Unit>
void write_piece(const Piece& piece, int64_t first, int64_t count, const RowLayout<D> layout, bool has_zeros,
                 uint8_t* row) {
  using A = typename D::Arithmetic;
  using Sum = typename A::Sum;
  static_assert(4 * Unit::kVectors * D::kSteps <= A::kMostSteps);
  const auto scale_of = [&](int64_t k) __attribute__((always_inline)) {
    return piece.scales[k / Piece::kCodesPerScale];
  };
  Sum in_segment{}, own_terms{};
  for (int64_t at = 0; at < count; at += Unit::kWeights) {
    Sum in_unit{};
    for (int64_t k = at; k < at + Unit::kWeights; k += Unit::kVectorWeights) {
      const int64_t word = (first + k) / D::kWeightsPerWord;
      uint8_t* steps = row + word * D::kSteps * 4;
      D::write_codes(piece.codes + k, steps);
      Sum sum{};
      for (int step = 0; step < D::kSteps; ++step)
        sum = A::step(sum, D::ones(), load<Ints>(steps + step * kVectorBytes));
      in_unit += sum;
      in_segment += sum;
      if constexpr (A::kCrossed)
        own_terms = A::step(own_terms, load<Ints>(steps), load<Ints>(steps + kVectorBytes));
      if (word >= layout.words ||
          ((word + kLanes) & (layout.segment_words - 1) && word + kLanes < layout.words)) {
        continue;
      }
      const Sum starts = -(in_segment * D::kOffset + own_terms);
      const auto write_segment = [&](int64_t lane, int64_t lanes) __attribute__((always_inline)) {
        const int32_t codes = D::kStoredZeros && has_zeros ? add_lanes(A::widen(in_segment), lane, lanes) : 0;
        store(row + layout.segment_at(layout.segment_of(word + lane)),
              Segment{scale_of(k + lane * D::kWeightsPerWord), add_lanes(starts, lane, lanes),
                      static_cast<float>(codes)});
      };
      if (layout.segment_words >= kLanes) {
        write_segment(0, kLanes);
      } else {
        for (int64_t lane = 0; lane < kLanes && word + lane < layout.words; lane += layout.segment_words) {
          write_segment(lane, layout.segment_words);
        }
      }
      in_segment = own_terms = Sum{};
    }
    Floats scales;
    MOESPEC_UNROLL
    for (int lane = 0; lane < kLanes; ++lane)
      scales[lane] = scale_of(at + lane * Unit::kParts / kLanes * D::kSmallestBlock);
    if constexpr (kSplitsQuads<D>) {
      in_unit = merge_neighbours(in_unit, in_unit);
    } else {
      in_unit = merge_words(in_unit, in_unit);
      in_unit = merge_pairs(in_unit, in_unit);
    }
    const int64_t unit = (first + at) / Unit::kWeights;
    uint8_t* lanes = row + layout.units_at + unit * int64_t{sizeof(UnitLanes)};
    store(lanes + offsetof(UnitLanes, starts), -(in_unit * D::kOffset));
    store(lanes + offsetof(UnitLanes, scales), scales);
    if (D::kStoredZeros && has_zeros)
      store(row + layout.sums_at + unit * kVectorBytes, to_floats(A::widen(in_unit)));
  }
}

template <class D>
void prepare(const float* row, [[maybe_unused]] const float* given_scale, const Matrix& weights,
             uint8_t* prepared) {
  const RowLayout<D> layout(weights);
  const int64_t depth = weights.depth;
  // Another core may hold these lines, and stores would claim one after another.
  for (int64_t at = 0; at < layout.bytes; at += kLineBytes) __builtin_prefetch(prepared + at, 1);
  // Sorting into planes mixes the last values with the padding, so that is written first.
  const int64_t filled = depth * D::kSteps * 4 / D::kWeightsPerWord;
  if (filled < layout.segments_at) {
    __builtin_memset(prepared + filled, 0, static_cast<size_t>(layout.segments_at - filled));
  }
  if constexpr (D::kInteger) {
    const float row_peak = weights.block ? 0.0f : largest_magnitude<Float32Values>(row, depth);
    store(prepared + layout.row_scale_at(), given_scale ? *given_scale : row_peak / 127.0f);
    for (int64_t first = 0; first < depth; first += kPieceWeights) {
      const int64_t count = smaller(kPieceWeights, depth - first);
      Piece piece;
      quantize_piece(row + first, count, weights.block, row_peak, scales_come_last<D>(weights), given_scale,
                     piece);
      with_unit<D>(weights.block, [&](auto unit) {
        write_piece<D, decltype(unit)>(piece, first, count, layout, weights.has_zeros, prepared);
      });
    }
  } else {
    D::write_row(row, depth, prepared);
    if constexpr (D::kPlanes > 1) sort_into_planes<D::kPlanes>(prepared, layout.segments_at);
  }
}

}  // namespace
}  // namespace moespec
