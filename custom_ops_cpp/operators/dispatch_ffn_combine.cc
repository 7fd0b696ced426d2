// A token travels once to each rank that holds one of its experts, as int8 codes and a scale. Every slot's
// result comes back by itself and the slots are summed at home in order, so the bits do not depend on the
// number of ranks.
#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "collectives/group.h"
#include "generated/signatures.h"
#include "operators/combine.h"
#include "operators/engine/feed_forward.h"
#include "operators/engine/rows.h"
#include "operators/row_runs.h"

namespace moespec {
namespace {

struct Slot {
  int32_t token;   // Among the tokens of its parcel.
  int32_t expert;  // Local to the receiver.
};

// What one rank sends to another: its slots, then its tokens' scales, then their codes.
struct Parcel {
  int64_t slots = 0;
  int64_t tokens = 0;
  int64_t offset = 0;      // Bytes before it in the buffer.
  int64_t first_slot = 0;  // Slots in the parcels before it.

  int64_t scale_offset(int64_t token) const {
    return offset + slots * int64_t{sizeof(Slot)} + token * int64_t{sizeof(float)};
  }
  int64_t codes_offset(int64_t token, int64_t width) const { return scale_offset(tokens) + token * width; }
  // Padded, so that the next parcel is aligned.
  int64_t end(int64_t width) const { return (codes_offset(tokens, width) + 3) / 4 * 4; }
};

// The parcels of one direction, one for each rank.
struct Mail {
  std::vector<Parcel> parcels;
  std::vector<int64_t> bytes;
  std::vector<int64_t> result_bytes;
  int64_t total_bytes = 0;
  int64_t total_slots = 0;

  void append(int64_t slots, int64_t tokens, int64_t width, DType dtype) {
    const Parcel parcel{slots, tokens, total_bytes, total_slots};
    parcels.push_back(parcel);
    bytes.push_back(parcel.end(width) - total_bytes);
    result_bytes.push_back(slots * width * static_cast<int64_t>(size_of(dtype)));
    total_bytes += bytes.back();
    total_slots += slots;
  }
};

class Layer {
 public:
  Layer(const DispatchFFNCombine& call, Context& context)
      : call_(call),
        context_(context),
        group_(*call.group),
        width_(call.sizes.H),
        k_(call.sizes.k),
        local_experts_(call.sizes.L),
        result_of_slot_(context.scratch<int32_t>(call.sizes.T, k_)) {}

  void run() {
    plan(group_.all_gather(count_demand(), demand_size()));
    const std::byte* received = group_.all_to_all(pack(), outgoing_.bytes, incoming_.bytes);
    const std::byte* results =
        group_.all_to_all(apply_experts(received), incoming_.result_bytes, outgoing_.result_bytes);
    combine_rows(results, call_.probs.data<float>(), result_of_slot_, k_, call_.out, context_);
  }

 private:
  // Calls `visit(token, slot, expert, rank, is_first)` for each slot that names an expert, in order.
  // `is_first` marks a token's first slot for that rank.
  template <class Visitor>
  void for_each_slot(const Visitor& visit) const {
    const int32_t* ids = call_.expert_idx.data<int32_t>();
    std::vector<int64_t> last_token(group_.size(), -1);
    for (int64_t token = 0; token < call_.sizes.T; ++token) {
      if (call_.x_active_mask.present() && !call_.x_active_mask.data<uint8_t>()[token]) continue;
      for (int64_t slot = token * k_; slot < (token + 1) * k_; ++slot) {
        if (ids[slot] < 0) continue;
        const int64_t rank = ids[slot] / local_experts_;
        visit(token, slot, ids[slot], rank, std::exchange(last_token[rank], token) != token);
      }
    }
  }

  // A rank's demand: its slots for each expert, then its tokens for each rank.
  int64_t demand_size() const { return call_.sizes.E + group_.size(); }

  const int32_t* count_demand() {
    int32_t* demand = context_.scratch<int32_t>(demand_size());
    std::fill_n(demand, demand_size(), 0);
    for_each_slot([&](int64_t, int64_t, int64_t expert, int64_t rank, bool is_first) {
      ++demand[expert];
      demand[call_.sizes.E + rank] += is_first;
    });
    return demand;
  }

