// CachedAttention: turns new queries and keys, appends the keys and values to a cache, and attends to it.
//
//   query        float32 [batch, new, heads * width]; without key and value, all three side by side
//   key, value   float32 [batch, new, cache heads * width]
//   past_key,    float32 [batch, cache heads, capacity, width], or coded rows as
//   past_value   uint8 [batch, cache heads, capacity, 2 * width + 2]
//   mask         float32 [batch or 1, heads or 1, new, total], added to the scores; -1e30 or less hides
//   sinks        float32 [heads], optional: the score of one more position, whose value is zero
//   rows         int64 [batch, new], optional: each token's row of the next two
//   cos, sin     float32 [any, pairs]: the angles of a head's first 2 * pairs channels
//
// The first two axes of query, key and value may be merged. The outputs are the result, [batch * new, heads *
// width], and the cache with room for `total` positions, which is not copied if it shares its input's memory.
// A token sees no later position, and with `window` only that many, its own among them. If it sees none, its
// result is zero. With `ring` the cache keeps its size, and position p lies at p modulo the capacity.
#pragma once

#include "internal/operators.h"

namespace moespec {

// Of a valid call.
struct Attention {
  // [batch * new][stride]
  struct Tokens {
    const float* data;
    int64_t stride;
  };

  int64_t batch, tokens, total, heads, cache_heads, width, capacity;
  int64_t window;  // `total` if there is none
  float scale;
  bool is_coded;
  Tokens queries, keys, values;

  const float* mask;
  int64_t mask_batch_stride, mask_head_stride;
  const float* sinks;

  const int64_t* angle_rows;
  const float *cos, *sin;
  int64_t pairs;  // 0 if nothing turns
  bool interleaved;

  float* out;
  char *key_cache, *value_cache;

  int64_t past() const { return total - tokens; }
  int64_t group() const { return heads / cache_heads; }
  int64_t row_bytes() const { return is_coded ? 2 * (width + 1) : 4 * width; }
};

void attend(const Attention& call, Context& context);

void cached_attention(const InternalCall& call, Context& context);

}  // namespace moespec
