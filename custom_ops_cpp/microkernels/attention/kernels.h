// The vector code of attention. Each call lets a strip of queries read one block of the cache.
#pragma once

#include <cstdint>

#include "microkernels/recurrence/run.h"

namespace moespec {

constexpr int kBlockPositions = 64;
constexpr int kFewRows = 4;
// A head's width is a multiple of this.
constexpr int kWidthStep = 8;

// A key or a value in the cache is `width` floats, or a coded row: `width` 16-bit integers, and then their
// scale in bfloat16. Unlike float16, that holds vectors of any size, and to 15 bits of the largest entry.
struct CacheBlock {
  const void* keys;
  const void* values;
  int64_t count;  // 1 to kBlockPositions
  int64_t width;
};

// Queries, and the softmax of what they have read so far. Scores are in units of log 2. A row's result is
// sums / total, in which a position has the weight 2^(score - peak).
//
// A few rows lie one after another, as [row][channel] and [row][kBlockPositions]. Many lie side by side, as
// [channel][row] and [position][row], with one in each lane.
struct Strip {
  const float* queries;
  const float* bias;  // Added to the scores, or null. Minus infinity hides a position, whatever its score.
  float* sums;
  float* peaks;
  float* totals;
};

struct AttentionKernels {
  using Attend = void (*)(const Strip&, const CacheBlock&);

  void (*encode)(const float* vector, int64_t width, int16_t* row);
  void (*decode)(const int16_t* rows, int64_t count, int64_t width, float* vectors);
  Attend few[2][kFewRows];  // By whether the block is coded, and by the rows less one.
  Attend many;              // For a block of floats.
  int many_rows;
  Recur recur;  // Linear attention and state-space layers.
};

void install_attention_portable(AttentionKernels&);
void install_attention_avx2(AttentionKernels&);
void install_attention_avx512(AttentionKernels&);
void install_attention_neon(AttentionKernels&);

}  // namespace moespec
