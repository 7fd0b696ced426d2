// A decoder turns a 32-bit word of stored weights, one for each column, into the steps of an arithmetic:
//
//   static void decode(Ints word, const Block& block, Ints (&steps)[kSteps]);
//
// Float weights also have `load_step(words, step)`, which gives one step of a vector of words in memory.
#pragma once

#include "microkernels/shared/arithmetic.h"
#include "microkernels/shared/stored_types.h"

namespace moespec {
namespace {

// What turns each lane's code into a float weight: (code - zero) * scale.
struct Block {
  Floats scales;
  Ints zeros;
};

template <class StepArithmetic, int kWeightBits, int kStepsPerWord>
struct Decoder {
  using Arithmetic = StepArithmetic;
  static constexpr int kBits = kWeightBits;
  static constexpr int kWeightsPerWord = 32 / kBits;
  static constexpr int kSteps = kStepsPerWord;
  static constexpr bool kCodes = kBits <= 8;
  static constexpr bool kInteger = Arithmetic::kInteger;
  static constexpr bool kEitherLayout = !kCodes;  // Whether the weights may be [K,N].
  static constexpr int kZeroByte = 0;
  static constexpr int kMiddle = 0;            // The code of zero, in the integers that the decoder sees.
  static constexpr bool kStoredZeros = false;  // Whether a call may give each block another.
  static constexpr bool kE4m3 = false;
  // The few-row kernel has one form for blocks of up to 64 weights, and one for the rest.
  static constexpr bool kSmallBlocks = false, kLargeBlocks = true;
  static constexpr int kSmallestBlock = 32;
  static constexpr int kPlanes = kSteps;  // See prepared_row.h.
  static MOESPEC_INLINE Ints load_step(const uint8_t* words, int) { return load<Ints>(words); }
  static void write_row(const float* row, int64_t count, uint8_t* to) {
    narrow<Float32Values>(row, to, count);
  }
};

struct Float32AsFloats : Decoder<SingleFloats, 32, 1> {
  static MOESPEC_INLINE void decode(Ints word, const Block&, Ints (&steps)[kSteps]) { steps[0] = word; }
};

struct Float16AsFloats : Decoder<SingleFloats, 16, 2> {
  static constexpr int kPlanes = 1;  // The processor converts neighbouring values best.
  static MOESPEC_INLINE Ints load_step(const uint8_t* words, int step) {
    return as<Ints>(load_float16(words + step * kVectorBytes / 2));
  }
  static MOESPEC_INLINE void decode(Ints word, const Block&, Ints (&steps)[kSteps]) {
    Floats low, high;
    split_float16(word, low, high);
    steps[0] = as<Ints>(low);
    steps[1] = as<Ints>(high);
  }
};

struct BFloat16AsFloats : Decoder<SingleFloats, 16, 2> {
  static MOESPEC_INLINE void decode(Ints word, const Block&, Ints (&steps)[kSteps]) {
    steps[0] = as<Ints>(as<Words>(word) << 16);
    steps[1] = word & ~0xffff;
  }
  static MOESPEC_INLINE Ints load_step(const uint8_t* words, int step) {
    Ints steps[kSteps];
    decode(load<Ints>(words), Block{}, steps);
    return steps[step];
  }
};

// E4M3's levels span 18 bits, too many for any integer arithmetic here. Its products come out multiplied
// by kE4m3InFloat16.
struct E4m3AsFloats : Decoder<SingleFloats, 8, 4> {
  static constexpr bool kE4m3 = true;
  static constexpr int kPlanes = 1;
  static MOESPEC_INLINE void decode(Ints word, const Block& block, Ints (&steps)[kSteps]) {
    const Shorts high_bytes[] = {as<Shorts>(as<UnsignedShorts>(word) << 8), as<Shorts>(word & ~0x00ff00ff)};
    MOESPEC_UNROLL
    for (int parity = 0; parity < 2; ++parity) {
      Floats low, high;
      split_float16(as<Ints>(e4m3_as_float16(as<UnsignedShorts>(high_bytes[parity] >> 1))), low, high);
      steps[parity] = as<Ints>(low * block.scales);
      steps[parity + 2] = as<Ints>(high * block.scales);
    }
  }
};

// The even or the odd 4-bit codes, one in each byte.
MOESPEC_INLINE Ints nibbles_of(Ints word, int parity) { return word >> 4 * parity & 0x0f0f0f0f; }

// This decoder also works a step at a time, from the words of integer fields that `unpack` makes of a word.
template <int kCodeBits, bool kE2m1 = false>
struct CodesAsFloats : Decoder<SingleFloats, kCodeBits, 32 / kCodeBits> {
  static constexpr int kSteps = 32 / kCodeBits, kFieldBits = kE2m1 ? 8 : kCodeBits,
                       kUnpacked = kFieldBits / kCodeBits;
  static constexpr int kZeroByte = kE2m1 ? 0 : kCodeBits == 8 ? 0x80 : 0x88;
  static constexpr int kMiddle = kE2m1 ? kE2m1Bytes[0] : 1 << (kCodeBits - 1),
                       kSmallestBlock = kE2m1 ? 16 : 32;
  static constexpr bool kStoredZeros = !kE2m1, kSmallBlocks = true, kLargeBlocks = !kE2m1;

