// Attention in tiles. The queries that share a head of the cache are its rows, token by token, so a tile
// reads each key and value once for all of them. The cuts depend on the shapes alone, never on the threads.
#include "internal/attention.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <utility>

#include "microkernels/attention/kernels.h"
#include "microkernels/isa.h"

namespace moespec {
namespace {

constexpr float kLog2E = 1.44269504f;
constexpr float kHiddenAtMost = -1e30f;
constexpr int64_t kTileRows = 96;  // A multiple of every strip's rows.
// With few rows there are few tiles, so each is also cut along the positions.
constexpr int64_t kSegmentPositions = 8 * kBlockPositions;
// Less work than this is done before another thread would have started.
constexpr int64_t kLeastSharedProducts = 1 << 15;
constexpr int64_t kRunsOfAThread = 8;
constexpr int64_t kTokensAppendedAtOnce = 32;

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Of positions.
struct Span {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
  Span within(Span other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
};

Span seen_by(const Attention& a, int64_t first_token, int64_t last_token) {
  return {std::max<int64_t>(a.past() + first_token + 1 - a.window, 0), a.past() + last_token + 1};
}

// `head` counts those of the cache through the batch.
int64_t place_in_cache(const Attention& a, int64_t head, int64_t position) {
  return (head * a.capacity + position % a.capacity) * a.row_bytes();
}

// `token` counts through the batch.
void turn(const Attention& a, int64_t token, const float* __restrict from, float* __restrict to) {
  const int64_t pairs = a.pairs, row = pairs ? a.angle_rows[token] * pairs : 0;
  const float *cos = a.cos + row, *sin = a.sin + row;
  if (a.interleaved) {
    for (int64_t i = 0; i < pairs; ++i) {
      to[2 * i] = from[2 * i] * cos[i] - from[2 * i + 1] * sin[i];
      to[2 * i + 1] = from[2 * i + 1] * cos[i] + from[2 * i] * sin[i];
    }
  } else {
    for (int64_t i = 0; i < pairs; ++i) to[i] = from[i] * cos[i] - from[pairs + i] * sin[i];
    for (int64_t i = 0; i < pairs; ++i) to[pairs + i] = from[pairs + i] * cos[i] + from[i] * sin[i];
  }
  std::copy(from + 2 * pairs, from + a.width, to + 2 * pairs);
}

void append(const Attention& a, const AttentionKernels& kernels, int64_t token, float* turned) {
  const auto write = [&](const float* vector, char* row) {
    if (a.is_coded) return kernels.encode(vector, a.width, reinterpret_cast<int16_t*>(row));
    std::memcpy(row, vector, static_cast<size_t>(a.row_bytes()));
  };
  for (int64_t head = 0; head < a.cache_heads; ++head) {
    const int64_t place =
        place_in_cache(a, token / a.tokens * a.cache_heads + head, a.past() + token % a.tokens);
    turn(a, token, a.keys.data + token * a.keys.stride + head * a.width, turned);
    write(turned, a.key_cache + place);
    write(a.values.data + token * a.values.stride + head * a.width, a.value_cache + place);
  }
}

// How a call is cut.
struct Plan {
  const AttentionKernels& kernels = attention_kernels();
  int64_t rows;
  bool is_many;
  int64_t strip_rows, tile_rows, tiles, first_segment, segments;

  explicit Plan(const Attention& a)
      : rows(a.tokens * a.group()),
        is_many(a.tokens > 1 && 2 * rows > kernels.many_rows),
        strip_rows(is_many ? kernels.many_rows : kFewRows),
        tile_rows(std::min(kTileRows, divide_up(rows, strip_rows) * strip_rows)),
        tiles(divide_up(rows, tile_rows)),
        first_segment(seen_by(a, 0, 0).begin / kSegmentPositions),
        segments(is_many ? 1 : divide_up(a.total, kSegmentPositions) - first_segment) {}

  Span segment(const Attention& a, int64_t index) const {
    const int64_t begin = (first_segment + index) * kSegmentPositions;
    return is_many ? Span{0, a.total} : Span{begin, begin + kSegmentPositions};
  }
};

// Some rows of one head of the cache, in a worker's own memory.
class Tile {
 public:
  // A multiple of a cache line.
  static int64_t floats(const Attention& a, const Plan& plan) {
    const int64_t decoded = plan.is_many && a.is_coded ? 2 * kBlockPositions * a.width : 0;
    const int64_t all =
        2 * plan.tile_rows * (a.width + 1) + plan.strip_rows * kBlockPositions + a.width + decoded;
    return divide_up(all, 16) * 16;
  }

