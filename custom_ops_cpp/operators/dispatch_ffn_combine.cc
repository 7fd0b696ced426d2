// A token travels once to each rank that holds one of its experts, as int8 codes and a scale. Every slot's
// result comes back by itself and the slots are summed at home in order, so the order of that sum does not
// depend on the number of ranks. A large call does this in rounds, each with a share of every rank's tokens.
#include <algorithm>
#include <cstring>
#include <numeric>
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
  Parcels packed;
  int64_t total_bytes = 0;
  int64_t total_slots = 0;

  void append(int64_t slots, int64_t tokens, int64_t width, DType dtype) {
    const Parcel parcel{slots, tokens, total_bytes, total_slots};
    parcels.push_back(parcel);
    packed.bytes.push_back(parcel.end(width) - total_bytes);
    packed.reply_bytes.push_back(slots * width * static_cast<int64_t>(size_of(dtype)));
    total_bytes += packed.bytes.back();
    total_slots += slots;
  }
};

struct Range {
  int64_t first, end;
};

// What this rank sends in a round. A parcel's slots are sorted by expert, so that the receiver, which takes
// them in chunks, reads an expert's weights once for many.
struct Shipment {
  Mail mail;
  std::vector<Range> places;  // In its parcel, those that are still free for each expert.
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
        experts_(call.sizes.E) {}

  void run() {
    const int32_t* demand = count_demand({0, call_.sizes.T});
    const int32_t* demands = group_.all_gather(demand, demand_size());
    if (std::any_of(demands, demands + group_.size() * demand_size(), [](int32_t each) { return each < 0; }))
      fail_for_damaged_parcel();
    const int64_t rounds = count_rounds(demands);
    cut(demands);
    for (int64_t round = 0; round < rounds; ++round) {
      const size_t mark = context_.scratch_mark();
      const Range range{call_.sizes.T * round / rounds, call_.sizes.T * (round + 1) / rounds};
      exchange(range, take(rounds == 1 ? demand : count_demand(range)));
      context_.release_scratch(mark);
    }
  }

 private:
  // Calls `visit(token, slot, expert, rank, is_first)` for each slot that names an expert, in order.
  // `is_first` marks a token's first slot for that rank.
  template <class Visitor>
  void for_each_slot(Range range, const Visitor& visit) const {
    const int32_t* ids = call_.expert_idx.data<int32_t>();
    std::vector<int64_t> last_token(group_.size(), -1);
    for (int64_t token = range.first; token < range.end; ++token) {
      if (call_.x_active_mask.present() && !call_.x_active_mask.data<uint8_t>()[token]) continue;
      for (int64_t slot = token * k_; slot < (token + 1) * k_; ++slot) {
        if (ids[slot] < 0) continue;
        const int64_t rank = ids[slot] / local_experts_;
        visit(token, slot, ids[slot], rank, std::exchange(last_token[rank], token) != token);
      }
    }
  }

  // A rank's demand: its slots for each expert, its tokens for each rank, and its tokens in all.
  int64_t demand_size() const { return experts_ + group_.size() + 1; }

  const int32_t* count_demand(Range range) {
    int32_t* demand = context_.scratch<int32_t>(demand_size());
    std::fill_n(demand, demand_size(), 0);
    for_each_slot(range, [&](int64_t, int64_t, int64_t expert, int64_t rank, bool is_first) {
      ++demand[expert];
      demand[experts_ + rank] += is_first;
    });
    demand[demand_size() - 1] = static_cast<int32_t>(range.end - range.first);
    return demand;
  }

  int64_t count_rounds(const int32_t* demands) const {
    const int64_t slot_bytes = width_ * (1 + static_cast<int64_t>(size_of(call_.x.dtype))) + 24;
    const int64_t round_tokens = std::max<int64_t>(1, kRoundBytes / slot_bytes / k_);
    int64_t most_tokens = 1;
    for (int rank = 1; rank <= group_.size(); ++rank) {
      most_tokens = std::max<int64_t>(most_tokens, demands[rank * demand_size() - 1]);
    }
    return (most_tokens + round_tokens - 1) / round_tokens;
  }

  // Every rank works out the same cut from all the demands: a rank takes slots in the order (expert, source,
  // slot) until it has max_output_size of them.
  void cut(const int32_t* demands) {
    const int ranks = group_.size(), own = group_.rank();
    quota_.resize(experts_);
    for (int rank = 0; rank < ranks; ++rank) {
      int64_t room = call_.attrs.max_output_size;
      for (int64_t local = 0; local < local_experts_; ++local) {
        const int64_t expert = rank * local_experts_ + local;
        int64_t wanted = 0;
        for (int source = 0; source < ranks; ++source) {
          const int32_t demand = demands[source * demand_size() + expert];
          const int64_t taken = std::min<int64_t>(room, demand);
          room -= taken;
          wanted += demand;
          if (source == own) quota_[expert] = taken;
        }
        if (rank == own) call_.expert_token_nums.data<int32_t>()[local] = static_cast<int32_t>(wanted);
      }
    }
  }

