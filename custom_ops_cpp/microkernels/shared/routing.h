// Scores and top-k selection.
#pragma once

#include "microkernels/shared/activations.h"

namespace moespec {
namespace {

inline void exponentials(const float* from, float* to, int64_t count) {
  for_each_vector(count, MOESPEC_VECTOR_BODY { write(to, i, lanes, exponential(read(from, i, lanes))); });
}

inline void sigmoids(const float* from, float* to, int64_t count) {
  for_each_vector(
      count, MOESPEC_VECTOR_BODY { write(to, i, lanes, times_sigmoid(splat(1.0f), read(from, i, lanes))); });
}

// sqrt(log(1 + exp(x))). With t = exp(-|x|), the logarithm is max(x, 0) + t q, where q = log(1 + t) / t is a
// series in t / (2 + t). The root of t is computed first, because t underflows long before the score does.
MOESPEC_INLINE Floats softplus_root(Floats x) {
  const Floats root = exponential(-0.5f * magnitude_of(x)), t = root * root;
  const Floats s = t / (2.0f + t);
  constexpr float kSeries[] = {1.0f / 15, 1.0f / 13, 1.0f / 11, 1.0f / 9, 1.0f / 7, 1.0f / 5, 1.0f / 3, 1.0f};
  const Floats q = polynomial(s * s, kSeries) * (1.0f - s);
  Floats roots = x < 0.0f ? q : multiply_add(t, q, x);
  for (int lane = 0; lane < kLanes; ++lane) roots[lane] = __builtin_sqrtf(roots[lane]);
  return x < 0.0f ? root * roots : roots;
}

inline void softplus_roots(const float* from, float* to, int64_t count) {
  for_each_vector(count, MOESPEC_VECTOR_BODY { write(to, i, lanes, softplus_root(read(from, i, lanes))); });
}

inline float largest(const float* row, int64_t count) {
  const Floats lowest = splat(-__builtin_inff());
  const auto higher = [](auto a, auto b) __attribute__((always_inline)) { return a > b ? a : b; };
  Floats peaks = lowest;
  Ints has_nan{};
  for_each_vector(
      count, MOESPEC_VECTOR_BODY {
        Floats values = load<Floats>(row + i);
        if (lanes < kLanes) values = lane_numbers() < static_cast<int32_t>(lanes) ? values : lowest;
        peaks = higher(peaks, values);
        has_nan |= values != values;
      });
  float peak = lowest[0];
  int32_t any_nan = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    peak = higher(peak, peaks[lane]);
    any_nan |= has_nan[lane];
  }
  return any_nan ? __builtin_nanf("") : peak;
}

// Integers in the order of the floats, with -0 equal to 0 and NaN below all others but above INT32_MIN.
MOESPEC_INLINE Ints order_of(Floats keys) {
  const Ints bits = as<Ints>(keys + 0.0f);
  return keys == keys ? bits ^ as<Ints>(as<Words>(bits >> 31) >> 1) : splat(INT32_MIN + 1);
}

// Each lane is a row, which keeps its best so far in order. No step depends on the data, so nothing is
// mispredicted.
template <int kPlaces>
void select_with(const float* keys, int64_t stride, int64_t rows, int64_t count, int64_t k, int32_t* chosen) {
  for (int64_t first = 0; first < rows; first += kLanes) {
    Ints best[kPlaces], ids[kPlaces] = {}, id{};
    for (Ints& place : best) place = splat(INT32_MIN);
    for (int64_t start = 0; start < count; start += kLanes) {
      Ints square[kLanes];
      load_transposed(reinterpret_cast<const uint8_t*>(keys + first * stride + start), 4 * stride, square);
      for (int64_t column = 0; column < smaller(kLanes, count - start); ++column, id += 1) {
        const Ints key = order_of(as<Floats>(square[column]));
        Ints beats = key > best[kPlaces - 1];
        MOESPEC_UNROLL
        for (int place = kPlaces - 1; place >= 0; --place) {
          const Ints beats_above = place > 0 ? key > best[place - 1] : Ints{};
          const Ints above = place > 0 ? best[place - 1] : key, lower = above < key ? above : key;
          const Ints moved = place > 0 ? as<Ints>(beats_above ? ids[place - 1] : id) : id;
          ids[place] = beats ? moved : ids[place];
          best[place] = best[place] > lower ? best[place] : lower;
          beats = beats_above;
        }
      }
    }
    for (int64_t row = first; row < smaller(first + kLanes, rows); ++row) {
      for (int64_t place = 0; place < k; ++place) chosen[row * k + place] = ids[place][row - first];
    }
  }
}

inline void select(const float* keys, int64_t stride, int64_t rows, int64_t count, int64_t k,
                   int32_t* chosen) {
  const auto with = k <= 2   ? select_with<2>
                    : k <= 4 ? select_with<4>
                    : k <= 8 ? select_with<8>
                             : select_with<kMostSelected>;
  with(keys, stride, rows, count, k, chosen);
}

}  // namespace
}  // namespace moespec
