#include "collectives/meeting.h"

#include <algorithm>
#include <cstring>
#include <set>

namespace moespec {
namespace {

// Any other rank's digest is odd.
constexpr uint64_t kNotReady = 0;

std::string_view text_of(const Note& note) { return {note.text, strnlen(note.text, sizeof note.text)}; }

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

// As FNV-1a, but eight bytes a step, with a shift that brings their high bits down.
uint64_t digest_of(std::string_view bytes) {
  uint64_t digest = 0xcbf29ce484222325 ^ bytes.size();
  for (size_t at = 0; at < bytes.size(); at += sizeof digest) {
    uint64_t word = 0;
    bytes.copy(reinterpret_cast<char*>(&word), sizeof word, at);
    digest = (digest ^ word) * 0x9e3779b97f4a7c15;
    digest ^= digest >> 29;
  }
  return digest;
}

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
      groups_.emplace_back(*this, context, nullptr);
    } else if (group == nullptr) {
      note(false, concat("no group named ", in_quotes(name), " is registered in this process; ",
                         "call moespec.distributed.register_group, or MoespecRegisterGroup, first"));
    } else if (!group->unusable.empty()) {
      note(false, concat("group ", in_quotes(name), " cannot be used: ", group->unusable));
    } else {
      Link& link = group->link;
      groups_.emplace_back(*this, context, &link);
      link.make_room_for_opening();
      const auto is_this = [&](const Member& member) { return member.group == group; };
      if (link.size() > 1 && std::none_of(members_.begin(), members_.end(), is_this))
        members_.push_back({name, group});
      if (link.size() != size)
        note(true, concat(rule_, "group ", in_quotes(name), " has ", link.size(), " ranks, not ", size));
    }
  }
}

void Meeting::agree(std::string facts) {
  digest_ = digest_of(facts);
  terms_ = {rule_, std::move(facts), {}};
  if (problem_) roll_call(nullptr, {});
}

void Meeting::agree_too(std::string_view rule, std::string facts, std::string offence) {
  digest_ += digest_of(facts);
  further_terms_ = {rule, std::move(facts), std::move(offence)};
}

void Meeting::withdraw(const std::exception& reason) noexcept {
  try {
    problem_ = Problem{dynamic_cast<const ConstraintError*>(&reason) != nullptr,
                       dynamic_cast<const std::bad_alloc*>(&reason) ? "out of memory" : reason.what()};
    roll_call(nullptr, {});
  } catch (const std::exception&) {
    // Either the others have heard, or they cannot be reached and will say so. The caller throws the reason.
  }
}

std::vector<RankGroup*> Meeting::groups() {
  std::vector<RankGroup*> pointers;
  for (RankGroup& group : groups_) pointers.push_back(&group);
  return pointers;
}

void Meeting::roll_call(const Link* link, const Offer& offer) {
  is_over_ = true;  // If this function throws, there is no further roll call to answer.
  ++digest_;        // A rank at another point of the call disagrees.
  // On a grid, the second group spreads what the first has found, so the two reach every rank.
  for (const Member& member : members_) {
    Link& own = member.group->link;
    const uint64_t digest = problem_ || !further_terms_.offence.empty() ? kNotReady : digest_ << 1 | 1;
    const auto agrees = [&](const Header& header) { return header.digest == digest; };
    try {
      own.swap_envelopes(digest, &own == link ? offer : Offer{});
      if (digest == kNotReady || !std::all_of(own.headers().begin(), own.headers().end(), agrees))
        find_problem(member);
    } catch (const LostContact& cause) {
      give_up(own, cause);
    }
  }
  if (problem_ && problem_->is_constraint) throw ConstraintError(problem_->message);
  if (problem_) throw Error(problem_->message);
  is_over_ = false;
}

void Meeting::give_up(const Link& link, const LostContact& cause) {
  is_over_ = true;
  context_.abandon_scratch();
  std::string_view name;
  for (const Member& member : members_) {
    member.group->unusable = concat("an earlier call lost contact with its other ranks (", cause.what(), ")");
    if (&member.group->link == &link) name = member.name;
  }
  fail("rank ", link.rank(), " of group ", in_quotes(name), " lost contact with the others: ", cause.what());
}

void Meeting::note(bool is_constraint, std::string message) {
  if (!problem_) problem_ = Problem{is_constraint, std::move(message)};
}

// Every rank of the group sees the same notes, so all take the same steps here.
void Meeting::find_problem(const Member& member) {
  compare_notes(member, terms_);
  if (!problem_) compare_notes(member, further_terms_);
  if (!problem_) throw LostContact("the ranks are at different points of the call");
}

void Meeting::compare_notes(const Member& member, const Terms& terms) {
  if (!terms.offence.empty()) note(true, concat(terms.rule, terms.offence));
  Link& link = member.group->link;
  const Note* notes =
      problem_
          ? link.gather_notes(problem_->is_constraint ? Note::kConstraint : Note::kFailure, problem_->message)
          : link.gather_notes(Note::kFacts, terms.facts);
  const std::string of_group = " of group " + in_quotes(member.name);
  for (int rank = 0; rank < link.size(); ++rank) {
    if (notes[rank].kind != Note::kFacts) {
      note(notes[rank].kind == Note::kConstraint,
           concat(text_of(notes[rank]), " (from rank ", rank, of_group, ")"));
    }
  }
  for (int rank = 1; rank < link.size() && !problem_; ++rank) {
    if (text_of(notes[rank]) != text_of(notes[0]))
      note(true, concat(terms.rule, difference(text_of(notes[0]), text_of(notes[rank]), rank), of_group));
  }
}

}  // namespace moespec
