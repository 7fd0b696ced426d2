// The product of many rows. A chunk of a panel of columns is decoded once into the first cache, and then
// multiplied by the rows in tiles whose sums fill the registers.
#pragma once

#include "microkernels/shared/lookahead.h"
#include "microkernels/shared/weight_reader.h"

namespace moespec {
namespace {

// Crossed steps need more registers for their operands.
template <class Arithmetic>
constexpr int kTileRows = Arithmetic::kCrossed ? 4 : 6;

constexpr int kChunkTicks = kChunkSteps / kTickSteps;

// Narrow sums cut a block into several segments. Two that share their scales are converted together.
enum class Part { kWhole, kFirstHalf, kSecondHalf };

struct ChunkSegment {
  Floats scales[kTileVectors];  // in integer arithmetic
  Ints starts[kTileVectors];    // in crossed arithmetic
  int64_t at;                   // Where a prepared row holds the Segment.
  const int64_t* end;           // of its ticks
  Part part;
};

struct Chunk {
  Ints steps[kChunkSteps][kTileVectors];
  ChunkSegment segments[kChunkTicks];
  int64_t ticks_at[kChunkTicks];  // Where a prepared row holds each tick's first step.
  const ChunkSegment* end;
  int64_t step_count;  // a multiple of kTickSteps
  int64_t segment_steps;
  bool is_first;
};

// Float steps are packed in the order in which a row holds them, so that one tile serves every decoder.
// Integer steps must stay in their blocks, so there the tile picks them from the row's planes.
template <class D>
constexpr bool kPacksPlanes = !D::kInteger && D::kPlanes > 1;

template <class D>
constexpr int kTilePlanes = D::kInteger ? D::kPlanes : 1;

// Works out once, for all tiles, which parts of a row go with some words of weights.
template <class D>
void lay_out(Chunk& chunk, const RowLayout<D>& layout, bool has_halves, int64_t first_word, int64_t words) {
  constexpr bool kWholeSquares = kPacksPlanes<D> || D::Arithmetic::kCrossed;
  chunk.is_first = first_word == 0;
  chunk.step_count = round_up(round_up(words, kWholeSquares ? kLanes : 1) * D::kSteps, kTickSteps);
  const int64_t ticks = chunk.step_count / kTickSteps, segment_ticks = chunk.segment_steps / kTickSteps;
  for (int64_t index = 0; index < ticks; ++index) {
    const int64_t step = index * kTickSteps, in_square = step % (kLanes * kTilePlanes<D>);
    chunk.ticks_at[index] = 4 * (first_word * D::kSteps + step - in_square) + 4 / kTilePlanes<D> * in_square;
  }
  ChunkSegment* segment = chunk.segments;
  for (int64_t first = 0, index = layout.segment_of(first_word); first < ticks;
       first += segment_ticks, ++segment) {
    const bool is_last = first + segment_ticks >= ticks;
    segment->part = !has_halves ? Part::kWhole
                    : index % 2 ? Part::kSecondHalf
                    : is_last   ? Part::kWhole
                                : Part::kFirstHalf;
    segment->at = layout.segment_at(index++);
    segment->end = chunk.ticks_at + smaller(first + segment_ticks, ticks);
  }
  chunk.end = segment;
}

template <class D, bool kTransposed>
void pack_chunk(const Product& product, int64_t column, int64_t first_word, int64_t words, Chunk& chunk,
                Lookahead& shared_ahead, Pace pace) {
  Lookahead ahead = shared_ahead;
  for (int v = 0; v < kTileVectors; ++v) {
    const Strip<D> strip(product, column + v * kLanes);
    Floats scales{};
    [[maybe_unused]] Ints own_terms{};
    [[maybe_unused]] int64_t segment = -1;
    if constexpr (D::kCodes && !D::kInteger) scales = strip.scales(first_word);
    for (int64_t word = 0; word < words; word += kLanes) {
      ahead.fetch(pace);
      Square square;
      if constexpr (D::Arithmetic::kCrossed) {
        static_assert(kLanes * D::kWeightsPerWord <= 32, "a square must lie in one segment");
        if ((word * D::kSteps & (chunk.segment_steps - 1)) == 0) {
          ++segment;
          own_terms = Ints{};
        }
      }
      if constexpr (kTransposed) {
        strip.read_transposed(first_word + word, square);
      } else {
        strip.read_interleaved(first_word + word, square);
      }
      MOESPEC_UNROLL
      for (int w = 0; w < kLanes; ++w) {
        if constexpr (D::kCodes && !D::kInteger) {
          if (w % 4 == 0 && strip.starts_block(first_word + word + w))
            scales = strip.scales(first_word + word + w);
        }
        Ints steps[D::kSteps];
        D::decode(square[w], scales, steps);
        if constexpr (D::Arithmetic::kCrossed) own_terms = D::Arithmetic::step(own_terms, steps[0], steps[1]);
        MOESPEC_UNROLL
        for (int step = 0; step < D::kSteps; ++step) {
          const int place = kPacksPlanes<D> ? step * kLanes + w : w * D::kSteps + step;
          chunk.steps[word * D::kSteps + place][v] = steps[step];
        }
      }
      if constexpr (D::Arithmetic::kCrossed) chunk.segments[segment].starts[v] = -own_terms;
    }
    for (int64_t step = round_up(words, kLanes) * D::kSteps; step < chunk.step_count; ++step) {
      chunk.steps[step][v] = Ints{};
    }
    if constexpr (D::kInteger) {
      scales = splat(1.0f);
      for (int64_t word = 0, index = 0; word < words; word += chunk.segment_steps / D::kSteps, ++index) {
        if (product.weights.block && strip.starts_block(first_word + word))
          scales = strip.scales(first_word + word);
        chunk.segments[index].scales[v] = scales;
      }
    }
  }
  shared_ahead = ahead;
}

// Where a row holds a step of a tick, from where it holds the first.
template <int kPlanes>
constexpr int step_offset(int step) {
  return step % kPlanes * kVectorBytes + step / kPlanes * 4;
}

template <class Arithmetic, int kPlanes, int kRows>
MOESPEC_INLINE void tick(typename Arithmetic::Sum (&sums)[kRows][kTileVectors],
                         const Ints (*steps)[kTileVectors], const uint8_t* const* rows, int64_t at) {
  constexpr int kAtOnce = Arithmetic::kCrossed ? 2 : 1;
  MOESPEC_UNROLL
  for (int step = 0; step < kTickSteps; step += kAtOnce) {
    Ints weights[kAtOnce][kTileVectors];
    MOESPEC_UNROLL
    for (int index = 0; index < kAtOnce * kTileVectors; ++index) {
      pin(weights[index / kTileVectors][index % kTileVectors] =
              steps[step + index / kTileVectors][index % kTileVectors]);
    }
    MOESPEC_UNROLL
    for (int r = 0; r < kRows; ++r) {
      Ints left[kTileVectors], right[kTileVectors];
      const Ints row = splat(load<int32_t>(rows[r] + at + step_offset<kPlanes>(step)));
      MOESPEC_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        left[v] = weights[0][v];
        right[v] = row;
        if constexpr (Arithmetic::kCrossed) pin(right[v] = Arithmetic::cross(weights[1][v], row));
      }
      if constexpr (Arithmetic::kCrossed) {
        const Ints second = splat(load<int32_t>(rows[r] + at + step_offset<kPlanes>(step + 1)));
        MOESPEC_UNROLL
        for (int v = 0; v < kTileVectors; ++v) pin(left[v] = Arithmetic::cross(left[v], second));
      }
      MOESPEC_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        sums[r][v] = Arithmetic::step(sums[r][v], left[v], right[v]);
        // Otherwise the compiler regroups the sums until they no longer fit the registers.
        if constexpr (Arithmetic::kInteger) pin(sums[r][v]);
      }
    }
  }
}