  // Every rank works out the same cut from all the demands: a rank takes slots in the order (expert, source,
  // slot) until it has max_output_size of them.
  void plan(const int32_t* demands) {
    const int ranks = group_.size(), own = group_.rank();
    const auto demand = [&](int source, int64_t entry) { return demands[source * demand_size() + entry]; };
    std::vector<int64_t> slots_to(ranks), slots_from(ranks);
    quota_.resize(call_.sizes.E);
    for (int rank = 0; rank < ranks; ++rank) {
      int64_t room = call_.attrs.max_output_size;
      for (int64_t local = 0; local < local_experts_; ++local) {
        const int64_t expert = rank * local_experts_ + local;
        int32_t wanted = 0;
        for (int source = 0; source < ranks; ++source) {
          const int64_t taken = std::min<int64_t>(room, demand(source, expert));
          room -= taken;
          wanted += demand(source, expert);
          if (source == own) slots_to[rank] += quota_[expert] = taken;
          if (rank == own) slots_from[source] += taken;
        }
        if (rank == own) call_.expert_token_nums.data<int32_t>()[local] = wanted;
      }
    }
    for (int rank = 0; rank < ranks; ++rank) {
      outgoing_.append(slots_to[rank], demand(own, call_.sizes.E + rank), width_, call_.x.dtype);
      incoming_.append(slots_from[rank], demand(rank, call_.sizes.E + own), width_, call_.x.dtype);
    }
  }

  const std::byte* pack() {
    const int64_t tokens = call_.sizes.T;
    const DType dtype = call_.x.dtype;
    int8_t* codes = context_.scratch<int8_t>(tokens, width_);
    float* scales = context_.scratch<float>(tokens);
    for_each_row(context_, tokens, width_ * int64_t{sizeof(float)}, [&](int64_t token, int) {
      const void* row = element_at(call_.x.memory, dtype, token * width_);
      scales[token] = quantize_row(dtype, row, codes + token * width_, width_);
    });

    std::byte* buffer = context_.scratch<std::byte>(outgoing_.total_bytes);
    for (const Parcel& parcel : outgoing_.parcels) {
      std::fill(buffer + parcel.codes_offset(parcel.tokens, width_), buffer + parcel.end(width_),
                std::byte{});
    }
    std::fill_n(result_of_slot_, tokens * k_, -1);
    std::vector<int32_t> tokens_packed(group_.size()), slots_packed(group_.size());
    for_each_slot([&](int64_t token, int64_t slot, int64_t expert, int64_t rank, bool is_first) {
      const Parcel& parcel = outgoing_.parcels[rank];
      if (is_first) {
        const int32_t place = tokens_packed[rank]++;
        std::memcpy(buffer + parcel.scale_offset(place), scales + token, sizeof(float));
        std::memcpy(buffer + parcel.codes_offset(place, width_), codes + token * width_, width_);
      }
      if (quota_[expert]-- <= 0) return;
      const int32_t place = slots_packed[rank]++;
      const Slot entry{tokens_packed[rank] - 1, static_cast<int32_t>(expert - rank * local_experts_)};
      std::memcpy(buffer + parcel.offset + place * sizeof entry, &entry, sizeof entry);
      result_of_slot_[slot] = static_cast<int32_t>(parcel.first_slot + place);
    });
    return buffer;
  }

  // One row for each slot received, in their order.
  const std::byte* apply_experts(const std::byte* received) {
    const int64_t rows = incoming_.total_slots;
    int8_t* codes = context_.scratch<int8_t>(rows, width_);
    float* scales = context_.scratch<float>(rows);
    int32_t* experts = context_.scratch<int32_t>(rows);
    for (const Parcel& parcel : incoming_.parcels) {
      for_each_row(context_, parcel.slots, width_, [&](int64_t place, int) {
        const int64_t row = parcel.first_slot + place;
        Slot entry;
        std::memcpy(&entry, received + parcel.offset + place * sizeof entry, sizeof entry);
        experts[row] = entry.expert;
        std::memcpy(scales + row, received + parcel.scale_offset(entry.token), sizeof(float));
        std::memcpy(codes + row * width_, received + parcel.codes_offset(entry.token, width_), width_);
      });
    }
    std::byte* results = context_.scratch<std::byte>(rows, width_, size_of(call_.x.dtype));
    const FeedForward swiglu = int8_swiglu(call_.weight1, call_.scale1, call_.weight2, call_.scale2,
                                           call_.attrs.transB, call_.attrs.swiglu_limit);
    run_feed_forward(swiglu, Tokens{rows, DType::kInt8, codes, scales}, Routing{1, experts, nullptr},
                     call_.x.dtype, results, context_);
    return results;
  }

  const DispatchFFNCombine& call_;
  Context& context_;
  RankGroup& group_;
  const int64_t width_;
  const int64_t k_;
  const int64_t local_experts_;
  int32_t* const result_of_slot_;  // Its row among the results that come back, or -1.
  std::vector<int64_t> quota_;     // How many more of this rank's slots each expert takes.
  Mail outgoing_;
  Mail incoming_;
};

}  // namespace

void compute(const DispatchFFNCombine& call, Context& context) { Layer(call, context).run(); }

}  // namespace moespec
