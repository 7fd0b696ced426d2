// A chunk is some steps of a panel of columns, decoded into the first cache for the many-row kernel.
#pragma once

#include "microkernels/shared/lookahead.h"
#include "microkernels/shared/prepared_row.h"

namespace moespec {
namespace {

// The many-row kernel advances by this many steps at a time.
constexpr int kTickSteps = 8;

struct Chunk {
  Ints steps[kChunkSteps][kTileVectors];
  int64_t at, end;  // Where a prepared row holds these steps, which are a whole number of ticks.
};

// Steps are packed in the order in which a row holds them, so that one tile serves every decoder.
template <class D, bool kTransposed>
void pack_chunk(const Product& product, int64_t column, int64_t first_word, int64_t words, Chunk& chunk,
                Lookahead& shared_ahead, Pace pace) {
  const int64_t step_count = round_up(round_up(words, D::kKeepsOrder ? 1 : kLanes) * D::kSteps, kTickSteps);
  chunk.at = 4 * first_word * D::kSteps;
  chunk.end = chunk.at + 4 * step_count;
  Lookahead ahead = shared_ahead;
  for (int v = 0; v < kTileVectors; ++v) {
    const ColumnReader<D> reader(product, column + v * kLanes);
    [[maybe_unused]] Block blocks[D::kCodes ? kChunkSteps / D::kSmallestBlock : 1];
    if constexpr (D::kCodes) {
      // A chunk starts with a block, or lies within one.
      const int64_t first = reader.block_of(first_word);
      for (int64_t block = 0; block <= reader.block_of(round_up(words, kLanes) - 1); ++block) {
        blocks[block] = {reader.scales(first + block), D::kMiddle - truncated(reader.shifts(first + block))};
      }
    }
    for (int64_t word = 0; word < words; word += kLanes) {
      ahead.fetch(pace);
      Square square;
      if constexpr (kTransposed) {
        reader.read_transposed(first_word + word, square);
      } else {
        reader.read_interleaved(first_word + word, square);
      }
      const auto pack_word = [&](int w, const Block& block) __attribute__((always_inline)) {
        Ints steps[D::kSteps];
        D::decode(square[w], block, steps);
        MOESPEC_UNROLL
        for (int step = 0; step < D::kSteps; ++step)
          chunk.steps[word * D::kSteps + D::place_of(w, step)][v] = steps[step];
      };
      if constexpr (D::kCodes) {
        // A word is many steps, so unrolling would only slow the build.
        _Pragma("GCC unroll 1") for (int w = 0; w < kLanes; ++w)
            pack_word(w, Block{blocks[reader.block_of(word + w)]});
      } else {
        MOESPEC_UNROLL
        for (int w = 0; w < kLanes; ++w) pack_word(w, Block{});
      }
    }
    for (int64_t step = round_up(words, kLanes) * D::kSteps; step < step_count; ++step)
      chunk.steps[step][v] = Ints{};
  }
  shared_ahead = ahead;
}

}  // namespace
}  // namespace moespec
