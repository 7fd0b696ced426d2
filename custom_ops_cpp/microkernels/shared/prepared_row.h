// The form in which float products read a row of activations.
#pragma once

#include "microkernels/shared/decoders.h"

namespace moespec {
namespace {

// The few-row kernel advances by units of whole vectors. In a unit of codes, each lane has a single scale.
template <class D, bool kSmallBlocks>
struct UnitOf {
  static constexpr bool kHasZeros = false;
  static constexpr int kVectorWeights = kLanes * D::kWeightsPerWord;
  static constexpr int kWeights = !D::kCodes     ? 16 * D::kWeightsPerWord
                                  : kSmallBlocks ? larger(32, kVectorWeights)
                                                 : 128;
  static constexpr int kVectors = kWeights / kVectorWeights;
  static constexpr int kParts = kSmallBlocks ? kWeights / D::kSmallestBlock : 1;  // that may differ in scale
};

// For zero points, which cost each weight a subtraction. It serves any block size.
template <class D>
struct UnitWithZeros : UnitOf<D, true> {
  static constexpr bool kHasZeros = true;
};

// A prepared row holds 32 bits for each step, padded with zeros to whole units. The steps that go with one
// vector of weights are in the order of the decoder's place_of.
template <class D>
int64_t step_bytes(const Matrix& weights) {
  return round_up(divide_up(weights.depth, D::kWeightsPerWord), UnitOf<D, false>::kVectors * kLanes) *
         D::kSteps * 4;
}

// An odd number of cache lines spreads consecutive rows over all the cache's sets.
template <class D>
int64_t prepared_bytes(const Matrix& weights) {
  return (divide_up(step_bytes<D>(weights), kLineBytes) | 1) * kLineBytes;
}

template <class D>
void sort_steps(uint8_t* steps, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += D::kSteps * kVectorBytes) {
    int32_t in[kLanes * D::kSteps];
    __builtin_memcpy(in, steps + at, sizeof in);
    _Pragma("GCC unroll 1") for (int word = 0; word < kLanes; ++word) {
      MOESPEC_UNROLL
      for (int step = 0; step < D::kSteps; ++step)
        store(steps + at + 4 * D::place_of(word, step), in[word * D::kSteps + step]);
    }
  }
}

template <class D>
void prepare(const float* row, const float*, const Matrix& weights, uint8_t* prepared) {
  const int64_t bytes = step_bytes<D>(weights), filled = weights.depth * D::kSteps * 4 / D::kWeightsPerWord;
  // Another core may hold these lines, and stores would claim one after another.
  for (int64_t at = 0; at < bytes; at += kLineBytes) __builtin_prefetch(prepared + at, 1);
  // Sorting mixes the last values with the padding, so that is written first.
  if (filled < bytes) __builtin_memset(prepared + filled, 0, static_cast<size_t>(bytes - filled));
  D::write_row(row, weights.depth, prepared);
  if constexpr (!D::kKeepsOrder) sort_steps<D>(prepared, bytes);
}

}  // namespace
}  // namespace moespec