  Tile(const Attention& a, const Plan& plan, int64_t head, int64_t index, float* memory)
      : a_(a),
        plan_(plan),
        head_(head),
        count_(std::min(plan.tile_rows, plan.rows - index * plan.tile_rows)),
        channel_stride_(plan.is_many ? plan.strip_rows : 1),
        queries_(memory),
        sums_(queries_ + plan.tile_rows * a.width),
        bias_(sums_ + plan.tile_rows * a.width),
        peaks_(bias_ + plan.strip_rows * kBlockPositions),
        totals_(peaks_ + plan.tile_rows),
        turned_(totals_ + plan.tile_rows),
        decoded_(turned_ + a.width) {
    const int64_t sequence = head / a.cache_heads, group = a.group(),
                  first_head = head % a.cache_heads * group;
    for (int64_t r = 0; r < count_; ++r) {
      const int64_t row = index * plan.tile_rows + r, token = row / group, own = first_head + row % group;
      const int64_t lane = r % plan.strip_rows;
      rows_[r] = {sequence * a.tokens + token, own, seen_by(a, token, token),
                  a.mask + sequence * a.mask_batch_stride + own * a.mask_head_stride + token * a.total,
                  plan.is_many ? (r - lane) * a.width + lane : r * a.width};
    }
  }

  // A row starts with one position whose value is zero: its sink, or one that anything else outweighs.
  void start(bool with_sinks) {
    std::fill(queries_, bias_, 0.0f);
    std::fill_n(peaks_, plan_.tile_rows, -FLT_MAX);
    std::fill_n(totals_, plan_.tile_rows, 1.0f);
    const float scale = a_.scale * kLog2E;
    const int64_t width = a_.width, stride = channel_stride_;
    for (int64_t r = 0; r < count_; ++r) {
      const Row& row = rows_[r];
      turn(a_, row.token, a_.queries.data + row.token * a_.queries.stride + row.head * width, turned_);
      float* query = queries_ + row.offset;
      for (int64_t channel = 0; channel < width; ++channel)
        query[channel * stride] = turned_[channel] * scale;
      if (with_sinks && a_.sinks) peaks_[r] = std::max(a_.sinks[row.head] * kLog2E, -FLT_MAX);
    }
  }

  void read(Span positions) {
    positions = positions.within(seen(0, count_));
    for (int64_t begin = positions.begin; begin < positions.end;) {
      const int64_t end = std::min((begin / kBlockPositions + 1) * kBlockPositions, positions.end);
      read_block({begin, end});
      begin = end;
    }
  }

  void finish() const {
    const int64_t width = a_.width, stride = channel_stride_;
    for (int64_t r = 0; r < count_; ++r) {
      float* out = a_.out + (rows_[r].token * a_.heads + rows_[r].head) * width;
      const float *sums = sums_ + rows_[r].offset, inverse = 1.0f / totals_[r];
      for (int64_t channel = 0; channel < width; ++channel) out[channel] = sums[channel * stride] * inverse;
    }
  }

  // What a few rows have read of one segment: for each its peak, its total and its sums.
  static int64_t part_floats(const Attention& a, const Plan& plan) { return plan.tile_rows * (a.width + 2); }

  void save(float* part) const {
    for (int64_t r = 0; r < count_; ++r, part += a_.width + 2) {
      part[0] = peaks_[r], part[1] = totals_[r];
      std::copy_n(sums_ + rows_[r].offset, a_.width, part + 2);
    }
  }

  void merge(const float* part) {
    for (int64_t r = 0; r < count_; ++r, part += a_.width + 2) {
      const float peak = std::max(peaks_[r], part[0]);
      const float fading = std::exp2(peaks_[r] - peak), weight = std::exp2(part[0] - peak);
      peaks_[r] = peak, totals_[r] = totals_[r] * fading + part[1] * weight;
      float* sums = sums_ + rows_[r].offset;
      for (int64_t channel = 0; channel < a_.width; ++channel)
        sums[channel] = sums[channel] * fading + part[2 + channel] * weight;
    }
  }

 private:
  struct Row {
    int64_t token, head;
    Span seen;
    const float* mask;
    int64_t offset;  // Of its first channel in queries_ and sums_.
  };

  enum class Sight { kNothing, kPlain, kBiased };

  Span seen(int64_t first, int64_t rows) const {
    return {rows_[first].seen.begin, rows_[first + rows - 1].seen.end};
  }

  void read_block(Span block) {
    const int64_t place = place_in_cache(a_, head_, block.begin), width = a_.width;
    const char *keys = a_.key_cache + place, *values = a_.value_cache + place;
    int64_t row_bytes = a_.row_bytes();
    bool must_decode = plan_.is_many && a_.is_coded;
    for (int64_t first = 0; first < count_; first += plan_.strip_rows) {
      const int64_t rows = std::min(plan_.strip_rows, count_ - first);
      const Span span = block.within(seen(first, rows));
      const Sight sight = sight_of(first, rows, span);
      if (sight == Sight::kNothing) continue;
      if (sight == Sight::kBiased) fill_bias(first, rows, span);
      if (std::exchange(must_decode, false)) {
        keys = decode(keys, block.size(), decoded_);
        values = decode(values, block.size(), decoded_ + kBlockPositions * width);
        row_bytes = 4 * width;
      }
      const int64_t skipped = (span.begin - block.begin) * row_bytes;
      const auto kernel = plan_.is_many ? plan_.kernels.many : plan_.kernels.few[a_.is_coded][rows - 1];
      kernel({queries_ + first * width, sight == Sight::kBiased ? bias_ : nullptr, sums_ + first * width,
              peaks_ + first, totals_ + first},
             {keys + skipped, values + skipped, span.size(), width});
    }
  }

