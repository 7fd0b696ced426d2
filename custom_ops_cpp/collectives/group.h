#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "collectives/link.h"
#include "core/context.h"

namespace moespec {

class Meeting;

// A large call goes in rounds, in each of which about this much travels to or from one rank.
constexpr int64_t kRoundBytes = 128 << 20;

// A part for each rank in turn, or from each.
struct Parcels {
  const std::byte* data = nullptr;
  std::vector<int64_t> bytes;
  std::vector<int64_t> reply_bytes;  // What the sender of each expects in return.
  bool has_more = false;             // Whether this rank, or on arrival any rank, wants another round.
};

// For a kernel that finds a size or an index in a parcel that no rank would send.
[[noreturn]] inline void fail_for_damaged_parcel() { fail("what another rank sent has arrived damaged"); }

// One call's use of a group of ranks. Buffers, sent and received, are the call's scratch memory: if a
// collective fails, it throws, and they are abandoned to it.
//
// Each function starts with a roll call of all the call's ranks. If a kernel throws, for lack of memory or
// any other reason, the others hear of it at their next one and throw too. So a kernel makes at least one,
// and does nothing that can fail after its last.
class RankGroup {
 public:
  // Without a link, a group of this rank alone, which copies nothing.
  RankGroup(Meeting& meeting, Context& context, Link* link)
      : meeting_(&meeting), context_(&context), link_(link) {}

  int rank() const { return link_ ? link_->rank() : 0; }
  int size() const { return link_ ? link_->size() : 1; }
  Meeting& meeting() const { return *meeting_; }

  void roll_call();

  // `count` values from each rank, in the order of the ranks.
  template <class T>
  const T* all_gather(const T* send, int64_t count) {
    const std::vector<int64_t> bytes(size(), count * int64_t{sizeof(T)});
    const Offer offer{reinterpret_cast<const std::byte*>(send), bytes.data(), true};
    return reinterpret_cast<const T*>(transfer(offer, bytes));
  }

  // `send` holds `count` values for each rank in turn, and the result those from each.
  template <class T>
  const T* all_to_all(const T* send, int64_t count) {
    const std::vector<int64_t> bytes(size(), count * int64_t{sizeof(T)});
    return reinterpret_cast<const T*>(
        transfer({reinterpret_cast<const std::byte*>(send), bytes.data()}, bytes));
  }

  // A round trip: parcels whose sizes only their senders know go out, and `reply` brings their answers back.
  Parcels deliver(const Parcels& outgoing);
  const std::byte* reply(const std::byte* answers, const Parcels& incoming, const Parcels& outgoing) {
    return transfer({answers, incoming.reply_bytes.data()}, outgoing.reply_bytes);
  }

 private:
  const std::byte* transfer(const Offer& offer, const std::vector<int64_t>& receive_bytes);

  Meeting* meeting_;
  Context* context_;
  Link* link_;
};

}  // namespace moespec
