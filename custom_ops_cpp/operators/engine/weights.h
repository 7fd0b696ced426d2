#pragma once

#include <cstdint>

#include "core/tensor.h"
#include "microkernels/microkernels.h"
#include "operators/engine/block_scales.h"

namespace moespec {

// Where a packed copy holds each strip. Concatenated gates and ups each start with a strip of their own.
struct Strips {
  const uint8_t* data = nullptr;   // Null if there is no copy.
  int64_t bytes = 0, columns = 0;  // of a strip
  int64_t parts = 1, part_columns = 0, part_strips = 0;

  int64_t offset(int64_t expert, int64_t column) const {
    const int64_t part = column >= part_columns;
    return ((expert * parts + part) * part_strips + (column - part * part_columns) / columns) * bytes;
  }
};

// A view of one projection of every local expert.
struct Weights {
  Scheme scheme;
  Matrix first;  // Expert 0. The others follow without gaps.
  int64_t experts;
  int64_t width;  // N
  const void* bias = nullptr;
  DType bias_type = DType::kUndefined;
  BlockScales scales{};
  const Quantizer* quantizer = nullptr;  // The scheme of the rows that meet these weights, if they have one.
  const float* calibrated_scales = nullptr;
  bool is_calibrated_by_expert = false;
  Strips strips{};

  // Float weights [E,K,N], or [E,N,K] if `transposed`.
  static Weights floats(const Tensor& values, bool transposed);
  // Codes [E, N, K * bits / 8], whose scales the caller adds.
  static Weights codes(Scheme scheme, const Tensor& codes, int64_t bits, int64_t block);
  // int8 weights [E,K,N], or [E,N,K] if `transposed`, with scales [E,N]. Rows are always quantised.
  static Weights int8(const Tensor& values, const Tensor& scales, bool transposed);

  // Adds a bias of N float values an expert, unless the tensor is absent.
  Weights with_bias(const Tensor& values) const;

  int64_t depth() const { return first.depth; }
  Matrix matrix(int64_t expert) const;
  // Whether a range of columns is one stretch of memory.
  bool has_whole_columns() const { return first.transposed || strips.data; }
  // Whether products take their scales from the strips.
  bool has_packed_scales() const { return strips.data && (first.block || first.has_zeros); }
  // The widest product whose scales can be decoded at once.
  int64_t most_columns() const { return has_packed_scales() ? INT32_MAX : scales.most_columns(); }
  int64_t scale_buffer_floats() const { return has_packed_scales() ? 0 : scales.buffer_floats(); }
  float calibrated_scale(int64_t expert) const {
    return calibrated_scales ? calibrated_scales[is_calibrated_by_expert ? expert : 0] : 1.0f;
  }
  // Whether a group of so many rows goes to the few-row kernel.
  bool counts_as_few(int64_t rows) const;
  // Widens some columns of an expert's bias into `buffer` and returns it, or null if there is no bias.
  const float* read_bias(int64_t expert, int64_t column, int64_t columns, float* buffer) const;
};

}  // namespace moespec
