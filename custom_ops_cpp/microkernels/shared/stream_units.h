// The few-row kernel's arithmetic: one unit of a column of each stream, times a few rows.
#pragma once

#include "microkernels/shared/lookahead.h"

namespace moespec {
namespace {

static_assert(kLanes <= kScalePadding);

// A place in each stream. They are evenly spaced, so that few registers hold them all.
struct Places {
  uintptr_t first;
  uintptr_t gap;

  MOESPEC_INLINE const uint8_t* operator[](int stream) const {
    return reinterpret_cast<const uint8_t*>(first + static_cast<uintptr_t>(stream) * gap);
  }
  MOESPEC_INLINE Places operator+(int64_t bytes) const {
    return {first + static_cast<uintptr_t>(bytes), gap};
  }
  MOESPEC_INLINE void advance(int64_t bytes) { first = afresh(first + static_cast<uintptr_t>(bytes)); }
  MOESPEC_INLINE void fetch() const {
    MOESPEC_UNROLL
    for (int stream = 0; stream < kStreams; ++stream) prefetch_near(address_of((*this)[stream]));
  }
};

// What all passes of a product share.
struct Streams {
  int64_t gap, length;  // In columns. The streams overlap by what is left over.
  Places weights, scales;
  int64_t zeros_from_scales;   // In bytes, or 0 if there are no zero points.
  int64_t bytes, scale_bytes;  // of a column
  int64_t last_block;
  int block_shift;  // From the index of a smallest block to that of their scale.
  int64_t units_at, sums_at;
  int64_t out_stride;
  int64_t fetch_step;  // How far the prefetching advances for each line that is read.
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

// E4M3 codes are converted in their stored order, and a scale multiplies the sum over its part of the unit.
template <class D, class Unit, int kRows>
MOESPEC_INLINE void add_e4m3(Floats (&totals)[kRows][kStreams], Places weights, Places column_scales,
                             const uint8_t* const* rows, int64_t at, const Streams& streams) {
  constexpr int kTogether = kRows == 1 ? 4 : 2;
  const int64_t part = streams.block_shift ? Unit::kWeights : D::kSmallestBlock;
  _Pragma("GCC unroll 1") for (int64_t start = 0; start < Unit::kWeights; start += part) {
    const int64_t block = (at / 4 + start) / D::kSmallestBlock >> streams.block_shift;
    const Places scales = column_scales + 4 * smaller(block, streams.last_block);
    MOESPEC_UNROLL
    for (int first = 0; first < kStreams; first += kTogether) {
      Floats sums[kTogether][kRows] = {};
      int64_t k = start;
      do {
        MOESPEC_UNROLL
        for (int c = 0; c < kTogether; ++c) {
          Floats levels[2];
          widen_float16(load_e4m3(weights[first + c] + k), levels[0], levels[1]);
          MOESPEC_UNROLL
          for (int index = 0; index < 2 * kRows; ++index) {
            const int r = index % kRows, half = index / kRows;
            pin(sums[c][r] = multiply_add(
                    levels[half], load<Floats>(rows[r] + at + 4 * k + half * kVectorBytes), sums[c][r]));
          }
        }
      } while ((k += 2 * kLanes) < start + part);
      MOESPEC_UNROLL
      for (int index = 0; index < kTogether * kRows; ++index) {
        const int r = index % kRows, c = index / kRows;
        totals[r][first + c] =
            multiply_add(sums[c][r], splat(load<float>(scales[first + c])), totals[r][first + c]);
      }
    }
  }
}

// The sums of two neighbouring streams over a unit, merged.
template <class D, class Unit, int kRows, class Sum>
MOESPEC_INLINE void sum_two_streams(Sum (&merged)[kRows], Places weights, int first,
                                    const uint8_t* const* rows, int64_t at) {
  using Arithmetic = typename D::Arithmetic;
  Sum sums[kRows][2];
  MOESPEC_UNROLL
  for (int v = 0; v < Unit::kVectors; ++v) {
    MOESPEC_UNROLL
    for (int c = 0; c < 2; ++c) {
      Ints word = load<Ints>(weights[first + c] + v * kVectorBytes), steps[D::kSteps];
      pin(word);
      D::decode(word, Block{}, steps);
      MOESPEC_UNROLL
      for (int step = 0; step < D::kSteps; ++step) {
        MOESPEC_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Ints row = load<Ints>(rows[r] + at + (v * D::kSteps + step) * kVectorBytes);
          step_each<Arithmetic, 1>(&sums[r][c], steps + step, &row, v + step == 0);
        }
      }
      // Otherwise the rows are kept for the next stream, in registers that there are not.
      if constexpr (kRows * Unit::kVectors * D::kSteps > 2 * kTileVectors) forget_memory();
    }
  }
  MOESPEC_UNROLL
  for (int r = 0; r < kRows; ++r)
    pin(merged[r] =
            kSplitsQuads<D> ? merge_neighbours(sums[r][0], sums[r][1]) : merge_words(sums[r][0], sums[r][1]));
}

// The streams are merged while they are integers, which leaves one vector to convert and scale.
template <class D, class Unit, int kRows>
MOESPEC_INLINE void add_codes(Floats (&totals)[kRows][1], Places weights, Places column_scales,
                              const uint8_t* const* rows, int64_t at, const Streams& streams) {
  using Sum = typename D::Arithmetic::Sum;
  Sum left[kRows], right[kRows];
  sum_two_streams<D, Unit>(left, weights, 0, rows, at);
  if constexpr (kRows > 2 * kTileVectors) keep_in_memory(left);
  sum_two_streams<D, Unit>(right, weights, 2, rows, at);
  const int64_t unit = unit_at<D, Unit>(at),
                lanes_at = afresh(streams.units_at + unit * int64_t{sizeof(UnitLanes)});
  const bool has_zeros = D::kStoredZeros && streams.zeros_from_scales;
  const auto by_stream = [&](Places column, bool is_padded) __attribute__((always_inline)) {
    // Where each quad is a block, its values need only be transposed.
    if (D::kBits == 4 && Unit::kIsSmall && is_padded && (!D::kLargeBlocks || streams.block_shift == 0)) {
      const Places own = column + 4 * Unit::kParts * unit;
      return interleave_first_halves(interleave_first_halves(load<Floats>(own[0]), load<Floats>(own[2])),
                                     interleave_first_halves(load<Floats>(own[1]), load<Floats>(own[3])));
    }
    Floats each[kStreams];
    read_scales<D, Unit>(column, unit, streams, each);
    const Ints stream = lane_numbers() & 3;
    return stream < 2 ? (stream == 0 ? each[0] : each[1]) : (stream == 2 ? each[2] : each[3]);
  };
  Floats sums[kRows];
  MOESPEC_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const Sum starts = load<Sum>(rows[r] + lanes_at + offsetof(UnitLanes, starts));
    sums[r] = to_floats(D::Arithmetic::widen(merge_pairs(left[r], right[r]) + starts));
  }
  if (has_zeros) {
    const Floats shifts = float{D::kMiddle} - by_stream(column_scales + streams.zeros_from_scales, true);
    const int64_t sums_at = streams.sums_at + unit * kVectorBytes;
    MOESPEC_UNROLL
    for (int r = 0; r < kRows; ++r)
      sums[r] = with_zero_points(sums[r], shifts, load<Floats>(rows[r] + sums_at));
  }
  const Floats scales = by_stream(column_scales, has_zeros || !D::kLargeBlocks);
  MOESPEC_UNROLL
  for (int r = 0; r < kRows; ++r) {
    totals[r][0] =
        fold(totals[r][0], sums[r], scales, load<Floats>(rows[r] + lanes_at + offsetof(UnitLanes, scales)));
  }
}

// In blocks of 16 a quad of lanes holds two sums of a stream, so each pair of streams has a vector.
template <class D, class Unit, int kRows>
MOESPEC_INLINE void add_split_quads(Floats (&totals)[kRows][2], Places weights, Places column_scales,
                                    const uint8_t* const* rows, int64_t at, const Streams& streams) {
  using Sum = typename D::Arithmetic::Sum;
  const int64_t unit = unit_at<D, Unit>(at),
                lanes_at = afresh(streams.units_at + unit * int64_t{sizeof(UnitLanes)});
  const Places own = column_scales + 4 * Unit::kParts * unit;
  MOESPEC_UNROLL
  for (int pair = 0; pair < 2; ++pair) {
    Sum sums[kRows];
    sum_two_streams<D, Unit>(sums, weights, 2 * pair, rows, at);
    const Floats scales =
        interleave_first_halves(load<Floats>(own[2 * pair]), load<Floats>(own[2 * pair + 1]));
    MOESPEC_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const uint8_t* lanes = rows[r] + lanes_at;
      const Ints sum = D::Arithmetic::widen(sums[r] + load<Sum>(lanes + offsetof(UnitLanes, starts)));
      totals[r][pair] =
          fold(totals[r][pair], to_floats(sum), scales, load<Floats>(lanes + offsetof(UnitLanes, scales)));
    }
  }
}

}  // namespace
}  // namespace moespec
