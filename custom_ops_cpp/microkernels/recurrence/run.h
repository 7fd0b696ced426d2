// The vector code of recurrent layers. A call takes some columns of one head's state through every token:
//
//   state = decay * state;  state += key (x) value;  out = query . state
//
// With beta, the value is first replaced by beta * (value - key . state). No column depends on another.
#pragma once

#include <cstdint>

namespace moespec {

constexpr int kMostRunColumns = 128;

struct RecurrentRun {
  // The logarithm of the decay is one step for the head, a step for each row, or a step for each column times
  // a rate for each element.
  enum Decay { kOfHead, kOfRow, kOfElement };

  struct Tokens {
    const float* data;
    int64_t stride;
  };

  Decay decay;
  int64_t tokens, rows, columns;
  Tokens queries, keys, values, steps, betas;  // `betas.data` may be null.
  float* out;                                  // With the stride of the values.
  const float *rates, *past;                   // [rows][state_stride], like `present`, which may be `past`.
  float* present;
  int64_t state_stride;
};

// `scratch` is aligned to 64 bytes, and holds kRunScratchPerRow floats for each row.
using Recur = void (*)(const RecurrentRun&, float* scratch);
constexpr int kRunScratchPerRow = 2 * kMostRunColumns + 16;

}  // namespace moespec
