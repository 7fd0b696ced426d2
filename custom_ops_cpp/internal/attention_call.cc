// Checks a call of CachedAttention, and gives it its outputs.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "internal/attention.h"
#include "microkernels/attention/kernels.h"

namespace moespec {
namespace {

enum Input { kQuery, kKey, kValue, kPastKey, kPastValue, kMask, kSinks, kRows, kCos, kSin };
enum Attribute { kHeads, kScale, kWindow, kRing, kInterleaved };

constexpr int64_t kMostHeads = 1 << 16, kMostWidth = 1 << 16, kMostWindow = int64_t{1} << 40;

void expect(bool holds, const char* rule) {
  if (!holds) fail(rule);
}

bool is(const Tensor& tensor, DType dtype, size_t rank) {
  return tensor.dtype == dtype && tensor.shape.size() == rank;
}

bool has(const Tensor& tensor, DType dtype, std::initializer_list<int64_t> shape) {
  return is(tensor, dtype, shape.size()) && std::equal(shape.begin(), shape.end(), tensor.shape.begin());
}

int64_t whole(double value, int64_t least, int64_t most, const char* name) {
  if (!(value >= static_cast<double>(least) && value <= static_cast<double>(most)) ||
      value != std::floor(value))
    fail(name, " must be an integer from ", least, " to ", most, "; got ", value);
  return static_cast<int64_t>(value);
}

void read_heads(const InternalCall& call, Attention& a) {
  const Tensor& past = call.inputs[kPastKey];
  a.is_coded = past.dtype == DType::kUInt8;
  expect(a.is_coded ? past.shape.size() == 4 : is(past, DType::kFloat32, 4),
         "past_key must be float32 or uint8, with four axes");
  const Tensor& past_value = call.inputs[kPastValue];
  expect(past_value.dtype == past.dtype && past_value.shape == past.shape,
         "past_value must have the type and shape of past_key");
  a.batch = past.dim(0), a.cache_heads = past.dim(1),
  a.width = a.is_coded ? past.dim(3) / 2 - 1 : past.dim(3);
  expect(!a.is_coded || past.dim(3) % 2 == 0, "a coded row has an even number of bytes");
  a.heads = whole(call.attributes[kHeads], 1, kMostHeads, "num_heads");
  expect(a.cache_heads > 0 && a.heads % a.cache_heads == 0, "the cache's heads must divide num_heads");
  expect(a.width > 0 && a.width <= kMostWidth && a.width % kWidthStep == 0,
         "a head's width must be a multiple of 8, from 8 to 65536");
}

void read_tokens(const InternalCall& call, Attention& a) {
  const Tensor &query = call.inputs[kQuery], &key = call.inputs[kKey], &value = call.inputs[kValue];
  const Tensor& mask = call.inputs[kMask];
  expect(is(mask, DType::kFloat32, 4) && mask.size() > 0,
         "mask must be float32 with four axes, and not empty");
  a.tokens = mask.dim(2), a.total = mask.dim(3);
  const auto has_channels = [&](const Tensor& x, int64_t channels) {
    return has(x, DType::kFloat32, {a.batch, a.tokens, channels}) ||
           (is(x, DType::kFloat32, 2) && x.dim(0) % a.tokens == 0 && x.dim(0) / a.tokens == a.batch &&
            x.dim(1) == channels);
  };
  const int64_t own = a.heads * a.width, shared = a.cache_heads * a.width;
  const bool is_joined = !key.present() && !value.present();
  const int64_t stride = is_joined ? own + 2 * shared : own;
  expect(
      a.batch > 0 && has_channels(query, stride),
      "query must be float32, with the cache's batch, the mask's tokens and the channels of all its heads");
  a.queries = {query.data<float>(), stride};
  if (is_joined) {
    a.keys = {a.queries.data + own, stride}, a.values = {a.queries.data + own + shared, stride};
    return;
  }
  expect(has_channels(key, shared) && has_channels(value, shared),
         "key and value must be float32 [batch, new, cache heads * width]");
  a.keys = {key.data<float>(), shared}, a.values = {value.data<float>(), shared};
}

void read_scoring(const InternalCall& call, Attention& a) {
  const Tensor &mask = call.inputs[kMask], &sinks = call.inputs[kSinks];
  expect((mask.dim(0) == 1 || mask.dim(0) == a.batch) && (mask.dim(1) == 1 || mask.dim(1) == a.heads) &&
             a.total >= a.tokens,
         "mask must be [batch or 1, heads or 1, new, past + new]");
  a.mask = mask.data<float>();
  a.mask_head_stride = mask.dim(1) == 1 ? 0 : a.tokens * a.total;
  a.mask_batch_stride = mask.dim(0) == 1 ? 0 : mask.dim(1) * a.tokens * a.total;
  expect(!sinks.present() || has(sinks, DType::kFloat32, {a.heads}), "sinks must be float32 [heads]");
  a.sinks = sinks.data<float>();
  const int64_t window = whole(call.attributes[kWindow], 0, kMostWindow, "window");
  a.window = window ? std::min(window, a.total) : a.total;
  a.scale = static_cast<float>(call.attributes[kScale]);
  expect(std::isfinite(a.scale) && a.scale != 0, "scale must be finite, and not 0");
}

void read_angles(const InternalCall& call, Attention& a) {
  const Tensor &rows = call.inputs[kRows], &cos = call.inputs[kCos], &sin = call.inputs[kSin];
  a.interleaved = whole(call.attributes[kInterleaved], 0, 1, "interleaved");
  if (!rows.present() && !cos.present() && !sin.present()) return;
  expect(has(rows, DType::kInt64, {a.batch, a.tokens}), "rows must be int64 [batch, new]");
  expect(is(cos, DType::kFloat32, 2) && has(sin, DType::kFloat32, {cos.dim(0), cos.dim(1)}) &&
             cos.dim(1) > 0 && cos.dim(1) <= a.width / 2,
         "cos and sin must be float32 of one shape, with 1 to width / 2 columns");
  a.angle_rows = rows.data<int64_t>(), a.cos = cos.data<float>(), a.sin = sin.data<float>();
  a.pairs = cos.dim(1);
  for (int64_t token = 0; token < a.batch * a.tokens; ++token)
    expect(a.angle_rows[token] >= 0 && a.angle_rows[token] < cos.dim(0),
           "rows must name rows of cos and sin");
}

int64_t capacity_after(const InternalCall& call, const Attention& a) {
  const int64_t capacity = call.inputs[kPastKey].dim(2);
  if (!whole(call.attributes[kRing], 0, 1, "ring")) {
    expect(capacity >= a.past(), "the cache is shorter than the past that the mask has columns for");
    return std::max(capacity, a.total);
  }
  expect(capacity >= a.total || (capacity >= a.window - 1 + a.tokens && capacity % kBlockPositions == 0),
         "a ring must hold the window of every new token, in a multiple of 64 positions");
  return capacity;
}

char* present(const Tensor& past, size_t output, const Attention& a, Context& context) {
  const Shape shape = {a.batch, a.cache_heads, a.capacity, past.dim(3)};
  char* memory = context.allocate_output(output, past.dtype, shape).data<char>();
  expect(reinterpret_cast<uintptr_t>(memory) % 2 == 0, "the cache must start at an even address");
  if (const int64_t bytes = past.dim(2) * a.row_bytes(); bytes > 0 && memory != past.memory) {
    context.parallel_for(a.batch * a.cache_heads, [&](int64_t head, int) {
      std::memcpy(memory + head * a.capacity * a.row_bytes(), past.data<char>() + head * bytes,
                  static_cast<size_t>(bytes));
    });
  }
  return memory;
}

}  // namespace

void cached_attention(const InternalCall& call, Context& context) {
  Attention a{};
  read_heads(call, a);
  read_tokens(call, a);
  read_scoring(call, a);
  read_angles(call, a);
  a.capacity = capacity_after(call, a);
  a.out = context.allocate_output(0, DType::kFloat32, {a.batch * a.tokens, a.heads * a.width}).data<float>();
  a.key_cache = present(call.inputs[kPastKey], 1, a, context);
  a.value_cache = present(call.inputs[kPastValue], 2, a, context);
  attend(a, context);
}

}  // namespace moespec
