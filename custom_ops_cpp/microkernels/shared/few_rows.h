// The product of a few rows with [N,K] weights, which go from memory straight to the arithmetic. Here the
// lanes of a vector run along K, and are added up at the end.
//
// A core reads memory fastest as several long streams. So the product's columns are cut into kStreams runs,
// and one column of each is multiplied at a time.
#pragma once

#include "microkernels/shared/lookahead.h"

namespace moespec {
namespace {

// As many rows as the registers serve.
template <class D>
constexpr int kPassRows = D::kCodes           ? 4
                          : kTileVectors == 4 ? 6
                                              : 3;

// Beyond this many rows, repacking the weights pays.
template <class D>
constexpr int kFewRows = !D::kCodes                     ? 12
                         : D::kInteger && D::kBits == 8 ? 8
                                                        : 4;

constexpr int64_t kFetchDistance = 6 * kLineBytes;

// One column of each stream.
struct Columns {
  const uint8_t* weights[kStreams];
  const float* scales[kStreams];
};

// What one pass over the columns shares with the next.
struct Pass {
  int64_t bytes;       // of a column
  int64_t last_block;  // The index of a column's last scale.
  int block_shift;     // From an index of 32 weights to that of their scale.
  int64_t segments_at, lane_starts_at;

  uintptr_t ahead,
      speed;  // The next byte to fetch, from the column's first, and its advance for each line read.
};

// The scale of each lane of a unit, whose first 32 weights are those numbered `first`.
template <class Unit, int kPitch>
MOESPEC_INLINE Floats lane_scales(const void* scales, int64_t first, int shift, int64_t last) {
  const auto at = [&](int64_t index) {
    return splat(load<float>(static_cast<const char*>(scales) + index * kPitch));
  };
  Floats values = at(first >> shift);
  Ints lanes;
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  MOESPEC_UNROLL
  for (int part = 1; part < Unit::kParts; ++part) {
    values = lanes >= part * kLanes / Unit::kParts ? at(smaller((first + part) >> shift, last)) : values;
  }
  return values;
}

template <class D, int kRows>
MOESPEC_INLINE void add_floats(Floats (&totals)[kRows][kStreams], const Columns& columns,
                               const uint8_t* const* rows, int64_t at) {
  MOESPEC_UNROLL
  for (int step = 0; step < kLineBytes / kVectorBytes * D::kSteps; ++step) {
    Ints values[kRows];
    MOESPEC_UNROLL
    for (int r = 0; r < kRows; ++r) {
      values[r] = load<Ints>(rows[r] + at * D::kSteps + step * kVectorBytes);
      pin(values[r]);
    }
    MOESPEC_UNROLL
    for (int c = 0; c < kStreams; ++c) {
      Ints weights =
          D::load_step(columns.weights[c] + at + step / D::kSteps * kVectorBytes, step % D::kSteps);
      if constexpr (kRows > 1) pin(weights);
      MOESPEC_UNROLL
      for (int r = 0; r < kRows; ++r) totals[r][c] = D::Arithmetic::step(totals[r][c], weights, values[r]);
    }
    asm volatile("" ::: "memory");  // Loading a word again for its next step is cheaper than a spill.
  }
}

template <class D, class Unit, int kRows>
MOESPEC_INLINE void add_codes(Floats (&totals)[kRows][kStreams], const Columns& columns,
                              const uint8_t* const* rows, int64_t at, const Pass& pass, int32_t flip) {
  using Arithmetic = typename D::Arithmetic;
  const auto unit = static_cast<int64_t>(static_cast<uint64_t>(at) / (Unit::kVectors * kVectorBytes));
  const int64_t first = unit * (Unit::kWeights / 32);
  const uint8_t* values[kRows];
  typename Arithmetic::Partial starts[kRows] = {};
  Floats row_scales[kRows] = {};
  MOESPEC_UNROLL
  for (int r = 0; r < kRows; ++r) {
    values[r] = rows[r] + at * D::kSteps;
    if constexpr (D::kInteger) {
      starts[r] = load<typename Arithmetic::Partial>(rows[r] + pass.lane_starts_at + unit * kVectorBytes);
      row_scales[r] = lane_scales<Unit, sizeof(Segment)>(rows[r] + pass.segments_at, first, pass.block_shift,
                                                         pass.last_block);
    }
  }
  MOESPEC_UNROLL
  for (int c = 0; c < kStreams; ++c) {
    typename Arithmetic::Partial partials[kRows];
    MOESPEC_UNROLL
    for (int r = 0; r < kRows; ++r) {
      partials[r] = starts[r];
      if constexpr (kRows * Unit::kVectors * D::kSteps > 2 * kTileVectors) values[r] = afresh(values[r]);
    }
    const uint8_t* codes = columns.weights[c] + at;
    const auto add_vector = [&](int v) __attribute__((always_inline)) {
      Ints word = load<Ints>(codes + v * kVectorBytes), steps[D::kSteps];
      if constexpr (D::kInteger && D::kBits == 8) word ^= flip;
      D::decode(word, splat(1.0f), steps);
      MOESPEC_UNROLL
      for (int step = 0; step < D::kSteps; ++step) {
        MOESPEC_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Ints row = load<Ints>(values[r] + (v * D::kSteps + step) * kVectorBytes);
          partials[r] = Arithmetic::step(partials[r], steps[step], row);
          if constexpr (D::kInteger) pin(partials[r]);
        }
      }
    };
    if constexpr (D::kInteger) {
      MOESPEC_UNROLL
      for (int v = 0; v < Unit::kVectors; ++v) add_vector(v);
    } else {
      _Pragma("GCC unroll 1") for (int v = 0; v < Unit::kVectors; ++v) add_vector(v);
    }
    const Floats scales =
        lane_scales<Unit, sizeof(float)>(columns.scales[c], first, pass.block_shift, pass.last_block);
    MOESPEC_UNROLL
    for (int r = 0; r < kRows; ++r) {
      if constexpr (D::kInteger) {
        totals[r][c] = fold<Arithmetic>(totals[r][c], Arithmetic::to_sum(partials[r]), scales, row_scales[r]);
      } else {
        totals[r][c] = multiply_add(partials[r], scales, totals[r][c]);
      }
    }
  }
}

__attribute__((noinline, cold)) void copy_tails(const Columns& columns, int64_t at, int64_t bytes,
                                                uint8_t* to, int64_t pitch) {
  __builtin_memset(to, 0, static_cast<size_t>(kStreams * pitch));
  for (int c = 0; c < kStreams; ++c)
    __builtin_memcpy(to + c * pitch, columns.weights[c] + at, static_cast<size_t>(bytes));
}

// Writes the products of kRows rows with one column of each stream.
template <class D, class Unit, int kRows>
__attribute__((noinline)) void multiply_columns(const Columns& given, const uint8_t* const* row_list,
                                                Pass& shared_pass, int32_t flip, float (*results)[kStreams]) {
  constexpr int64_t kBytes = Unit::kVectors * kVectorBytes;
  const Pass pass = shared_pass;
  Columns columns = given;
  const uint8_t* rows[kRows];
  for (int r = 0; r < kRows; ++r) rows[r] = row_list[r];
  Floats totals[kRows][kStreams] = {};
  uintptr_t ahead = pass.ahead;
  alignas(kLineBytes) uint8_t tails[kStreams][kBytes];

  for (int64_t at = 0, end = pass.bytes / kBytes * kBytes;; end += kBytes) {
    for (; at < end; at += kBytes) {
      for (int64_t line = 0; line < kBytes && (kBytes >= kLineBytes || at % kLineBytes == 0);
           line += kLineBytes) {
        MOESPEC_UNROLL
        for (int c = 0; c < kStreams; ++c)
          prefetch_near(reinterpret_cast<uintptr_t>(columns.weights[c]) + ahead);
        ahead += pass.speed;
      }
      if constexpr (D::kCodes) {
        add_codes<D, Unit, kRows>(totals, columns, rows, at, pass, flip);
      } else {
        add_floats<D, kRows>(totals, columns, rows, at);
      }
    }
    if (__builtin_expect(at >= pass.bytes, 1)) break;
    // The last, short unit is read from a copy that is padded with zeros.
    copy_tails(given, at, pass.bytes - at, tails[0], kBytes);
    MOESPEC_UNROLL
    for (int c = 0; c < kStreams; ++c) {
      columns.weights[c] = reinterpret_cast<const uint8_t*>(reinterpret_cast<uintptr_t>(tails[c]) - at);
    }
  }
  shared_pass.ahead = ahead;
  MOESPEC_UNROLL
  for (int r = 0; r < kRows; ++r) sum_lanes_of_four(totals[r], results[r]);
}

template <class D, class Unit, int kRows = kPassRows<D>>
MOESPEC_INLINE void multiply_some_rows(int64_t count, const Columns& columns, const uint8_t* const* rows,
                                       Pass& pass, int32_t flip, float (*results)[kStreams]) {
  if (count == kRows) return multiply_columns<D, Unit, kRows>(columns, rows, pass, flip, results);
  if constexpr (kRows > 1) multiply_some_rows<D, Unit, kRows - 1>(count, columns, rows, pass, flip, results);
}

template <class D, class Unit>
void stream_columns(const Product& product) {
  constexpr int kWholeRow = 62;
  constexpr float kOne = 1.0f;
  const Matrix& weights = product.weights;
  const RowLayout<D> layout(weights.depth, weights.block);
  const int64_t blocks = weights.block ? weights.depth / weights.block : 1;
  const int32_t flip = sign_flip<D>(weights);
  Pass pass{};
  pass.bytes = weights.stride;
  pass.last_block = blocks - 1;
  pass.block_shift = weights.block ? __builtin_ctzll(weights.block / 32) : kWholeRow;
  pass.segments_at = layout.segments_at;
  pass.lane_starts_at = layout.lane_starts_at;

  // One pass fetches just ahead of itself. Several, which reread their columns, share the fetching of the
  // next.
  const int64_t passes = divide_up(product.row_count, kPassRows<D>);
  const int64_t height = product.row_count / passes, taller = product.row_count % passes;
  const int64_t distance = passes == 1 ? kFetchDistance : weights.stride;
  pass.speed = static_cast<uintptr_t>(divide_up(kLineBytes, passes));

  const int64_t run = divide_up(product.columns, kStreams);
  for (int64_t t = 0; t < run; ++t) {
    int64_t offsets[kStreams];
    Columns columns;
    for (int c = 0; c < kStreams; ++c) {
      offsets[c] = smaller(c * run + t, product.columns - 1);  // Past the end, the last column is repeated.
      const int64_t column = product.column + offsets[c];
      columns.weights[c] = weights.data + column * weights.stride;
      if constexpr (D::kCodes) {
        columns.scales[c] = D::kInteger && !weights.block ? &kOne : weights.scales + column * blocks;
        const uintptr_t next = reinterpret_cast<uintptr_t>(columns.scales[c] + 1) + 4 * blocks + kLineBytes;
        for (int64_t byte = 0; byte < 4 * blocks; byte += kLineBytes) prefetch_near(next + byte);
      }
    }
    pass.ahead = static_cast<uintptr_t>(distance);
    for (int64_t index = 0, row = 0; index < passes; ++index) {
      const int64_t count = height + (index < taller);
      float results[kPassRows<D>][kStreams];
      multiply_some_rows<D, Unit>(count, columns, product.rows + row, pass, flip, results);
      for (int64_t r = 0; r < count; ++r, ++row) {
        for (int c = 0; c < kStreams; ++c) product.out[row * product.out_stride + offsets[c]] = results[r][c];
      }
    }
  }
}

template <class D>
void multiply_few_rows(const Product& product) {
  with_unit<D>(product.weights.block, [&](auto unit) { stream_columns<D, decltype(unit)>(product); });
}

}  // namespace
}  // namespace moespec
