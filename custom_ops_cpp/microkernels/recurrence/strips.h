// A run goes strip by strip, since a strip of the state stays in the first-level cache for all the tokens.
// The including file defines multiply_add.
#pragma once

#include "microkernels/attention/softmax.h"
#include "microkernels/recurrence/run.h"

namespace moespec {
namespace {
namespace recurrence {

constexpr int kVectors = 4, kWidth = kVectors * kLanes;
// Tokens lie pages apart, where the processor does not read ahead by itself.
constexpr int kTokensAhead = 2;
static_assert(kMostRunColumns % kWidth == 0);

// One row of a strip.
struct Row {
  Floats part[kVectors];
};

MOESPEC_INLINE Row read_row(const float* from, int64_t count) {
  Row row{};
  if (count < kWidth) {
    Row some{};
    __builtin_memcpy(&some, from, sizeof(float) * static_cast<uint64_t>(count));
    return some;
  }
  MOESPEC_UNROLL
  for (int v = 0; v < kVectors; ++v) row.part[v] = load<Floats>(from + v * kLanes);
  return row;
}

MOESPEC_INLINE void write_row(float* to, const Row& row, int64_t count) {
  if (count < kWidth) {
    const Row some = row;
    __builtin_memcpy(to, &some, sizeof(float) * static_cast<uint64_t>(count));
    return;
  }
  MOESPEC_UNROLL
  for (int v = 0; v < kVectors; ++v) store(to + v * kLanes, row.part[v]);
}

MOESPEC_INLINE void fetch(const float* from, int64_t count) {
  for (int64_t at = 0; at < count; at += kLineBytes / 4) __builtin_prefetch(from + at);
}

MOESPEC_INLINE const float* at(RecurrentRun::Tokens tokens, int64_t token) {
  return tokens.data + token * tokens.stride;
}

MOESPEC_INLINE Floats decay_of(Floats logarithms) {
  const Floats x = logarithms * 1.44269504f;
  return power_of_two(x > 128.0f ? splat(128.0f) : x);
}

// The decays of one token's rows. `decays` has room for a whole last vector.
MOESPEC_INLINE void decay_rows(const float* steps, int64_t rows, float* decays) {
  int64_t row = 0;
  for (; row + kLanes <= rows; row += kLanes) store(decays + row, decay_of(load<Floats>(steps + row)));
  if (row == rows) return;
  Floats rest{};
  __builtin_memcpy(&rest, steps + row, sizeof(float) * static_cast<uint64_t>(rows - row));
  store(decays + row, decay_of(rest));
}

template <RecurrentRun::Decay kDecay, bool kDeltaRule>
void run_strip(const RecurrentRun& run, int64_t first, Row* state, const Row* rates, float* decays) {
  const int64_t rows = run.rows, count = smaller(kWidth, run.columns - first);
  for (int64_t token = 0; token < run.tokens; ++token) {
    if (const int64_t next = token + kTokensAhead; next < run.tokens) {
      fetch(at(run.queries, next), rows), fetch(at(run.keys, next), rows);
      fetch(at(run.values, next) + first, count), fetch(run.out + next * run.values.stride + first, count);
      if (kDecay == RecurrentRun::kOfElement) fetch(at(run.steps, next) + first, count);
      if (kDecay == RecurrentRun::kOfRow) fetch(at(run.steps, next), rows);
    }
    const float *query = at(run.queries, token), *key = at(run.keys, token), *steps = at(run.steps, token);
    Floats head_decay{};
    Row column_steps{};
    if (kDecay == RecurrentRun::kOfHead) head_decay = decay_of(splat(*steps));
    if (kDecay == RecurrentRun::kOfRow) decay_rows(steps, rows, decays);
    if (kDecay == RecurrentRun::kOfElement) column_steps = read_row(steps + first, count);
    const auto decayed = [&](int64_t row, int v) __attribute__((always_inline)) {
      if (kDecay == RecurrentRun::kOfHead) return state[row].part[v] * head_decay;
      if (kDecay == RecurrentRun::kOfRow) return state[row].part[v] * decays[row];
      return state[row].part[v] * decay_of(rates[row].part[v] * column_steps.part[v]);
    };

    Row value = read_row(at(run.values, token) + first, count), out{};
    if constexpr (kDeltaRule) {
      Row recalled{};
      for (int64_t row = 0; row < rows; ++row) {
        const Floats k = splat(key[row]);
        Row kept;
        MOESPEC_UNROLL
        for (int v = 0; v < kVectors; ++v) kept.part[v] = decayed(row, v);
        MOESPEC_UNROLL
        for (int v = 0; v < kVectors; ++v)
          recalled.part[v] = multiply_add(k, state[row].part[v] = kept.part[v], recalled.part[v]);
      }
      const float beta = *at(run.betas, token);
      MOESPEC_UNROLL
      for (int v = 0; v < kVectors; ++v) value.part[v] = (value.part[v] - recalled.part[v]) * beta;
    }
    for (int64_t row = 0; row < rows; ++row) {
      const Floats k = splat(key[row]), q = splat(query[row]);
      MOESPEC_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Floats updated =
            multiply_add(k, value.part[v], kDeltaRule ? state[row].part[v] : decayed(row, v));
        state[row].part[v] = updated;
        out.part[v] = multiply_add(q, updated, out.part[v]);
      }
    }
    write_row(run.out + token * run.values.stride + first, out, count);
  }
}

// From [rows][stride] to [strip][rows], in the order of the source, which a decoding step reads from memory.
void gather_strips(const RecurrentRun& run, const float* from, Row* strips) {
  for (int64_t row = 0; row < run.rows; ++row, from += run.state_stride)
    for (int64_t first = 0; first < run.columns; first += kWidth)
      strips[first / kWidth * run.rows + row] = read_row(from + first, run.columns - first);
}

auto strip_kernel(const RecurrentRun& run) {
  if (run.decay == RecurrentRun::kOfElement) return run_strip<RecurrentRun::kOfElement, false>;
  if (run.decay == RecurrentRun::kOfRow)
    return run.betas.data ? run_strip<RecurrentRun::kOfRow, true> : run_strip<RecurrentRun::kOfRow, false>;
  return run.betas.data ? run_strip<RecurrentRun::kOfHead, true> : run_strip<RecurrentRun::kOfHead, false>;
}

void recur(const RecurrentRun& run, float* scratch) {
  Row* const state = reinterpret_cast<Row*>(scratch);
  Row* const rates = state + run.rows * (kMostRunColumns / kWidth);
  float* const decays = scratch + 2 * run.rows * kMostRunColumns;
  gather_strips(run, run.past, state);
  if (run.decay == RecurrentRun::kOfElement) gather_strips(run, run.rates, rates);
  for (int64_t first = 0, strip = 0; first < run.columns; first += kWidth, strip += run.rows)
    strip_kernel(run)(run, first, state + strip, rates + strip, decays);
  for (int64_t row = 0; row < run.rows; ++row)
    for (int64_t first = 0; first < run.columns; first += kWidth)
      write_row(run.present + row * run.state_stride + first, state[first / kWidth * run.rows + row],
                run.columns - first);
}

}  // namespace recurrence
}  // namespace
}  // namespace moespec
