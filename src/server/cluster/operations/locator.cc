#include "server/cluster/operations/locator.h"

#include <algorithm>

#include "server/cluster/operations/block_puller.h"

namespace tiffin::cluster {
namespace {

bool is_from_atomic_put(const LocationQuery::KeyLocations& found) {
  return std::ranges::any_of(
      found.replicas, [](const LocationQuery::Replica& replica) { return replica.meta.is_atomic; });
}

// Keys are not queried at one instant, so one key of an atomic put may be missed and another found.
// If any found key belongs to an atomic put, the missed keys are queried again.
Status query_atomic_puts(LocationQuery& query, std::size_t count) {
  for (KeyIndices indices = all_indices(count); !indices.empty();) {
    TIFFIN_TRY(query.run(indices));
    if (std::ranges::none_of(indices,
                             [&](std::size_t index) { return is_from_atomic_put(query[index]); }))
      break;
    std::erase_if(indices, [&](std::size_t index) { return !query[index].replicas.empty(); });
  }
  return {};
}

Result<wire::Locations> locations_of(const View& view, const LocationQuery& query,
                                     std::size_t count, bool describe) {
  wire::Locations reply{{view.self_member().address}, {}};
  std::map<NodeIndex, std::uint16_t> numbers{{view.self, 0}};
  for (std::size_t index = 0; index < count; ++index) {
    TIFFIN_TRY(query[index].error);
    wire::Locations::Item& item = reply.items.emplace_back();
    if (describe) reply.details.emplace_back();
    for (const LocationQuery::Replica& replica : query[index].replicas) {
      if (describe) reply.details.back().replicas.push_back({replica.pin, replica.in_memory});
      if (item.replicas.empty()) item.size = replica.meta.size;
      const auto [known, is_new] =
          numbers.try_emplace(replica.node_index, static_cast<std::uint16_t>(numbers.size()));
      if (is_new) reply.nodes.push_back(view.members[replica.node_index].address);
      item.replicas.push_back(known->second);
    }
  }
  return reply;
}

}  // namespace

Result<wire::Locations> Locator::find(const wire::Find& request, const Time& deadline) const {
  const wire::Keys& keys = request.keys;
  const std::vector<Digest> digests = digests_of(keys.scope, keys.keys);
  const std::size_t count = digests.size();
  wire::Locations reply;
  TIFFIN_TRY(context_.peers.retry_until(deadline, [&](const View& view) -> Status {
    TIFFIN_TRY(context_.check_fence(keys.scope));
    LocationQuery hints(context_.peers, view, keys, digests,
                        {.depth = LocationQuery::Depth::kDirectoryOnly}, deadline);
    LocationQuery verified(
        context_.peers, view, keys, digests,
        {.depth = LocationQuery::Depth::kAnyReplica, .for_client = !request.describe}, deadline);
    if (!request.verify) TIFFIN_TRY(hints.run());
    const bool verifies =
        request.verify ||
        (count > 1 && std::ranges::any_of(all_indices(count), [&](std::size_t index) {
           return is_from_atomic_put(hints[index]);
         }));
    if (verifies) TIFFIN_TRY(query_atomic_puts(verified, count));
    TIFFIN_LET(found, locations_of(view, verifies ? verified : hints, count, request.describe));
    reply = std::move(found);
    return context_.check_fence(keys.scope);
  }));
  return reply;
}

std::vector<bool> Locator::hot_blocks(std::span<const Digest> digests, bool is_read) {
  constexpr std::uint64_t kReadTwice = 1;
  std::vector<bool> is_hot(digests.size());
  if (digests.empty()) return is_hot;
  const std::scoped_lock lock(mutex_);
  remote_reads_.resize(
      std::min<std::size_t>(context_.locked_store.index_header().max_slots, kMaxRememberedReads));
  for (std::size_t index = 0; index < digests.size(); ++index) {
    std::uint64_t& entry = remote_reads_[digests[index].high % remote_reads_.size()];
    const std::uint64_t as_hot = digests[index].low | kReadTwice;
    if (is_read) entry = (entry | kReadTwice) == as_hot ? as_hot : as_hot & ~kReadTwice;
    is_hot[index] = entry == as_hot;
  }
  return is_hot;
}

Result<wire::NumberReply> Locator::pull(const wire::PullBlocks& request, const Time& deadline) {
  TIFFIN_LET(pulled, pull_blocks(context_, request, deadline));
  pulled_blocks_ += pulled;
  return wire::NumberReply{pulled};
}

}  // namespace tiffin::cluster
