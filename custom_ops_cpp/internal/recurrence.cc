#include "internal/recurrence.h"

#include <algorithm>

#include "microkernels/attention/kernels.h"
#include "microkernels/isa.h"

namespace moespec {
namespace {

// A valid call, in which no tensor is empty.
struct Recurrence {
  const Tensor &query, &key, &value, &state, &steps;
  const float *betas, *rates;
  RecurrentRun::Decay decay;
  int64_t heads, groups, rows, columns;
};

const Shape& shape_of(const Tensor& tensor, size_t rank, const char* name) {
  if (tensor.dtype != DType::kFloat32 || tensor.shape.size() != rank || tensor.size() == 0)
    fail(name, " must be float32 with ", rank, " axes, and not empty");
  return tensor.shape;
}

void expect_shape(const Tensor& tensor, const Shape& shape, const char* name, const char* axes) {
  if (shape_of(tensor, shape.size(), name) != shape) fail(name, " must be ", axes);
}

void compute(const Recurrence& r, Context& context) {
  const int64_t batch = r.state.dim(0), tokens = r.value.dim(1);
  float* const out = context.allocate_output(0, DType::kFloat32, r.value.shape).data<float>();
  float* const present = context.allocate_output(1, DType::kFloat32, r.state.shape).data<float>();
  const int64_t runs = (r.columns + kMostRunColumns - 1) / kMostRunColumns, tasks = batch * r.heads * runs;
  float* const scratch =
      context.scratch<float>(std::min<int64_t>(tasks, context.thread_count()), r.rows, kRunScratchPerRow);
  const Recur recur = attention_kernels().recur;

  context.parallel_for(tasks, [&](int64_t task, int worker) {
    const int64_t first = task % runs * kMostRunColumns, head = task / runs % r.heads;
    const int64_t sequence = task / runs / r.heads, group = head / (r.heads / r.groups);
    // Of a tensor with `parts` parts of `width` for each token.
    const auto part = [&](const float* data, int64_t index, int64_t parts, int64_t width) {
      return RecurrentRun::Tokens{data + (sequence * tokens * parts + index) * width, parts * width};
    };
    RecurrentRun run{};
    run.decay = r.decay;
    run.tokens = tokens, run.rows = r.rows,
    run.columns = std::min<int64_t>(kMostRunColumns, r.columns - first);
    run.queries = part(r.query.data<float>(), group, r.groups, r.rows);
    run.keys = part(r.key.data<float>(), group, r.groups, r.rows);
    run.values = part(r.value.data<float>() + first, head, r.heads, r.columns);
    run.out = out + (run.values.data - r.value.data<float>());
    if (r.decay == RecurrentRun::kOfElement) {
      run.steps = part(r.steps.data<float>() + first, head, r.heads, r.columns);
      run.rates = r.rates + first;
    } else {
      run.steps = part(r.steps.data<float>(), head, r.heads, r.decay == RecurrentRun::kOfRow ? r.rows : 1);
    }
    if (r.betas) run.betas = part(r.betas, head, r.heads, 1);
    const int64_t corner = (sequence * r.heads + head) * r.rows * r.columns + first;
    run.past = r.state.data<float>() + corner, run.present = present + corner, run.state_stride = r.columns;
    recur(run, scratch + worker * r.rows * kRunScratchPerRow);
  });
}

}  // namespace

void gated_recurrence(const InternalCall& call, Context& context) {
  const Tensor &query = call.inputs[0], &key = call.inputs[1], &value = call.inputs[2];
  const Tensor &state = call.inputs[3], &log_decay = call.inputs[4], &beta = call.inputs[5];
  const int64_t batch = shape_of(state, 4, "state")[0], tokens = shape_of(query, 3, "query")[1];
  const int64_t heads = state.dim(1), rows = state.dim(2), columns = state.dim(3),
                groups = query.dim(2) / rows;
  if (query.dim(0) != batch || query.dim(2) % rows != 0 || heads % groups != 0)
    fail("query must be [batch, new, groups * K], where the groups divide the state's heads");
  expect_shape(key, query.shape, "key", "shaped like query");
  expect_shape(value, {batch, tokens, heads * columns}, "value", "[batch, new, heads * V]");
  const bool by_row = shape_of(log_decay, 3, "log_decay")[2] != heads;
  expect_shape(log_decay, {batch, tokens, by_row ? heads * rows : heads}, "log_decay",
               "[batch, new, heads] or [batch, new, heads * K]");
  if (beta.present()) expect_shape(beta, {batch, tokens, heads}, "beta", "[batch, new, heads]");
  const auto decay = by_row ? RecurrentRun::kOfRow : RecurrentRun::kOfHead;
  compute(
      {query, key, value, state, log_decay, beta.data<float>(), nullptr, decay, heads, groups, rows, columns},
      context);
}

void selective_scan(const InternalCall& call, Context& context) {
  const Tensor &state = call.inputs[0], &query = call.inputs[1], &key = call.inputs[2];
  const Tensor &value = call.inputs[3], &step = call.inputs[4], &rates = call.inputs[5];
  const int64_t batch = shape_of(state, 3, "state")[0], tokens = shape_of(query, 4, "query")[1];
  const int64_t rows = state.dim(1), columns = state.dim(2);
  expect_shape(query, {batch, tokens, 1, rows}, "query", "[batch, new, 1, K]");
  expect_shape(key, {batch, tokens, rows, 1}, "key", "[batch, new, K, 1]");
  expect_shape(value, {batch, tokens, 1, columns}, "value", "[batch, new, 1, V]");
  expect_shape(step, value.shape, "step", "shaped like value");
  expect_shape(rates, {rows, columns}, "rates", "[K, V]");
  compute({query, key, value, state, step, nullptr, rates.data<float>(), RecurrentRun::kOfElement, 1, 1, rows,
           columns},
          context);
}

}  // namespace moespec
