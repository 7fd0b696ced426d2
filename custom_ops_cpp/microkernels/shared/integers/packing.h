// Turns codes and scales, as a model holds them, into the strips that layout.h describes.
#pragma once

#include "microkernels/shared/integers/layout.h"
#include "microkernels/shared/lookahead.h"

namespace moespec {
namespace {

// The type holds these values exactly.
MOESPEC_INLINE void write_scales(StoredType type, uint8_t* to, Floats scales) {
  if (type == kStoredFloat32) return store(to, scales);
  type == kStoredFloat16 ? Float16Values::write(to, scales) : BFloat16Values::write(to, scales);
}

// Some ticks, from the start of a segment, of the strip that is `column` columns into the product.
template <class C, bool kTransposed>
void pack_ticks(const Product& product, int64_t column, int64_t tick, int64_t end, uint8_t* to,
                Lookahead& shared_ahead, Pace pace) {
  const Layout<C> layout(product.weights);
  const ColumnReader<C> reader(product, column);
  const Ints flips = splat(C::kSigned != product.weights.is_signed ? ~0x7f7f7f7f : 0);
  Lookahead ahead = shared_ahead;
  while (tick < end) {
    ahead.fetch(pace);
    Square square;
    if constexpr (kTransposed) {
      reader.read_transposed(tick * C::kWordsInTick, square);
    } else {
      reader.read_interleaved(tick * C::kWordsInTick, square);
    }
    MOESPEC_UNROLL
    for (int first = 0; first < kLanes; first += C::kWordsInTick) {
      MOESPEC_UNROLL
      for (int word = first; word < first + C::kWordsInTick; ++word, to += kVectorBytes)
        store(to, C::kBits == 8 ? square[word] ^ flips : square[word]);
      const int64_t block = reader.block_of(tick++ * C::kWordsInTick);
      if (layout.scale_bytes && (tick == end || (tick & (layout.segment_ticks - 1)) == 0)) {
        write_scales(layout.scale_type, to, reader.scales(block));
        to += layout.scale_bytes;
        if (layout.has_zeros) {
          write_scales(layout.scale_type, to, reader.shifts(block));
          to += layout.scale_bytes;
        }
      }
      if (tick == end) break;
    }
  }
  shared_ahead = ahead;
}

template <class C>
MOESPEC_INLINE auto packer_for(const Matrix& weights) {
  return weights.transposed ? pack_ticks<C, true> : pack_ticks<C, C::kBits != 8>;
}

template <class C>
void pack_strips(const Product& product, uint8_t* to) {
  const Layout<C> layout(product.weights);
  Lookahead nothing;
  for (int64_t column = 0; column < product.columns; column += kLanes, to += layout.strip_bytes(layout.ticks))
    packer_for<C>(product.weights)(product, column, 0, layout.ticks, to, nothing, nothing.pace(1, 1));
}

}  // namespace
}  // namespace moespec
