#include "collectives/group.h"

#include <numeric>

namespace moespec {

const void* RankGroup::gather_bytes(const void* send, int64_t bytes) {
  if (group_ == nullptr) return send;
  std::byte* receive = context_->scratch<std::byte>(size(), bytes);
  check(group_->table.all_gather(group_->table.state, send, receive, bytes));
  return receive;
}

const std::byte* RankGroup::all_to_all(const std::byte* send, const std::vector<int64_t>& send_bytes,
                                       const std::vector<int64_t>& receive_bytes) {
  if (group_ == nullptr) return send;
  std::byte* receive =
      context_->scratch<std::byte>(std::accumulate(receive_bytes.begin(), receive_bytes.end(), int64_t{0}));
  // The counts too must outlive a transfer that is left pending.
  int64_t* counts = context_->scratch<int64_t>(2, size());
  std::copy(receive_bytes.begin(), receive_bytes.end(),
            std::copy(send_bytes.begin(), send_bytes.end(), counts));
  check(group_->table.all_to_all(group_->table.state, send, counts, receive, counts + size()));
  return receive;
}

void RankGroup::check(const char* failure) {
  if (failure == nullptr) return;
  context_->abandon_scratch();
  group_->unusable = concat("an earlier call lost contact with its other ranks (", failure, ")");
  fail("rank ", rank(), " of group ", in_quotes(name_), " lost contact with the others: ", failure,
       ". One of them has died, hangs, or is not making this call");
}

}  // namespace moespec
