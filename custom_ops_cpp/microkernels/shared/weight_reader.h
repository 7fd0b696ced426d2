// Reads weights where the model holds them. Whatever the layout, they arrive as squares: kLanes vectors, of
// which vector w holds word w of each of kLanes columns. Nothing outside the product's own columns is ever
// read.
#pragma once

#include "microkernels/shared/rows.h"

namespace moespec {
namespace {

using Square = Ints[kLanes];

// Shifting any index by this gives block 0.
constexpr int kOneBlockShift = 62;

// Pads with weights of zero. Not `cold`, which would make these slow string instructions.
template <class D>
__attribute__((noinline)) void copy_padded(const uint8_t* from, int64_t bytes, uint8_t* to, int64_t room) {
  __builtin_memcpy(to, from, static_cast<size_t>(bytes));
  __builtin_memset(to + bytes, D::kZeroByte, static_cast<size_t>(room - bytes));
}

// Fills a square with what there is of `rows` runs of `bytes` bytes, `pitch` bytes apart, and pads it.
template <class D>
__attribute__((noinline)) void copy_edge(const uint8_t* from, int64_t stride, int64_t rows, int64_t bytes,
                                         Square& square, int64_t pitch) {
  uint8_t* to = reinterpret_cast<uint8_t*>(square);
  for (int64_t row = 0; row * pitch < int64_t{sizeof square}; ++row) {
    copy_padded<D>(row < rows ? from + row * stride : from, row < rows ? bytes : 0, to + row * pitch, pitch);
  }
}

// The values of one block in each of some columns, and zeros in the other lanes. With scalar loads: the
// gather instructions are slower on most processors that have them.
MOESPEC_INLINE Floats gather(const float* from, int64_t step, int64_t columns) {
#define MOESPEC_FOUR(i) \
  from[(i) * step], from[((i) + 1) * step], from[((i) + 2) * step], from[((i) + 3) * step]
  if (__builtin_expect(columns == kLanes, 1)) {
#if MOESPEC_LANES == 4
    return Floats{MOESPEC_FOUR(0)};
#elif MOESPEC_LANES == 8
    return Floats{MOESPEC_FOUR(0), MOESPEC_FOUR(4)};
#else
    return Floats{MOESPEC_FOUR(0), MOESPEC_FOUR(4), MOESPEC_FOUR(8), MOESPEC_FOUR(12)};
#endif
  }
#undef MOESPEC_FOUR
  Floats values{};
  for (int lane = 0; lane < columns; ++lane) values[lane] = from[lane * step];
  return values;
}

// Up to kLanes neighbouring columns of a product.
template <class D>
class ColumnReader {
 public:
  // `offset` counts from the product's first column. Those past its last one read as zeros.
  ColumnReader(const Product& product, int64_t offset) {
    const Matrix& weights = product.weights;
    columns_ = larger(0, smaller(kLanes, product.columns - offset));
    const int64_t column = product.column + (columns_ ? offset : 0);
    data_ = weights.data + (weights.transposed ? column * weights.stride : column * D::kBits / 8);
    stride_ = weights.stride;
    depth_ = weights.depth;
    if constexpr (D::kBits <= 8) {
      block_shift_ = weights.block ? __builtin_ctzll(weights.block / D::kWeightsPerWord) : kOneBlockShift;
      blocks_ = weights.blocks;
      scales_ = product.scales + (column - product.column) * blocks_;
      zeros_ = weights.has_zeros ? product.zeros + (column - product.column) * blocks_ : nullptr;
    }
  }

  // From [N,K] weights.
  MOESPEC_INLINE void read_transposed(int64_t word, Square& square) const {
    const uint8_t* from = data_ + 4 * word;
    int64_t stride = stride_;
    Square edge;
    if (__builtin_expect(columns_ < kLanes || 4 * word + kVectorBytes > stride_, 0)) {
      copy_edge<D>(from, stride, columns_, smaller(kVectorBytes, stride_ - 4 * word), edge, kVectorBytes);
      from = reinterpret_cast<const uint8_t*>(edge);
      stride = kVectorBytes;
    }
    load_transposed(from, stride, square);
  }

  // From [K,N] weights, where a word is put together from neighbouring rows.
  MOESPEC_INLINE void read_interleaved(int64_t word, Square& square) const {
    constexpr int kRows = kLanes * D::kWeightsPerWord, kValueBytes = D::kBits / 8;
    const int64_t first_row = word * D::kWeightsPerWord;
    const uint8_t* from = data_ + first_row * stride_;
    int64_t stride = stride_;
    Square edge;
    if (__builtin_expect(columns_ < kLanes || first_row + kRows > depth_, 0)) {
      copy_edge<D>(from, stride, smaller(kRows, depth_ - first_row), columns_ * kValueBytes, edge,
                   kLanes * kValueBytes);
      from = reinterpret_cast<const uint8_t*>(edge);
      stride = kLanes * kValueBytes;
    }
    MOESPEC_UNROLL
    for (int w = 0; w < kLanes; ++w) {
      Words packed{};
      MOESPEC_UNROLL
      for (int part = 0; part < D::kWeightsPerWord; ++part, from += stride) {
        const Ints values = kValueBytes == 4   ? load<Ints>(from)
                            : kValueBytes == 2 ? load_shorts(from)
                                               : load_bytes(from);
        packed |= as<Words>(values) << part * D::kBits;
      }
      square[w] = as<Ints>(packed);
    }
  }

  MOESPEC_INLINE int64_t block_of(int64_t word) const { return word >> block_shift_; }

  // Zero in the padding.
  MOESPEC_INLINE Floats scales(int64_t block) const {
    return block < blocks_ ? gather(scales_ + block, blocks_, columns_) : Floats{};
  }

  // The middle code less the zero points.
  MOESPEC_INLINE Floats shifts(int64_t block) const {
    return zeros_ && block < blocks_ ? float{D::kMiddle} - gather(zeros_ + block, blocks_, columns_)
                                     : Floats{};
  }

 private:
  const uint8_t* data_;
  int64_t stride_, depth_, columns_;
  const float *scales_, *zeros_;
  int64_t blocks_;
  int block_shift_;
};

}  // namespace
}  // namespace moespec
