#include "server/cluster/operations/block_puller.h"

#include <algorithm>

#include "protocol/transport/read_values.h"
#include "server/cluster/common/key_frames.h"
#include "server/cluster/directory/location_query.h"
#include "util/blocking.h"

namespace tiffin::cluster {
namespace {

// Must be created and destroyed under the store's lock.
class BlockPull {
 public:
  BlockPull(const ClusterContext& context, const View& view, const wire::PullBlocks& request,
            const Time& deadline)
      : context_(context),
        view_(view),
        request_(request),
        deadline_(deadline),
        keys_{{request.namespace_name, KeyKind::kBlock}, {}},
        key_lock_(context.local_replicas, keys_.scope) {}
  BlockPull(const BlockPull&) = delete;
  BlockPull& operator=(const BlockPull&) = delete;
  ~BlockPull() TIFFIN_REQUIRES(store_mutex) {
    for (const Incoming& incoming : incoming_) {
      if (incoming.slot != store::kNoSlot) context_.store().abort(incoming.slot);
    }
    if (!incoming_.empty()) context_.locked_store.wakeup().notify();
  }

  // `digests` has one element for each item of the request. None of them may be locked.
  Result<std::uint64_t> run(std::span<const Digest> digests) TIFFIN_REQUIRES(store_mutex) {
    reserve(digests);
    if (incoming_.empty()) return 0;
    {
      const StoreUnlock unlock(context_.locked_store);
      TIFFIN_TRY(claim());
      read(hinted_sources());
      TIFFIN_LET(others, other_sources());
      read(others);
    }
    // A removal or an invalidation in another view may have missed this node or a source.
    if (!context_.peers.is_current(view_)) return view_mismatch();
    return commit();
  }

 private:
  struct Incoming {
    Slot slot;
    std::uint32_t hint;
    Target buffer;
    transport::ReadRequest read_request;

    bool has_arrived() const { return read_request.size == buffer.size(); }
  };

  // A claim needs both directory nodes, and waiting for one that is down would delay the load.
  bool can_claim(const Digest& digest, std::vector<std::optional<bool>>& is_healthy) const {
    return std::ranges::all_of(view_.placement.directory_nodes(digest), [&](NodeIndex node_index) {
      std::optional<bool>& known = is_healthy[node_index];
      if (!known) known = context_.peers.is_healthy(view_, node_index);
      return *known;
    });
  }

  // Unlocks the store whenever the budget is spent, so that evictions do not delay other clients.
  Slot reserve_space(const wire::PullBlocks::Item& item, store::WorkBudget& budget)
      TIFFIN_REQUIRES(store_mutex) {
    if (item.size > context_.store().capacity()) return store::kNoSlot;
    while (Clock::now() < deadline_ && !context_.locked_store.is_stopping()) {
      if (!budget.is_spent()) {
        budget.spend();
        const store::Reserved reserved = context_.store().try_reserve(
            keys_.scope, item.key, item.parent, item.size, kAnyNumaNode, budget);
        if (!reserved.is_pending) return reserved.slot;
      }
      budget = {};
      const StoreUnlock unlock(context_.locked_store);
      yield();
    }
    return store::kNoSlot;
  }

  void reserve(std::span<const Digest> digests) TIFFIN_REQUIRES(store_mutex) {
    store::Store& store = context_.store();
    store.drain_some_hits();
    store::WorkBudget budget;
    // The blocks that are here already must not be evicted to make space for the others.
    store::Store::EvictionGuard needed(store);
    for (const wire::PullBlocks::Item& item : request_.items) {
      needed.add(keys_.scope, item.key);
      if (!item.parent.empty()) needed.add(keys_.scope, item.parent);
    }
    std::vector<std::optional<bool>> is_healthy(view_.size());
    std::unordered_set<Digest, Digest::Hash> seen;
    for (std::size_t index = 0; index < digests.size(); ++index) {
      const wire::PullBlocks::Item& item = request_.items[index];
      if (store.contains(keys_.scope, item.key) || !can_claim(digests[index], is_healthy) ||
          !seen.insert(digests[index]).second) {
        continue;
      }
      const Slot slot = reserve_space(item, budget);
      if (slot == store::kNoSlot) return;
      // Another request may have taken the block while the store was unlocked.
      if (store.contains(keys_.scope, item.key) ||
          !context_.local_replicas.await_unlocked(digests.subspan(index, 1), Time()).ok()) {
        store.abort(slot);
        continue;
      }
      store.set_cluster_version(slot, {0, 1}, false);
      claims_.push_back(key_lock_.add(slot, digests[index], item.key));
      digests_.push_back(digests[index]);
      keys_.keys.push_back(item.key);
      incoming_.push_back(
          {slot, item.node, {store.objects().bytes_of(slot).data(), item.size}, {}});
    }
  }

  Status claim() {
    LocationQuery query(context_.peers, view_, keys_, digests_,
                        {.depth = LocationQuery::Depth::kAllReplicas, .claims = claims_},
                        deadline_);
    return query.query_directory(all_indices(digests_.size()));
  }

