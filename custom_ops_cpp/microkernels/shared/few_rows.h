// The product of a few rows with [N,K] weights, which go from memory straight to the arithmetic. Here the
// lanes of a vector run along K, and are added up at the end.
//
// A core reads memory fastest as several long streams. So the product's columns are cut into kStreams runs,
// and one column of each is multiplied at a time.
#pragma once

#include "microkernels/shared/stream_units.h"

namespace moespec {
namespace {

// As many rows as the registers serve, and no more than most_few_rows sends here. More take several passes
// over the same columns.
template <class D, class Unit>
constexpr int pass_rows() {
  if (!D::kCodes) return 3 * kTileVectors / 2;
  return Unit::kHasZeros ? 2 : D::kLargeBlocks ? 4 : 3;
}

// Some rows, and some consecutive columns of each stream.
struct Pass {
  const uint8_t* const* rows;
  float* out;
  int64_t first, end;
  int64_t fetch_from;  // In bytes from the start of a stream.
};

// Multiplies one column of each stream, and prefetches from `ahead` on.
template <class D, class Unit, int kRows>
MOESPEC_INLINE void multiply_columns(Floats (&totals)[kRows][kStreams], [[maybe_unused]] Bytes& peaks,
                                     Places weights, Places scales, const uint8_t* const* rows,
                                     const Streams& streams, uintptr_t ahead) {
  constexpr int64_t kBytes = Unit::kVectors * kVectorBytes;
  // A last, short unit is read from a padded copy, made first because a call would spill the totals.
  const int64_t whole_bytes = streams.bytes & -kBytes;
  alignas(kLineBytes) uint8_t tails[kStreams][kBytes];
  if (__builtin_expect(whole_bytes < streams.bytes, 0)) {
    for (int c = 0; c < kStreams; ++c) {
      copy_padded<D>(weights[c] + whole_bytes, streams.bytes - whole_bytes, tails[c], kBytes);
    }
  }
  MOESPEC_UNROLL
  for (int index = 0; index < kRows * kStreams; ++index) totals[index % kRows][index / kRows] = Floats{};
  for (int64_t at = 0, end = whole_bytes * D::kSteps;; end += kBytes * D::kSteps) {
    for (; at < end; at = afresh(at + kBytes * D::kSteps), weights.advance(kBytes)) {
      MOESPEC_UNROLL
      for (int64_t line = 0; line < kBytes; line += kLineBytes) {
        Places{ahead, weights.gap}.fetch(streams.bypasses_caches);
        ahead = afresh(ahead + static_cast<uintptr_t>(streams.fetch_step / divide_up(kLineBytes, kBytes)));
      }
      if constexpr (D::kE4m3) {
        add_e4m3<D, Unit, kRows>(totals, peaks, weights, scales, rows, at, streams);
      } else if constexpr (D::kCodes) {
        add_codes_as_floats<D, Unit, kRows>(totals, weights, scales, rows, at, streams);
      } else {
        add_floats<D, kRows>(totals, weights, rows, at);
      }
    }
    if (__builtin_expect(at >= streams.bytes * D::kSteps, 1)) break;
    weights = {address_of(tails), kBytes};
  }
}

// For a pass whose `peaks` show a NaN code, and so seldom.
[[maybe_unused]] __attribute__((noinline)) void mark_nan_columns(const Streams& streams, const Pass& pass,
                                                                 int rows) {
  for (int c = 0; c < kStreams; ++c) {
    for (int64_t t = pass.first; t < pass.end; ++t) {
      const uint8_t* codes = streams.weights[c] + t * streams.bytes;
      bool has_nan = false;
      for (int64_t k = 0; k < streams.bytes; ++k)
        has_nan |= static_cast<uint8_t>(2 * codes[k]) == kDoubledE4m3Nan;
      for (int r = 0; has_nan && r < rows; ++r)
        pass.out[r * streams.out_stride + c * streams.gap + t] = __builtin_nanf("");
    }
  }
}

template <class D, class Unit, int kRows>
void run_pass(const Streams& streams, const Pass& pass) {
  const uint8_t* rows[kRows];
  for (int r = 0; r < kRows; ++r) rows[r] = pass.rows[r];
  const int64_t fetched_per_column = streams.bytes * streams.fetch_step / kLineBytes;
  Bytes peaks{};
  for (int64_t t = pass.first; t < pass.end; ++t) {
    const Places scales = streams.scales + t * streams.scale_bytes;
    if constexpr (D::kCodes) (scales + (4 * streams.scale_bytes + 2 * kLineBytes)).fetch();
    const uintptr_t ahead =
        (streams.weights + (pass.fetch_from + (t - pass.first) * fetched_per_column)).first;
    Floats totals[kRows][kStreams];
    multiply_columns<D, Unit, kRows>(totals, peaks, streams.weights + t * streams.bytes, scales, rows,
                                     streams, ahead);
    float* out = pass.out + t;
    MOESPEC_UNROLL
    for (int r = 0; r < kRows; ++r, out = afresh(out + streams.out_stride)) {
      float sums[kStreams];
      sum_quads(merge_pairs(merge_words(totals[r][0], totals[r][1]), merge_words(totals[r][2], totals[r][3])),
                sums);
      MOESPEC_UNROLL
      for (int c = 0; c < kStreams; ++c) out[c * streams.gap] = sums[c];
    }
  }
  if constexpr (D::kE4m3) {
    uint8_t bytes[kVectorBytes];
    store(bytes, peaks);
    bool has_nan = false;
    for (const uint8_t peak : bytes) has_nan |= peak == kDoubledE4m3Nan;
    if (has_nan) mark_nan_columns(streams, pass, kRows);
  }
}

template <class D, class Unit, int kRows = pass_rows<D, Unit>()>
MOESPEC_INLINE auto pass_for(int64_t rows) -> void (*)(const Streams&, const Pass&) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return pass_for<D, Unit, kRows - 1>(rows);
  }
  return run_pass<D, Unit, kRows>;
}

