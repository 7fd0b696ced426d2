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
  static constexpr bool kEitherLayout = !kCodes;  // Whether the weights may be [K,N].
  static constexpr int kZeroByte = 0;
  static constexpr int kMiddle = 0;            // The code of zero, in the integers that the decoder sees.
  static constexpr bool kStoredZeros = false;  // Whether a call may give each block another.
  static constexpr bool kE4m3 = false;
  // The few-row kernel has one form for blocks of up to 64 weights, and one for the rest.
  static constexpr bool kSmallBlocks = false, kLargeBlocks = true;
  static constexpr int kSmallestBlock = 32;
  // Where a prepared row holds each step of a vector of words: in planes, unless in the weights' own order.
  static constexpr bool kKeepsOrder = kSteps == 1;
  static constexpr int place_of(int word, int step) { return step * kLanes + word; }
  static MOESPEC_INLINE Ints load_step(const uint8_t* words, int) { return load<Ints>(words); }
  static void write_row(const float* row, int64_t count, uint8_t* to) {
    narrow<Float32Values>(row, to, count);
  }
};

struct Float32AsFloats : Decoder<SingleFloats, 32, 1> {
  static MOESPEC_INLINE void decode(Ints word, const Block&, Ints (&steps)[kSteps]) { steps[0] = word; }
};

struct Float16AsFloats : Decoder<SingleFloats, 16, 2> {
  static constexpr bool kKeepsOrder = true;  // The processor converts neighbouring values best.
  static constexpr int place_of(int word, int step) { return 2 * word + step; }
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

constexpr uint8_t kDoubledE4m3Nan = 0xfe;

// E4M3's levels span 18 bits, too many for any integer arithmetic here. Its products come out multiplied
// by kE4m3InFloat16.
struct E4m3AsFloats : Decoder<SingleFloats, 8, 4> {
  static constexpr bool kE4m3 = true, kSmallBlocks = true;
  static constexpr int place_of(int word, int step) { return step % 2 * 2 * kLanes + 2 * word + step / 2; }

  // The even or the odd codes as float16. A NaN code reads as a number.
  static MOESPEC_INLINE Shorts halves_of(Ints word, int parity) {
    return bytes_times_128(word, parity) & static_cast<int16_t>(0xbf80);
  }
  static MOESPEC_INLINE void decode(Ints word, const Block& block, Ints (&steps)[kSteps]) {
    const Ints has_nan = as<Ints>(as<Bytes>(word) + as<Bytes>(word) == kDoubledE4m3Nan) != 0;
    const Floats scales = as<Floats>(as<Ints>(block.scales) | has_nan);
    MOESPEC_UNROLL
    for (int parity = 0; parity < 2; ++parity) {
      Floats low, high;
      split_float16(as<Ints>(halves_of(word, parity)), low, high);
      steps[parity] = as<Ints>(low * scales);
      steps[parity + 2] = as<Ints>(high * scales);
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

}  // namespace
}  // namespace moespec
