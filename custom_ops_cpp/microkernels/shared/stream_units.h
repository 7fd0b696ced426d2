// The few-row kernel's arithmetic: one unit of a column of each stream, times a few rows.
#pragma once

#include "microkernels/shared/lookahead.h"
#include "microkernels/shared/prepared_row.h"

namespace moespec {
namespace {

// What all passes of a product share.
struct Streams {
  int64_t gap, length;  // In columns. The streams overlap by what is left over.
  Places weights, scales;
  int64_t zeros_from_scales;   // In bytes, or 0 if there are no zero points.
  int64_t bytes, scale_bytes;  // of a column
  int64_t last_block;
  int block_shift;  // From the index of a smallest block to that of their scale.
  int64_t out_stride;
  int64_t fetch_step;  // How far the prefetching advances for each line that is read.
  bool bypasses_caches;
};

// From a place in a prepared row.
template <class D, class Unit>
MOESPEC_INLINE int64_t unit_at(int64_t at) {
  return static_cast<int64_t>(static_cast<uint64_t>(at) / (Unit::kVectors * kVectorBytes * D::kSteps));
}

// The scale, or the zero point, of each lane of a unit.
template <class D, class Unit>
MOESPEC_INLINE void read_scales(Places column, int64_t unit, const Streams& streams,
                                Floats (&scales)[kStreams]) {
  const int64_t first = unit * (Unit::kWeights / D::kSmallestBlock);
  const Ints lanes = lane_numbers();
  MOESPEC_UNROLL
  for (int part = 0; part < Unit::kParts; ++part) {
    const int64_t block = (first + part) >> streams.block_shift;
    const Places at = column + 4 * (part ? smaller(block, streams.last_block) : block);
    MOESPEC_UNROLL
    for (int c = 0; c < kStreams; ++c) {
      Floats scale = splat(load<float>(at[c]));
      pin(scale);
      scales[c] = part == 0 ? scale : lanes >= part * kLanes / Unit::kParts ? scale : scales[c];
    }
  }
}

template <class D, int kRows>
MOESPEC_INLINE void add_floats(Floats (&totals)[kRows][kStreams], Places weights, const uint8_t* const* rows,
                               int64_t at) {
  MOESPEC_UNROLL
  for (int step = 0; step < kLineBytes / kVectorBytes * D::kSteps; ++step) {
    Ints values[kRows];
    MOESPEC_UNROLL
    for (int r = 0; r < kRows; ++r) values[r] = load<Ints>(rows[r] + at + step * kVectorBytes);
    MOESPEC_UNROLL
    for (int c = 0; c < kStreams; ++c) {
      const Ints decoded = D::load_step(weights[c] + step / D::kSteps * kVectorBytes, step % D::kSteps);
      MOESPEC_UNROLL
      for (int r = 0; r < kRows; ++r) totals[r][c] = D::Arithmetic::step(totals[r][c], decoded, values[r]);
    }
    forget_memory();  // Loading a word again for its next step is cheaper than a spill.
  }
}

template <class D, class Unit, int kRows>
MOESPEC_INLINE void add_codes_as_floats(Floats (&totals)[kRows][kStreams], Places weights,
                                        Places column_scales, const uint8_t* const* rows, int64_t at,
                                        const Streams& streams) {
  Floats scales[kStreams], zeros[kStreams];
  read_scales<D, Unit>(column_scales, unit_at<D, Unit>(at), streams, scales);
  if constexpr (Unit::kHasZeros)
    read_scales<D, Unit>(column_scales + streams.zeros_from_scales, unit_at<D, Unit>(at), streams, zeros);
  // Enough streams at once for four sums, which then do not wait for each other.
  constexpr int kTogether = kRows == 1 ? 4 : 2;
  MOESPEC_UNROLL
  for (int first = 0; first < kStreams; first += kTogether) {
    Floats sums[kTogether][kRows] = {};
    _Pragma("GCC unroll 1") for (int v = 0; v < Unit::kVectors; ++v) {
      Words fields[kTogether][D::kUnpacked];
      MOESPEC_UNROLL
      for (int c = 0; c < kTogether; ++c)
        D::unpack(load<Ints>(weights[first + c] + v * kVectorBytes), fields[c]);
      MOESPEC_UNROLL
      for (int step = 0; step < D::kSteps; ++step) {
        MOESPEC_UNROLL
        for (int c = 0; c < kTogether; ++c) {
          const Block block{scales[first + c],
                            Unit::kHasZeros ? truncated(zeros[first + c]) : splat(D::kMiddle)};
          Ints decoded = D::kStoredZeros && !Unit::kHasZeros
                             ? D::decode_centred_step(fields[c][0], block.scales, step)
                             : D::decode_step(fields[c], block, step);
          pin(decoded);
          MOESPEC_UNROLL
          for (int r = 0; r < kRows; ++r) {
            const Ints row = load<Ints>(rows[r] + at + (v * D::kSteps + step) * kVectorBytes);
            pin(sums[c][r] = D::Arithmetic::step(sums[c][r], decoded, row));
          }
        }
      }
    }
    MOESPEC_UNROLL
    for (int index = 0; index < kTogether * kRows; ++index)
      totals[index % kRows][first + index / kRows] += sums[index / kRows][index % kRows];
  }
}

// Decoding a NaN code would cost four more instructions a vector. So it is read as a number, and shows in
// `peaks` as kDoubledE4m3Nan.
template <class D, class Unit, int kRows>
MOESPEC_INLINE void add_e4m3(Floats (&totals)[kRows][kStreams], Bytes& peaks, Places weights,
                             Places column_scales, const uint8_t* const* rows, int64_t at,
                             const Streams& streams) {
  constexpr int kTogether = kRows == 1 ? 4 : kRows == 2 ? 2 : 1;
  // A vector's halves are summed apart, so that the sums wait less and can differ in scale.
  constexpr int64_t kHalfWeights = Unit::kVectorWeights / 2;
  constexpr bool kHalvesDiffer = Unit::kParts > 1;
  MOESPEC_UNROLL
  for (int first = 0; first < kStreams; first += kTogether) {
    Floats sums[kTogether][kRows][2] = {};
    _Pragma("GCC unroll 1") for (int64_t k = 0; k < Unit::kWeights; k += Unit::kVectorWeights) {
      // Two streams at a time, as each code passes through a long chain of instructions.
      constexpr int kPair = smaller(2, kTogether);
      MOESPEC_UNROLL
      for (int index = 0; index < 2 * kTogether / kPair; ++index) {
        const int parity = index * kPair / kTogether, pair = index * kPair % kTogether;
        Floats levels[kPair][2];
        MOESPEC_UNROLL
        for (int c = 0; c < kPair; ++c) {
          const Ints word = load<Ints>(weights[first + pair + c] + k);
          const Bytes doubled = as<Bytes>(word) + as<Bytes>(word);
          if (parity) pin(peaks = doubled > peaks ? doubled : peaks);
          widen_float16(D::halves_of(word, parity), levels[c][0], levels[c][1]);
          pin(levels[c][0]);
          pin(levels[c][1]);
        }
        MOESPEC_UNROLL
        for (int each = 0; each < 2 * kPair * kRows; ++each) {
          const int r = each % kRows, half = each / kRows % 2, c = each / kRows / 2;
          const Floats row = load<Floats>(rows[r] + at + 4 * k + (2 * parity + half) * kVectorBytes);
          Floats& sum = sums[pair + c][r][kHalvesDiffer || kTogether < 4 ? half : 0];
          pin(sum = multiply_add(levels[c][half], row, sum));
        }
        if constexpr (kTileVectors == 2) forget_memory();  // No registers are left to keep the rows.
      }
    }
    if constexpr (kRows > 1) keep_in_memory(totals);
    MOESPEC_UNROLL
    for (int half = 0; half <= kHalvesDiffer; ++half) {
      const int64_t block = (at / 4 + half * kHalfWeights) / D::kSmallestBlock >> streams.block_shift;
      const Places scales = column_scales + 4 * smaller(block, streams.last_block);
      MOESPEC_UNROLL
      for (int index = 0; index < kTogether * kRows; ++index) {
        const int r = index % kRows, c = index / kRows;
        const Floats sum = kHalvesDiffer || kTogether == 4 ? sums[c][r][half] : sums[c][r][0] + sums[c][r][1];
        totals[r][first + c] = multiply_add(sum, splat(load<float>(scales[first + c])), totals[r][first + c]);
      }
    }
    if constexpr (kRows > 1) keep_in_memory(totals);
  }
}

}  // namespace
}  // namespace moespec
