// A token travels once to each rank that holds one of its experts, its own included. That rank returns the
// weighted sum of those slots in float32, and the sums are added at home in the order of the ranks.
//
// A round takes a rank's next tokens until one of its parcels is full, so no routing makes a rank hold more
// than kRoundBytes of parcels and replies in one direction.
#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "collectives/meeting.h"
#include "generated/signatures.h"
#include "operators/combine.h"
#include "operators/engine/rows.h"
#include "operators/experts.h"
#include "operators/row_runs.h"
#include "operators/travelling_rows.h"
#include "schema/schema.h"

namespace moespec {
namespace {

using Call = ExpertParallelExperts;

struct Seat {
  int32_t rank;
  int32_t index;  // Among that rank's experts.
};

// The operator's last constraint.
const std::string& placement_rule() {
  static const std::string& rule = *new std::string([] {
    const auto is_ours = [](const Schema& each) {
      return std::strcmp(each.name, "ExpertParallelExperts") == 0;
    };
    const Constraint& last = std::find_if(schemas().begin(), schemas().end(), is_ours)->constraints.end()[-1];
    return concat(last.id, ": ", last.text, "; ");
  }());
  return rule;
}

// Where each expert is. The first roll call checks that all ranks think so.
std::vector<Seat> place_experts(const Call& call) {
  const int64_t experts = call.sizes.E, ranks = call.group->size(), own = call.group->rank();
  const int32_t* placement = call.placement.data<int32_t>();
  std::vector<int32_t> held(ranks);
  std::vector<Seat> seats(experts);
  for (int32_t expert = 0, rank = 0; expert < experts; ++expert) {
    if (call.placement.present()) {
      rank = placement[expert];
    } else if (held[rank] == experts / ranks + (rank < experts % ranks)) {
      ++rank;
    }
    seats[expert] = {rank, held[rank]++};
  }
  const std::string_view bytes(reinterpret_cast<const char*>(placement),
                               placement ? call.placement.bytes() : 0);
  call.group->meeting().agree_too(
      placement_rule(),
      call.placement.present() ? "the digest of placement is " + std::to_string(digest_of(bytes)) + "\n" : "",
      held[own] == call.sizes.L
          ? ""
          : concat("rank ", own, " is given ", held[own], " experts, and has L = ", call.sizes.L));
  return seats;
}

// Where the first product would quantise x anyway, that is done before the journey, with the same result.
std::string_view scheme_for_travel(const Call::Attrs& attrs) {
  const bool is_early = TravellingRows::can_encode(attrs.activation_scheme) && !attrs.weight_on_input;
  return is_early ? attrs.activation_scheme : attrs.transport_scheme;
}

// A parcel is a run of records. A record holds a token's k local experts or -1, its k weights, and its row.
class Layer {
 public:
  Layer(const Call& call, Context& context)
      : call_(call),
        context_(context),
        group_(*call.group),
        width_(call.sizes.H),
        k_(call.sizes.k),
        most_stops_(std::min<int64_t>(k_, group_.size())),
        experts_(place_experts(call)),
        rows_(call.x.dtype, width_, scheme_for_travel(call.attrs)),
        slots_bytes_(k_ * int64_t{sizeof(int32_t) + sizeof(float)}),
        record_bytes_(slots_bytes_ + (rows_.bytes() + 3) / 4 * 4),
        reply_bytes_(width_ * int64_t{sizeof(float)}),
        most_records_(std::max<int64_t>(1, kRoundBytes / group_.size() / (record_bytes_ + reply_bytes_))) {}

  void run() {
    for (bool has_more = true; has_more; first_token_ += tokens_) {
      const size_t mark = context_.scratch_mark();
      const Parcels outgoing = pack(take_tokens());
      const Parcels incoming = group_.deliver(outgoing);
      OutputTensor out = call_.out;
      out.shape[0] = tokens_;
      out.memory = element_at(out.memory, out.dtype, first_token_ * width_);
      const std::byte* sums = group_.reply(apply_experts(incoming), incoming, outgoing);
      combine_rows(DType::kFloat32, sums, nullptr, records_of_token_, most_stops_, out, context_);
      context_.release_scratch(mark);
      has_more = incoming.has_more;
    }
  }

 private:
  // Calls `visit(rank)` once for each rank that a token of the round goes to. `last_token` has an entry a
  // rank.
  template <class Visitor>
  void for_each_stop(int64_t token, std::vector<int64_t>& last_token, const Visitor& visit) const {
    const int32_t* ids = call_.ids.data<int32_t>() + (first_token_ + token) * k_;
    for (int64_t slot = 0; slot < k_; ++slot) {
      if (ids[slot] < 0) continue;
      const int32_t rank = experts_[ids[slot]].rank;
      if (std::exchange(last_token[rank], token) != token) visit(rank);
    }
  }

  // Sets `tokens_`, and returns the records for each rank.
  std::vector<int64_t> take_tokens() {
    std::vector<int64_t> records(group_.size()), last_token(group_.size(), -1);
    const int64_t most = std::min(call_.sizes.T - first_token_, most_records_ * group_.size());
    bool is_full = false;
    for (tokens_ = 0; tokens_ < most && !is_full; ++tokens_)
      for_each_stop(tokens_, last_token, [&](int32_t rank) { is_full |= ++records[rank] == most_records_; });
    return records;
  }