  KeysByNode hinted_sources() const {
    const std::vector<std::optional<NodeIndex>> members = members_at(view_, request_.nodes);
    KeysByNode by_node;
    for (std::size_t index = 0; index < incoming_.size(); ++index) {
      const std::optional<NodeIndex> source = members[incoming_[index].hint];
      if (source && *source != view_.self) by_node[*source].push_back(index);
    }
    return by_node;
  }

  // Looks up the blocks whose hints were stale.
  Result<KeysByNode> other_sources() {
    KeyIndices missing = all_indices(incoming_.size());
    std::erase_if(missing, [&](std::size_t index) { return incoming_[index].has_arrived(); });
    KeysByNode by_node;
    if (missing.empty()) return by_node;
    LocationQuery query(context_.peers, view_, keys_, digests_, {}, deadline_);
    TIFFIN_TRY(query.run(missing));
    for (const std::size_t index : missing) {
      const std::vector<LocationQuery::Replica>& replicas = query[index].replicas;
      if (!replicas.empty() && replicas[0].node_index != view_.self)
        by_node[replicas[0].node_index].push_back(index);
    }
    return by_node;
  }

  // A failure leaves the blocks of that source missing.
  void read(const KeysByNode& sources) {
    const transport::Timeouts timeouts{
        deadline_, (deadline_ - Clock::now()) / 2,
        [&] { return context_.locked_store.is_stopping() || !context_.peers.is_current(view_); }};
    static_cast<void>(fan_out(sources, [&](NodeIndex source, const KeyIndices& indices) -> Status {
      if (!context_.peers.is_healthy(view_, source) || Clock::now() >= deadline_) return {};
      std::vector<transport::ReadRequest*> requests;
      for (const std::size_t index : indices) {
        Incoming& incoming = incoming_[index];
        incoming.read_request = {{.key = keys_.keys[index], .buffer_bytes = incoming.buffer.size()},
                                 {&incoming.buffer, 1}};
        requests.push_back(&incoming.read_request);
      }
      return context_.peers.connections().with_connection(
          view_.members[source].address, timeouts, [&](transport::Connection& connection) {
            return transport::read_values(connection, keys_.scope, requests, true);
          });
    }));
  }

  // The claims remain in the directory as the copies' location records.
  std::uint64_t commit() TIFFIN_REQUIRES(store_mutex) {
    std::vector<Slot> slots;
    for (std::size_t index = 0; index < incoming_.size(); ++index) {
      Incoming& incoming = incoming_[index];
      if (!incoming.has_arrived() || key_lock_.is_superseded(digests_[index])) continue;
      context_.store().set_element_bytes(incoming.slot, incoming.read_request.element_bytes);
      context_.store().set_put_time(incoming.slot, incoming.read_request.put_time);
      slots.push_back(std::exchange(incoming.slot, store::kNoSlot));
    }
    return static_cast<std::uint64_t>(std::ranges::count(context_.store().commit(slots, {}), true));
  }

  const ClusterContext& context_;
  const View& view_;
  const wire::PullBlocks& request_;
  const Time& deadline_;
  // `keys_` and the three vectors have one element for each block that space was reserved for.
  wire::Keys keys_;
  LocalReplicas::KeyLock key_lock_;
  std::vector<Digest> digests_;
  std::vector<DirectoryEntry> claims_;
  std::vector<Incoming> incoming_;
};

Status check_pull(const wire::PullBlocks& request) {
  TIFFIN_TRY(check_namespace(request.namespace_name));
  for (const wire::PullBlocks::Item& item : request.items) {
    TIFFIN_TRY(check_key(item.key));
    if (item.parent.size() > kMaxKeyBytes || item.size == 0 || item.node >= request.nodes.size())
      return invalid("the request to copy a block has an invalid parent, size or node");
  }
  return {};
}

}  // namespace

Result<std::uint64_t> pull_blocks(const ClusterContext& context, const wire::PullBlocks& request,
                                  const Time& deadline) {
  TIFFIN_TRY(check_pull(request));
  std::vector<Digest> digests;
  for (const wire::PullBlocks::Item& item : request.items)
    digests.push_back(digest_of({request.namespace_name, KeyKind::kBlock}, item.key));
  const StoreLock lock(context.locked_store);
  TIFFIN_TRY(context.local_replicas.await_unlocked(digests, request.wait ? deadline : Time()));
  if (context.locked_store.may_have_invalid_blocks() || context.local_replicas.draining)
    return fail(Code::kUnavailable, "the node is joining or being drained; read from the replicas");
  if (Clock::now() >= deadline)
    return fail(Code::kTimeout, "no time is left to copy the blocks; read from the replicas");
  const ViewPtr view = context.peers.view();
  TIFFIN_LET(pulled, BlockPull(context, *view, request, deadline).run(digests));
  // Another request may have started on some of the blocks meanwhile.
  if (request.wait) TIFFIN_TRY(context.local_replicas.await_unlocked(digests, deadline));
  return pulled;
}

}  // namespace tiffin::cluster
