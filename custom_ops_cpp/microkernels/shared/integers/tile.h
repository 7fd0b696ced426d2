// The product of a few rows and a few strips, whose sums fill the registers. Every integer product is made
// here, so an element has the same bits whatever the rows beside it, and whether or not its weights were
// packed.
#pragma once

#include "microkernels/shared/integers/layout.h"
#include "microkernels/shared/lookahead.h"

namespace moespec {
namespace {

// Strips that decode_strip has written: each word is a step, and the scales are float32. In crossed
// arithmetic, each segment starts with the term that belongs to its columns alone.
template <class Integers>
struct Steps {
  using Arithmetic = Integers;
};

template <class Source>
constexpr bool kIsDecoded = false;
template <class Integers>
constexpr bool kIsDecoded<Steps<Integers>> = true;

// What the tiles of some ticks share.
struct Stretch {
  int64_t at, end;                    // in a row
  int64_t segment_bytes, part_bytes;  // of a row
  int64_t scale_bytes;
  StoredType scale_type;
  bool has_zeros;
  int64_t out_stride, out_gap;  // From a row to the next, and from a strip to the next.
  Floats factors;
  Pace pace;  // of the lookahead at each segment, if it has visits
  bool bypasses_caches = false;
};

template <class C, int kStrips>
MOESPEC_INLINE void read_scales(Places from, const Stretch& stretch, Floats (&scales)[kStrips]) {
  const auto read_as = [&](auto values) __attribute__((always_inline)) {
    MOESPEC_UNROLL
    for (int s = 0; s < kStrips; ++s) scales[s] = values.read(from[s]);
  };
  if constexpr (kIsDecoded<C>) {
    read_as(Float32Values{});
  } else {
    if (stretch.scale_bytes == 0) {
      MOESPEC_UNROLL
      for (int s = 0; s < kStrips; ++s) scales[s] = splat(1.0f);
    } else if (stretch.scale_type == kStoredBFloat16) {
      read_as(BFloat16Values{});
    } else if (stretch.scale_type == kStoredFloat16) {
      read_as(Float16Values{});
    } else {
      read_as(Float32Values{});
    }
    if constexpr (C::kHasFactors) {
      MOESPEC_UNROLL
      for (int s = 0; s < kStrips; ++s) scales[s] *= stretch.factors;
    }
  }
}

#define MOESPEC_EACH_SUM \
  MOESPEC_UNROLL for (int r = 0; r < kRows; ++r) MOESPEC_UNROLL for (int s = 0; s < kStrips; ++s)

// Advances `weights` past the tick.
template <class Source, int kRows, int kStrips, class Sum>
MOESPEC_INLINE void add_tick(Sum (&sums)[kRows][kStrips], Places& weights, const uint8_t* const* rows,
                             int64_t at, [[maybe_unused]] bool bypasses_caches) {
  using A = typename Source::Arithmetic;
  constexpr int kSteps = kStepsInTick<A>;
  if constexpr (kIsDecoded<Source> && A::kCrossed) {
    static_assert(kStrips == 2);
    MOESPEC_UNROLL
    for (int step = 0; step < kSteps / 2; ++step) {
      Ints even[kStrips], odd[kStrips];
      MOESPEC_UNROLL
      for (int s = 0; s < kStrips; ++s) {
        pin(even[s] = load<Ints>(weights[s] + step * kVectorBytes));
        pin(odd[s] = load<Ints>(weights[s] + (kSteps / 2 + step) * kVectorBytes));
      }
      MOESPEC_UNROLL
      for (int r = 0; r < kRows; ++r) {
        Ints row, left[kStrips], right[kStrips];
        pin(row = splat(load<int32_t>(rows[r] + at + 4 * step)));
        MOESPEC_UNROLL
        for (int s = 0; s < kStrips; ++s) pin(right[s] = A::cross(odd[s], row));
        pin(row = splat(load<int32_t>(rows[r] + at + 4 * (kSteps / 2 + step))));
        MOESPEC_UNROLL
        for (int s = 0; s < kStrips; ++s) pin(left[s] = A::cross(even[s], row));
        step_two<A>(sums[r], left, right);
      }
    }
    weights.advance(kSteps * kVectorBytes);
  } else if constexpr (kIsDecoded<Source>) {
    MOESPEC_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      Ints codes[kStrips];
      MOESPEC_UNROLL
      for (int s = 0; s < kStrips; ++s) pin(codes[s] = load<Ints>(weights[s] + step * kVectorBytes));
      MOESPEC_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Ints row = splat(load<int32_t>(rows[r] + at + 4 * step)), twice[] = {row, row};
        MOESPEC_UNROLL
        for (int s = 0; s < kStrips; s += 2) step_two<A>(sums[r] + s, codes + s, twice);
      }
    }
    weights.advance(kSteps * kVectorBytes);
  } else {
    constexpr int kWords = Source::kWordsInTick, kFetchDistance = 8 * kLineBytes;
    MOESPEC_UNROLL
    for (int word = 0; word < kWords; ++word) {
      if (word * kVectorBytes % kLineBytes == 0)
        (weights + (kFetchDistance + word * kVectorBytes)).template fetch<kStrips>(bypasses_caches);
      MOESPEC_UNROLL
      for (int s = 0; s < kStrips; s += 2) {
        Ints words[2];
        MOESPEC_UNROLL
        for (int i = 0; i < 2; ++i) pin(words[i] = load<Ints>(weights[s + i] + word * kVectorBytes));
        MOESPEC_UNROLL
        for (int step = 0; step < Source::kSteps; ++step) {
          Ints codes[2];
          MOESPEC_UNROLL
          for (int i = 0; i < 2; ++i) pin(codes[i] = Source::step_of(words[i], step));
          MOESPEC_UNROLL
          for (int r = 0; r < kRows; ++r) {
            const Ints row = splat(load<int32_t>(rows[r] + at + 4 * (step * kWords + word))),
                       twice[] = {row, row};
            step_two<A>(sums[r] + s, codes, twice);
          }
        }
        // Otherwise the rows are kept for the next strips, in registers that there are not.
        if constexpr (kRows > 1 && kTileVectors == 2) forget_memory();
      }
    }
    weights.advance(kWords * kVectorBytes);
  }
}

