// The product of many rows. A chunk of a panel of columns is decoded once into the first cache, and then
// multiplied by the rows in tiles whose sums fill the registers.
#pragma once

#include "microkernels/shared/chunk.h"

namespace moespec {
namespace {

// Crossed steps need more registers for their operands.
template <class Arithmetic>
constexpr int kTileRows = Arithmetic::kCrossed ? 4 : 6;

// An integer tile of two vectors has no instructions to spare in each tick, and its segments are short.
template <class Arithmetic>
constexpr bool kFetchesBySegment = Arithmetic::kInteger && kTileVectors == 2;

// Where a row holds a step of a tick, from where it holds the first.
template <int kPlanes>
constexpr int step_offset(int step) {
  return step % kPlanes * kVectorBytes + step / kPlanes * 4;
}

template <class Arithmetic, int kPlanes, int kTick, int kRows>
MOESPEC_INLINE void tick(typename Arithmetic::Sum (&sums)[kRows][kTileVectors],
                         const Ints (*steps)[kTileVectors], const uint8_t* const* rows, int64_t at) {
  constexpr int kAtOnce = Arithmetic::kCrossed ? 2 : 1;
  MOESPEC_UNROLL
  for (int step = 0; step < kTick; step += kAtOnce) {
    Ints weights[kAtOnce][kTileVectors];
    MOESPEC_UNROLL
    for (int index = 0; index < kAtOnce * kTileVectors; ++index) {
      pin(weights[index / kTileVectors][index % kTileVectors] =
              steps[step + index / kTileVectors][index % kTileVectors]);
    }
    MOESPEC_UNROLL
    for (int r = 0; r < kRows; ++r) {
      Ints row[kAtOnce], left[kTileVectors], right[kTileVectors];
      MOESPEC_UNROLL
      for (int part = 0; part < kAtOnce; ++part) {
        row[part] = splat(load<int32_t>(rows[r] + at + step_offset<kPlanes>(step + part)));
        if constexpr (Arithmetic::kCrossed) pin(row[part]);
      }
      MOESPEC_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        left[v] = weights[0][v];
        right[v] = row[0];
        if constexpr (Arithmetic::kCrossed) pin(right[v] = Arithmetic::cross(weights[1][v], row[0]));
      }
      if constexpr (Arithmetic::kCrossed) {
        MOESPEC_UNROLL
        for (int v = 0; v < kTileVectors; ++v) pin(left[v] = Arithmetic::cross(left[v], row[1]));
      }
      constexpr int kTogether = 2;  // The registers hold no more products.
      MOESPEC_UNROLL
      for (int v = 0; v < kTileVectors; v += kTogether)
        step_each<Arithmetic, kTogether>(sums[r] + v, left + v, right + v);
    }
  }
}

// From sums in memory and in a loop, which leaves the registers of a tile to the formats without zero points.
MOESPEC_INLINE void fold_with_zero_points(Floats (*totals)[kTileVectors], const Ints (*sums)[kTileVectors],
                                          const ChunkSegment& segment, const uint8_t* const* rows,
                                          int count) {
  _Pragma("GCC unroll 1") for (int r = 0; r < count; ++r) {
    const uint8_t* own = rows[r] + segment.at;
    const Floats row_sum = splat(load<float>(own + offsetof(Segment, sum))),
                 row_scale = splat(load<float>(own + offsetof(Segment, scale)));
    MOESPEC_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      totals[r][v] = fold(totals[r][v], with_zero_points(to_floats(sums[r][v]), segment.shifts[v], row_sum),
                          segment.scales[v], row_scale);
    }
  }
}

#define MOESPEC_EACH_SUM \
  MOESPEC_UNROLL for (int r = 0; r < kRows; ++r) MOESPEC_UNROLL for (int v = 0; v < kTileVectors; ++v)

