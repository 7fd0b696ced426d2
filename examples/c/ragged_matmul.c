// A RaggedMatMul kernel in C99, and the program that certifies it with no Python beside it.
//
//   moespec cases --claims examples/c/claims.json --op RaggedMatMul --out cases
//   cc -std=c99 -O2 -I cases examples/c/ragged_matmul.c -o ragged_matmul
//   ./ragged_matmul cases outputs
//   moespec judge cases outputs --out cert

#include "moespec_case.h"

typedef struct {
  int64_t experts, rows, depth, width, transposed;
} Sizes;

static void ragged_matmul(Sizes s, const float* rows, const float* weights, const int64_t* counts,
                          const float* bias, float* out) {
  const int64_t along = s.transposed ? 1 : s.width, across = s.transposed ? s.depth : 1;
  for (int64_t expert = 0, row = 0; expert < s.experts; expert++) {
    const float* matrix = weights + expert * s.depth * s.width;
    for (const int64_t end = row + counts[expert]; row < end; row++) {
      for (int64_t n = 0; n < s.width; n++) {
        float sum = 0;
        for (int64_t i = 0; i < s.depth; i++) sum += rows[row * s.depth + i] * matrix[i * along + n * across];
        out[row * s.width + n] = bias ? sum + bias[expert * s.width + n] : sum;
      }
    }
  }
}

static int is(const MoespecTensor* tensor, const char* dtype, int ndim) {
  return tensor && !strcmp(tensor->dtype, dtype) && tensor->ndim == ndim;
}

// Returns why the call is refused, or NULL. Only a claim of refuses_invalid brings invalid calls.
static const char* run(MoespecCase* c) {
  const MoespecTensor *rows = moespec_input(c, "rows"), *weights = moespec_input(c, "weights");
  const MoespecTensor *counts = moespec_input(c, "counts"), *bias = moespec_input(c, "bias");
  if (!is(rows, "float32", 2) || !is(weights, "float32", 3) || !is(counts, "int64", 1) ||
      (bias && !is(bias, "float32", 2))) {
    return "an input is missing, or has the wrong dtype or number of axes";
  }
  const int64_t transposed = moespec_int(c, "transB");
  if (transposed != 0 && transposed != 1) return "transB is not 0 or 1";
  const Sizes s = {weights->shape[0], rows->shape[0], weights->shape[1 + transposed],
                   weights->shape[2 - transposed], transposed};
  if (rows->shape[1] != s.depth || counts->shape[0] != s.experts ||
      (bias && (bias->shape[0] != s.experts || bias->shape[1] != s.width))) {
    return "the shapes disagree";
  }
  if (weights->count == 0 || s.experts > 1 << 20) return "the matrices are empty, or too many";
  if (s.rows > (INT64_C(1) << 34) / s.width) return "the output is too large";
  const int64_t* count = counts->data;
  for (int64_t expert = 0, left = s.rows; expert < s.experts; left -= count[expert++]) {
    if (count[expert] < 0 || count[expert] > left) return "a count is negative, or they exceed the rows";
  }

  float* out = moespec_output(c, "out", "float32", 2, (int64_t[]){s.rows, s.width});
  if (out) ragged_matmul(s, rows->data, weights->data, count, bias ? bias->data : NULL, out);
  return NULL;
}

int main(int argc, char** argv) {
  if (argc != 3) {
    fprintf(stderr, "usage: ragged_matmul CASES OUTPUTS\n");
    return 2;
  }
  MoespecCase c;
  moespec_open(&c, argv[1], argv[2], MOESPEC_ALL_RANKS);
  while (moespec_next(&c)) {
    if (strcmp(c.op, "RaggedMatMul")) continue;
    const char* refusal = run(&c);
    if (refusal) {
      moespec_refuse(&c, refusal);
    } else {
      moespec_write(&c);
    }
  }
  if (moespec_close(&c)) return 0;
  fprintf(stderr, "ragged_matmul: %s\n", c.error);
  return 1;
}
