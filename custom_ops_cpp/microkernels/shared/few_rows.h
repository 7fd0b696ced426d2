// The product of a few rows with [N,K] weights, which go from memory straight to the arithmetic. Here the
// lanes of a vector run along K, and are added up at the end.
//
// A core reads memory fastest as several long streams. So the product's columns are cut into kStreams runs,
// and one column of each is multiplied at a time.
#pragma once

#include "microkernels/shared/lookahead.h"

namespace moespec {
namespace {

// As many rows as the registers serve. More take several passes over the same columns.
template <class D>
constexpr int kPassRows = D::kCodes ? 4 : 3 * kTileVectors / 2;

// Beyond this many rows, repacking the weights pays.
template <class D>
constexpr int most_few_rows() {
  if (!D::kCodes) return 12;
  return D::kInteger && D::kBits == 8 ? 8 : 4;
}

// One column of each stream.
struct Columns {
  const uint8_t* weights[kStreams];
  const float* scales[kStreams];
};

// What all passes of a product share.
struct Streams {
  int64_t starts[kStreams];  // Each stream's first column, counted from the product's.
  Columns first;
  int64_t bytes;       // of a column
  int64_t scale_step;  // From one column's scales to the next's.
  int64_t last_block;
  int block_shift;  // From the index of 32 weights to that of their scale.
  int64_t segments_at, lane_starts_at;
  int32_t flip;
  int64_t out_stride;
  int64_t fetch_step;  // How far the prefetching advances for each line that is read.
};

// Some rows, and some consecutive columns of each stream.
struct Pass {
  const uint8_t* const* rows;
  float* out;
  int64_t first, end;
  int64_t fetch_from;  // In bytes from the start of a stream.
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
    }
    MOESPEC_UNROLL
    for (int c = 0; c < kStreams; ++c) {
      const Ints weights =
          D::load_step(columns.weights[c] + at + step / D::kSteps * kVectorBytes, step % D::kSteps);

      MOESPEC_UNROLL
      for (int r = 0; r < kRows; ++r) totals[r][c] = D::Arithmetic::step(totals[r][c], weights, values[r]);
    }
    asm volatile("" ::: "memory");  // Loading a word again for its next step is cheaper than a spill.
  }
}

template <class D, class Unit, int kRows>
MOESPEC_INLINE void add_codes(Floats (&totals)[kRows][kStreams], const Columns& columns,
                              const uint8_t* const* rows, int64_t at, const Streams& streams) {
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
      starts[r] = load<typename Arithmetic::Partial>(rows[r] + streams.lane_starts_at + unit * kVectorBytes);
      row_scales[r] = lane_scales<Unit, sizeof(Segment)>(rows[r] + streams.segments_at, first,
                                                         streams.block_shift, streams.last_block);
    }
  }
  MOESPEC_UNROLL
  for (int c = 0; c < kStreams; ++c) {
    typename Arithmetic::Partial partials[kRows];
    MOESPEC_UNROLL
    for (int r = 0; r < kRows; ++r) {
      partials[r] = starts[r];
      if constexpr (kRows * Unit::kVectors * D::kSteps > kTileVectors + 2) values[r] = afresh(values[r]);
    }
    const uint8_t* codes = columns.weights[c] + at;
    const Floats scales =
        lane_scales<Unit, sizeof(float)>(columns.scales[c], first, streams.block_shift, streams.last_block);
    const auto add_vector = [&](int v) __attribute__((always_inline)) {
      Ints word = load<Ints>(codes + v * kVectorBytes), steps[D::kSteps];
      if constexpr (D::kInteger && D::kBits == 8) word ^= streams.flip;
      D::decode(word, scales, steps);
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
    MOESPEC_UNROLL
    for (int r = 0; r < kRows; ++r) {
      totals[r][c] = fold<Arithmetic>(totals[r][c], Arithmetic::to_sum(partials[r]), scales, row_scales[r]);
    }
  }
}

// Multiplies one column of each stream. Prefetching starts `ahead` bytes into each.
template <class D, class Unit, int kRows>
MOESPEC_INLINE void multiply_columns(Floats (&totals)[kRows][kStreams], Columns columns,
                                     const uint8_t* const* rows, const Streams& streams, int64_t ahead) {
  constexpr int64_t kBytes = Unit::kVectors * kVectorBytes;
  const int64_t whole_bytes = streams.bytes & -kBytes;
  // A last, short unit is read from a padded copy. It is made first, because a call would spill the totals.
  alignas(kLineBytes) uint8_t tails[kStreams][kBytes];
  if (__builtin_expect(whole_bytes < streams.bytes, 0)) {
    MOESPEC_UNROLL
    for (int c = 0; c < kStreams; ++c) {
      copy_padded(columns.weights[c] + whole_bytes, streams.bytes - whole_bytes, tails[c], kBytes);
    }
  }
  MOESPEC_UNROLL
  for (int index = 0; index < kRows * kStreams; ++index)
    totals[index / kStreams][index % kStreams] = Floats{};
  for (int64_t at = 0, end = whole_bytes;; end += kBytes) {
    for (; at < end; at += kBytes) {
      const int lines = kBytes >= kLineBytes ? kBytes / kLineBytes : at % kLineBytes == 0;
      for (int line = 0; line < lines; ++line, ahead += streams.fetch_step) {
        MOESPEC_UNROLL
        for (int c = 0; c < kStreams; ++c) prefetch_near(address_of(columns.weights[c]) + ahead);
      }
      if constexpr (D::kCodes) {
        add_codes<D, Unit, kRows>(totals, columns, rows, at, streams);
      } else {
        add_floats<D, kRows>(totals, columns, rows, at);
      }
    }
    if (__builtin_expect(at >= streams.bytes, 1)) return;

    MOESPEC_UNROLL
    for (int c = 0; c < kStreams; ++c) {
      columns.weights[c] = reinterpret_cast<const uint8_t*>(address_of(tails[c]) - at);
    }
  }
}

