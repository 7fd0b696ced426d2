#include "operators/engine/block_scales.h"

#include <algorithm>

#include "operators/engine/rows.h"

namespace moespec {
namespace {

constexpr int64_t kTallBlock = 128;

// Gate and up are matrices of their own, so each starts its blocks afresh and has its own tensor scale.
class ScaleRows {
 public:
  explicit ScaleRows(const BlockScales& scales)
      : gating_(scales.gating),
        block_rows_(scales.block_rows),
        part_columns_(scales.columns / parts()),
        part_rows_(block_of(part_columns_ - 1) + 1) {}

  int64_t parts() const { return gating_ == Gating::kNone ? 1 : 2; }
  int64_t count() const { return parts() * part_rows_; }
  int64_t part_of(int64_t column) const {
    return gating_ == Gating::kInterleaved ? column % 2 : column >= part_columns_;
  }
  int64_t row_of(int64_t column) const {
    const int64_t part = part_of(column);
    return gating_ == Gating::kInterleaved ? 2 * block_of(column / 2) + part
                                           : part * part_rows_ + block_of(column - part * part_columns_);
  }

 private:
  int64_t block_of(int64_t row) const {
    return block_rows_ == 1 ? row : block_rows_ == 0 ? 0 : row / kTallBlock;
  }

  Gating gating_;
  int64_t block_rows_, part_columns_, part_rows_;
};

// Of a product's scales, which its zero points follow.
int64_t padded_floats(int64_t columns, int64_t blocks) {
  return (columns * blocks + 2 * kScalePadding - 1) / kScalePadding * kScalePadding;
}

}  // namespace

StoredType scale_type_of(DType dtype) {
  switch (dtype) {
    case DType::kFloat16:
      return kStoredFloat16;
    case DType::kBFloat16:
      return kStoredBFloat16;
    case DType::kFloat8E4M3:
      return kStoredE4m3Scale;
    case DType::kUInt8:
      return kStoredE8m0;
    default:
      return kStoredFloat32;
  }
}

int64_t BlockScales::most_columns() const {
  constexpr int64_t kFloats = 16 << 10;
  if (are_read_in_place()) return INT32_MAX / kColumnPadding * kColumnPadding;
  return std::max<int64_t>(1, kFloats / (zeros ? 2 : 1) / blocks / kColumnPadding) * kColumnPadding;
}

int64_t BlockScales::buffer_floats() const {
  return are_read_in_place() ? 0
                             : (zeros ? 2 : 1) * padded_floats(std::min(columns, 2 * most_columns()), blocks);
}

void BlockScales::locate(int64_t expert, const float* buffer, Product& product) const {
  if (!values) return;
  product.scales = are_read_in_place()
                       ? static_cast<const float*>(values) + (expert * columns + product.column) * blocks
                       : buffer;
  if (zeros) product.zeros = buffer + padded_floats(product.columns, blocks);
}

void BlockScales::decode(int64_t expert, float* buffer, const Product& product) const {
  if (are_read_in_place()) return;
  const RowKernels& kernels = microkernels().rows;
  const ScaleRows rows(*this);
  const int64_t period = gating == Gating::kInterleaved ? 2 : 1;
  // So many columns have consecutive rows of scales, and one tensor scale.
  const int64_t run = block_rows == 1 && !(tensor_scales && period == 2) ? product.columns : 1;
  for (int64_t index = 0; index < product.columns; index += run) {
    const int64_t column = product.column + index, row = rows.row_of(column);
    float* to = buffer + index * blocks;
    if (index >= period && row == rows.row_of(column - period)) {
      for (int64_t block = 0; block < blocks; ++block) to[block] = to[block - period * blocks];
      continue;
    }
    const float tensor_scale =
        tensor_scales ? tensor_scales[expert * rows.parts() + rows.part_of(column)] : 1.0f;
    kernels.decode[scale_type_of(dtype)](element_at(values, dtype, (expert * rows.count() + row) * blocks),
                                         factor * tensor_scale, to, run * blocks);
  }
  const int64_t count = product.columns * blocks;
  std::fill_n(buffer + count, kScalePadding, 0.0f);
  if (!zeros) return;
  float* own_zeros = buffer + padded_floats(product.columns, blocks);
  kernels.decode[kStoredByte](zeros + (expert * columns + product.column) * blocks, 1.0f, own_zeros, count);
  std::fill_n(own_zeros + count, kScalePadding, 0.0f);
}

}  // namespace moespec
