// Walks a product of codes in tiles. Tiles of a few rows read the strips as they are. For more rows, a chunk
// of a panel of strips is first decoded into the first cache. Weights that have no packed copy are packed a
// chunk at a time.
#pragma once

#include "microkernels/shared/integers/packing.h"
#include "microkernels/shared/integers/quantized_row.h"
#include "microkernels/shared/integers/tile.h"

namespace moespec {
namespace {

using Tile = void (*)(const Stretch&, Places, const uint8_t* const*, float*, int64_t, Lookahead&);

// A tile that reads strips as they are has kStreams of them if the registers allow.
constexpr int direct_strips(int64_t rows) { return rows <= 2 ? kStreams : kTileVectors; }

// Five rows are one tile, so that the tiles of a product all have the same number of strips.
constexpr int kMostDirectRows = 5;

// Crossed steps need more registers for their operands.
template <class Arithmetic>
constexpr int kMostDecodedRows = Arithmetic::kCrossed ? 4 : 6;

// From so many rows on, decoding a chunk pays.
template <class Arithmetic>
constexpr int kLeastRowsToDecode = Arithmetic::kCrossed ? 5 : 13;

template <class C, int kRows = smaller(kMostDirectRows, kLeastRowsToDecode<typename C::Arithmetic> - 1)>
MOESPEC_INLINE Tile direct_tile(int64_t rows) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return direct_tile<C, kRows - 1>(rows);
  }
  return multiply_tiles<C, kRows, direct_strips(kRows)>;
}

// Tiles of nearly equal height are never lower than two rows under the most.
template <class A, int kRows = kMostDecodedRows<A>>
MOESPEC_INLINE Tile decoded_tile(int64_t rows) {
  if constexpr (kRows > kMostDecodedRows<A> - 2) {
    if (rows < kRows) return decoded_tile<A, kRows - 1>(rows);
  }
  return multiply_tiles<Steps<A>, kRows, kTileVectors>;
}

template <class C>
class Walk {
 public:
  explicit Walk(const Product& product)
      : product_(product),
        layout_(product.weights),
        decodes_(product.row_count >= kLeastRowsToDecode<A>),
        strips_(decodes_ ? kTileVectors : direct_strips(product.row_count)),
        tiles_(divide_up(product.row_count, decodes_ ? kMostDecodedRows<A> : kMostDirectRows)),
        height_(product.row_count / tiles_),
        taller_(product.row_count % tiles_),
        stretch_{0,
                 layout_.row_bytes(layout_.ticks),
                 layout_.row_bytes(layout_.segment_ticks),
                 layout_.row_bytes(layout_.part_ticks),
                 layout_.scale_bytes,
                 layout_.scale_type,
                 layout_.has_zeros,
                 product.out_stride,
                 kLanes,
                 (lane_numbers() & 1) ? splat(product.factors[1]) : splat(product.factors[0]),
                 {}} {}

  // `next` is the product that follows, and `fetched` says that the one before has fetched this one's start.
  void run(bool fetched, const Product* next) {
    if (!product_.strips) return from_stored_weights(fetched, next);
    decodes_ ? in_panels(next) : in_streams(next);
  }

 private:
  using A = typename C::Arithmetic;
  static constexpr int64_t kChunkTicks = kChunkSteps / kStepsInTick<A>;
  // No segment adds more than a quarter to its steps, nor more than half to its words.
  static constexpr int64_t kDecodedBytes = kChunkSteps * kVectorBytes * 5 / 4;
  static constexpr int64_t kPackedBytes = kChunkTicks * Layout<C>::kStripTickBytes * 3 / 2 + kLineBytes;
  static_assert(kChunkTicks * kTickWeights % kMostSegmentWeights == 0);

  // The strips are cut into long runs, and a tile takes one of each. The runs overlap by what is left over.
  void in_streams(const Product* next) {
    const int64_t strips = divide_up(product_.columns, kLanes), gap = strips / strips_,
                  length = strips - (strips_ - 1) * gap, bytes = layout_.strip_bytes(layout_.ticks);
    stretch_.out_gap = gap * kLanes;
    stretch_.bypasses_caches = tiles_ == 1 && may_bypass_caches();
    Lookahead nothing;
    for (int64_t strip = 0; strip < length; ++strip) {
      if (next && strip + 1 == length) fetch_stream_starts(*next, bytes);
      const Places weights{address_of(product_.strips + strip * bytes), static_cast<uintptr_t>(gap * bytes)};
      each_tile(weights, strip * kLanes, nothing);
    }
  }

  static void fetch_stream_starts(const Product& product, int64_t strip_bytes) {
    const int64_t streams = direct_strips(product.row_count),
                  gap = divide_up(product.columns, kLanes) / streams * strip_bytes;
    for (int64_t at = 0; at < 4 * kLineBytes; at += kLineBytes) {
      for (int64_t stream = 0; stream < streams; ++stream)
        prefetch(address_of(product.strips) + stream * gap + at);
    }
  }