template <class D, class Unit, int kRows>
void run_pass(const Streams& streams, const Pass& pass) {
  const uint8_t* rows[kRows];
  for (int r = 0; r < kRows; ++r) rows[r] = pass.rows[r];
  const int64_t fetched_per_column = streams.bytes * streams.fetch_step / kLineBytes;
  for (int64_t t = pass.first; t < pass.end; ++t) {
    Columns columns;
    MOESPEC_UNROLL
    for (int c = 0; c < kStreams; ++c) {
      columns.weights[c] = afresh(streams.first.weights[c] + t * streams.bytes);
      if constexpr (D::kCodes) {
        columns.scales[c] = afresh(streams.first.scales[c] + t * streams.scale_step);
        prefetch_near(address_of(columns.scales[c]) + 4 * streams.scale_step + 2 * kLineBytes);
      }
    }
    Floats totals[kRows][kStreams];
    const int64_t ahead = pass.fetch_from + (t - pass.first) * fetched_per_column - t * streams.bytes;
    multiply_columns<D, Unit, kRows>(totals, columns, rows, streams, ahead);
    float* out = pass.out + t;
    MOESPEC_UNROLL
    for (int r = 0; r < kRows; ++r, out = afresh(out + streams.out_stride)) {
      float sums[kStreams];
      sum_lanes_of_four(totals[r], sums);
      MOESPEC_UNROLL
      for (int c = 0; c < kStreams; ++c) out[streams.starts[c]] = sums[c];
    }
  }
}

template <class D, class Unit, int kRows = kPassRows<D>>
MOESPEC_INLINE auto pass_for(int64_t rows) -> void (*)(const Streams&, const Pass&) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return pass_for<D, Unit, kRows - 1>(rows);
  }
  return run_pass<D, Unit, kRows>;
}

template <class D>
Streams streams_of(const Product& product, int64_t run, int64_t passes) {
  static constexpr float kOne = 1.0f;
  const Matrix& weights = product.weights;
  const RowLayout<D> layout(weights.depth, weights.block);
  const int64_t blocks = weights.block ? weights.depth / weights.block : 1;
  const bool scales_last = D::kInteger && !weights.block;
  Streams streams{};
  for (int c = 0; c < kStreams; ++c) {
    streams.starts[c] = smaller(c * run, product.columns - run);  // The last may overlap the one before.
    const int64_t column = product.column + streams.starts[c];
    streams.first.weights[c] = weights.data + column * weights.stride;
    if constexpr (D::kCodes) streams.first.scales[c] = scales_last ? &kOne : weights.scales + column * blocks;
  }
  streams.bytes = weights.stride;
  streams.scale_step = scales_last ? 0 : blocks;
  streams.last_block = blocks - 1;
  streams.block_shift = weights.block ? __builtin_ctzll(weights.block / 32) : kOneBlockShift;
  streams.segments_at = layout.segments_at;
  streams.lane_starts_at = layout.lane_starts_at;
  streams.flip = sign_flip<D>(weights);
  streams.out_stride = product.out_stride;
  streams.fetch_step = divide_up(kLineBytes, passes);
  return streams;
}

template <class D, class Unit>
void stream_columns(const Product& product) {
  constexpr int64_t kFetchDistance = 6 * kLineBytes, kBatchBytes = 1024;
  const int64_t passes = divide_up(product.row_count, kPassRows<D>);
  const int64_t height = product.row_count / passes, taller = product.row_count % passes;
  const int64_t run = divide_up(product.columns, kStreams);
  const Streams streams = streams_of<D>(product, run, passes);
  // A single pass fetches just ahead of itself. Several reread a batch of columns, and each fetches a share
  // of the next.
  const int64_t batch = passes == 1 ? run : divide_up(kBatchBytes, streams.bytes);
  for (int64_t first = 0; first < run; first += batch) {
    const int64_t end = smaller(first + batch, run);
    for (int64_t index = 0, row = 0; index < passes; ++index) {
      const int64_t rows = height + (index < taller);
      const int64_t share = index * batch * streams.bytes * streams.fetch_step / kLineBytes;
      const int64_t fetch_from = passes == 1 ? kFetchDistance : end * streams.bytes + share;
      pass_for<D, Unit>(rows)(
          streams, {product.rows + row, product.out + row * product.out_stride, first, end, fetch_from});
      row += rows;
    }
  }
}

template <class D>
void multiply_few_rows(const Product& product) {
  with_unit<D>(product.weights.block, [&](auto unit) { stream_columns<D, decltype(unit)>(product); });
}

}  // namespace
}  // namespace moespec
