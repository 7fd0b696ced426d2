// A strip of up to four queries, as in decoding. The lanes are channels, and the cache is read where it lies.
// The including file defines add_lanes.
#pragma once

#include "microkernels/attention/coded_rows.h"

namespace moespec {
namespace {

// How many keys, or vectors of a value, are read at once. It gives eight sums at most.
constexpr int breadth(int rows) { return rows > 2 ? 2 : 4; }

MOESPEC_INLINE Floats channels_at(const float* at) { return load<Floats>(at); }
MOESPEC_INLINE Floats channels_at(const int16_t* at) { return to_floats(load_codes(at)); }

// Asks for `kCount` entries that lie a block further on, and need not be part of the cache.
template <int kCount, class Stored>
MOESPEC_INLINE void fetch_ahead(const Stored* rows, int64_t stride, int64_t offset) {
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(rows) +
                          static_cast<uintptr_t>(kBlockPositions * stride + offset) * sizeof(Stored);
  MOESPEC_UNROLL
  for (uintptr_t line = 0; line < kCount * sizeof(Stored); line += kLineBytes)
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + line));
}

template <class Stored, int kRows>
MOESPEC_INLINE void score_few(const float* queries, const CacheBlock& block, int64_t stride,
                              float (&scores)[kRows][kBlockPositions]) {
  constexpr int kKeys = breadth(kRows), kSums = round_up(kRows * kKeys, 4);
  const int64_t width = block.width, count = block.count;
  for (int64_t first = 0; first < count; first += kKeys) {
    const Stored* keys[kKeys];
    MOESPEC_UNROLL
    for (int k = 0; k < kKeys; ++k)
      keys[k] = static_cast<const Stored*>(block.keys) + smaller(first + k, count - 1) * stride;
    Floats sums[kSums] = {};
    int64_t at = 0;
    do {
      fetch_ahead<kKeys * kLanes>(keys[0], stride, kKeys * at);
      MOESPEC_UNROLL
      for (int k = 0; k < kKeys; ++k) {
        const Floats key = channels_at(keys[k] + at);
        MOESPEC_UNROLL
        for (int r = 0; r < kRows; ++r)
          accumulate(sums[r * kKeys + k], key, load<Floats>(queries + r * width + at));
      }
    } while ((at += kLanes) < width);

    Quad scales = {1.0f, 1.0f, 1.0f, 1.0f};
    if constexpr (sizeof(Stored) == 2) {
      scales = Quad{scale_of(keys[0], width), scale_of(keys[1], width), scale_of(keys[2 % kKeys], width),
                    scale_of(keys[3 % kKeys], width)};
    }
    float found[kSums];
    MOESPEC_UNROLL
    for (int i = 0; i < kSums; i += 4)
      store(found + i, add_lanes(sums[i], sums[i + 1], sums[i + 2], sums[i + 3]) * scales);
    MOESPEC_UNROLL
    for (int r = 0; r < kRows; ++r)
      __builtin_memcpy(scores[r] + first, found + r * kKeys, kKeys * sizeof(float));
  }
}

// Turns one row's scores into weights, and returns what its earlier weights must be multiplied by.
inline float weigh_few(const Strip& strip, int row, int64_t count, float* scores) {
  Floats peaks = splat(strip.peaks[row]), totals = {};
  for (int64_t at = 0; at < count; at += kLanes) {
    Floats some = load<Floats>(scores + at);
    if (strip.bias) some = biased(some, load<Floats>(strip.bias + row * kBlockPositions + at));
    some = lane_numbers() < static_cast<int32_t>(count - at) ? some : splat(kHidden);
    store(scores + at, some);
    peaks = raised(peaks, some);
  }
  Floats peak = peaks;
  MOESPEC_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) peak = raised(peak, splat(peaks[lane]));
  for (int64_t at = 0; at < count; at += kLanes) {
    const Floats weights = power_of_two(load<Floats>(scores + at) - peak);
    store(scores + at, weights);
    totals += weights;
  }
  const float fading = power_of_two(strip.peaks[row] - peak)[0];
  strip.peaks[row] = peak[0];
  strip.totals[row] = strip.totals[row] * fading + add_lanes(totals, totals, totals, totals)[0];
  return fading;
}

template <int kVectors, class Stored, int kRows>
MOESPEC_INLINE void add_values(const CacheBlock& block, int64_t stride, int64_t channel,
                               const float (&weights)[kRows][kBlockPositions], const float (&fading)[kRows],
                               float* out) {
  const Stored* values = static_cast<const Stored*>(block.values);
  const int64_t width = block.width, count = block.count;
  Floats sums[kRows][kVectors] = {};
  int64_t position = 0;
  do {
    // Each pass over some channels asks for its share of the next block, in the order of memory.
    fetch_ahead<kVectors * kLanes>(values, stride, channel * kBlockPositions + position * kVectors * kLanes);
    MOESPEC_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats value = channels_at(values + position * stride + channel + v * kLanes);
      MOESPEC_UNROLL
      for (int r = 0; r < kRows; ++r) accumulate(sums[r][v], value, splat(weights[r][position]));
    }
  } while (++position < count);
  MOESPEC_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) {
    const int r = i / kVectors, v = i % kVectors;
    float* at = out + r * width + channel + v * kLanes;
    store(at, multiply_add(load<Floats>(at), splat(fading[r]), sums[r][v]));
  }
}

template <class Stored, int kRows>
void attend_few(const Strip& strip, const CacheBlock& block) {
  constexpr bool kCoded = sizeof(Stored) == 2;
  const int64_t width = block.width, stride = width + kCoded;
  alignas(kLineBytes) float scores[kRows][kBlockPositions];
  for (int r = 0; r < kRows; ++r) store(scores[r] + (block.count - 1) / kLanes * kLanes, Floats{});
  score_few<Stored>(strip.queries, block, stride, scores);

  float fading[kRows];
  for (int r = 0; r < kRows; ++r) fading[r] = weigh_few(strip, r, block.count, scores[r]);
  if constexpr (kCoded) {
    for (int64_t position = 0; position < block.count; ++position) {
      const float scale = scale_of(static_cast<const Stored*>(block.values) + position * stride, width);
      MOESPEC_UNROLL
      for (int r = 0; r < kRows; ++r) scores[r][position] *= scale;
    }
  }

  constexpr int kValueVectors = breadth(kRows);
  int64_t channel = 0;
  for (; channel + kValueVectors * kLanes <= width; channel += kValueVectors * kLanes)
    add_values<kValueVectors, Stored>(block, stride, channel, scores, fading, strip.sums);
  for (; channel < width; channel += kLanes)
    add_values<1, Stored>(block, stride, channel, scores, fading, strip.sums);
}

template <int kRows = kFewRows>
void install_few_queries(AttentionKernels& table) {
  table.few[0][kRows - 1] = attend_few<float, kRows>;
  table.few[1][kRows - 1] = attend_few<int16_t, kRows>;
  if constexpr (kRows > 1) install_few_queries<kRows - 1>(table);
}

}  // namespace
}  // namespace moespec
