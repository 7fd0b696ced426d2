// The form in which a token goes to another rank: as it is, or as E4M3 codes after their float32 scales.
#pragma once

#include <cstddef>
#include <string_view>

#include "core/dtype.h"

namespace moespec {

class TravellingRows {
 public:
  static bool can_encode(std::string_view scheme);

  // Rows travel as they are unless `can_encode(scheme)`.
  TravellingRows(DType dtype, int64_t width, std::string_view scheme);

  bool are_codes() const { return block_ > 0; }
  int64_t bytes() const;
  DType type_on_arrival() const { return are_codes() ? DType::kFloat32 : dtype_; }

  // A packed row is aligned to 4 bytes. `buffer` holds a row of floats.
  void pack(const void* row, std::byte* packed, float* buffer) const;
  void unpack(const std::byte* packed, void* row) const;

 private:
  int64_t blocks() const { return (width_ + block_ - 1) / block_; }

  DType dtype_;
  int64_t width_;
  int64_t block_ = 0;
  bool has_powers_of_two_ = false;
};

}  // namespace moespec
