#include "collectives/link.h"

#include <algorithm>
#include <cstring>

namespace moespec {
namespace {

constexpr int64_t kHeaderBytes = sizeof(Header);

// Nobody knows yet what an opening will carry, so its room travels even if it is empty. This much holds a
// token of 7,168 FP8 codes with its slots, and stays below the 8 KiB from which MPICH waits for the receiver.
// On more ranks than these, most would get no part of a token.
constexpr int64_t kOpeningRoom = 8000, kMostRanksWithOpeningRoom = 8;

constexpr int64_t kMostRoom = 64 << 10, kMostRoomInAll = 4 << 20;
constexpr int64_t kMostParcelBytes = int64_t{1} << 40;

}  // namespace

Link::Link(const MoespecCollectives& table)
    : table_(table),
      most_room_(std::min(kMostRoom, kMostRoomInAll / table.size)),
      memory_(std::make_unique<Memory>()) {
  const size_t ranks = size(), bytes = ranks * std::max<size_t>(kHeaderBytes + most_room_, sizeof(Note));
  memory_->outbox.reset(new std::byte[bytes]);
  memory_->inbox.reset(new std::byte[bytes]);
  for (auto* each : {&memory_->send_bytes, &memory_->receive_bytes, &envelope_to_, &envelope_from_})
    each->resize(ranks);
  headers_.resize(ranks);
}

void Link::make_room_for_opening() noexcept {
  const int64_t room = size() <= kMostRanksWithOpeningRoom ? kOpeningRoom : 0;
  for (int peer = 0; peer < size(); ++peer) envelope_to_[peer] = envelope_from_[peer] = kHeaderBytes + room;
}

void Link::make_room(const int64_t* send_bytes, const int64_t* receive_bytes) noexcept {
  const auto envelope_for = [&](int64_t bytes) { return kHeaderBytes + (bytes <= most_room_ ? bytes : 0); };
  std::transform(send_bytes, send_bytes + size(), envelope_to_.begin(), envelope_for);
  std::transform(receive_bytes, receive_bytes + size(), envelope_from_.begin(), envelope_for);
}

void Link::swap_envelopes(uint64_t digest, const Offer& offer) {
  fill_envelopes(digest, offer);
  all_to_all(memory_->outbox.get(), envelope_to_.data(), memory_->inbox.get(), envelope_from_.data());
  open_envelopes();
  for (int peer = 0; peer < size(); ++peer) envelope_to_[peer] = envelope_from_[peer] = kHeaderBytes;
}

void Link::fill_envelopes(uint64_t digest, const Offer& offer) {
  bool fits = true;
  for (int peer = 0; offer.bytes && peer < size(); ++peer)
    fits &= kHeaderBytes + offer.bytes[peer] <= envelope_to_[peer];
  std::byte* envelope = memory_->outbox.get();
  const std::byte* part = offer.data;
  for (int peer = 0; peer < size(); envelope += envelope_to_[peer++]) {
    const Header header{digest, offer.bytes ? offer.bytes[peer] : 0,
                        offer.reply_bytes ? offer.reply_bytes[peer] : 0, fits, offer.has_more};
    std::memcpy(envelope, &header, sizeof header);
    std::byte* padding = std::copy_n(part, fits ? header.bytes : 0, envelope + kHeaderBytes);
    std::fill(padding, envelope + envelope_to_[peer], std::byte{});
    if (fits && !offer.is_one_part) part += header.bytes;
  }
}

// Moves the enclosures together, over the headers and the padding.
void Link::open_envelopes() {
  std::byte* end = memory_->inbox.get();
  const std::byte* envelope = end;
  is_all_enclosed_ = true;
  for (int peer = 0; peer < size(); envelope += envelope_from_[peer++]) {
    Header& header = headers_[peer];
    std::memcpy(&header, envelope, sizeof header);
    const int64_t most = header.is_enclosed ? envelope_from_[peer] - kHeaderBytes : kMostParcelBytes;
    if (header.bytes < 0 || header.bytes > most || header.reply_bytes < 0 ||
        header.reply_bytes > kMostParcelBytes) {
      throw LostContact(concat("the sizes that came from rank ", peer, " are damaged"));
    }
    is_all_enclosed_ &= header.is_enclosed != 0;
    if (!is_all_enclosed_) continue;
    std::memmove(end, envelope + kHeaderBytes, header.bytes);
    end += header.bytes;
  }
}

const Note* Link::gather_notes(Note::Kind kind, std::string_view text) {
  Note* own = new (memory_->outbox.get()) Note{kind, {}};
  text.copy(own->text, sizeof own->text);
  all_gather(own, memory_->inbox.get(), sizeof(Note));
  return reinterpret_cast<const Note*>(inbox());
}

void Link::all_gather(const void* send, void* receive, int64_t bytes) {
  check(table_.all_gather(table_.state, send, receive, bytes));
}

void Link::all_to_all(const void* send, const int64_t* send_bytes, void* receive,
                      const int64_t* receive_bytes) {
  std::copy_n(send_bytes, size(), memory_->send_bytes.begin());
  std::copy_n(receive_bytes, size(), memory_->receive_bytes.begin());
  check(table_.all_to_all(table_.state, send, memory_->send_bytes.data(), receive,
                          memory_->receive_bytes.data()));
}

void Link::check(const char* failure) {
  if (failure == nullptr) return;
  static_cast<void>(memory_.release());
  throw LostContact(failure);
}

}  // namespace moespec
