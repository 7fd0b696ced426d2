// Tokens are taken in chunks. A chunk's slots are sorted by expert and taken in waves, each in two parallel
// steps:
//
// - Expand: a task is some columns of one group. It makes the first product, and applies the activation while
//   that is in the cache.
// - Contract: a task is some columns of the output. It makes the second product of every group in turn, and
//   adds it to the tokens.
//
// So no two threads ever add to one element, and no expert's output is stored. Only a norm needs whole
// outputs, so there the second step stores the wave's, and two short ones normalise and add them.
#include "operators/engine/feed_forward.h"

#include <algorithm>
#include <cmath>

#include "operators/engine/packed_weights.h"
#include "operators/engine/prepared_rows.h"
#include "operators/engine/schedule.h"

namespace moespec {
namespace {

struct Slot {
  int64_t token;  // within the chunk
  int32_t expert;
  float weight;
};

// Rows of a group, as a range of the sorted slots.
struct Part {
  int64_t expert;
  const Slot* slots;
};

int64_t tokens_per_chunk(const FeedForward& layer, int64_t tokens, int64_t slots) {
  constexpr int64_t kChunkBytes = 48 << 20;
  const int64_t token_bytes = PreparedRows::row_bytes(layer.first) +
                              layer.second.width * int64_t{sizeof(float)} +
                              slots * int64_t{sizeof(Slot) + sizeof(void*)};
  const int64_t most = std::max<int64_t>(1, kChunkBytes / token_bytes), chunks = (tokens + most - 1) / most;
  return (tokens + chunks - 1) / chunks;
}

// Whether x depends on its slot as well as its token.
bool has_row_per_slot(const FeedForward& layer) {
  return layer.weight_on_input || layer.first.is_calibrated_by_expert;
}

int64_t bytes_per_wave_row(const FeedForward& layer) {
  return PreparedRows::row_bytes(layer.second) + layer.second.depth() * int64_t{sizeof(float)} +
         (has_row_per_slot(layer) ? PreparedRows::row_bytes(layer.first) : 0) +
         (layer.gamma ? layer.second.width * int64_t{sizeof(float)} : 0);
}

void normalise(float* y, const float* gamma, int64_t count, float epsilon) {
  const double squares = sum_of(y, count, [](double value) { return value * value; });
  // An infinity would otherwise turn the rest of the row into zeros.
  const auto factor =
      static_cast<float>(std::isfinite(squares) ? 1 / std::sqrt(squares / count + epsilon) : std::nan(""));
  for (int64_t i = 0; i < count; ++i) y[i] = y[i] * factor * gamma[i];
}

class Run {
 public:
  Run(const FeedForward& layer, const Tokens& tokens, const Routing& routing, DType out_type, void* out,
      Context& context)
      : layer_(layer),
        tokens_(tokens),
        routing_(routing),
        out_type_(out_type),
        out_(out),
        context_(context),
        kernels_(microkernels()),
        hidden_(layer.second.width),
        inner_(layer.second.depth()),
        chunk_capacity_(tokens_per_chunk(layer, tokens.count, routing.slots)),
        wave_(chunk_capacity_ * routing.slots, bytes_per_wave_row(layer), context),
        tasks_(wave_.capacity(), context),
        counts_(context.scratch<int64_t>(layer.first.experts)),
        next_slot_(context.scratch<int64_t>(layer.first.experts)),
        slots_(context.scratch<Slot>(chunk_capacity_, routing.slots)),
        x_(layer.first, has_row_per_slot(layer) ? wave_.capacity() : chunk_capacity_, context),
        x_rows_(context.scratch<const uint8_t*>(chunk_capacity_, routing.slots)),
        widened_(context.scratch<float>(context.thread_count(), hidden_)),
        activations_(context.scratch<float>(wave_.capacity(), inner_)),
        columns_left_(context.scratch<int64_t>(wave_.capacity())),
        h_(layer.second, wave_.capacity(), context),
        h_rows_(h_.list(wave_.capacity(), context)),
        y_(layer.gamma ? context.scratch<float>(wave_.capacity(), hidden_) : nullptr),
        sums_(out_type == DType::kFloat32 ? nullptr : context.scratch<float>(chunk_capacity_, hidden_)),
        results_(context),
        first_scales_(layer.first.scale_buffer_floats(), context),
        second_scales_(layer.second.scale_buffer_floats(), context) {}

