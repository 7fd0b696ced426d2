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
  int64_t columns_left_in_block(int64_t column) const {
    if (block_rows_ == 0) return INT64_MAX;
    if (gating_ == Gating::kInterleaved) return 2 * kTallBlock - column % (2 * kTallBlock);
    return kTallBlock - (column - part_of(column) * part_columns_) % kTallBlock;
  }

 private:
  int64_t block_of(int64_t row) const {
    return block_rows_ == 1 ? row : block_rows_ == 0 ? 0 : row / kTallBlock;
  }

  Gating gating_;
  int64_t block_rows_, part_columns_, part_rows_;
};

// Fills `total` values with copies of the first `count`.
void repeat(float* values, int64_t count, int64_t total) {
  for (; count < total; count *= 2) std::copy_n(values, std::min(count, total - count), values + count);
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
  return are_read_in_place() ? 0 : (zeros ? 2 : 1) * std::min(columns, 2 * most_columns()) * blocks;
}

float BlockScales::factor_of(int64_t expert, int64_t column) const {
  if (!tensor_scales) return factor;
  const ScaleRows rows(*this);
  return factor * tensor_scales[expert * rows.parts() + rows.part_of(column)];
}

void BlockScales::locate(int64_t expert, const float* buffer, Product& product) const {
  if (!values) return;
  product.scales = are_read_in_place()
                       ? static_cast<const float*>(values) + (expert * columns + product.column) * blocks
                       : buffer;
  if (zeros) product.zeros = buffer + product.columns * blocks;
}

void BlockScales::decode(int64_t expert, float* buffer, const Product& product) const {
  if (are_read_in_place()) return;
  const RowKernels& kernels = microkernels().rows;
  const ScaleRows rows(*this);
  const int64_t period = gating == Gating::kInterleaved ? 2 : 1;
  // So many columns have consecutive rows of scales, and one tensor scale.
  const int64_t run = block_rows == 1 && !(tensor_scales && period == 2) ? product.columns : 1;
  for (int64_t index = 0; index < product.columns;) {
    const int64_t column = product.column + index, row = rows.row_of(column);
    float* to = buffer + index * blocks;
    if (index >= period && row == rows.row_of(column - period)) {
      // The rest of a tall block repeats the columns before it.
      const int64_t same = std::min(product.columns - index, rows.columns_left_in_block(column));
      repeat(to - period * blocks, period * blocks, (period + same) * blocks);
      index += same;
    } else {
      kernels.decode[scale_type_of(dtype)](element_at(values, dtype, (expert * rows.count() + row) * blocks),
                                           factor_of(expert, column), to, run * blocks);
      index += run;
    }
  }
  if (!zeros) return;
  const int64_t count = product.columns * blocks;
  kernels.decode[kStoredByte](zeros + (expert * columns + product.column) * blocks, 1.0f, buffer + count,
                              count);
}

}  // namespace moespec
