#include "collectives/registry.h"

#include <map>

namespace moespec {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<std::string, std::shared_ptr<RegisteredGroup>, std::less<>> groups;
};

Registry& registry() {
  static Registry& instance = *new Registry;  // Never destroyed: other threads may outlive main.
  return instance;
}

const char* register_group(const char* name, const MoespecCollectives* table) {
  if (name == nullptr || *name == '\0') return "the name is empty";
  if (table == nullptr) return "the table is null";
  if (table->version != MOESPEC_COLLECTIVES_VERSION)
    return "the table's version is not one that this library knows";
  if (table->all_gather == nullptr || table->all_to_all == nullptr) return "the table lacks a function";
  if (table->rank < 0 || table->rank >= table->size) return "the rank is not in [0, size)";
  auto group = std::make_shared<RegisteredGroup>(*table);
  const std::lock_guard lock(registry().mutex);
  return registry().groups.emplace(name, std::move(group)).second ? nullptr : "the name is taken";
}

void unregister_group(const char* name) {
  std::unique_lock registry_lock(registry().mutex);
  const auto entry = registry().groups.find(name);
  if (entry == registry().groups.end()) return;
  const std::shared_ptr<RegisteredGroup> group = entry->second;
  registry().groups.erase(entry);
  registry_lock.unlock();
  const std::lock_guard group_lock(group->mutex);
  group->unusable = "it was closed";
}

}  // namespace

std::shared_ptr<RegisteredGroup> find_group(std::string_view name) {
  const std::lock_guard lock(registry().mutex);
  const auto entry = registry().groups.find(name);
  return entry == registry().groups.end() ? nullptr : entry->second;
}

}  // namespace moespec

const char* MoespecRegisterGroup(const char* name, const MoespecCollectives* collectives) {
  try {
    return moespec::register_group(name, collectives);
  } catch (const std::bad_alloc&) {
    return "out of memory";
  }
}

void MoespecUnregisterGroup(const char* name) {
  if (name != nullptr) moespec::unregister_group(name);
}
