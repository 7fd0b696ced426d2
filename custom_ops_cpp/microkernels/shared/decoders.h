// A decoder turns a 32-bit word of stored weights, one for each column, into the steps of an arithmetic:
//
//   static void decode(Ints word, Floats scales, Ints (&steps)[kSteps]);
//
// Float weights also have `load_step(words, step)`, which gives one step of a vector of words in memory.
#pragma once

#include "microkernels/shared/arithmetic.h"
#include "microkernels/shared/rows.h"

namespace moespec {
namespace {

template <class StepArithmetic, int kWeightBits, int kStepsPerWord>
struct Decoder {
  using Arithmetic = StepArithmetic;
  static constexpr int kBits = kWeightBits;
  static constexpr int kWeightsPerWord = 32 / kBits;
  static constexpr int kSteps = kStepsPerWord;
  static constexpr bool kCodes = kBits <= 8;
  static constexpr bool kInteger = Arithmetic::kInteger;
  static constexpr bool kEitherLayout = !kCodes;  // Whether the weights may be [K,N].
  static constexpr int kZeroByte = kBits == 8 ? 0x80 : kBits == 4 ? 0x88 : 0;
  static constexpr int kPlanes = kSteps;  // See prepared_row.h.
  static MOESPEC_INLINE Ints load_step(const uint8_t* words, int) { return load<Ints>(words); }
  static void write_row(const float* row, int64_t count, uint8_t* to) {
    narrow<Float32Values>(row, to, count);
  }
};

struct Float32AsFloats : Decoder<SingleFloats, 32, 1> {
  static MOESPEC_INLINE void decode(Ints word, Floats, Ints (&steps)[kSteps]) { steps[0] = word; }
};

struct Float16AsFloats : Decoder<SingleFloats, 16, 2> {
  static constexpr int kPlanes = 1;  // The processor converts neighbouring values best.
  static MOESPEC_INLINE Ints load_step(const uint8_t* words, int step) {
    return as<Ints>(load_float16(words + step * kVectorBytes / 2));
  }
  static MOESPEC_INLINE void decode(Ints word, Floats, Ints (&steps)[kSteps]) {
    Floats low, high;
    split_float16(word, low, high);
    steps[0] = as<Ints>(low);
    steps[1] = as<Ints>(high);
  }
};

struct BFloat16AsFloats : Decoder<SingleFloats, 16, 2> {
  static MOESPEC_INLINE void decode(Ints word, Floats, Ints (&steps)[kSteps]) {
    steps[0] = as<Ints>(as<Words>(word) << 16);
    steps[1] = word & ~0xffff;
  }
  static MOESPEC_INLINE Ints load_step(const uint8_t* words, int step) {
    Ints steps[kSteps];
    decode(load<Ints>(words), Floats{}, steps);
    return steps[step];
  }
};

template <int kCodeBits>
struct CodesAsFloats : Decoder<SingleFloats, kCodeBits, 32 / kCodeBits> {
  static MOESPEC_INLINE Ints decode_step(Ints word, Floats scales, int step) {
    // Flipping a code's top bit makes it the two's complement of code - offset.
    const Words codes = as<Words>(word) ^ (kCodeBits == 8 ? 0x80808080u : 0x88888888u);
    const Ints value = as<Ints>(codes << (32 - kCodeBits * (step + 1))) >> (32 - kCodeBits);
    return as<Ints>(to_floats(value) * scales);
  }
  static MOESPEC_INLINE void decode(Ints word, Floats scales, Ints (&steps)[32 / kCodeBits]) {
    MOESPEC_UNROLL
    for (int step = 0; step < 32 / kCodeBits; ++step) steps[step] = decode_step(word, scales, step);
  }
};

// A word that takes two steps gives its even codes to the first and its odd codes to the second.
template <class Integers, int kCodeBits, bool kFromInt8 = false>
struct CodesAsIntegers : Decoder<Integers, kCodeBits, 32 / kCodeBits / Integers::kCodesPerStep> {
  static constexpr int kSteps = 32 / kCodeBits / Integers::kCodesPerStep;
  static constexpr bool kEitherLayout = kFromInt8;
  static constexpr int kZeroByte =
      0;  // Any will do, as a row is padded with zeros and the products are exact.
  static constexpr bool kSigned = kCodeBits == 8 && Integers::kSignedCodes;
  // Codes are multiplied with their offset on. The row's sum times the offset is taken off afterwards.
  static constexpr int32_t kOffset = kSigned ? 0 : 1 << (kCodeBits - 1);

  static MOESPEC_INLINE void decode(Ints word, Floats, Ints (&steps)[kSteps]) {
    if constexpr (kSigned != kFromInt8) word ^= ~0x7f7f7f7f;
    if constexpr (kSteps == 1) {
      steps[0] = word;
    } else if constexpr (kCodeBits == 8) {
      steps[0] = word & 0x00ff00ff;
      steps[1] = as<Ints>(as<UnsignedShorts>(word) >> 8);
    } else {
      steps[0] = word & 0x0f0f0f0f;
      steps[1] = (word >> 4) & 0x0f0f0f0f;
    }
  }

  // A step in which every code stands for zero.
  static MOESPEC_INLINE Ints zero_weights() {
    return splat(static_cast<int32_t>(kOffset * (Integers::kCodesPerStep == 4 ? 0x01010101u : 0x00010001u)));
  }

  // Arranges the activation codes that go with one vector of weights as its steps.
  static MOESPEC_INLINE void write_codes(const int8_t* __restrict codes, uint8_t* __restrict to) {
    if constexpr (kSteps == 1) {
      store(to, load<Ints>(codes));
    } else if constexpr (kCodeBits == 8) {
      store(to, as<Shorts>(load<UnsignedShorts>(codes) << 8) >> 8);
      store(to + kVectorBytes, load<Shorts>(codes) >> 8);
    } else {
      _Pragma("GCC unroll 1") for (int i = 0; i < kVectorBytes; ++i) {
        to[i] = static_cast<uint8_t>(codes[2 * i]);
        to[kVectorBytes + i] = static_cast<uint8_t>(codes[2 * i + 1]);
      }
    }
  }
};

}  // namespace
}  // namespace moespec