  // Meets as much of this rank's demand as its quotas still allow.
  Shipment take(const int32_t* demand) {
    Shipment shipment;
    for (int64_t rank = 0, expert = 0; rank < group_.size(); ++rank) {
      int64_t slots = 0;
      for (; expert < (rank + 1) * local_experts_; ++expert) {
        const int64_t taken = std::min<int64_t>(quota_[expert], demand[expert]);
        quota_[expert] -= taken;
        shipment.places.push_back({slots, slots + taken});
        slots += taken;
      }
      shipment.mail.append(slots, demand[experts_ + rank], width_, call_.x.dtype);
    }
    return shipment;
  }

  // The slots and tokens of each parcel follow from its size and that of its reply.
  Mail sort_out(const Parcels& arrived) const {
    Mail incoming;
    for (int rank = 0; rank < group_.size(); ++rank) {
      const int64_t slots = arrived.reply_bytes[rank] / width_ / static_cast<int64_t>(size_of(call_.x.dtype));
      const int64_t token_bytes = std::max<int64_t>(0, arrived.bytes[rank] - slots * int64_t{sizeof(Slot)});
      incoming.append(slots, token_bytes / (int64_t{sizeof(float)} + width_), width_, call_.x.dtype);
    }
    if (incoming.packed.bytes != arrived.bytes || incoming.packed.reply_bytes != arrived.reply_bytes)
      fail_for_damaged_parcel();
    return incoming;
  }

  void exchange(Range range, Shipment shipment) {
    // Each slot's row among the results that come back, or -1.
    int32_t* result_of_slot = context_.scratch<int32_t>(range.end - range.first, k_);
    OutputTensor out = call_.out;
    out.shape[0] = range.end - range.first;
    out.memory = element_at(out.memory, out.dtype, range.first * width_);
    Parcels& outgoing = shipment.mail.packed;
    outgoing.data = pack(range, shipment, result_of_slot);
    const Parcels arrived = group_.deliver(outgoing);
    const std::byte* results =
        group_.reply(apply_experts(arrived.data, sort_out(arrived)), arrived, outgoing);
    combine_rows(out.dtype, results, call_.probs.data<float>() + range.first * k_, result_of_slot, k_, out,
                 context_);
  }

  const std::byte* pack(Range range, Shipment& shipment, int32_t* result_of_slot) {
    const int64_t tokens = range.end - range.first;
    const DType dtype = call_.x.dtype;
    int8_t* codes = context_.scratch<int8_t>(tokens, width_);
    float* scales = context_.scratch<float>(tokens);
    for_each_row(context_, tokens, width_ * int64_t{sizeof(float)}, [&](int64_t index, int) {
      const void* row = element_at(call_.x.memory, dtype, (range.first + index) * width_);
      scales[index] = quantize_row(dtype, row, codes + index * width_, width_);
    });

    std::byte* buffer = context_.scratch<std::byte>(shipment.mail.total_bytes);
    for (const Parcel& parcel : shipment.mail.parcels) {
      std::fill(buffer + parcel.codes_offset(parcel.tokens, width_), buffer + parcel.end(width_),
                std::byte{});
    }
    std::fill_n(result_of_slot, tokens * k_, -1);
    std::vector<int32_t> tokens_packed(group_.size());
    for_each_slot(range, [&](int64_t token, int64_t slot, int64_t expert, int64_t rank, bool is_first) {
      const Parcel& parcel = shipment.mail.parcels[rank];
      if (is_first) {
        const int64_t place = tokens_packed[rank]++, index = token - range.first;
        std::memcpy(buffer + parcel.scale_offset(place), scales + index, sizeof(float));
        std::memcpy(buffer + parcel.codes_offset(place, width_), codes + index * width_, width_);
      }
      Range& places = shipment.places[expert];
      if (places.first == places.end) return;
      const int64_t place = places.first++;
      const Slot entry{tokens_packed[rank] - 1, static_cast<int32_t>(expert - rank * local_experts_)};
      std::memcpy(buffer + parcel.offset + place * sizeof entry, &entry, sizeof entry);
      result_of_slot[slot - range.first * k_] = static_cast<int32_t>(parcel.first_slot + place);
    });
    return buffer;
  }

  // One row for each slot received, in their order.
  const std::byte* apply_experts(const std::byte* received, const Mail& incoming) {
    const int64_t rows = incoming.total_slots;
    int8_t* codes = context_.scratch<int8_t>(rows, width_);
    float* scales = context_.scratch<float>(rows);
    int32_t* experts = context_.scratch<int32_t>(rows);
    for (const Parcel& parcel : incoming.parcels) {
      for_each_row(context_, parcel.slots, width_, [&](int64_t place, int) {
        const int64_t row = parcel.first_slot + place;
        Slot entry;
        std::memcpy(&entry, received + parcel.offset + place * sizeof entry, sizeof entry);
        if (entry.token < 0 || entry.token >= parcel.tokens || entry.expert < 0 ||
            entry.expert >= local_experts_)
          fail_for_damaged_parcel();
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
  const int64_t experts_;
  std::vector<int64_t> quota_;  // How many more of this rank's slots each expert takes.
};

}  // namespace

void compute(const DispatchFFNCombine& call, Context& context) { Layer(call, context).run(); }

}  // namespace moespec
