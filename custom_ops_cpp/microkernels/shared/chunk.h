// A chunk is some steps of a panel of columns, decoded into the first cache for the many-row kernel.
#pragma once

#include "microkernels/shared/lookahead.h"
#include "microkernels/shared/weight_reader.h"

namespace moespec {
namespace {

// The many-row kernel advances by this many steps at a time. The smallest block of integers has no fewer.
template <class D>
constexpr int kTickSteps = kSplitsQuads<D> ? 4 : 8;

constexpr int kMostTicks = kChunkSteps / 4;

// Narrow sums cut a block into several segments. Two that share their scales are converted together, unless
// the weights have zero points.
enum class Part { kWhole, kFirstHalf, kSecondHalf, kWithZeros };

struct ChunkSegment {
  Floats scales[kTileVectors];  // in integer arithmetic
  Ints starts[kTileVectors];    // in crossed arithmetic
  Floats shifts[kTileVectors];  // See with_zero_points.
  int64_t at;                   // Where a prepared row holds the Segment.
  const int64_t* end;           // of its ticks
  Part part;
};

struct Chunk {
  Ints steps[kChunkSteps][kTileVectors];
  ChunkSegment segments[kMostTicks];
  int64_t ticks_at[kMostTicks];  // Where a prepared row holds each tick's first step.
  const ChunkSegment* end;
  int64_t step_count;  // a whole number of ticks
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
void lay_out(Chunk& chunk, const RowLayout<D>& layout, const Matrix& weights, int64_t first_word,
             int64_t words) {
  constexpr bool kWholeSquares = kPacksPlanes<D> || D::Arithmetic::kCrossed;
  const bool has_halves =
      D::Arithmetic::kNarrow && (!weights.block || weights.block > layout.segment_words * D::kWeightsPerWord);
  chunk.is_first = first_word == 0;
  chunk.step_count = round_up(round_up(words, kWholeSquares ? kLanes : 1) * D::kSteps, kTickSteps<D>);
  const int64_t ticks = chunk.step_count / kTickSteps<D>, segment_ticks = chunk.segment_steps / kTickSteps<D>;
  for (int64_t index = 0; index < ticks; ++index) {
    const int64_t step = index * kTickSteps<D>, in_square = step % (kLanes * kTilePlanes<D>);
    chunk.ticks_at[index] = 4 * (first_word * D::kSteps + step - in_square) + 4 / kTilePlanes<D> * in_square;
  }
  ChunkSegment* segment = chunk.segments;
  for (int64_t first = 0, index = layout.segment_of(first_word); first < ticks;
       first += segment_ticks, ++segment) {
    const bool is_last = first + segment_ticks >= ticks;
    segment->part = weights.has_zeros ? Part::kWithZeros
                    : !has_halves     ? Part::kWhole
                    : index % 2       ? Part::kSecondHalf
                    : is_last         ? Part::kWhole
                                      : Part::kFirstHalf;
    segment->at = layout.segment_at(index++);
    segment->end = chunk.ticks_at + smaller(first + segment_ticks, ticks);
  }
  chunk.end = segment;
}

template <class D, bool kTransposed>
void pack_chunk(const Product& product, int64_t column, int64_t first_word, int64_t words, Chunk& chunk,
                Lookahead& shared_ahead, Pace pace) {
  constexpr bool kScalesCodes = D::kCodes && !D::kInteger;
  Lookahead ahead = shared_ahead;
  for (int v = 0; v < kTileVectors; ++v) {
    const Strip<D> strip(product, column + v * kLanes);
    [[maybe_unused]] Ints own_terms{};
    [[maybe_unused]] int64_t segment = -1;
    [[maybe_unused]] Block blocks[kScalesCodes ? kChunkSteps / D::kSmallestBlock : 1];
    if constexpr (kScalesCodes) {
      // A chunk starts with a block, or lies within one.
      const int64_t first = strip.block_of(first_word);
      for (int64_t block = 0; block <= strip.block_of(round_up(words, kLanes) - 1); ++block) {
        blocks[block] = {strip.scales(first + block), D::kMiddle - truncated(strip.shifts(first + block))};
      }
    }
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
      const auto pack_word = [&](int w, const Block& block) __attribute__((always_inline)) {
        Ints steps[D::kSteps];
        D::decode(square[w], block, steps);
        if constexpr (D::Arithmetic::kCrossed) own_terms = D::Arithmetic::step(own_terms, steps[0], steps[1]);
        MOESPEC_UNROLL
        for (int step = 0; step < D::kSteps; ++step) {
          const int place = kPacksPlanes<D> ? step * kLanes + w : w * D::kSteps + step;
          chunk.steps[word * D::kSteps + place][v] = steps[step];
        }
      };
      if constexpr (kScalesCodes) {
        // A word is many steps, so unrolling would only slow the build.
        _Pragma("GCC unroll 1") for (int w = 0; w < kLanes; ++w)
            pack_word(w, Block{blocks[strip.block_of(word + w)]});
      } else {
        MOESPEC_UNROLL
        for (int w = 0; w < kLanes; ++w) pack_word(w, Block{});
      }
      if constexpr (D::Arithmetic::kCrossed) chunk.segments[segment].starts[v] = -own_terms;
    }
    for (int64_t step = round_up(words, kLanes) * D::kSteps; step < chunk.step_count; ++step) {
      chunk.steps[step][v] = Ints{};
    }
    if constexpr (D::kInteger) {
      Floats scales = splat(1.0f), shifts{};
      for (int64_t word = 0, index = 0, block = -1; word < words;
           word += chunk.segment_steps / D::kSteps, ++index) {
        if (block != strip.block_of(first_word + word)) {
          block = strip.block_of(first_word + word);
          if (!scales_come_last<D>(product.weights)) scales = strip.scales(block);
          shifts = strip.shifts(block);
        }
        chunk.segments[index].scales[v] = scales;
        if (D::kStoredZeros && product.weights.has_zeros) chunk.segments[index].shifts[v] = shifts;
      }
    }
  }
  shared_ahead = ahead;
}

}  // namespace
}  // namespace moespec
