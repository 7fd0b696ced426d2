#include "operators/engine/formats.h"

namespace moespec {
namespace {

struct Element {
  std::string_view weight_type;
  int64_t bits;
  Scheme by_floats;
  Scheme by_rounded_rows;  // with activation_bits=8, which is a permission
  Scheme by_given_codes;   // with int8_token. Its -128 would overflow the narrow sums of 4-bit integers.
  float factor;            // A level over what the kernels take for it.
};

// E4M3's levels span 18 bits, more than an integer dot product takes, so FP8 is always multiplied in float32.
constexpr Element kElements[] = {
    {"int", 8, kCodes8ByFloats, kCodes8ByCodes, kCodes8ByCodes, 1.0f},
    {"int", 4, kCodes4ByFloats, kCodes4ByCodes, kCodes4ByFloats, 1.0f},
    {"e4m3", 8, kE4m3ByFloats, kE4m3ByFloats, kE4m3ByFloats, 1.0f},
    {"e2m1", 4, kE2m1ByFloats, kE2m1ByCodes, kE2m1ByCodes, 0.5f},
};

constexpr struct {
  std::string_view name;
  Quantizer quantizer;
} kActivationSchemes[] = {
    {"fp8_static", {kStoredE4m3, 0, ScaleRule::kOne}},
    {"fp8_token", {kStoredE4m3, 0, ScaleRule::kPeak}},
    {"fp8_block", {kStoredE4m3, 128, ScaleRule::kPeak}},
    {"fp8_block_pow2", {kStoredE4m3, 128, ScaleRule::kUp}},
    {"mxfp8", {kStoredE4m3, 32, ScaleRule::kUp}},
    {"mxfp4", {kStoredE2m1, 32, ScaleRule::kUp}},
    {"nvfp4", {kStoredE2m1, 16, ScaleRule::kE4m3}},
    {"int8_token", {kStoredByteLess128, 0, ScaleRule::kPeak}},
};

const Element& element_of(const Format& format) {
  for (const Element& each : kElements) {
    if (each.weight_type == format.weight_type && each.bits == format.bits) return each;
  }
  fail("the library has no kernel for weights of type ", in_quotes(format.weight_type));
}

const Quantizer* quantizer_named(std::string_view name) {
  for (const auto& each : kActivationSchemes) {
    if (each.name == name) return &each.quantizer;
  }
  if (name != "none") fail("the library has no kernel for the activation scheme ", in_quotes(name));
  return nullptr;
}

}  // namespace

Weights quantized_weights(const Format& format, const StoredMatrices& stored, Gating gating) {
  const Element& element = element_of(format);
  const Quantizer* quantizer = quantizer_named(format.activation_scheme);
  const Scheme scheme = quantizer && quantizer->codes == kStoredByteLess128 ? element.by_given_codes
                        : format.activation_bits == 8                       ? element.by_rounded_rows
                                                                            : element.by_floats;
  Weights weights = Weights::codes(scheme, stored.codes, format.bits, format.block_size);
  weights.first.has_zeros = stored.zeros.present();
  weights.scales = {stored.scales.memory,
                    stored.scales.dtype,
                    weights.width,
                    weights.first.blocks,
                    format.block_rows,
                    gating,
                    stored.zeros.data<uint8_t>(),
                    stored.tensor_scales.data<float>(),
                    element.factor};
  weights.quantizer = quantizer;
  weights.calibrated_scales = stored.calibrated_scales.data<float>();
  weights.is_calibrated_by_expert = stored.calibrated_scales.size() > 1;
  return weights;
}

}  // namespace moespec
