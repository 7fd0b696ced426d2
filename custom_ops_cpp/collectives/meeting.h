// How a call on several ranks begins. Before any data moves, every rank learns whether all are ready and
// agree, so that a fault on one becomes the same error on all instead of a wait.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "collectives/group.h"

namespace moespec {

class Meeting {
 public:
  struct Request {
    std::string_view name;
    int64_t size;
  };

  // Reserves the groups for this call. `rule` starts the message when ranks disagree.
  Meeting(Context& context, const std::vector<Request>& requests, std::string rule);

  // Throws on every rank unless all have their groups and state the same facts, one a line.
  void agree(const std::string& facts);

  // In place of `agree`, for a rank that cannot make the call: tells the others why.
  void withdraw(const std::exception& reason) noexcept;

  // After `agree`, in the order of the requests.
  std::vector<RankGroup*> groups();

  // For a failure after `agree`: this rank is out of step with the others for good.
  void break_up(const std::exception& reason);

 private:
  struct Problem {
    bool is_constraint;
    std::string message;
  };

  void note(bool is_constraint, std::string message);
  void compare_notes(RankGroup& group, const std::string& facts);

  Context& context_;
  std::string rule_;
  std::vector<std::shared_ptr<RegisteredGroup>> registered_;
  std::vector<std::unique_lock<std::mutex>> locks_;
  std::vector<RankGroup> groups_;
  std::optional<Problem> problem_;
};

}  // namespace moespec
