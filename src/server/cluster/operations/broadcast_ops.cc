#include "server/cluster/operations/broadcast_ops.h"

#include <algorithm>

namespace tiffin::cluster {
namespace {

constexpr std::chrono::seconds kFlushTimeout{60};
constexpr std::array kSummedFields{
    &NamespaceInfo::objects,       &NamespaceInfo::memory_bytes,      &NamespaceInfo::disk_bytes,
    &NamespaceInfo::hit_keys,      &NamespaceInfo::missed_keys,       &NamespaceInfo::hit_tokens,
    &NamespaceInfo::missed_tokens, &NamespaceInfo::saved_microseconds};

Result<wire::Listing> list_locally(const ClusterContext& context, const ListLocal& request) {
  const StoreLock lock(context.locked_store);
  TIFFIN_TRY(context.check_fence(request.scope));
  std::vector<ObjectInfo> objects;
  wire::Listing reply;
  reply.cursor = context.store().list(request.scope, request.prefix, request.cursor, objects,
                                      request.is_nested);
  for (ObjectInfo& object : objects) reply.items.push_back({std::move(object)});
  return reply;
}

// Returns a callback that reports the time spent on the disk's backlog, up to `allowance` in total.
std::function<void()> backlog_progress_reporter(Clock::duration allowance,
                                                const ProgressCallback& report_progress) {
  return [allowance, &report_progress, reported = Clock::now()]() mutable {
    const Time now = Clock::now();
    const Clock::duration extension = std::min(now - std::exchange(reported, now), allowance);
    allowance -= extension;
    report_progress(extension);
  };
}

Result<wire::Outcomes> make_durable_locally(const ClusterContext& context,
                                            const MakeDurable& request,
                                            const ProgressCallback& report_progress) {
  const wire::Keys& keys = request.keys;
  if (request.versions.size() != keys.keys.size()) return invalid("each key needs a version");
  const std::vector<Digest> digests = digests_of(keys.scope, keys.keys);
  wire::Outcomes reply{std::vector(digests.size(), Outcome::kNo)};
  StoreLock lock(context.locked_store);
  store::DiskTier& disk = context.store().disk();
  if (!disk.exists()) return reply;
  const auto slot_at = [&](std::size_t index) TIFFIN_REQUIRES(store_mutex) {
    const Slot slot = context.objects().find(keys.scope, keys.keys[index]);
    const bool is_current = slot != store::kNoSlot &&
                            !context.local_replicas.moving_out.contains(digests[index]) &&
                            context.objects()[slot].version >= request.versions[index];
    return is_current ? slot : store::kNoSlot;
  };
  std::vector<Slot> slots;
  for (std::size_t index = 0; index < digests.size(); ++index) slots.push_back(slot_at(index));
  std::erase(slots, store::kNoSlot);
  const Clock::duration allowance = transfer_allowance(disk.writes().backlog_bytes());
  const Status written = context.locked_store.wait_until_durable(
      slots, Clock::now() + kDiskTimeout + allowance,
      backlog_progress_reporter(allowance, report_progress));
  if (!written.ok() && written.error().code != Code::kStoreFull) return written.error();
  for (std::size_t index = 0; index < digests.size(); ++index) {
    if (const Slot slot = slot_at(index); slot != store::kNoSlot)
      reply.outcomes[index] = disk.is_durable(slot) ? Outcome::kYes : Outcome::kNoSpace;
  }
  return reply;
}

Result<wire::NumberReply> flush_locally(const ClusterContext& context, const FlushLocal& request,
                                        const ProgressCallback& report_progress) {
  context.missed_writes.save_log();
  StoreLock lock(context.locked_store);
  store::DiskTier& disk = context.store().disk();
  if (!disk.exists()) return wire::NumberReply{};
  const Clock::duration allowance = transfer_allowance(disk.writes().unwritten_bytes());
  const Time deadline = Clock::now() + kFlushTimeout + allowance;
  TIFFIN_TRY(context.locked_store.wait_for_disk(
      deadline,
      [&](auto done) {
        request.only_zeroes ? disk.zero_removed(done) : disk.flush(std::move(done));
      },
      backlog_progress_reporter(allowance, report_progress)));
  return wire::NumberReply{};
}

}  // namespace

void register_broadcast_handlers(const ClusterContext& context) {
  context.peers.register_handler<ListLocal>(
      [context](const ListLocal& request) { return list_locally(context, request); });
  context.peers.register_handler<FlushLocal>(
      [context](const FlushLocal& request, const ProgressCallback& report_progress) {
        return flush_locally(context, request, report_progress);
      });
  context.peers.register_handler<ListLocalNamespaces>(
      [context](const ListLocalNamespaces& request) -> Result<wire::NamespaceList> {
        const StoreLock lock(context.locked_store);
        return wire::NamespaceList::of(
            context.store().namespaces(request.root, /*lists_empty=*/true));
      });
  context.peers.register_handler<MakeDurable>(
      [context](const MakeDurable& request, const ProgressCallback& report_progress) {
        return make_durable_locally(context, request, report_progress);
      });
  context.peers.register_handler<DescribeNode>(
      [context](const DescribeNode&) -> Result<wire::NodeList> {
        const StoreLock lock(context.locked_store);
        NodeInfo self = usage_of(context.store());
        self.health = health_of(context);
        return wire::NodeList::of({&self, 1});
      });
}

Result<wire::Listing> list(const ClusterContext& context, const wire::List& request,
                           const Time& deadline) {
  wire::Listing reply;
  TIFFIN_TRY(context.peers.retry_until(deadline, [&](const View& view) -> Status {
    const auto member =
        std::ranges::lower_bound(view.members, request.node, {}, &membership::Member::name);
    if (member == view.members.end()) return {};
    const auto node_index = static_cast<NodeIndex>(member - view.members.begin());
    const ListLocal part{{},
                         request.scope,
                         request.prefix,
                         member->name == request.node ? request.cursor : 0,
                         request.is_nested};
    Result<wire::Listing> listing = context.peers.call(view, node_index, part, {deadline});
    if (!listing.ok() &&
        context.peers.health(view, node_index) != transport::Health::kConnectionRefused)
      return listing.error();
    if (listing.ok()) reply = std::move(*listing);
    const auto next = reply.cursor != 0 ? member : std::next(member);
    reply.node = next != view.members.end() ? next->name : "";
    return {};
  }));
  return reply;
}

// Flushes every member, since values put here may have been spilled or replicated to any node.
Result<wire::NumberReply> flush(const ClusterContext& context, const wire::Flush& request,
                                TimeBudget& budget) {
  const ViewPtr view = context.peers.view();
  TIFFIN_TRY(fan_out(all_members(*view), [&](NodeIndex node_index) -> Status {
    TIFFIN_TRY(context.peers.call(*view, node_index, FlushLocal{.only_zeroes = request.only_zeroes},
                                  budget.rpc_options()));
    return {};
  }));
  return wire::NumberReply{};
}

// As for a listing of keys, a member that refuses connections has nothing to list.
Result<wire::NamespaceList> list_namespaces(const ClusterContext& context, std::string_view root,
                                            const Time& deadline) {
  const ViewPtr view = context.peers.view();
  std::mutex mutex;
  std::map<std::string, NamespaceInfo> sums;
  TIFFIN_TRY(fan_out(all_members(*view), [&](NodeIndex node_index) -> Status {
    const auto reply =
        context.peers.call(*view, node_index, ListLocalNamespaces{{}, root}, {deadline});
    if (!reply.ok()) {
      return context.peers.health(*view, node_index) == transport::Health::kConnectionRefused
                 ? Status()
                 : reply.error();
    }
    const std::scoped_lock lock(mutex);
    for (const NamespaceInfo& part : reply->items) {
      NamespaceInfo& sum = sums.try_emplace(part.name, NamespaceInfo{part.name}).first->second;
      for (const auto field : kSummedFields)
        sum.*field = shm::saturating_add(sum.*field, part.*field);
      for (const auto field : {&NamespaceInfo::quota_bytes, &NamespaceInfo::quota_used_bytes})
        sum.*field = std::max(sum.*field, part.*field);
    }
    return {};
  }));
  std::vector<NamespaceInfo> listed;
  for (auto& [name, sum] : sums) listed.push_back(std::move(sum));
  std::erase_if(listed,
                [](const NamespaceInfo& ns) { return ns.objects == 0 && ns.quota_bytes == 0; });
  store::sort_largest_first(listed);
  listed.resize(std::min(listed.size(), wire::kMaxListItems));
  return wire::NamespaceList::of(listed);
}

wire::NodeList list_nodes(const ClusterContext& context, const Time& deadline) {
  const ViewPtr view = context.peers.view();
  std::vector<NodeInfo> nodes(view->size());
  static_cast<void>(fan_out(all_members(*view), [&](NodeIndex node_index) -> Status {
    const Result<wire::NodeList> own = context.peers.call(*view, node_index, DescribeNode{},
                                                          RpcOptions::with_short_timeout(deadline));
    NodeInfo& node = nodes[node_index];
    node.health = "unreachable";
    if (own.ok() && own->items.size() == 1) node = own->nodes()[0];
    node.address = view->members[node_index].address;
    node.host = view->members[node_index].host;
    node.release = view->members[node_index].release;
    return {};
  }));
  for (const std::string& address : view->offline_addresses)
    nodes.push_back({.address = address, .health = "offline"});
  std::ranges::sort(nodes, {}, &NodeInfo::address);
  return wire::NodeList::of(nodes);
}

NodeInfo usage_of(store::Store& store) {
  return {.objects = store.objects().namespaces().visible_objects(),
          .memory_used_bytes = store.capacity() - store.free_bytes(),
          .memory_capacity_bytes = store.capacity(),
          .disk_used_bytes = store.disk().used_bytes(),
          .disk_capacity_bytes = store.disk().capacity_bytes(),
          .hidden_objects = store.objects().namespaces().hidden_objects()};
}

std::string health_of(const ClusterContext& context) {
  if (!context.peers.view() || context.membership.recovery()) return "joining";
  if (!context.locked_store.serves_named_keys()) return "fenced";
  if (context.local_replicas.draining) return "draining";
  if (context.membership.is_etcd_unreachable()) return "no-etcd";
  return context.publisher.is_synced() ? "ok" : "settling";
}

}  // namespace tiffin::cluster