#define MOESPEC_EACH_SUM \
  MOESPEC_UNROLL for (int r = 0; r < kRows; ++r) MOESPEC_UNROLL for (int v = 0; v < kTileVectors; ++v)

template <class Arithmetic, int kPlanes, int kRows>
void multiply_tile(const Chunk& chunk, const uint8_t* const* row_list, float* out, int64_t out_stride,
                   Lookahead& ahead, Pace pace) {
  using Sum = typename Arithmetic::Sum;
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
    if constexpr (Arithmetic::kInteger) ahead.fetch(pace);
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
      if constexpr (!Arithmetic::kInteger) ahead.fetch(pace);
      tick<Arithmetic, kPlanes, kRows>(sums, steps, rows, *tick_at);
      steps = afresh(steps + kTickSteps);
      tick_at = afresh(tick_at + 1);
    } while (tick_at != segment->end);

    const auto fold_all = [&](const auto& whole_sum) __attribute__((always_inline)) {
      const int64_t at = afresh(segment)->at;
      MOESPEC_EACH_SUM {
        const Floats row_scale = splat(load<float>(rows[r] + at + offsetof(Segment, scale)));
        totals[r][v] = fold(totals[r][v], whole_sum(r, v), segment->scales[v], row_scale);
      }
    };
    keep_in_memory(totals);
    if constexpr (!Arithmetic::kInteger) {
      MOESPEC_EACH_SUM totals[r][v] += sums[r][v];
    } else if (!Arithmetic::kNarrow || segment->part == Part::kWhole) {
      fold_all([&](int r, int v) { return Arithmetic::widen(sums[r][v]); });
    } else if (segment->part == Part::kFirstHalf) {
      MOESPEC_EACH_SUM carried[r][v] = Arithmetic::widen(sums[r][v]);
    } else {
      fold_all([&](int r, int v) { return Arithmetic::widen(sums[r][v]) + carried[r][v]; });
    }
    keep_in_memory(totals);
    if constexpr (Arithmetic::kNarrow) keep_in_memory(carried);
  }
  MOESPEC_EACH_SUM store(out + r * out_stride + v * kLanes, totals[r][v]);
}