template <int kRows, int kStrips, class Visit>
MOESPEC_INLINE void each_place(const Stretch& stretch, float* out, const Visit& visit) {
  const int64_t stride = stretch.out_stride, gap = stretch.out_gap;
  MOESPEC_UNROLL
  for (int r = 0; r < kRows; ++r, out = afresh(out + stride)) {
    MOESPEC_UNROLL
    for (int s = 0; s < kStrips; ++s) visit(r, s, out + s * gap);
  }
}

// Adds to `out`, unless the stretch starts the rows.
template <class Source, int kRows, int kStrips>
MOESPEC_INLINE void multiply_tile(const Stretch& stretch, Places weights, const uint8_t* const* row_list,
                                  float* out, Lookahead& ahead) {
  using A = typename Source::Arithmetic;
  using Sum = typename A::Sum;
  constexpr bool kCrosses = kIsDecoded<Source> && A::kCrossed;
  const uint8_t* rows[kRows];
  for (int r = 0; r < kRows; ++r) rows[r] = row_list[r];
  Floats totals[kRows][kStrips];
  MOESPEC_EACH_SUM totals[r][s] = Floats{};
  if (stretch.at > 0) {
    each_place<kRows, kStrips>(stretch, out,
                               [&](int r, int s, float* at) { totals[r][s] = load<Floats>(at); });
  }
  Ints carried[kRows][kStrips];  // from earlier parts of the segment
  keep_in_memory(carried);
  for (int64_t at = stretch.at; at < stretch.end;) {
    if (stretch.pace.visits) ahead.fetch(stretch.pace);
    const int64_t segment_at = at, segment_end = smaller(at + stretch.segment_bytes, stretch.end);
    int64_t part_at;
    Sum sums[kRows][kStrips];
    for (;;) {
      part_at = at;
      MOESPEC_EACH_SUM {
        const size_t start = kCrosses ? offsetof(Part, crossed_start) : offsetof(Part, start);
        sums[r][s] = as<Sum>(splat(load<int32_t>(rows[r] + at + start)));
        if constexpr (kCrosses) sums[r][s] -= load<Ints>(weights[s]);
      }
      if constexpr (kCrosses) weights.advance(kVectorBytes);
      const int64_t part_end = A::kNarrow ? smaller(at + stretch.part_bytes, segment_end) : segment_end;
      at += sizeof(Part);
      do {
        add_tick<Source>(sums, weights, rows, at, stretch.bypasses_caches);
        at = afresh(at + 4 * kStepsInTick<A>);
      } while (at < part_end);
      if (!A::kNarrow || at == segment_end) break;
      if (part_at == segment_at) {
        MOESPEC_EACH_SUM carried[r][s] = A::widen(sums[r][s]);
      } else {
        MOESPEC_EACH_SUM carried[r][s] += A::widen(sums[r][s]);
      }
      keep_in_memory(carried);
    }

    Ints whole[kRows][kStrips];
    MOESPEC_EACH_SUM pin(whole[r][s] = A::widen(sums[r][s]));
    if (A::kNarrow && part_at != segment_at) MOESPEC_EACH_SUM pin(whole[r][s] += carried[r][s]);
    Floats values[kRows][kStrips], scales[kStrips];
    MOESPEC_EACH_SUM pin(values[r][s] = to_floats(whole[r][s]));
    const int64_t scale_bytes = kIsDecoded<Source> ? kVectorBytes : stretch.scale_bytes;
    if (stretch.has_zeros) {
      // Exact, as all of these are integers below 2^24.
      read_scales<Source>(weights + scale_bytes, stretch, scales);
      MOESPEC_EACH_SUM {
        const Floats row_sum = splat(load<float>(rows[r] + part_at + offsetof(Part, sum)));
        pin(values[r][s] = multiply_add(scales[s], row_sum, values[r][s]));
      }
    }
    read_scales<Source>(weights, stretch, scales);
    weights.advance(scale_bytes << stretch.has_zeros);
    if constexpr (kRows * kStrips > 2 * kTileVectors) keep_in_memory(totals);
    part_at = afresh(part_at);
    MOESPEC_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Floats row_scale = splat(load<float>(rows[r] + part_at + offsetof(Part, scale)));
      // The scales meet first: a huge one may be offset by a tiny one.
      MOESPEC_UNROLL
      for (int s = 0; s < kStrips; ++s)
        totals[r][s] = multiply_add(values[r][s], scales[s] * row_scale, totals[r][s]);
    }
    if constexpr (kRows * kStrips > 2 * kTileVectors) keep_in_memory(totals);
  }
  each_place<kRows, kStrips>(stretch, out, [&](int r, int s, float* at) { store(at, totals[r][s]); });
}

