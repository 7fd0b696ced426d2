// Quantises a row of activations to int8, in the form that layout.h describes.
#pragma once

#include "microkernels/shared/integers/layout.h"
#include "microkernels/shared/rows.h"

namespace moespec {
namespace {

// Pads the codes with zeros to a whole tick.
MOESPEC_INLINE void quantize_segment(const float* __restrict values, int64_t count, float peak,
                                     int8_t* __restrict codes) {
  // A peak that is not finite gives meaningless codes, and a scale that says so in this row's results.
  const float boost = boost_for(peak), inverse = peak > 0.0f ? 127.0f / (peak * boost) : 0.0f;
  const auto code_of = [&](float value) __attribute__((always_inline)) {
    const float shifted = value * boost * inverse + kRoundingShift;
    return static_cast<int8_t>(load<int32_t>(&shifted));
  };
  int64_t first = 0;
  for (; first + kTickWeights <= count; first += kTickWeights) {
    _Pragma("GCC unroll 1") for (int k = 0; k < kTickWeights; ++k) codes[first + k] =
        code_of(values[first + k]);
  }
  for (int64_t k = first; k < round_up(count, kTickWeights); ++k)
    codes[k] = k < count ? code_of(values[k]) : 0;
}

// Writes the ticks of a part. Returns its Part, with the sum of these codes alone and no scale.
template <class C>
MOESPEC_INLINE Part write_ticks(const int8_t* codes, int64_t ticks, uint8_t* to) {
  using A = typename C::Arithmetic;
  typedef int16_t Pairs __attribute__((vector_size(kTickWeights)));
  typedef uint16_t UnsignedPairs __attribute__((vector_size(kTickWeights)));
  typedef int8_t Plane __attribute__((vector_size(kTickWeights / 2)));
  typedef int32_t Quads __attribute__((vector_size(kTickWeights)));
  typedef uint32_t UnsignedQuads __attribute__((vector_size(kTickWeights)));
  Pairs sums{};
  Quads own_terms{};
  for (int64_t tick = 0; tick < ticks; ++tick, codes += kTickWeights, to += Layout<C>::kRowTickBytes) {
    const Pairs pairs = load<Pairs>(codes), odd = pairs >> 8,
                even = as<Pairs>(as<UnsignedPairs>(pairs) << 8) >> 8;
    sums += even + odd;
    if constexpr (A::kCrossed) {
      const Quads terms = as<Quads>(even * odd);
      own_terms += (as<Quads>(as<UnsignedQuads>(terms) << 16) >> 16) + (terms >> 16);
    }
    if constexpr (C::kSteps == 1) {
      store(to, pairs);
    } else if constexpr (A::kCodesPerStep == 2) {
      store(to, even);
      store(to + sizeof even, odd);
    } else {
      store(to, __builtin_convertvector(even, Plane));
      store(to + sizeof(Plane), __builtin_convertvector(odd, Plane));
    }
  }
  // A narrow sum has two halves, each for two of a step's four codes.
  const int32_t low = sums[0] + sums[1] + sums[4] + sums[5], high = sums[2] + sums[3] + sums[6] + sums[7];
  const auto half = [](int32_t sum) { return static_cast<uint32_t>(-sum * C::kOffset) & 0xffff; };
  const int32_t start =
      A::kNarrow ? static_cast<int32_t>(half(low) | half(high) << 16) : -(low + high) * C::kOffset;
  return {start, start - (own_terms[0] + own_terms[1] + own_terms[2] + own_terms[3]), 0.0f,
          static_cast<float>(low + high)};
}

template <class C>
void quantize_row(const float* row, const float* given_scale, const Matrix& weights, uint8_t* to) {
  const Layout<C> layout(weights);
  const int64_t depth = weights.depth, segment = layout.segment_ticks * kTickWeights,
                part = layout.part_ticks * kTickWeights;
  // Another core may hold these lines, and stores would claim one after another.
  for (int64_t at = 0; at < layout.row_scale_at(); at += kLineBytes) __builtin_prefetch(to + at, 1);
  float peak = given_scale ? 127.0f : weights.block ? 0.0f : largest_magnitude<Float32Values>(row, depth);
  store(to + layout.row_scale_at(), given_scale ? *given_scale : peak / 127.0f);
  for (int64_t first = 0; first < depth; first += segment) {
    const int64_t count = smaller(segment, depth - first);
    if (weights.block && !given_scale) peak = largest_magnitude<Float32Values>(row + first, count);
    int8_t codes[kMostSegmentWeights];
    quantize_segment(row + first, count, peak, codes);
    const float scale = scales_come_last(weights) ? 1.0f : given_scale ? *given_scale : peak / 127.0f;
    float sum = 0.0f;
    for (int64_t k = 0; k < count; k += part) {
      const int64_t ticks = divide_up(smaller(part, count - k), kTickWeights);
      const Part own = write_ticks<C>(codes + k, ticks, to + sizeof(Part));
      store(to, Part{own.start, own.crossed_start, scale, sum += own.sum});
      to += layout.row_bytes(ticks);
    }
  }
}

}  // namespace
}  // namespace moespec
