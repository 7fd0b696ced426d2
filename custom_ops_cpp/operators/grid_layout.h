// How the two batched operators cut a matrix of an ep x tp grid into the shards that ranks hold.
#pragma once

#include <cstdint>

namespace moespec {

// The whole is [L, ep * C, H]. A shard is [E, c, h], with h = H / tp (type 0) or c = C / tp (type 1). A piece
// is one row of a shard, and pieces are numbered in the order [tp, ep, L, c] in which the collectives carry
// them.
struct GridLayout {
  int64_t ep, tp, local_experts, shard_rows, shard_width;
  bool splits_width;

  int64_t pieces_a_rank() const { return ep * local_experts * shard_rows; }
  int64_t pieces() const { return tp * pieces_a_rank(); }
  int64_t expert_of(int64_t piece) const { return piece / shard_rows % local_experts; }

  // Where the piece starts in the whole, in elements.
  int64_t offset_of(int64_t piece) const {
    const int64_t row = piece % shard_rows, source = piece / (shard_rows * local_experts) % ep;
    const int64_t part = piece / pieces_a_rank(), block = expert_of(piece) * ep + source;
    return shard_width *
           (splits_width ? (block * shard_rows + row) * tp + part : (block * tp + part) * shard_rows + row);
  }
};

}  // namespace moespec
