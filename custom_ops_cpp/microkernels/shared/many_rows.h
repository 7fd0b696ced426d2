// The product of many rows. A chunk of a panel of columns is decoded once into the first cache, and then
// multiplied by the rows in tiles whose sums fill the registers.
#pragma once

#include "microkernels/shared/lookahead.h"
#include "microkernels/shared/weight_reader.h"

namespace moespec {
namespace {

constexpr int kTileRows = 6;

struct Chunk {
  Ints steps[kChunkSteps][kTileVectors];
  Floats scales[kChunkSteps / kTickSteps][kTileVectors];  // of each segment, in integer arithmetic
  int64_t step_count;                                     // a multiple of kTickSteps
  int64_t segment_steps;
  int64_t steps_at, segments_at;  // Where the chunk starts in a prepared row.
};

// Float steps are packed in the order in which a row holds them, so that one tile serves every decoder.
// Integer steps must stay in their blocks, so there the tile picks them from the row's planes.
template <class D>
constexpr bool kPacksPlanes = !D::kInteger && D::kPlanes > 1;

// How many lines to fetch ahead with each square that is packed, and with each tick of a tile.
struct Pace {
  int64_t square, tick;
};

template <class D, bool kTransposed>
void pack_chunk(const Product& product, int64_t column, int64_t first_word, int64_t words, Chunk& chunk,
                Lookahead& shared_ahead, Pace pace) {
  Lookahead ahead = shared_ahead;
  for (int v = 0; v < kTileVectors; ++v) {
    const Strip<D> strip(product, column + v * kLanes);
    Floats scales{};
    if constexpr (D::kCodes && !D::kInteger) scales = strip.scales(first_word);
    for (int64_t word = 0; word < words; word += kLanes) {
      ahead.fetch(pace.square);
      Square square;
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
        MOESPEC_UNROLL
        for (int step = 0; step < D::kSteps; ++step) {
          const int place = kPacksPlanes<D> ? step * kLanes + w : w * D::kSteps + step;
          chunk.steps[word * D::kSteps + place][v] = steps[step];
        }
      }
    }
    for (int64_t step = round_up(words, kLanes) * D::kSteps; step < chunk.step_count; ++step) {
      chunk.steps[step][v] = Ints{};
    }
    if constexpr (D::kInteger) {
      for (int64_t word = 0, index = 0; word < words; word += chunk.segment_steps / D::kSteps, ++index) {
        chunk.scales[index][v] = product.weights.block ? strip.scales(first_word + word) : splat(1.0f);
      }
    }
  }
  shared_ahead = ahead;
}

template <class Arithmetic, int kPlanes, int kRows, class Partial>
MOESPEC_INLINE void tick(Partial (&sums)[kRows][kTileVectors], const Ints (*steps)[kTileVectors],
                         const uint8_t* const* rows, int64_t at) {
  MOESPEC_UNROLL
  for (int step = 0; step < kTickSteps; ++step) {
    Ints weights[kTileVectors];
    MOESPEC_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      weights[v] = steps[step][v];
      pin(weights[v]);
    }
    MOESPEC_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Ints row =
          splat(load<int32_t>(rows[r] + at + step % kPlanes * kVectorBytes + step / kPlanes * 4));
      MOESPEC_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        sums[r][v] = Arithmetic::step(sums[r][v], weights[v], row);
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
  const uint8_t* rows[kRows];
  for (int r = 0; r < kRows; ++r) rows[r] = row_list[r];
  for (int64_t step = 0, index = 0; step < chunk.step_count; ++index) {
    const int64_t segment_at = chunk.segments_at + index * int64_t{sizeof(Segment)};
    const bool is_first = step == 0 && chunk.steps_at == 0;
    typename Arithmetic::Sum sums[kRows][kTileVectors];
    MOESPEC_EACH_SUM {
      if constexpr (Arithmetic::kInteger) {
        sums[r][v] = splat(load<int32_t>(rows[r] + segment_at + offsetof(Segment, start)));
      } else {
        sums[r][v] = Floats{};
      }
    }
    const int64_t end = smaller(step + chunk.segment_steps, chunk.step_count);
    do {
      ahead.fetch(pace.tick);
      const int64_t in_square = step & (kLanes * kPlanes - 1);
      const int64_t at = chunk.steps_at + 4 * (step - in_square) + 4 / kPlanes * in_square;
      if constexpr (Arithmetic::kNarrow) {
        typename Arithmetic::Partial partials[kRows][kTileVectors] = {};
        tick<Arithmetic, kPlanes, kRows>(partials, chunk.steps + step, rows, at);
        MOESPEC_EACH_SUM sums[r][v] += Arithmetic::to_sum(partials[r][v]);
      } else {
        tick<Arithmetic, kPlanes, kRows>(sums, chunk.steps + step, rows, at);
      }
      step += kTickSteps;
    } while (step < end);

    const auto fold_all = [&](bool from_zero) __attribute__((always_inline)) {
      float* totals = afresh(out);
      const auto& column_scales = *afresh(chunk.scales + index);
      MOESPEC_UNROLL
      for (int r = 0; r < kRows; ++r, totals = afresh(totals + out_stride)) {
        const Floats row_scale = Arithmetic::kInteger ? splat(load<float>(rows[r] + segment_at)) : Floats{};
        MOESPEC_UNROLL
        for (int v = 0; v < kTileVectors; ++v) {
          const Floats total = from_zero ? Floats{} : load<Floats>(totals + v * kLanes);
          store(totals + v * kLanes, fold<Arithmetic>(total, sums[r][v], column_scales[v], row_scale));
        }
      }
    };
    is_first ? fold_all(true) : fold_all(false);
  }
}

#undef MOESPEC_EACH_SUM

// Spreads `lines` over the slab's work in proportion to the time that packing and multiplying take.
template <class D>
Pace pace_for(const Slab<D>& slab, int64_t tiles, int64_t lines) {
  constexpr int64_t kPackingInRows =
      4;  // Packing a step takes about as long as multiplying it by so many rows.
  const int64_t panels = divide_up(slab.columns(), kPanelColumns);
  const int64_t squares = panels * kTileVectors * divide_up(slab.words(), kLanes);
  const int64_t ticks = panels * tiles * divide_up(slab.words() * D::kSteps, kTickSteps);
  const int64_t square = lines * kPackingInRows / ((kPackingInRows + slab.product->row_count) * squares);
  return {square, divide_up(lines - square * squares, ticks)};
}

template <class D>
void multiply_slab(const Slab<D>& slab, Lookahead& ahead) {
  using A = typename D::Arithmetic;
  constexpr int kPlanes = D::kInteger ? D::kPlanes : 1;
  constexpr decltype(&multiply_tile<A, kPlanes, 1>) kByRows[kTileRows] = {
      multiply_tile<A, kPlanes, 1>, multiply_tile<A, kPlanes, 2>, multiply_tile<A, kPlanes, 3>,
      multiply_tile<A, kPlanes, 4>, multiply_tile<A, kPlanes, 5>, multiply_tile<A, kPlanes, 6>};
  constexpr int64_t kChunkWords = kChunkSteps / D::kSteps;
  constexpr bool kAlwaysTransposed = D::kCodes && !(D::kInteger && D::kBits == 8);
  const Product& product = *slab.product;
  const auto pack = product.weights.transposed ? pack_chunk<D, true> : pack_chunk<D, kAlwaysTransposed>;
  const RowLayout<D> layout(product.weights.depth, product.weights.block);
  // Tiles of nearly equal height: a last tile of one row would leave most of the arithmetic units idle.
  const int64_t tiles = divide_up(product.row_count, kTileRows);
  const int64_t height = product.row_count / tiles, taller = product.row_count % tiles;
  const Pace pace = pace_for(slab, tiles, ahead.lines());

  alignas(kLineBytes) Chunk chunk;
  chunk.segment_steps = layout.segment_words * D::kSteps;
  for (int64_t column = slab.column; column < slab.column + slab.columns(); column += kPanelColumns) {
    for (int64_t word = slab.word; word < slab.word + slab.words(); word += kChunkWords) {
      const int64_t words = smaller(kChunkWords, layout.words - word);
      chunk.step_count = round_up(round_up(words, kPacksPlanes<D> ? kLanes : 1) * D::kSteps, kTickSteps);
      chunk.steps_at = 4 * word * D::kSteps;
      chunk.segments_at = layout.segment_at(word / layout.segment_words);
      pack(product, column, word, words, chunk, ahead, pace);
      for (int64_t tile = 0, row = 0; tile < tiles; ++tile) {
        const int64_t rows = height + (tile < taller);
        float* out = product.out + row * product.out_stride + column;
        kByRows[rows - 1](chunk, product.rows + row, out, product.out_stride, ahead, pace);
        row += rows;
      }
    }
  }
}

// `fetched` says that the first slab was fetched while the previous product ran.
template <class D>
void multiply_many_rows(const Product& product, bool fetched, const Product* next) {
  Slab<D> slab(&product);
  if (!fetched) Lookahead(slab).fetch(INT64_MAX);
  while (slab.product == &product) {
    const Slab<D> following = slab.following(next);
    Lookahead ahead(following);
    multiply_slab(slab, ahead);
    slab = following;
  }
}

}  // namespace
}  // namespace moespec