  void all_chunks() {
    for (first_token_ = 0; first_token_ < tokens_.count; first_token_ += chunk_capacity_) {
      chunk_tokens_ = std::min(chunk_capacity_, tokens_.count - first_token_);
      if (out_type_ == DType::kFloat32) sums_ = static_cast<float*>(out_) + first_token_ * hidden_;
      sort_slots();
      prepare_tokens();
      for (wave_.start(counts_, layer_.first.experts); wave_.advance();) {
        if (has_row_per_slot(layer_)) prepare_slots();
        expand();
        contract();
        if (y_) add_normalised_outputs();
      }
      if (out_type_ != DType::kFloat32) write_output();
    }
  }

 private:
  // Calls visit(token, index, expert) for the chunk's slots that name a local expert, in order.
  template <class Visit>
  void for_each_local_slot(const Visit& visit) const {
    int64_t index = first_token_ * routing_.slots;
    for (int64_t token = 0; token < chunk_tokens_; ++token) {
      for (const int64_t end = index + routing_.slots; index < end; ++index) {
        const int64_t id = routing_.ids[index];
        const int64_t expert = routing_.map && id >= 0 ? routing_.map[id] : id - routing_.first_expert;
        if (expert >= 0 && expert < layer_.first.experts) visit(token, index, expert);
      }
    }
  }

  void sort_slots() {
    const int64_t experts = layer_.first.experts;
    std::fill_n(counts_, experts, 0);
    for_each_local_slot([&](int64_t, int64_t, int64_t expert) { ++counts_[expert]; });
    for (int64_t expert = 0, start = 0; expert < experts; start += counts_[expert++])
      next_slot_[expert] = start;
    for_each_local_slot([&](int64_t token, int64_t index, int64_t expert) {
      const int64_t place = next_slot_[expert]++;
      slots_[place] = {token, static_cast<int32_t>(expert),
                       routing_.weights ? routing_.weights[index] : 1.0f};
      if (!has_row_per_slot(layer_)) x_rows_[place] = x_.row(token);
    });
  }

  const void* values_of(int64_t token) const {
    return element_at(tokens_.values, tokens_.dtype, (first_token_ + token) * hidden_);
  }

  void prepare_tokens() {
    for_row_ranges(chunk_tokens_, hidden_, context_, [&](int64_t first, int64_t end, int worker) {
      for (int64_t token = first; token < end; ++token) {
        const void* values = values_of(token);
        if (!has_row_per_slot(layer_)) x_.set(token, 0, tokens_.dtype, values, widened_ + worker * hidden_);
        if (layer_.residual) {
          widen_row(tokens_.dtype, values, sums_ + token * hidden_, hidden_);
        } else {
          std::fill_n(sums_ + token * hidden_, hidden_, 0.0f);
        }
      }
    });
  }

  // A weight on the input cannot wait until after the product, which might overflow without it.
  void prepare_slots() {
    for_row_ranges(wave_.rows(), hidden_, context_, [&](int64_t first, int64_t end, int worker) {
      for (int64_t row = first; row < end; ++row) {
        const Slot& slot = slots_[wave_.first_row() + row];
        x_.set(row, slot.expert, tokens_.dtype, values_of(slot.token), widened_ + worker * hidden_,
               layer_.weight_on_input ? slot.weight : 1.0f);
        x_rows_[wave_.first_row() + row] = x_.row(row);
      }
    });
  }

  void write_output() {
    for_row_ranges(chunk_tokens_, hidden_, context_, [&](int64_t first, int64_t end, int) {
      void* to = element_at(out_, out_type_, (first_token_ + first) * hidden_);
      narrow_row(out_type_, sums_ + first * hidden_, to, (end - first) * hidden_);
    });
  }

  const Slot* slots_of(const Group& group) const { return slots_ + wave_.first_row() + group.first_row; }

  void expand() {
    std::fill_n(columns_left_, wave_.group_count(), inner_);
    tasks_.cut_each_group(wave_, layer_.first, inner_);
    context_.parallel_for(tasks_.size(), [&](int64_t index, int worker) {
      const Task& task = tasks_[index];
      const Group& group = wave_.group(task.group);
      expand_columns(group, task.column, task.column + task.columns, worker);
      // Quantising needs whole blocks, so it falls to whichever thread completes the group.
      if (__atomic_sub_fetch(columns_left_ + task.group, task.columns, __ATOMIC_ACQ_REL) > 0) return;
      for (int64_t row = group.first_row; row < group.first_row + group.rows; ++row) {
        h_.set(row, group.expert, activations_ + row * inner_);
      }
    });
  }