// So many tiles, one below the other.
template <class Source, int kRows, int kStrips>
void multiply_tiles(const Stretch& stretch, Places weights, const uint8_t* const* rows, float* out,
                    int64_t tiles, Lookahead& ahead) {
  for (; tiles > 0; --tiles, rows += kRows, out += kRows * stretch.out_stride)
    multiply_tile<Source, kRows, kStrips>(stretch, weights, rows, out, ahead);
}

#undef MOESPEC_EACH_SUM

// Writes some ticks of a strip as Steps, for tiles of many rows.
template <class C>
void decode_strip(const Stretch& stretch, const Layout<C>& layout, int64_t ticks, const uint8_t* from,
                  uint8_t* __restrict to) {
  using A = typename C::Arithmetic;
  for (; ticks > 0; ticks -= layout.segment_ticks) {
    [[maybe_unused]] uint8_t* start = to;
    [[maybe_unused]] Ints own_terms{};
    if constexpr (A::kCrossed) to += kVectorBytes;
    for (int64_t left = smaller(ticks, layout.segment_ticks); left > 0; --left) {
      MOESPEC_UNROLL
      for (int word = 0; word < C::kWordsInTick; ++word) {
        Ints codes = load<Ints>(from + word * kVectorBytes);
        pin(codes);
        MOESPEC_UNROLL
        for (int step = 0; step < C::kSteps; ++step)
          store(to + (step * C::kWordsInTick + word) * kVectorBytes, C::step_of(codes, step));
        if constexpr (A::kCrossed) own_terms = A::step(own_terms, C::step_of(codes, 0), C::step_of(codes, 1));
      }
      from += layout.kStripTickBytes;
      to += kStepsInTick<A> * kVectorBytes;
    }
    if constexpr (A::kCrossed) store(start, own_terms);
    for (int vector = 0; vector <= stretch.has_zeros;
         ++vector, from += stretch.scale_bytes, to += kVectorBytes) {
      Floats scales[1];
      read_scales<C>({address_of(from), 0}, stretch, scales);
      store(to, scales[0]);
    }
  }
}

}  // namespace
}  // namespace moespec
