// A strip of one or two queries, as in decoding. The lanes are channels, and the cache is read where it lies.
// The including file defines add_lanes.
#pragma once

#include "microkernels/attention/coded_rows.h"

namespace moespec {
namespace {

constexpr int kKeysAtOnce = 4, kValueVectors = 4;

MOESPEC_INLINE Floats channels_at(const float* at) { return load<Floats>(at); }
MOESPEC_INLINE Floats channels_at(const int16_t* at) { return to_floats(load_codes(at)); }

// Asks for what lies a block further on, which need not be part of the cache.
template <class Stored>
MOESPEC_INLINE void fetch_ahead(const Stored* rows, int64_t stride, int64_t offset) {
  const uintptr_t ahead = static_cast<uintptr_t>(kBlockPositions * stride + offset) * sizeof(Stored);
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(rows) + ahead));
}

template <class Stored, int kRows>
MOESPEC_INLINE void score_few(const float* queries, const CacheBlock& block, int64_t stride,
                              float (&scores)[kRows][kBlockPositions]) {
  const int64_t width = block.width, count = block.count;
  for (int64_t first = 0; first < count; first += kKeysAtOnce) {
    const Stored* keys[kKeysAtOnce];
    MOESPEC_UNROLL
    for (int k = 0; k < kKeysAtOnce; ++k)
      keys[k] = static_cast<const Stored*>(block.keys) + smaller(first + k, count - 1) * stride;
    Floats sums[kRows][kKeysAtOnce] = {};
    for (int64_t at = 0; at < width; at += kLanes) {
      fetch_ahead(keys[0], stride, kKeysAtOnce * at);
      if constexpr (sizeof(Stored) == 4) fetch_ahead(keys[0], stride, kKeysAtOnce * at + kLineBytes / 4);
      MOESPEC_UNROLL
      for (int k = 0; k < kKeysAtOnce; ++k) {
        const Floats key = channels_at(keys[k] + at);
        MOESPEC_UNROLL
        for (int r = 0; r < kRows; ++r) accumulate(sums[r][k], key, load<Floats>(queries + r * width + at));
      }
    }
    Quad scales = {1.0f, 1.0f, 1.0f, 1.0f};
    if constexpr (sizeof(Stored) == 2) {
      scales = Quad{scale_of(keys[0], width), scale_of(keys[1], width), scale_of(keys[2], width),
                    scale_of(keys[3], width)};
    }
    MOESPEC_UNROLL
    for (int r = 0; r < kRows; ++r)
      store(scores[r] + first, add_lanes(sums[r][0], sums[r][1], sums[r][2], sums[r][3]) * scales);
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
  for (int64_t position = 0; position < count; ++position) {
    // Each pass over some channels asks for its share of the next block, in the order of memory.
    const int64_t ahead = channel * kBlockPositions + position * kVectors * kLanes;
    fetch_ahead(values, stride, ahead);
    if constexpr (sizeof(Stored) == 4) fetch_ahead(values, stride, ahead + kLineBytes / 4);
    MOESPEC_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats value = channels_at(values + position * stride + channel + v * kLanes);
      MOESPEC_UNROLL
      for (int r = 0; r < kRows; ++r) accumulate(sums[r][v], value, splat(weights[r][position]));
    }
  }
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

  int64_t channel = 0;
  for (; channel + kValueVectors * kLanes <= width; channel += kValueVectors * kLanes)
    add_values<kValueVectors, Stored>(block, stride, channel, scores, fading, strip.sums);
  for (; channel < width; channel += kLanes)
    add_values<1, Stored>(block, stride, channel, scores, fading, strip.sums);
}

inline void install_few_queries(AttentionKernels& table) {
  table.encode = encode;
  table.decode = decode;
  table.few[0][0] = attend_few<float, 1>;
  table.few[0][1] = attend_few<float, 2>;
  table.few[1][0] = attend_few<int16_t, 1>;
  table.few[1][1] = attend_few<int16_t, 2>;
}

}  // namespace
}  // namespace moespec