#undef MOESPEC_EACH_SUM

template <class Arithmetic, int kPlanes, int kRows = kTileRows<Arithmetic>>
MOESPEC_INLINE auto tile_for(int64_t rows) -> decltype(&multiply_tile<Arithmetic, kPlanes, 1>) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return tile_for<Arithmetic, kPlanes, kRows - 1>(rows);
  }
  return multiply_tile<Arithmetic, kPlanes, kRows>;
}

template <class D>
void multiply_slab(const Slab<D>& slab, Lookahead& ahead) {
  using A = typename D::Arithmetic;
  constexpr int64_t kChunkWords = kChunkSteps / D::kSteps;
  const Product& product = *slab.product;
  const auto pack = product.weights.transposed ? pack_chunk<D, true> : pack_chunk<D, !D::kEitherLayout>;
  const RowLayout<D> layout(product.weights.depth, product.weights.block);
  // Tiles of nearly equal height: a last tile of one row would leave most of the arithmetic units idle.
  const int64_t tiles = divide_up(product.row_count, kTileRows<A>);
  const int64_t height = product.row_count / tiles, taller = product.row_count % tiles;
  // The next slab is fetched evenly in time. Packing takes about as long as multiplying so many rows.
  constexpr double kPackingInRows = 3;
  const double packing = kPackingInRows / (kPackingInRows + static_cast<double>(product.row_count));
  const int64_t panels = divide_up(slab.columns(), kPanelColumns);
  const Pace per_square = ahead.pace(panels * kTileVectors * divide_up(slab.words(), kLanes), packing);
  const int64_t fetch_steps = D::kInteger ? layout.segment_words * D::kSteps : kTickSteps;
  const Pace per_tick =
      ahead.pace(panels * tiles * divide_up(slab.words() * D::kSteps, fetch_steps), 1 - packing);

  alignas(kLineBytes) Chunk chunk;
  chunk.segment_steps = layout.segment_words * D::kSteps;
  const bool has_halves =
      !product.weights.block || product.weights.block > layout.segment_words * D::kWeightsPerWord;
  int64_t laid_out = -1;
  for (int64_t column = slab.column; column < slab.column + slab.columns(); column += kPanelColumns) {
    for (int64_t word = slab.word; word < slab.word + slab.words(); word += kChunkWords) {
      const int64_t words = smaller(kChunkWords, layout.words - word);
      if (word != laid_out) lay_out(chunk, layout, has_halves, laid_out = word, words);
      pack(product, column, word, words, chunk, ahead, per_square);
      for (int64_t tile = 0, row = 0; tile < tiles; ++tile) {
        const int64_t rows = height + (tile < taller);
        float* out = product.out + row * product.out_stride + column;
        tile_for<A, kTilePlanes<D>>(rows)(chunk, product.rows + row, out, product.out_stride, ahead,
                                          per_tick);
        row += rows;
      }
    }
  }
}

// `fetched` says that the first slab was fetched while the previous product ran.
template <class D>
void multiply_many_rows(const Product& product, bool fetched, const Product* next) {
  Slab<D> slab(&product);
  if (!fetched) {
    Lookahead own(slab);
    own.fetch(own.pace(1, 1));
  }
  while (slab.product == &product) {
    const Slab<D> following = slab.following(next);
    Lookahead ahead(following);
    multiply_slab(slab, ahead);
    slab = following;
  }
}

}  // namespace
}  // namespace moespec
