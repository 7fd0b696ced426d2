// A group's table of collectives, and the envelopes that its ranks swap at each roll call.
//
// Both ends always know the size of the next envelope, and its memory is taken when the group is registered.
// So a rank can answer a roll call whatever has gone wrong. Small parcels ride in the envelopes.
#pragma once

#include <cstddef>
#include <memory>
#include <string_view>
#include <vector>

#include "core/error.h"
#include "include/moespec.h"

namespace moespec {

// The ranks are out of step for good.
class LostContact : public Error {
 public:
  using Error::Error;
};

// What a rank is about to send: a part for each rank in turn, or one part for all.
struct Offer {
  const std::byte* data = nullptr;
  const int64_t* bytes = nullptr;  // For each rank. Null: nothing.
  bool is_one_part = false;
  const int64_t* reply_bytes = nullptr;
  bool has_more = false;
};

struct Header {
  uint64_t digest;
  int64_t bytes;
  int64_t reply_bytes;
  int32_t is_enclosed;  // All the sender's parts are, or none.
  int32_t has_more;
};

// Exchanged only when something is wrong.
struct Note {
  enum Kind : char { kFacts, kConstraint, kFailure } kind;
  char text[4095];
};

// Its collectives throw LostContact.
class Link {
 public:
  explicit Link(const MoespecCollectives& table);

  int rank() const { return table_.rank; }
  int size() const { return table_.size; }

  // The room in the next envelopes. All ranks must change it together, so call these only at the start of a
  // call or straight after a collective. Without either, an envelope holds just its header.
  void make_room_for_opening() noexcept;
  void make_room(const int64_t* send_bytes, const int64_t* receive_bytes) noexcept;

  void swap_envelopes(uint64_t digest, const Offer& offer);
  // From the last swap: each rank's header, and their parts in turn if every rank could enclose its own.
  const std::vector<Header>& headers() const { return headers_; }
  const std::byte* enclosures() const { return is_all_enclosed_ ? inbox() : nullptr; }

  const Note* gather_notes(Note::Kind kind, std::string_view text);

  void all_gather(const void* send, void* receive, int64_t bytes);
  void all_to_all(const void* send, const int64_t* send_bytes, void* receive, const int64_t* receive_bytes);

 private:
  // All that a transfer may still use after it was given up.
  struct Memory {
    std::unique_ptr<std::byte[]> outbox, inbox;
    std::vector<int64_t> send_bytes, receive_bytes;
  };

  const std::byte* inbox() const { return memory_->inbox.get(); }
  void fill_envelopes(uint64_t digest, const Offer& offer);
  void open_envelopes();
  void check(const char* failure);

  MoespecCollectives table_;
  int64_t most_room_;
  std::unique_ptr<Memory> memory_;
  std::vector<int64_t> envelope_to_, envelope_from_;  // In bytes, with the header.
  std::vector<Header> headers_;
  bool is_all_enclosed_ = false;
};

}  // namespace moespec
