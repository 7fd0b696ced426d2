// The ranks of one call. Before any data is used, every rank learns at a roll call whether all are ready and
// agree, so that a fault on one becomes the same error on all instead of a wait.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "collectives/group.h"
#include "collectives/registry.h"

namespace moespec {

uint64_t digest_of(std::string_view bytes);

class Meeting {
 public:
  struct Request {
    std::string_view name;
    int64_t size;
  };

  // Reserves the groups for this call. `rule` starts the message when ranks disagree.
  Meeting(Context& context, const std::vector<Request>& requests, std::string rule);

  // States the facts, one a line, that all ranks must share. The kernel's first roll call compares them, so
  // that its data can travel with that. Throws at once, on every rank, if this one lacks its groups.
  void agree(std::string facts);

  // A further rule, for the kernel to add before that roll call. It counts if all keep the first. This rank
  // breaks it by itself if `offence` is not empty.
  void agree_too(std::string_view rule, std::string facts, std::string offence);

  // In place of `agree`, for a rank that cannot make the call: tells the others why.
  void withdraw(const std::exception& reason) noexcept;

  // The same for a kernel that threw, unless the others know already or cannot be reached.
  void break_up(const std::exception& reason) noexcept {
    if (!is_over_) withdraw(reason);
  }

  // After `agree`, in the order of the requests.
  std::vector<RankGroup*> groups();

  // For RankGroup. Throws on every rank if any has a problem. The offer goes to the ranks of `link`.
  void roll_call(const Link* link, const Offer& offer);
  [[noreturn]] void give_up(const Link& link, const LostContact& cause);

 private:
  struct Problem {
    bool is_constraint;
    std::string message;
  };
  struct Terms {
    std::string_view rule;
    std::string facts, offence;
  };
  struct Member {
    std::string_view name;
    RegisteredGroup* group;
  };

  void note(bool is_constraint, std::string message);
  void find_problem(const Member& member);
  void compare_notes(const Member& member, const Terms& terms);

  Context& context_;
  std::string rule_;
  std::vector<std::shared_ptr<RegisteredGroup>> registered_;
  std::vector<std::unique_lock<std::mutex>> locks_;
  std::vector<Member> members_;  // The groups that can be used, once each.
  std::vector<RankGroup> groups_;
  Terms terms_, further_terms_;
  uint64_t digest_ = 0;
  std::optional<Problem> problem_;
  bool is_over_ = false;
};

}  // namespace moespec
