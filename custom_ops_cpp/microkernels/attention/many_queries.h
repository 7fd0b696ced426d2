// A strip with a query in each lane, as in a prefill. Keys and values are then used one number at a time, so
// they need no packing, and the softmax never adds across lanes.
#pragma once

#include "microkernels/attention/softmax.h"

namespace moespec {
namespace {

constexpr int kStripVectors = 3, kManyRows = kStripVectors * kLanes, kTileHeight = 4;

// tile[i] = the sum over k of numbers[i * across + k * along] * vectors[k]
template <int kHeight>
MOESPEC_INLINE void multiply(const float* numbers, int64_t across, int64_t along, const float* vectors,
                             int64_t steps, Floats (&tile)[kHeight][kStripVectors]) {
  MOESPEC_UNROLL
  for (int i = 0; i < kHeight * kStripVectors; ++i) tile[i / kStripVectors][i % kStripVectors] = Floats{};
  const float* const end = vectors + steps * kManyRows;
  do {
    Floats row[kStripVectors];
    MOESPEC_UNROLL
    for (int v = 0; v < kStripVectors; ++v) row[v] = load<Floats>(vectors + v * kLanes);
    MOESPEC_UNROLL
    for (int i = 0; i < kHeight; ++i) {
      const Floats number = splat(numbers[i * across]);
      MOESPEC_UNROLL
      for (int v = 0; v < kStripVectors; ++v) accumulate(tile[i][v], number, row[v]);
    }
    numbers += along;
  } while ((vectors += kManyRows) < end);
}

template <int kHeight>
MOESPEC_INLINE void score_keys(const float* queries, const float* keys, int64_t width, float* scores) {
  Floats tile[kHeight][kStripVectors];
  multiply(keys, width, 1, queries, width, tile);
  MOESPEC_UNROLL
  for (int i = 0; i < kHeight * kStripVectors; ++i)
    store(scores + i * kLanes, tile[i / kStripVectors][i % kStripVectors]);
}

// Turns scores into weights. `fading` is what the earlier weights must be multiplied by.
inline void weigh_many(const Strip& strip, int64_t count, float* scores, float* fading) {
  Floats peaks[kStripVectors], totals[kStripVectors] = {};
  MOESPEC_UNROLL
  for (int v = 0; v < kStripVectors; ++v) peaks[v] = load<Floats>(strip.peaks + v * kLanes);
  if (const float* bias = strip.bias) {
    for (int64_t at = 0; at < count * kManyRows; at += kLanes)
      store(scores + at, biased(load<Floats>(scores + at), load<Floats>(bias + at)));
  }
  for (const float* at = scores; at < scores + count * kManyRows; at += kManyRows) {
    MOESPEC_UNROLL
    for (int v = 0; v < kStripVectors; ++v) peaks[v] = raised(peaks[v], load<Floats>(at + v * kLanes));
  }
  for (float* at = scores; at < scores + count * kManyRows; at += kManyRows) {
    MOESPEC_UNROLL
    for (int v = 0; v < kStripVectors; ++v) {
      const Floats weights = power_of_two(load<Floats>(at + v * kLanes) - peaks[v]);
      store(at + v * kLanes, weights);
      totals[v] += weights;
    }
  }
  MOESPEC_UNROLL
  for (int v = 0; v < kStripVectors; ++v) {
    const int at = v * kLanes;
    const Floats factor = power_of_two(load<Floats>(strip.peaks + at) - peaks[v]);
    store(fading + at, factor);
    store(strip.peaks + at, peaks[v]);
    store(strip.totals + at, multiply_add(load<Floats>(strip.totals + at), factor, totals[v]));
  }
}

inline void attend_many(const Strip& strip, const CacheBlock& block) {
  const int64_t width = block.width, count = block.count;
  const float *keys = static_cast<const float*>(block.keys),
              *values = static_cast<const float*>(block.values);
  alignas(kLineBytes) float scores[kBlockPositions * kManyRows], fading[kManyRows];
  int64_t key = 0;
  for (; key + kTileHeight <= count; key += kTileHeight)
    score_keys<kTileHeight>(strip.queries, keys + key * width, width, scores + key * kManyRows);
  for (; key < count; ++key)
    score_keys<1>(strip.queries, keys + key * width, width, scores + key * kManyRows);

  weigh_many(strip, count, scores, fading);

  float* sums = strip.sums;
  for (int64_t channel = 0; channel < width; channel += kTileHeight) {
    Floats tile[kTileHeight][kStripVectors];
    multiply(values + channel, 1, width, scores, count, tile);
    MOESPEC_UNROLL
    for (int i = 0; i < kTileHeight * kStripVectors; ++i, sums += kLanes) {
      Floats& sum = tile[i / kStripVectors][i % kStripVectors];
      accumulate(sum, load<Floats>(fading + i % kStripVectors * kLanes), load<Floats>(sums));
      store(sums, sum);
    }
  }
}

inline void install_many_queries(AttentionKernels& table) {
  table.many = attend_many;
  table.many_rows = kManyRows;
}

}  // namespace
}  // namespace moespec
