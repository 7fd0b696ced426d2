#include "collectives/group.h"

#include <algorithm>
#include <numeric>

#include "collectives/meeting.h"

namespace moespec {
namespace {

int64_t total(const std::vector<int64_t>& bytes) {
  return std::accumulate(bytes.begin(), bytes.end(), int64_t{0});
}

}  // namespace

void RankGroup::roll_call() { meeting_->roll_call(nullptr, {}); }

Parcels RankGroup::deliver(const Parcels& outgoing) {
  Parcels incoming = outgoing;
  meeting_->roll_call(
      link_, {outgoing.data, outgoing.bytes.data(), false, outgoing.reply_bytes.data(), outgoing.has_more});
  if (link_ == nullptr) return incoming;
  for (int peer = 0; peer < size(); ++peer) {
    const Header& header = link_->headers()[peer];
    incoming.bytes[peer] = header.bytes;
    incoming.reply_bytes[peer] = header.reply_bytes;
    incoming.has_more |= header.has_more != 0;
  }
  const std::byte* enclosures = link_->enclosures();
  if (enclosures == nullptr) {
    link_->make_room(outgoing.bytes.data(), incoming.bytes.data());
    incoming.data = transfer({outgoing.data, outgoing.bytes.data()}, incoming.bytes);
  }
  link_->make_room(incoming.reply_bytes.data(), outgoing.reply_bytes.data());
  if (enclosures != nullptr) {
    std::byte* copy = context_->scratch<std::byte>(total(incoming.bytes));
    std::copy_n(enclosures, total(incoming.bytes), copy);
    incoming.data = copy;
  }
  return incoming;
}

const std::byte* RankGroup::transfer(const Offer& offer, const std::vector<int64_t>& receive_bytes) {
  std::byte* receive = link_ ? context_->scratch<std::byte>(total(receive_bytes)) : nullptr;
  meeting_->roll_call(link_, offer);
  if (link_ == nullptr) return offer.data;
  try {
    for (int peer = 0; peer < size(); ++peer) {
      if (const int64_t bytes = link_->headers()[peer].bytes; bytes != receive_bytes[peer])
        throw LostContact(concat("rank ", peer, " sends ", bytes, " bytes, not ", receive_bytes[peer]));
    }
    if (const std::byte* enclosures = link_->enclosures()) {
      std::copy_n(enclosures, total(receive_bytes), receive);
    } else if (offer.is_one_part) {
      link_->all_gather(offer.data, receive, offer.bytes[0]);
    } else {
      link_->all_to_all(offer.data, offer.bytes, receive, receive_bytes.data());
    }
  } catch (const LostContact& cause) {
    meeting_->give_up(*link_, cause);
  }
  return receive;
}

}  // namespace moespec