  void expand_columns(const Group& group, int64_t first, int64_t end, int worker) const {
    float* results = results_.of(worker);
    const int64_t step = ResultBuffers::columns_for(group.rows, layer_.first),
                  stride = ResultBuffers::stride_for(group.rows);
    const auto finish = [&](const Product& product, int64_t completed_column) {
      scale_and_add_bias(product, group);
      if (completed_column < 0) return;
      const int64_t columns = std::min(step, end - completed_column);
      for (int64_t r = 0; r < group.rows; ++r) {
        activate(results + r * stride, step, activations_ + (group.first_row + r) * inner_ + completed_column,
                 columns);
      }
    };
    Pipeline<int64_t, decltype(finish)> pipeline(layer_.first, first_scales_.of(worker), finish);
    const Matrix weights = layer_.first.matrix(group.expert);
    const bool few = layer_.first.counts_as_few(group.rows);
    const uint8_t* const* rows = x_rows_ + wave_.first_row() + group.first_row;
    for (int64_t column = first; column < end; column += step) {
      const int64_t columns = std::min(step, end - column);
      if (layer_.gating == Gating::kConcat) {
        pipeline.push(group.expert, {weights, column, columns, rows, group.rows, few, results, stride}, -1);
        pipeline.push(group.expert,
                      {weights, inner_ + column, columns, rows, group.rows, few, results + step, stride},
                      column);
      } else {
        const int64_t factor = layer_.gating == Gating::kInterleaved ? 2 : 1;
        pipeline.push(group.expert,
                      {weights, factor * column, factor * columns, rows, group.rows, few, results, stride},
                      column);
      }
    }
    pipeline.drain();
  }

  void scale_and_add_bias(const Product& product, const Group& group) const {
    float buffer[2 * ResultBuffers::kMostColumns];
    const float* bias = layer_.first.read_bias(group.expert, product.column, product.columns, buffer);
    if (!bias && !tokens_.scales) return;
    for (int64_t r = 0; r < group.rows; ++r) {
      const float scale = tokens_.scales ? tokens_.scales[first_token_ + slots_of(group)[r].token] : 1.0f;
      kernels_.rows.scale_and_shift(product.out + r * product.out_stride, scale, bias, product.columns);
    }
  }

  // With concatenated gates, the row's `up` values start at `up_at`.
  void activate(const float* z, int64_t up_at, float* h, int64_t columns) const {
    if (layer_.gating != Gating::kInterleaved) {
      const float* up = layer_.gating == Gating::kConcat ? z + up_at : nullptr;
      return kernels_.rows.activate(layer_.activation, z, up, h, columns);
    }
    float up[ResultBuffers::kMostColumns];
    for (int64_t column = 0; column < columns; ++column) {
      h[column] = z[2 * column];
      up[column] = z[2 * column + 1];
    }
    kernels_.rows.activate(layer_.activation, h, up, h, columns);
  }

  void contract() {
    tasks_.cut_across_groups(wave_, layer_.second);
    // With more threads than ranges of columns, the tokens are shared out too, while the groups stay tall.
    constexpr int64_t kLeastRows = 12;
    const int64_t wanted = (context_.thread_count() + tasks_.size() - 1) / tasks_.size();
    const int64_t shares =
        std::max<int64_t>(1, std::min(wanted, wave_.rows() / wave_.group_count() / kLeastRows));
    context_.parallel_for(tasks_.size() * shares, [&](int64_t index, int worker) {
      const int64_t share = index % shares;
      contract_columns(tasks_[index / shares], chunk_tokens_ * share / shares,
                       chunk_tokens_ * (share + 1) / shares, worker);
    });
  }

  void contract_columns(const Task& task, int64_t first_token, int64_t end_token, int worker) const {
    float* results = results_.of(worker);
    const auto finish = [&](const Product& product, const Part& part) {
      y_ ? keep_outputs(product, part) : add_to_tokens(product, part);
    };
    Pipeline<Part, decltype(finish)> pipeline(layer_.second, second_scales_.of(worker), finish);
    const auto before = [](const Slot& slot, int64_t token) { return slot.token < token; };
    for (int64_t index = 0; index < wave_.group_count(); ++index) {
      const Group& group = wave_.group(index);
      // By the whole group's height: the number of threads must not choose the kernel.
      const bool few = layer_.second.counts_as_few(group.rows);
      const Slot* all = slots_of(group);
      const Slot* slots = std::lower_bound(all, all + group.rows, first_token, before);
      const int64_t rows = std::lower_bound(slots, all + group.rows, end_token, before) - slots;
      const int64_t step = ResultBuffers::columns_for(rows, layer_.second), end = task.column + task.columns;
      for (int64_t column = task.column; rows > 0 && column < end; column += step) {
        pipeline.push(
            group.expert,
            {layer_.second.matrix(group.expert), column, std::min(step, end - column),
             h_rows_ + group.first_row + (slots - all), rows, few, results, ResultBuffers::stride_for(rows)},
            {group.expert, slots});
      }
    }
    pipeline.drain();
  }

