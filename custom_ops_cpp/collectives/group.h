#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "collectives/registry.h"
#include "core/context.h"

namespace moespec {

// One call's use of a group of ranks. Buffers, sent and received, are the call's scratch memory: if a
// collective fails, it throws, and they are abandoned to it.
class RankGroup {
 public:
  // A group of this rank alone, which needs no communicator and copies nothing.
  explicit RankGroup(Context& context) : context_(&context) {}
  // The caller holds the group's mutex.
  RankGroup(Context& context, std::string_view name, RegisteredGroup& group)
      : context_(&context), name_(name), group_(&group) {}

  int rank() const { return group_ ? group_->table.rank : 0; }
  int size() const { return group_ ? group_->table.size : 1; }
  std::string_view name() const { return name_; }

  // `count` values from each rank, in the order of the ranks.
  template <class T>
  const T* all_gather(const T* send, int64_t count) {
    return static_cast<const T*>(gather_bytes(send, count * int64_t{sizeof(T)}));
  }

  // `send` holds the part for each rank in turn, and the result the part from each.
  const std::byte* all_to_all(const std::byte* send, const std::vector<int64_t>& send_bytes,
                              const std::vector<int64_t>& receive_bytes);

  // The same, with `count` values in every part.
  template <class T>
  const T* all_to_all(const T* send, int64_t count) {
    const std::vector<int64_t> bytes(size(), count * int64_t{sizeof(T)});
    return reinterpret_cast<const T*>(all_to_all(reinterpret_cast<const std::byte*>(send), bytes, bytes));
  }

 private:
  const void* gather_bytes(const void* send, int64_t bytes);
  void check(const char* failure);

  Context* context_;
  std::string_view name_;
  RegisteredGroup* group_ = nullptr;
};

}  // namespace moespec
