// The product of many rows. A chunk of a panel of columns is decoded once into the first cache, and then
// multiplied by the rows in tiles whose sums fill the registers.
#pragma once

#include "microkernels/shared/chunk.h"

namespace moespec {
namespace {

constexpr int kTileRows = 6;

#define MOESPEC_EACH_SUM \
  MOESPEC_UNROLL for (int r = 0; r < kRows; ++r) MOESPEC_UNROLL for (int v = 0; v < kTileVectors; ++v)

// Each chunk is summed from zero, and then added to `out`.
template <class Arithmetic, int kRows>
void multiply_float_tile(const Chunk& chunk, const uint8_t* const* row_list, float* out, int64_t out_stride,
                         Lookahead& ahead, Pace pace) {
  const uint8_t* rows[kRows];
  for (int r = 0; r < kRows; ++r) rows[r] = row_list[r];
  Floats sums[kRows][kTileVectors];
  MOESPEC_EACH_SUM sums[r][v] = Floats{};
  const auto* steps = chunk.steps;
  int64_t at = chunk.at;
  do {
    ahead.fetch(pace);
    MOESPEC_UNROLL
    for (int step = 0; step < kTickSteps; ++step) {
      Ints weights[kTileVectors];
      MOESPEC_UNROLL
      for (int v = 0; v < kTileVectors; ++v) pin(weights[v] = steps[step][v]);
      MOESPEC_EACH_SUM {
        sums[r][v] = Arithmetic::step(sums[r][v], weights[v], splat(load<int32_t>(rows[r] + at + 4 * step)));
      }
    }
    steps = afresh(steps + kTickSteps);
    at = afresh(at + 4 * kTickSteps);
  } while (at != chunk.end);
  if (chunk.at > 0) MOESPEC_EACH_SUM sums[r][v] += load<Floats>(out + r * out_stride + v * kLanes);
  MOESPEC_EACH_SUM store(out + r * out_stride + v * kLanes, sums[r][v]);
}

#undef MOESPEC_EACH_SUM

template <class Arithmetic, int kRows = kTileRows>
MOESPEC_INLINE auto tile_for(int64_t rows) -> decltype(&multiply_float_tile<Arithmetic, 1>) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return tile_for<Arithmetic, kRows - 1>(rows);
  }
  return multiply_float_tile<Arithmetic, kRows>;
}

template <class D>
void multiply_many_rows(const Product& product, bool fetched, const Product* next) {
  constexpr int64_t kChunkWords = kChunkSteps / D::kSteps;
  const auto pack = product.weights.transposed ? pack_chunk<D, true> : pack_chunk<D, !D::kEitherLayout>;
  // Tiles of nearly equal height: a last tile of one row would leave most of the arithmetic units idle.
  const int64_t tiles = divide_up(product.row_count, kTileRows);
  const int64_t height = product.row_count / tiles, taller = product.row_count % tiles;
  // The next slab is fetched evenly in time. Packing takes about as long as multiplying so many rows.
  constexpr double kPackingInRows = 3;
  const double packing = kPackingInRows / (kPackingInRows + static_cast<double>(product.row_count));
  alignas(kLineBytes) Chunk chunk;
  for_each_slab(product, D::kBits, kChunkWords, fetched, next, [&](const Slab& slab, Lookahead& ahead) {
    const int64_t panels = divide_up(slab.columns(), kPanelColumns), end = slab.word + slab.words();
    const Pace per_square = ahead.pace(panels * kTileVectors * divide_up(slab.words(), kLanes), packing);
    const Pace per_tick =
        ahead.pace(panels * tiles * divide_up(slab.words() * D::kSteps, kTickSteps), 1 - packing);
    for (int64_t column = slab.column; column < slab.column + slab.columns(); column += kPanelColumns) {
      for (int64_t word = slab.word; word < end; word += kChunkWords) {
        pack(product, column, word, smaller(kChunkWords, end - word), chunk, ahead, per_square);
        for (int64_t tile = 0, row = 0; tile < tiles; ++tile) {
          const int64_t rows = height + (tile < taller);
          float* out = product.out + row * product.out_stride + column;
          tile_for<typename D::Arithmetic>(rows)(chunk, product.rows + row, out, product.out_stride, ahead,
                                                 per_tick);
          row += rows;
        }
      }
    }
  });
}

}  // namespace
}  // namespace moespec
