// Builds the table of microkernels from the shared bodies. An instruction set's file first includes
// vector_types.h and defines, in the unnamed namespace:
//
//   kTileVectors                       the width of the many-row tile, in vectors
//   multiply_add(a, b, sum)
//   pin(vector)                        makes the compiler hold the value in a register at this point
//   load_bytes(p), load_shorts(p)      kLanes unsigned values, widened to 32 bits
//   load_float16(p), store_float16(p, values), split_float16(pairs, low, high)
//   load_signed_bytes(p)               2 kLanes values, widened to 16 bits
//   bytes_times_128(bytes, parity)     the even or the odd signed bytes; the low 7 bits may be anything
//   widen_float16(values, first, second)
//   e2m1_bytes(nibbles)                looks each byte up in kE2m1Bytes
//   load_transposed(p, stride, square) kLanes rows of kLanes 32-bit words
//   interleave_words(a, b, low, high)  within each quad of lanes, 32 bits at a time; interleave_pairs, 64
//   sum_quads(vector, sums)            adds up its quads
//
// integers/plain.h also needs dot_short_pairs, dot_byte_pairs, add_ints and add_shorts.
#pragma once

#include "microkernels/microkernels.h"
#include "microkernels/shared/activations.h"
#include "microkernels/shared/few_rows.h"
#include "microkernels/shared/few_rows_across.h"
#include "microkernels/shared/integers/products.h"
#include "microkernels/shared/many_rows.h"
#include "microkernels/shared/routing.h"

namespace moespec {
namespace {

static_assert(kColumnPadding % (kStreams * kLanes) == 0 && kStreams % kTileVectors == 0);

template <class D>
void multiply(const Product& product, const Product* previous, const Product* next) {
  if (!previous || previous->rows != product.rows) fetch_rows(product, step_bytes<D>(product.weights));
  const auto is_tiled = [](const Product* p) { return p && !p->few_rows; };
  if (is_tiled(&product)) {
    multiply_many_rows<D>(product, is_tiled(previous), is_tiled(next) ? next : nullptr);
  } else if (product.weights.transposed) {
    multiply_few_rows<D>(product);
  } else if constexpr (D::kEitherLayout) {
    multiply_few_rows_across<D>(product);
  }
  if constexpr (D::kE4m3) {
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
  return weights.has_zeros ? 2 : D::kLargeBlocks ? 4 : 3;
}

template <class D>
ProductKernels product_kernels() {
  return {prepared_bytes<D>, prepare<D>, multiply<D>, most_few_rows<D>, kPanelColumns, nullptr, nullptr, 0};
}

template <class C>
ProductKernels integer_kernels() {
  return {quantized_row_bytes<C>, quantize_row<C>, multiply_codes<C>, nullptr,
          kStreams * kLanes,      strip_bytes<C>,  pack_strips<C>,    kLanes};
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
  table.products[kBFloat16Weights] = table.products[kBFloat16ByFloats] = product_kernels<BFloat16AsFloats>();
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
  table.products[kCodes8ByCodes] = integer_kernels<Codes<ForBytes, 8>>();
  table.products[kCodes4ByCodes] = integer_kernels<Codes<ForNibbles, 4>>();
  table.products[kE2m1ByCodes] = integer_kernels<Codes<ForNibbles, 4, true>>();
}

}  // namespace
}  // namespace moespec