template <class D>
Streams streams_of(const Product& product, int64_t passes) {
  const Matrix& weights = product.weights;
  Streams streams{};
  streams.gap = product.columns / kStreams;
  streams.length = product.columns - (kStreams - 1) * streams.gap;
  streams.bytes = weights.stride;
  streams.weights = {address_of(weights.data + product.column * weights.stride),
                     static_cast<uintptr_t>(streams.gap * weights.stride)};
  if constexpr (D::kCodes) {
    streams.scale_bytes = 4 * weights.blocks;
    streams.scales = {address_of(product.scales), static_cast<uintptr_t>(streams.gap * streams.scale_bytes)};
  }
  if (weights.has_zeros)
    streams.zeros_from_scales = static_cast<int64_t>(address_of(product.zeros) - address_of(product.scales));
  streams.last_block = weights.blocks - 1;
  streams.block_shift = weights.block ? __builtin_ctzll(weights.block / D::kSmallestBlock) : kOneBlockShift;
  streams.out_stride = product.out_stride;
  streams.fetch_step = divide_up(kLineBytes, passes);
  streams.bypasses_caches = passes == 1 && may_bypass_caches();
  return streams;
}

template <class D, class Unit>
void stream_columns(const Product& product) {
  constexpr int64_t kFetchDistance = 6 * kLineBytes, kBatchBytes = 2048;
  const int64_t passes = divide_up(product.row_count, pass_rows<D, Unit>());
  const int64_t height = product.row_count / passes, taller = product.row_count % passes;
  const Streams streams = streams_of<D>(product, passes);
  // A single pass fetches just ahead of itself. Several reread a batch of columns, and each fetches a share
  // of the next.
  const int64_t batch = passes == 1 ? streams.length : divide_up(kBatchBytes, streams.bytes);
  for (int64_t first = 0; first < streams.length; first += batch) {
    const int64_t end = smaller(first + batch, streams.length);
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
  if constexpr (D::kStoredZeros) {
    if (product.weights.has_zeros) return stream_columns<D, UnitWithZeros<D>>(product);
  }
  product.weights.block == 32 || product.weights.block == 64
      ? stream_columns<D, UnitOf<D, D::kSmallBlocks>>(product)
      : stream_columns<D, UnitOf<D, !D::kLargeBlocks>>(product);
}

}  // namespace
}  // namespace moespec
