#pragma once

#include <cstdint>

#include "core/context.h"
#include "microkernels/microkernels.h"

namespace moespec {

// How a first matrix joins the rows of gate and up.
enum class Gating { kNone, kConcat, kInterleaved };

// What a tensor of scales holds: uint8 stands for E8M0.
StoredType scale_type_of(DType dtype);

// The scales of one projection, as the model stores them. The microkernels read float32 scales and zero
// points, one row of them for each column. Any other form is decoded into that for one product at a time.
struct BlockScales {
  const void* values = nullptr;  // [experts, rows of blocks, blocks], or null for float weights
  DType dtype = DType::kFloat32;
  int64_t columns = 0;     // N: a column of a product is a row of a stored matrix
  int64_t blocks = 1;      // in a column
  int64_t block_rows = 1;  // 1, 128, or 0 for all
  Gating gating = Gating::kNone;
  const uint8_t* zeros = nullptr;        // shaped as the values
  const float* tensor_scales = nullptr;  // [experts, 1 or 2]
  float factor = 1.0f;

  bool are_read_in_place() const {
    return dtype == DType::kFloat32 && block_rows == 1 && !zeros && !tensor_scales && factor == 1.0f;
  }

  // A multiple of kColumnPadding. Decoded, the scales of so many columns stay in the cache.
  int64_t most_columns() const;
  // The size of a buffer for any product of up to twice that many, as interleaved gates and ups have.
  int64_t buffer_floats() const;

  // What multiplies the stored scales of a column.
  float factor_of(int64_t expert, int64_t column) const;

  // Points the product at its scales: where they lie, or in the buffer, where `decode` must then put them.
  void locate(int64_t expert, const float* buffer, Product& product) const;
  // The product's columns must not run from concatenated gates into their ups.
  void decode(int64_t expert, float* buffer, const Product& product) const;
};

// A buffer for each thread.
class ScaleBuffers {
 public:
  ScaleBuffers(int64_t floats, Context& context)
      : size_(floats), memory_(floats ? context.scratch<float>(context.thread_count(), floats) : nullptr) {}
  float* of(int worker) const { return memory_ + worker * size_; }

 private:
  int64_t size_;
  float* memory_;
};

}  // namespace moespec