  void add_to_tokens(const Product& product, const Part& part) const {
    float buffer[ResultBuffers::kMostColumns];
    const float* bias = layer_.second.read_bias(part.expert, product.column, product.columns, buffer);
    for (int64_t r = 0; r < product.row_count; ++r) {
      // The tokens' rows lie far apart, where the processor does not foresee them.
      constexpr int64_t kRowsAhead = 4, kFloatsInLine = 16;
      if (r + kRowsAhead < product.row_count) {
        const float* later = sums_ + part.slots[r + kRowsAhead].token * hidden_ + product.column;
        for (int64_t at = 0; at < product.columns; at += kFloatsInLine) __builtin_prefetch(later + at, 1);
      }
      const Slot& slot = part.slots[r];
      float* y = product.out + r * product.out_stride;
      if (bias) kernels_.rows.scale_and_shift(y, 1.0f, bias, product.columns);
      kernels_.rows.accumulate[kFloat32Format](
          y, weight_after(slot), sums_ + slot.token * hidden_ + product.column, product.columns);
    }
  }

  float weight_after(const Slot& slot) const { return layer_.weight_on_input ? 1.0f : slot.weight; }

  void keep_outputs(const Product& product, const Part& part) const {
    float buffer[ResultBuffers::kMostColumns];
    const float* bias = layer_.second.read_bias(part.expert, product.column, product.columns, buffer);
    float* y = y_ + (part.slots - slots_ - wave_.first_row()) * hidden_ + product.column;
    for (int64_t r = 0; r < product.row_count; ++r, y += hidden_) {
      std::copy_n(product.out + r * product.out_stride, product.columns, y);
      if (bias) kernels_.rows.scale_and_shift(y, 1.0f, bias, product.columns);
    }
  }

  void add_normalised_outputs() {
    const Slot* slots = slots_ + wave_.first_row();
    for_row_ranges(wave_.rows(), hidden_, context_, [&](int64_t first, int64_t end, int) {
      for (int64_t row = first; row < end; ++row)
        normalise(y_ + row * hidden_, layer_.gamma + slots[row].expert * hidden_, hidden_,
                  layer_.norm_epsilon);
    });
    // Threads share out the columns, so each element is still summed in the order of the experts.
    constexpr int64_t kColumns = 256;
    for_row_ranges((hidden_ + kColumns - 1) / kColumns, wave_.rows() * kColumns, context_,
                   [&](int64_t first, int64_t end, int) {
                     const int64_t column = first * kColumns,
                                   columns = std::min(end * kColumns, hidden_) - column;
                     for (int64_t row = 0; row < wave_.rows(); ++row) {
                       accumulate_row(DType::kFloat32, y_ + row * hidden_ + column, weight_after(slots[row]),
                                      sums_ + slots[row].token * hidden_ + column, columns);
                     }
                   });
  }

  const FeedForward& layer_;
  const Tokens& tokens_;
  const Routing& routing_;
  const DType out_type_;
  void* const out_;
  Context& context_;
  const Microkernels& kernels_;
  const int64_t hidden_, inner_, chunk_capacity_;
  int64_t first_token_ = 0, chunk_tokens_ = 0;

  Waves wave_;
  TaskList tasks_;
  int64_t* const counts_;
  int64_t* const next_slot_;
  Slot* const slots_;             // of the chunk, by expert and then by token
  const PreparedRows x_;          // the chunk's tokens, or the wave's slots
  const uint8_t** const x_rows_;  // one a slot
  float* const widened_;
  float* const activations_;     // [wave rows, I]
  int64_t* const columns_left_;  // one a group
  const PreparedRows h_;
  const uint8_t* const* const h_rows_;
  float* const y_;  // [wave rows, H], with a norm
  float* sums_;     // [chunk tokens, H]: the output itself if that is float32
  const ResultBuffers results_;
  const ScaleBuffers first_scales_, second_scales_;
};

}  // namespace

void run_feed_forward(const FeedForward& layer, const Tokens& tokens, const Routing& routing, DType out_type,
                      void* out, Context& context) {
  if (tokens.count == 0) return;
  FeedForward packed = layer;
  packed.first.scales.gating = layer.gating;
  packed.first = packed_if_possible(packed.first, context);
  packed.second = packed_if_possible(layer.second, context);
  Run(packed, tokens, routing, out_type, out, context).all_chunks();
}

}  // namespace moespec
