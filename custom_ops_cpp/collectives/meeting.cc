#include "collectives/meeting.h"

#include <algorithm>
#include <cstring>
#include <set>

namespace moespec {
namespace {

constexpr uint64_t kNotReady = 0;

// Exchanged only when something is wrong.
struct Note {
  enum Kind : char { kFacts, kConstraint, kFailure } kind;
  char text[1023];

  std::string_view view() const { return {text, strnlen(text, sizeof text)}; }
};

// FNV-1a, made odd so that it is never kNotReady.
uint64_t digest_of(const std::string& facts) {
  uint64_t digest = 0xcbf29ce484222325;
  for (unsigned char byte : facts) digest = (digest ^ byte) * 0x100000001b3;
  return digest << 1 | 1;
}

// "H is 64 on rank 0 and 32 on rank 3", from the first line that differs.
std::string difference(std::string_view first, std::string_view other, int other_rank) {
  const auto position =
      std::mismatch(first.begin(), first.end(), other.begin(), other.end()).first - first.begin();
  const size_t line = first.substr(0, position).rfind('\n') + 1;
  const size_t value = std::min(first.find(" is ", line) + 4, static_cast<size_t>(position));
  return concat(first.substr(line, first.find('\n', line) - line), " on rank 0 and ",
                other.substr(value, other.find('\n', value) - value), " on rank ", other_rank);
}

}  // namespace

Meeting::Meeting(Context& context, const std::vector<Request>& requests, std::string rule)
    : context_(context), rule_(std::move(rule)) {
  for (const Request& request : requests) {
    registered_.push_back(request.size == 1 ? nullptr : find_group(request.name));
  }
  // Once each and in the order of their addresses, so that two calls cannot wait for each other.
  for (const auto& group : std::set(registered_.begin(), registered_.end())) {
    if (group) locks_.emplace_back(group->mutex);
  }
  for (size_t index = 0; index < requests.size(); ++index) {
    const auto [name, size] = requests[index];
    RegisteredGroup* group = registered_[index].get();
    if (size == 1) {
      groups_.emplace_back(context);
    } else if (group == nullptr) {
      note(false, concat("no group named ", in_quotes(name), " is registered in this process; ",
                         "call moespec.distributed.register_group, or MoespecRegisterGroup, first"));
    } else if (!group->unusable.empty()) {
      note(false, concat("group ", in_quotes(name), " cannot be used: ", group->unusable));
    } else {
      groups_.emplace_back(context, name, *group);
      if (group->table.size != size) {
        note(true,
             concat(rule_, "group ", in_quotes(name), " has ", group->table.size, " ranks, not ", size));
      }
    }
  }
}

void Meeting::agree(const std::string& facts) {
  // On a grid, the second group spreads what the first has found, so two rounds reach every rank.
  for (RankGroup& group : groups_) compare_notes(group, facts);
  if (!problem_) return;
  if (problem_->is_constraint) throw ConstraintError(problem_->message);
  throw Error(problem_->message);
}

void Meeting::withdraw(const std::exception& reason) noexcept {
  try {
    problem_ = Problem{dynamic_cast<const ConstraintError*>(&reason) != nullptr, reason.what()};
    for (RankGroup& group : groups_) compare_notes(group, {});
  } catch (const std::exception&) {
    // The others cannot be reached, and will say so. This rank's own reason is the better message.
  }
}

std::vector<RankGroup*> Meeting::groups() {
  std::vector<RankGroup*> pointers;
  for (RankGroup& group : groups_) pointers.push_back(&group);
  return pointers;
}

void Meeting::break_up(const std::exception& reason) {
  for (const auto& group : registered_) {
    if (group && group->unusable.empty()) {
      group->unusable = concat("an earlier call failed half way (", reason.what(), ")");
    }
  }
}

void Meeting::note(bool is_constraint, std::string message) {
  if (!problem_) problem_ = Problem{is_constraint, std::move(message)};
}

void Meeting::compare_notes(RankGroup& group, const std::string& facts) {
  if (group.size() == 1) return;
  uint64_t* digest = context_.scratch<uint64_t>(1);
  *digest = problem_ ? kNotReady : digest_of(facts);
  const uint64_t* digests = group.all_gather(digest, 1);
  if (*digest != kNotReady && std::count(digests, digests + group.size(), *digest) == group.size()) return;

  Note* own = context_.scratch<Note>(1);
  *own = Note{!problem_ ? Note::kFacts : problem_->is_constraint ? Note::kConstraint : Note::kFailure, {}};
  (problem_ ? problem_->message : facts).copy(own->text, sizeof own->text);
  const Note* notes = group.all_gather(own, 1);
  const std::string of_group = " of group " + in_quotes(group.name());
  for (int rank = 0; rank < group.size(); ++rank) {
    if (notes[rank].kind != Note::kFacts) {
      note(notes[rank].kind == Note::kConstraint,
           concat(notes[rank].view(), " (from rank ", rank, of_group, ")"));
    }
  }
  for (int rank = 1; rank < group.size() && !problem_; ++rank) {
    if (digests[rank] != digests[0]) {
      note(true, rule_ + difference(notes[0].view(), notes[rank].view(), rank) + of_group);
    }
  }
}

}  // namespace moespec