  // Each panel is fetched while the one before it is multiplied.
  void in_panels(const Product* next) {
    const int64_t bytes = layout_.strip_bytes(layout_.ticks);
    for (int64_t column = 0; column < product_.columns; column += kPanelColumns) {
      const uint8_t* panel = product_.strips + column / kLanes * bytes;
      const bool is_last = column + kPanelColumns >= product_.columns;
      Lookahead ahead = !is_last ? Lookahead(panel + kTileVectors * bytes, kTileVectors * bytes)
                        : next   ? Lookahead(next->strips, kTileVectors * bytes)
                                 : Lookahead();
      stretch_.pace = ahead.pace(tiles_ * layout_.segments_in(layout_.ticks), 1);
      for (int64_t tick = 0; tick < layout_.ticks; tick += kChunkTicks) {
        const Places chunk{address_of(panel + layout_.strip_bytes(tick)), static_cast<uintptr_t>(bytes)};
        multiply_chunk(chunk, column, tick, ahead);
      }
    }
  }

  void from_stored_weights(bool fetched, const Product* next) {
    constexpr int64_t kChunkWords = kChunkTicks * C::kWordsInTick;
    // Packing takes about as long as multiplying so many rows.
    constexpr double kPackingInRows = 2;
    const double packing = kPackingInRows / (kPackingInRows + static_cast<double>(product_.row_count));
    const auto pack = packer_for<C>(product_.weights);
    alignas(kLineBytes) uint8_t packed[kStreams][kPackedBytes];
    for_each_slab(product_, C::kBits, kChunkWords, fetched, next, [&](const Slab& slab, Lookahead& ahead) {
      const int64_t first = slab.word / C::kWordsInTick, ticks = divide_up(slab.words(), C::kWordsInTick),
                    panels = divide_up(slab.columns(), strips_ * kLanes);
      const Pace per_square = ahead.pace(panels * strips_ * divide_up(slab.words(), kLanes), packing);
      stretch_.pace = ahead.pace(panels * tiles_ * layout_.segments_in(ticks), 1 - packing);
      for (int64_t column = slab.column; column < slab.column + slab.columns(); column += strips_ * kLanes) {
        for (int64_t tick = first; tick < first + ticks; tick += kChunkTicks) {
          for (int64_t s = 0; s < strips_; ++s) {
            pack(product_, column + s * kLanes, tick, smaller(tick + kChunkTicks, layout_.ticks), packed[s],
                 ahead, per_square);
          }
          multiply_chunk({address_of(packed), kPackedBytes}, column, tick, ahead);
        }
      }
    });
  }

  void multiply_chunk(Places chunk, int64_t column, int64_t tick, Lookahead& ahead) {
    const int64_t ticks = smaller(kChunkTicks, layout_.ticks - tick);
    stretch_.at = layout_.row_bytes(tick);
    stretch_.end = layout_.row_bytes(tick + ticks);
    if (!decodes_) return each_tile(chunk, column, ahead);
    alignas(kLineBytes) uint8_t decoded[kTileVectors][kDecodedBytes];
    for (int s = 0; s < kTileVectors; ++s) {
      // Past the last strip, any serves.
      decode_strip(stretch_, layout_, ticks, chunk[column + s * kLanes < product_.columns ? s : 0],
                   decoded[s]);
    }
    each_tile({address_of(decoded), kDecodedBytes}, column, ahead);
  }

  MOESPEC_INLINE void each_tile(Places weights, int64_t column, Lookahead& ahead) const {
    const auto multiply = [&](int64_t row, int64_t height, int64_t tiles) {
      const Tile kernel = decodes_ ? decoded_tile<A>(height) : direct_tile<C>(height);
      kernel(stretch_, weights, product_.rows + row, product_.out + row * product_.out_stride + column, tiles,
             ahead);
    };
    if (taller_) multiply(0, height_ + 1, taller_);
    multiply(taller_ * (height_ + 1), height_, tiles_ - taller_);
  }

  const Product& product_;
  const Layout<C> layout_;
  const bool decodes_;
  const int64_t strips_;                   // of a tile
  const int64_t tiles_, height_, taller_;  // So many tiles have one row more.
  Stretch stretch_;
};

template <class C>
void multiply_codes(const Product& product, const Product* previous, const Product* next) {
  const int64_t scale_at = Layout<C>(product.weights).row_scale_at();
  if (!previous || previous->rows != product.rows) fetch_rows(product, scale_at);
  Walk<C>(product).run(previous != nullptr, next);
  if (!scales_come_last(product.weights)) return;
  for (int64_t r = 0; r < product.row_count; ++r) {
    float* out = product.out + r * product.out_stride;
    const float row_scale = load<float>(product.rows[r] + scale_at);
    for_each_vector(
        product.columns, MOESPEC_VECTOR_BODY {
          write(out, i, lanes, read(out, i, lanes) * (read(product.scales, i, lanes) * row_scale));
        });
  }
}

}  // namespace
}  // namespace moespec
