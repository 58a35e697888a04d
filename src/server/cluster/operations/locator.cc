#include "server/cluster/operations/locator.h"

#include <algorithm>

#include "server/cluster/replication/replica_sender.h"

namespace tiffin::cluster {
namespace {

constexpr std::chrono::seconds kHotBlockTimeout{10};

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

Locator::Locator(const ClusterContext& context) : context_(context) {
  context.peers.register_handler<RequestReplicas>(
      [this](const RequestReplicas& request) { return send_hot_blocks(request); });
}

Result<wire::Locations> Locator::find(const wire::Find& request, bool shares_memory,
                                      const Time& deadline) {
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
    if (shares_memory && !request.verify && keys.scope.kind == KeyKind::kBlock) {
      track_remote_reads(view, keys, digests, verifies ? verified : hints);
    }
    return context_.check_fence(keys.scope);
  }));
  return reply;
}

void Locator::track_remote_reads(const View& view, const wire::Keys& keys,
                                 std::span<const Digest> digests, const LocationQuery& query) {
  const std::scoped_lock lock(mutex_);
  for (std::size_t index = 0; index < digests.size() && hot_block_count_ < kMaxHotBlocks; ++index) {
    if (query[index].replicas.empty() || query[index].replicas[0].node_index == view.self) continue;
    std::uint64_t& remembered = read_once_[digests[index].high % kRememberedReads];
    if (std::exchange(remembered, digests[index].low) != digests[index].low) continue;
    remembered = 0;
    hot_blocks_[view.members[query[index].replicas[0].node_index].incarnation].add(
        keys.scope, std::string(keys.keys[index]));
    ++hot_block_count_;
  }
  if (hot_block_count_ > 0) thread_.wake();
}

Time Locator::fetch_hot_blocks() {
  std::unique_lock lock(mutex_);
  const std::map<std::uint64_t, KeyBatches> hot_blocks = std::exchange(hot_blocks_, {});
  hot_block_count_ = 0;
  lock.unlock();
  const ViewPtr view = context_.peers.view();
  for (const auto& [replica, batches] : hot_blocks) {
    const std::optional<NodeIndex> node_index = view->index_of(replica);
    for (wire::Keys& keys : batches.to_requests()) {
      if (!node_index || !context_.peers.is_healthy(*view, *node_index)) break;
      const auto sent =
          context_.peers.call(*view, *node_index, RequestReplicas{.keys = std::move(keys)},
                              {Clock::now() + (6 * kHotBlockTimeout)});
      if (sent.ok()) hot_blocks_fetched_ += sent->value;
    }
  }
  return Time::max();
}

Result<wire::NumberReply> Locator::send_hot_blocks(const RequestReplicas& request) const {
  if (request.keys.scope.kind != KeyKind::kBlock) return invalid("only blocks can be requested");
  TIFFIN_LET(view, context_.peers.require_same_view(request.envelope));
  std::vector<ReplicationTask> tasks;
  std::unordered_set<std::string_view> seen;
  for (const std::string_view key : request.keys.keys) {
    if (seen.insert(key).second) tasks.push_back({.key = key});
  }
  TimeBudget budget(kHotBlockTimeout);
  static_cast<void>(send_replicas(context_, *view, request.keys.scope, tasks,
                                  {.requester = view->index_of(request.envelope.from)}, budget));
  return wire::NumberReply{static_cast<std::uint64_t>(std::ranges::count_if(
      tasks, [](const ReplicationTask& task) { return !task.replicas.empty(); }))};
}

}  // namespace tiffin::cluster