  Parcels pack(const std::vector<int64_t>& records) {
    Parcels parcels;
    parcels.has_more = first_token_ + tokens_ < call_.sizes.T;
    std::vector<int64_t> next_record, last_token(group_.size(), -1);
    int64_t total = 0;
    for (const int64_t count : records) {
      next_record.push_back(std::exchange(total, total + count));
      parcels.bytes.push_back(count * record_bytes_);
      parcels.reply_bytes.push_back(count * reply_bytes_);
    }
    std::byte* buffer = context_.scratch<std::byte>(total, record_bytes_);
    records_of_token_ = context_.scratch<int32_t>(tokens_, most_stops_);
    for (int64_t token = 0; token < tokens_; ++token) {
      int32_t* const first = records_of_token_ + token * most_stops_;
      int32_t* end = first;
      for_each_stop(token, last_token, [&](int32_t rank) {
        *end = static_cast<int32_t>(next_record[rank]++);
        write_slots(first_token_ + token, rank, buffer + *end++ * record_bytes_);
      });
      std::sort(first, end);
      std::fill(end, first + most_stops_, -1);
    }
    write_rows(buffer);
    parcels.data = buffer;
    return parcels;
  }

  void write_slots(int64_t token, int32_t rank, std::byte* record) const {
    const int32_t* ids = call_.ids.data<int32_t>() + token * k_;
    int32_t* local = reinterpret_cast<int32_t*>(record);
    for (int64_t slot = 0; slot < k_; ++slot)
      local[slot] = ids[slot] >= 0 && experts_[ids[slot]].rank == rank ? experts_[ids[slot]].index : -1;
    std::memcpy(local + k_, call_.weights.data<float>() + token * k_, k_ * sizeof(float));
  }

  void write_rows(std::byte* buffer) const {
    float* widened = rows_.are_codes() ? context_.scratch<float>(context_.thread_count(), width_) : nullptr;
    for_each_row(context_, tokens_, most_stops_ * record_bytes_, [&](int64_t token, int worker) {
      const int32_t* records = records_of_token_ + token * most_stops_;
      if (records[0] < 0) return;
      const auto row_at = [&](int64_t stop) { return buffer + records[stop] * record_bytes_ + slots_bytes_; };
      const int64_t padded = record_bytes_ - slots_bytes_;
      rows_.pack(element_at(call_.x.memory, call_.x.dtype, (first_token_ + token) * width_), row_at(0),
                 widened ? widened + worker * width_ : nullptr);
      std::fill(row_at(0) + rows_.bytes(), row_at(0) + padded, std::byte{});
      for (int64_t stop = 1; stop < most_stops_ && records[stop] >= 0; ++stop)
        std::memcpy(row_at(stop), row_at(0), padded);
    });
  }

  int64_t count_records(const Parcels& incoming) const {
    int64_t total = 0;
    for (int rank = 0; rank < group_.size(); ++rank) {
      const int64_t count = incoming.bytes[rank] / record_bytes_;
      if (count > most_records_ || incoming.bytes[rank] != count * record_bytes_ ||
          incoming.reply_bytes[rank] != count * reply_bytes_)
        fail_for_damaged_parcel();
      total += count;
    }
    return total;
  }

  // One float32 row for each record, in their order.
  const std::byte* apply_experts(const Parcels& incoming) const {
    const int64_t count = count_records(incoming);
    const DType dtype = rows_.type_on_arrival();
    float* sums = context_.scratch<float>(count, width_);
    const size_t mark = context_.scratch_mark();
    int32_t* ids = context_.scratch<int32_t>(count, k_);
    float* weights = context_.scratch<float>(count, k_);
    void* x = context_.scratch<std::byte>(count, width_, size_of(dtype));
    for_each_row(context_, count, record_bytes_, [&](int64_t row, int) {
      const std::byte* record = incoming.data + row * record_bytes_;
      std::memcpy(ids + row * k_, record, k_ * sizeof(int32_t));
      std::memcpy(weights + row * k_, record + k_ * sizeof(int32_t), k_ * sizeof(float));
      rows_.unpack(record + slots_bytes_, element_at(x, dtype, row * width_));
    });
    if (std::any_of(ids, ids + count * k_, [&](int32_t id) { return id < -1 || id >= call_.sizes.L; }))
      fail_for_damaged_parcel();

    if (count > 0) {
      FeedForward layer = call_.attrs.bits ? quantized_layer(call_) : float_layer(call_);
      if (rows_.are_codes()) layer.first.quantizer = nullptr;
      run_feed_forward(layer, {count, dtype, x}, {k_, ids, weights}, DType::kFloat32, sums, context_);
    }
    context_.release_scratch(mark);
    return reinterpret_cast<const std::byte*>(sums);
  }

  const Call& call_;
  Context& context_;
  RankGroup& group_;
  const int64_t width_, k_;
  const int64_t most_stops_;  // The ranks that one token can go to.
  const std::vector<Seat> experts_;
  const TravellingRows rows_;
  const int64_t slots_bytes_, record_bytes_, reply_bytes_;
  const int64_t most_records_;  // in a parcel

  // The round.
  int64_t first_token_ = 0, tokens_ = 0;
  int32_t* records_of_token_ = nullptr;  // [tokens, most stops]: in the order of the ranks, then -1.
};

}  // namespace

void compute(const ExpertParallelExperts& call, Context& context) { Layer(call, context).run(); }

}  // namespace moespec