  static MOESPEC_INLINE void unpack(Ints word, Words (&fields)[kUnpacked]) {
    MOESPEC_UNROLL
    for (int parity = 0; parity < kUnpacked; ++parity)
      fields[parity] = as<Words>(kE2m1 ? e2m1_bytes(nibbles_of(word, parity)) : word);
  }
  static MOESPEC_INLINE Ints decode_step(const Words (&fields)[kUnpacked], const Block& block, int step) {
    const Words code = fields[step % kUnpacked] >> step / kUnpacked * kFieldBits & ((1 << kFieldBits) - 1);
    return as<Ints>(to_floats(as<Ints>(code) - block.zeros) * block.scales);
  }
  // The same with one instruction less, for integers whose zero is their middle code.
  static MOESPEC_INLINE Ints decode_centred_step(Words word, Floats scales, int step) {
    // Flipping a code's top bit makes it the two's complement of code - middle.
    const Words codes = word ^ (kCodeBits == 8 ? 0x80808080u : 0x88888888u);
    return as<Ints>(to_floats(as<Ints>(codes << (32 - kCodeBits * (step + 1))) >> (32 - kCodeBits)) * scales);
  }
  static MOESPEC_INLINE void decode(Ints word, const Block& block, Ints (&steps)[kSteps]) {
    Words fields[kUnpacked];
    unpack(word, fields);
    MOESPEC_UNROLL
    for (int step = 0; step < kSteps; ++step) steps[step] = decode_step(fields, block, step);
  }
};

// A word that takes two steps gives its even codes to the first and its odd codes to the second. Any byte may
// pad the weights, as a row is padded with zeros and the products are exact.
template <class Integers, int kCodeBits, bool kFromInt8 = false>
struct CodesAsIntegers : Decoder<Integers, kCodeBits, 32 / kCodeBits / Integers::kCodesPerStep> {
  static constexpr int kSteps = 32 / kCodeBits / Integers::kCodesPerStep;
  static constexpr bool kEitherLayout = kFromInt8, kStoredZeros = !kFromInt8, kSmallBlocks = !kFromInt8;
  static constexpr bool kSigned = kCodeBits == 8 && Integers::kSignedCodes;
  static constexpr int kMiddle = 1 << (kCodeBits - 1);
  // Codes are multiplied with their offset on. The row's sum times the offset is taken off afterwards.
  static constexpr int kOffset = kSigned ? 0 : kMiddle;

  static MOESPEC_INLINE void decode(Ints word, const Block&, Ints (&steps)[kSteps]) {
    if constexpr (kSigned != kFromInt8) word ^= ~0x7f7f7f7f;
    if constexpr (kSteps == 1) {
      steps[0] = word;
    } else if constexpr (kCodeBits == 8) {
      steps[0] = word & 0x00ff00ff;
      steps[1] = as<Ints>(as<UnsignedShorts>(word) >> 8);
    } else {
      steps[0] = nibbles_of(word, 0);
      steps[1] = nibbles_of(word, 1);
    }
  }

  // The step that adds up a row's codes.
  static MOESPEC_INLINE Ints ones() { return splat(Integers::kCodesPerStep == 4 ? 0x01010101 : 0x00010001); }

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

template <class Integers, int kBlock>
struct E2m1AsIntegers : CodesAsIntegers<Integers, 4> {
  static constexpr int kOffset = kE2m1Bytes[0], kSmallestBlock = kBlock;
  static constexpr bool kStoredZeros = false, kLargeBlocks = false;
  static_assert(kBlock / 2 * kOffset * 128 <= INT16_MAX, "a narrow sum must hold a block");
  static MOESPEC_INLINE void decode(Ints word, const Block&, Ints (&steps)[2]) {
    steps[0] = e2m1_bytes(nibbles_of(word, 0));
    steps[1] = e2m1_bytes(nibbles_of(word, 1));
  }
};

}  // namespace
}  // namespace moespec
