// The table of routines that each instruction set fills in. Nothing here allocates, throws or starts a
// thread.
//
// This header is read by files compiled with wider instruction sets than the processor may have, so it holds
// plain data only: the linker could give any inline function from such a file to the rest of the library.
#pragma once

#include <cstddef>
#include <cstdint>

namespace moespec {

enum FloatFormat { kFloat32Format, kFloat16Format, kBFloat16Format, kFloatFormats };

// How weights are stored, and what they are multiplied by.
enum Scheme {
  kFloat32Weights,
  kFloat16Weights,
  kBFloat16Weights,   // Rows may be rounded to bfloat16.
  kBFloat16ByFloats,  // They may not.
  kCodes8ByFloats,
  kCodes4ByFloats,
  kE4m3ByFloats,
  kE2m1ByFloats,   // The kernels double E2M1's levels, so its scales must be halved.
  kCodes8ByCodes,  // Rows are quantised to int8 in the weights' blocks.
  kCodes4ByCodes,
  kE2m1ByCodes,
  kSchemes,
};

// Twice an E2M1 level is an integer. This is that integer for each code, plus 12.
constexpr uint8_t kE2m1Bytes[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// What scales, zero points and the codes of rows are stored as.
enum StoredType {
  kStoredFloat32,
  kStoredFloat16,
  kStoredBFloat16,
  kStoredE8m0,
  kStoredE4m3,
  kStoredE4m3Scale,  // NaN if its sign bit is set.
  kStoredE2m1,       // Two in a byte.
  kStoredByte,
  kStoredByteLess128,
  kStoredTypes,
};

// One expert's weights, where the model holds them.
struct Matrix {
  const uint8_t* data;
  int64_t depth;    // K
  int64_t stride;   // Bytes from one stored row to the next.
  bool transposed;  // [N,K] rather than [K,N]. Only float weights and kCodes8ByCodes may be [K,N].
  bool is_signed;   // For kCodes8ByCodes: int8 rather than uint8 less 128.
  bool has_zeros;   // Whether integer codes have zero points of their own.
  int64_t block;    // 16 to 256 weights a scale, or 0 for a whole column. A last one of 128 may be smaller.
  int64_t blocks;   // in a column
  StoredType strip_scales;  // The float type in which strips hold scales and zero points.
};

// out[r][c] = rows[r] . weights[:, column + c]. An element's bits depend only on its row, its column and,
// in float arithmetic, `few_rows`.
struct Product {
  Matrix weights;
  int64_t column;
  int64_t columns;
  const uint8_t* const* rows;  // As `prepare` wrote them.
  int64_t row_count;
  bool few_rows;  // Picks the float kernel that does not repack the weights.
  float* out;     // Written up to the next multiple of kColumnPadding columns.
  int64_t out_stride;
  const float* scales = nullptr;  // [columns, blocks], for codes
  const float* zeros = nullptr;   // the same
  // These columns as `pack` wrote them. If given, they stand for the codes, and for scales unless a row is
  // one block without zero points.
  const uint8_t* strips = nullptr;
  float factors[2] = {1.0f,
                      1.0f};  // Multiply E2M1's scales in the even and in the odd columns of the strips.
};

constexpr int64_t kColumnPadding = 64;

struct ProductKernels {
  // The size of a prepared row, a multiple of 64.
  int64_t (*prepared_bytes)(const Matrix& weights);
  // Rounds, quantises, reorders and pads a row of activations as `multiply` needs it. With a `given_scale`,
  // the row holds the levels of int8 codes, which are kept. 4-bit integer weights cannot take those.
  void (*prepare)(const float* row, const float* given_scale, const Matrix& weights, uint8_t* prepared);
  // `previous` and `next`, which may be null, are this thread's neighbouring products. They steer
  // prefetching.
  void (*multiply)(const Product& product, const Product* previous, const Product* next);
  // Up to this many rows, the few-row kernel is the faster. Null in integer arithmetic.
  int64_t (*most_few_rows)(const Matrix& weights);
  int64_t panel_columns;  // Tiles work on up to so many columns at once. It divides kColumnPadding.
  // The rest is for integer arithmetic alone, where rows become int8 and weights are read in strips.
  int64_t (*strip_bytes)(const Matrix& weights);
  void (*pack)(const Product& columns, uint8_t* strips);  // It needs no rows.
  int64_t strip_columns;
};

enum class Nonlinearity { kSilu, kGelu, kGeluTanh, kRelu, kRelu2 };

struct Activation {
  Nonlinearity function;
  float alpha;  // silu(g) = g sigmoid(alpha g)
  float up_offset;
  float limit;  // 0: no clamps
  bool limit_after_activation;
  float gate_softcap = 0.0f, up_softcap = 0.0f;  // 0: no cap. Only for a gated silu without a limit.
};

// How a block's scale follows from its peak: spec/quantization.md.
enum class ScaleRule { kOne, kPeak, kUp, kE4m3 };

// A scheme for activations.
struct Quantizer {
  StoredType codes;
  int64_t block;  // 0: the row. A last block may be smaller.
  ScaleRule rule;
};

struct RowKernels {
  void (*widen[kFloatFormats])(const void* from, float* to, int64_t count);
  void (*narrow[kFloatFormats])(const float* from, void* to, int64_t count);
  // sums += weight * row
  void (*accumulate[kFloatFormats])(const void* row, float weight, float* sums, int64_t count);
  // row = row * scale + bias, where `bias` may be null.
  void (*scale_and_shift)(float* row, float scale, const float* bias, int64_t count);
  // `up` is null for an ungated layer. `out` may be `gate`.
  void (*activate)(const Activation& activation, const float* gate, const float* up, float* out,
                   int64_t count);
  // Writes round(row / scale) with ties away from zero, and returns scale = max |row| / 127.
  float (*quantize[kFloatFormats])(const void* row, int8_t* codes, int64_t count);
  // to = factor * the stored values
  void (*decode[kStoredTypes])(const void* from, float factor, float* to, int64_t count);
  // Replaces each value by what it stands for as an E4M3 or E2M1 code. A non-finite block becomes NaN.
  void (*coarsen)(const Quantizer& quantizer, float calibrated_scale, float* row, int64_t count);
};

constexpr int kMostSelected = 16;
constexpr int64_t kSelectionPadding = 16;

struct RoutingKernels {
  // `to` may be `from`.
  void (*exponentials)(const float* from, float* to, int64_t count);
  void (*sigmoids)(const float* from, float* to, int64_t count);
  void (*softplus_roots)(const float* from, float* to, int64_t count);
  // The largest value, or NaN if there is one. `row` is read up to the next multiple of kSelectionPadding.
  float (*largest)(const float* row, int64_t count);
  // Writes the indices of each row's k <= kMostSelected largest keys, best first. Ties go to the lower index,
  // and NaN ranks last. `keys` is read up to the next multiple of kSelectionPadding rows and columns.
  void (*select)(const float* keys, int64_t stride, int64_t rows, int64_t count, int64_t k, int32_t* chosen);
};

struct Microkernels {
  ProductKernels products[kSchemes];
  RowKernels rows;
  RoutingKernels routing;
};

// Each needs a processor that has the instructions. The last two replace some entries of the AVX-512 table.
void install_portable(Microkernels& table);
void install_neon_dot(Microkernels& table);
void install_avx2(Microkernels& table);
void install_avx512(Microkernels& table);
void install_avx512_vnni(Microkernels& table);
void install_avx512_bf16(Microkernels& table);

}  // namespace moespec
