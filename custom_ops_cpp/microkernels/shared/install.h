// Builds the table of microkernels from the shared bodies. An instruction set's file first includes
// vector_types.h and defines, in the unnamed namespace:
//
//   kTileVectors                       the width of the many-row tile, in vectors
//   multiply_add(a, b, sum)
//   pin(vector)                        makes the compiler hold the value in a register at this point
//   load_bytes(p), load_shorts(p)      kLanes unsigned values, widened to 32 bits
//   load_float16(p), store_float16(p, values), split_float16(pairs, low, high)
//   load_signed_bytes(p)               2 kLanes values, widened to 16 bits
//   widen_float16(values, first, second)
//   e2m1_bytes(nibbles)                looks each byte up in kE2m1Bytes
//   interleave_first_halves(a, b)      a[0], b[0], a[1], b[1] and so on
//   load_transposed(p, stride, square) kLanes rows of kLanes 32-bit words
//   interleave_words(a, b, low, high)  within each quad of lanes, 32 bits at a time; interleave_pairs, 64
//   sum_quads(vector, sums)            adds up its quads
//
// plain_integers.h also needs dot_short_pairs, dot_byte_pairs and add_shorts.
#pragma once

#include "microkernels/microkernels.h"
#include "microkernels/shared/activations.h"
#include "microkernels/shared/few_rows.h"
#include "microkernels/shared/few_rows_across.h"
#include "microkernels/shared/many_rows.h"
#include "microkernels/shared/prepare.h"
#include "microkernels/shared/routing.h"

namespace moespec {
namespace {

static_assert(kColumnPadding % kPanelColumns == 0);

// `scale_at` is where a prepared row holds its own.
inline void apply_whole_row_scales(const Product& product, int64_t scale_at) {
  const float* column_scales = product.scales;
  for (int64_t r = 0; r < product.row_count; ++r) {
    float* out = product.out + r * product.out_stride;
    const float row_scale = load<float>(product.rows[r] + scale_at);
    for_each_vector(
        product.columns, MOESPEC_VECTOR_BODY {
          write(out, i, lanes, read(out, i, lanes) * (read(column_scales, i, lanes) * row_scale));
        });
  }
}

// Another core may have written the rows. The kernels would wait for one line of them after another.
template <class D>
void fetch_rows(const Product& product) {
  const RowLayout<D> layout(product.weights);
  const int64_t bytes = product.few_rows ? layout.bytes : layout.units_at;
  for (int64_t r = 0; r < product.row_count; ++r) {
    for (int64_t at = 0; at < bytes; at += kLineBytes) prefetch(address_of(product.rows[r] + at));
  }
}

template <class D>
void multiply(const Product& product, const Product* previous, const Product* next) {
  if (!previous || previous->rows != product.rows) fetch_rows<D>(product);
  const auto is_tiled = [](const Product* p) { return p && !p->few_rows; };
  if (is_tiled(&product)) {
    multiply_many_rows<D>(product, is_tiled(previous), is_tiled(next) ? next : nullptr);
  } else if (product.weights.transposed) {
    multiply_few_rows<D>(product);
  } else if constexpr (D::kEitherLayout) {
    multiply_few_rows_across<D>(product);
  }
  if constexpr (D::kInteger) {
    if (scales_come_last<D>(product.weights))
      apply_whole_row_scales(product, RowLayout<D>(product.weights).row_scale_at());
  } else if constexpr (D::kE4m3) {
    for (int64_t r = 0; r < product.row_count; ++r) {
      scale_and_shift(product.out + r * product.out_stride, 1 / kE4m3InFloat16, nullptr, product.columns);
    }
  }
}

// Beyond this many rows, repacking the weights pays.
template <class D>
int64_t most_few_rows(const Matrix& weights) {
  if (!weights.transposed) return kMostRowsAcross;
  if (!D::kCodes) return kLanes == 16 ? 12 : 21;
  if (!D::kInteger) return weights.has_zeros ? 2 : D::kLargeBlocks ? 4 : 3;
  if (weights.block == 16) return 4;
  if (weights.block == 32 || weights.block == 64) return 5;
  return (D::kBits == 8 ? 11 : 9) - (kLanes == 16 ? 3 : 0);
}

template <class D>
ProductKernels product_kernels() {
  return {prepared_bytes<D>, prepare<D>, multiply<D>, most_few_rows<D>, D::kInteger, kPanelColumns};
}

template <class Values>
void install_row_kernels(RowKernels& rows, FloatFormat format) {
  rows.widen[format] = widen<Values>;
  rows.narrow[format] = narrow<Values>;
  rows.accumulate[format] = accumulate<Values>;
  rows.quantize[format] = quantize<Values>;
}

inline void install_stored_types(RowKernels& rows) {
  rows.decode[kStoredFloat32] = decode_stored<TwoVectorsOf<Float32Values>>;
  rows.decode[kStoredFloat16] = decode_stored<TwoVectorsOf<Float16Values>>;
  rows.decode[kStoredBFloat16] = decode_stored<TwoVectorsOf<BFloat16Values>>;
  rows.decode[kStoredE8m0] = decode_stored<TwoVectorsOf<E8m0Values>>;
  rows.decode[kStoredE4m3] = decode_stored<E4m3Values<true>>;
  rows.decode[kStoredE4m3Scale] = decode_stored<E4m3Values<false>>;
  rows.decode[kStoredE2m1] = decode_stored_e2m1;
  rows.decode[kStoredByte] = decode_stored<TwoVectorsOf<ByteValues<0>>>;
  rows.decode[kStoredByteLess128] = decode_stored<TwoVectorsOf<ByteValues<128>>>;
  rows.coarsen = coarsen;
}

inline void install_float_kernels(Microkernels& table) {
  table.products[kFloat32Weights] = product_kernels<Float32AsFloats>();
  table.products[kFloat16Weights] = product_kernels<Float16AsFloats>();
  table.products[kBFloat16Weights] = product_kernels<BFloat16AsFloats>();
  table.products[kCodes8ByFloats] = product_kernels<CodesAsFloats<8>>();
  table.products[kCodes4ByFloats] = product_kernels<CodesAsFloats<4>>();
  table.products[kE4m3ByFloats] = product_kernels<E4m3AsFloats>();
  table.products[kE2m1ByFloats] = product_kernels<CodesAsFloats<4, true>>();
  install_row_kernels<Float32Values>(table.rows, kFloat32Format);
  install_row_kernels<Float16Values>(table.rows, kFloat16Format);
  install_row_kernels<BFloat16Values>(table.rows, kBFloat16Format);
  table.rows.scale_and_shift = scale_and_shift;
  table.rows.activate = activate;
  install_stored_types(table.rows);
  table.routing = {exponentials, sigmoids, softplus_roots, largest, select};
}

template <class ForBytes, class ForNibbles>
void install_integer_kernels(Microkernels& table) {
  table.products[kCodes8ByCodes] = product_kernels<CodesAsIntegers<ForBytes, 8>>();
  table.products[kInt8ByCodes] = product_kernels<CodesAsIntegers<ForBytes, 8, true>>();
  table.products[kCodes4ByCodes] = product_kernels<CodesAsIntegers<ForNibbles, 4>>();
  table.products[kMxfp4ByCodes] = product_kernels<E2m1AsIntegers<ForNibbles, 32>>();
  table.products[kNvfp4ByCodes] = product_kernels<E2m1AsIntegers<ForNibbles, 16>>();
}

}  // namespace
}  // namespace moespec