  const char* decode(const char* rows, int64_t count, float* vectors) const {
    plan_.kernels.decode(reinterpret_cast<const int16_t*>(rows), count, a_.width, vectors);
    return reinterpret_cast<const char*>(vectors);
  }

  // The mask is far smaller than the keys, so asking it first pays wherever it hides whole blocks.
  Sight sight_of(int64_t first, int64_t rows, Span span) const {
    bool sees_any = false, is_plain = true;
    for (int64_t r = first; r < first + rows; ++r) {
      const float* mask = rows_[r].mask;
      if (r > first && mask == rows_[r - 1].mask) continue;
      const Span own = span.within(rows_[r].seen);
      uint32_t bits = 0;
      for (int64_t at = own.begin; at < own.end; ++at) bits |= bit_cast<uint32_t>(mask[at]);
      int32_t hidden = 0;
      if (bits != 0) {
        for (int64_t at = own.begin; at < own.end; ++at) hidden += mask[at] <= kHiddenAtMost;
      }
      sees_any |= hidden < own.size();
      is_plain &= bits == 0 && own.size() == span.size();
      if (sees_any && !is_plain) return Sight::kBiased;
    }
    return sees_any ? Sight::kPlain : Sight::kNothing;
  }

  void fill_bias(int64_t first, int64_t rows, Span span) {
    const int64_t stride = channel_stride_;
    std::fill_n(bias_, plan_.strip_rows * (plan_.is_many ? span.size() : kBlockPositions), -INFINITY);
    for (int64_t lane = 0; lane < rows; ++lane) {
      const Row& row = rows_[first + lane];
      const Span own = span.within(row.seen);
      float* bias = bias_ + lane * (plan_.is_many ? 1 : kBlockPositions);
      for (int64_t at = own.begin; at < own.end; ++at) {
        if (const float added = row.mask[at]; !(added <= kHiddenAtMost))
          bias[(at - span.begin) * stride] = added * kLog2E;
      }
    }
  }

  const Attention& a_;
  const Plan& plan_;
  const int64_t head_, count_, channel_stride_;
  float *const queries_, *const sums_, *const bias_, *const peaks_, *const totals_, *const turned_;
  float* const decoded_;
  Row rows_[kTileRows];
};

}  // namespace

void attend(const Attention& a, Context& context) {
  const Plan plan(a);
  const int64_t tokens = a.batch * a.tokens, appends = divide_up(tokens, kTokensAppendedAtOnce);
  const int64_t tiles = a.batch * a.cache_heads * plan.tiles, tasks = tiles * plan.segments;
  const int64_t floats = Tile::floats(a, plan), part = Tile::part_floats(a, plan);
  float* memory =
      context.scratch<float>(std::min<int64_t>(context.thread_count(), std::max(appends, tasks)), floats);
  float* parts = plan.segments > 1 ? context.scratch<float>(tasks, part) : nullptr;

  context.parallel_for(appends, [&](int64_t task, int worker) {
    const int64_t first = task * kTokensAppendedAtOnce;
    for (int64_t token = first; token < std::min(first + kTokensAppendedAtOnce, tokens); ++token)
      append(a, plan.kernels, token, memory + worker * floats);
  });

  // A head's last tile sees the most, and goes first.
  const auto tile_at = [&](int64_t index, int worker) {
    return Tile(a, plan, index / plan.tiles, plan.tiles - 1 - index % plan.tiles, memory + worker * floats);
  };
  const auto read = [&](int64_t task, int worker) {
    Tile tile = tile_at(task / plan.segments, worker);
    tile.start(parts == nullptr);
    tile.read(plan.segment(a, task % plan.segments));
    parts ? tile.save(parts + task * part) : tile.finish();
  };
  // A few rows fetch ahead of what they read, so neighbouring segments stay with one thread.
  const bool is_small = tokens * a.heads * a.width < kLeastSharedProducts / a.window;
  const int64_t run = is_small       ? tasks
                      : plan.is_many ? 1
                                     : divide_up(tasks, kRunsOfAThread * context.thread_count());
  context.parallel_for(divide_up(tasks, run), [&](int64_t index, int worker) {
    for (int64_t task = index * run; task < std::min((index + 1) * run, tasks); ++task) read(task, worker);
  });

  for (int64_t index = 0; parts && index < tiles; ++index) {
    Tile tile = tile_at(index, 0);
    tile.start(true);
    for (int64_t segment = 0; segment < plan.segments; ++segment)
      tile.merge(parts + (index * plan.segments + segment) * part);
    tile.finish();
  }
}

}  // namespace moespec
