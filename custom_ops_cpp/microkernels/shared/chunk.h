// A chunk is some steps of a panel of columns, decoded into the first cache for the many-row kernel.
#pragma once

#include "microkernels/shared/lookahead.h"
#include "microkernels/shared/weight_reader.h"

namespace moespec {
namespace {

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

}  // namespace
}  // namespace moespec
