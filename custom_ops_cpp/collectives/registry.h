// The groups that the process has registered, by name.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include "collectives/link.h"

namespace moespec {

struct RegisteredGroup {
  explicit RegisteredGroup(const MoespecCollectives& table) : link(table) {}

  Link link;
  // Held for the whole of an operator's call, so that the collectives of two calls never interleave.
  std::mutex mutex;
  // Why the table must not be used any more, if so.
  std::string unusable;
};

// Null if there is none of that name.
std::shared_ptr<RegisteredGroup> find_group(std::string_view name);

}  // namespace moespec