template <class Arithmetic, int kPlanes, int kTick, int kRows>
void multiply_tile(const Chunk& chunk, const uint8_t* const* row_list, float* out, int64_t out_stride,
                   Lookahead& ahead, Pace pace) {
  using Sum = typename Arithmetic::Sum;
  [[maybe_unused]] constexpr bool kAreWhole =
      kTick == 4;  // Blocks of 16 have neither halves nor zero points.
  const uint8_t* rows[kRows];
  for (int r = 0; r < kRows; ++r) rows[r] = row_list[r];
  // The running totals lie together until the last segment, so that one register addresses them all.
  Floats totals[kRows][kTileVectors];
  MOESPEC_EACH_SUM {
    totals[r][v] = chunk.is_first ? Floats{} : load<Floats>(out + r * out_stride + v * kLanes);
  }
  [[maybe_unused]] Ints carried[kRows][kTileVectors];
  keep_in_memory(carried);
  const auto* steps = chunk.steps;
  const int64_t* tick_at = chunk.ticks_at;
  for (const ChunkSegment* segment = chunk.segments; segment < chunk.end; ++segment) {
    if constexpr (kFetchesBySegment<Arithmetic>) ahead.fetch(pace);
    Sum sums[kRows][kTileVectors];
    MOESPEC_EACH_SUM {
      if constexpr (Arithmetic::kInteger) {
        sums[r][v] = as<Sum>(splat(load<int32_t>(rows[r] + segment->at + offsetof(Segment, start))));
        if constexpr (Arithmetic::kCrossed) sums[r][v] += segment->starts[v];
      } else {
        sums[r][v] = Floats{};
      }
    }
    do {
      if constexpr (!kFetchesBySegment<Arithmetic>) ahead.fetch(pace);
      tick<Arithmetic, kPlanes, kTick, kRows>(sums, steps, rows, *tick_at);
      steps = afresh(steps + kTick);
      tick_at = afresh(tick_at + 1);
    } while (tick_at != segment->end);

    const auto fold_all = [&](const auto& whole_sum) __attribute__((always_inline)) {
      const int64_t at = afresh(segment)->at;
      MOESPEC_EACH_SUM {
        const Floats row_scale = splat(load<float>(rows[r] + at + offsetof(Segment, scale)));
        totals[r][v] = fold(totals[r][v], to_floats(whole_sum(r, v)), segment->scales[v], row_scale);
      }
    };
    keep_in_memory(totals);
    if constexpr (!Arithmetic::kInteger) {
      MOESPEC_EACH_SUM totals[r][v] += sums[r][v];
    } else if (kAreWhole || segment->part == Part::kWhole) {
      fold_all([&](int r, int v) { return Arithmetic::widen(sums[r][v]); });
    } else if (Arithmetic::kNarrow && segment->part == Part::kSecondHalf) {
      fold_all([&](int r, int v) { return Arithmetic::widen(sums[r][v]) + carried[r][v]; });
    } else {
      MOESPEC_EACH_SUM carried[r][v] = Arithmetic::widen(sums[r][v]);
      keep_in_memory(carried);
      if (segment->part == Part::kWithZeros)
        fold_with_zero_points(totals, carried, *segment, row_list, kRows);
    }
    keep_in_memory(totals);
    if constexpr (Arithmetic::kNarrow) keep_in_memory(carried);
  }
  MOESPEC_EACH_SUM store(out + r * out_stride + v * kLanes, totals[r][v]);
}

#undef MOESPEC_EACH_SUM

template <class Arithmetic, int kPlanes, int kTick, int kRows = kTileRows<Arithmetic>>
MOESPEC_INLINE auto tile_for(int64_t rows) -> decltype(&multiply_tile<Arithmetic, kPlanes, kTick, 1>) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return tile_for<Arithmetic, kPlanes, kTick, kRows - 1>(rows);
  }
  return multiply_tile<Arithmetic, kPlanes, kTick, kRows>;
}

template <class D>
void multiply_slab(const Slab& slab, Lookahead& ahead) {
  using A = typename D::Arithmetic;
  constexpr int64_t kChunkWords = kChunkSteps / D::kSteps;
  const Product& product = *slab.product;
  const auto pack = product.weights.transposed ? pack_chunk<D, true> : pack_chunk<D, !D::kEitherLayout>;
  const RowLayout<D> layout(product.weights);
  // Tiles of nearly equal height: a last tile of one row would leave most of the arithmetic units idle.
  const int64_t tiles = divide_up(product.row_count, kTileRows<A>);
  const int64_t height = product.row_count / tiles, taller = product.row_count % tiles;
  // The next slab is fetched evenly in time. Packing takes about as long as multiplying so many rows.
  constexpr double kPackingInRows = 3;
  const double packing = kPackingInRows / (kPackingInRows + static_cast<double>(product.row_count));
  const int64_t panels = divide_up(slab.columns(), kPanelColumns);
  const Pace per_square = ahead.pace(panels * kTileVectors * divide_up(slab.words(), kLanes), packing);
  const int64_t fetch_steps = kFetchesBySegment<A> ? layout.segment_words * D::kSteps : kTickSteps<D>;
  const Pace per_fetch =
      ahead.pace(panels * tiles * divide_up(slab.words() * D::kSteps, fetch_steps), 1 - packing);

  alignas(kLineBytes) Chunk chunk;
  chunk.segment_steps = layout.segment_words * D::kSteps;
  int64_t laid_out = -1;
  for (int64_t column = slab.column; column < slab.column + slab.columns(); column += kPanelColumns) {
    for (int64_t word = slab.word; word < slab.word + slab.words(); word += kChunkWords) {
      const int64_t words = smaller(kChunkWords, layout.words - word);
      if (word != laid_out) lay_out(chunk, layout, product.weights, laid_out = word, words);
      pack(product, column, word, words, chunk, ahead, per_square);
      for (int64_t tile = 0, row = 0; tile < tiles; ++tile) {
        const int64_t rows = height + (tile < taller);
        float* out = product.out + row * product.out_stride + column;
        tile_for<A, kTilePlanes<D>, kTickSteps<D>>(rows)(chunk, product.rows + row, out, product.out_stride,
                                                         ahead, per_fetch);
        row += rows;
      }
    }
  }
}

// `fetched` says that the first slab was fetched while the previous product ran.
template <class D>
void multiply_many_rows(const Product& product, bool fetched, const Product* next) {
  Slab slab(&product, D::kBits, kChunkSteps / D::kSteps);
  if (!fetched) {
    Lookahead own(slab);
    own.fetch(own.pace(1, 1));
  }
  while (slab.product == &product) {
    const Slab following = slab.following(next);
    Lookahead ahead(following);
    multiply_slab<D>(slab, ahead);
    slab = following;
  }
}

}  // namespace
}  // namespace moespec
