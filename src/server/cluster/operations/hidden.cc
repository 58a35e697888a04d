#include "server/cluster/operations/hidden.h"

#include <algorithm>

#include "server/cluster/directory/location_query.h"

namespace tiffin::cluster {
namespace {

// Restores hidden values of distinct keys in one scope.
class Restorer {
 public:
  Restorer(const ClusterContext& context, std::span<const wire::HiddenEntry> items,
           std::span<Outcome> outcomes)
      : context_(context),
        items_(items),
        outcomes_(outcomes),
        scope_{items[0].namespace_name, items[0].kind} {}

  // A block has only one possible value, so it needs no claim.
  void restore_blocks() {
    const StoreLock lock(context_.locked_store);
    for (std::size_t index = 0; index < items_.size(); ++index) {
      if (!reveal(context_.store(), items_[index])) continue;
      context_.local_replicas.queue(context_.local_replicas.assign_entry(
          items_[index].slot, digest_of(scope_, items_[index].key)));
      outcomes_[index] = Outcome::kYes;
    }
  }

  Status restore_named_keys(const View& view, const Time& deadline) {
    TIFFIN_TRY(context_.prepare_to_write(view, scope_));
    wire::Keys keys{scope_, {}};
    for (const wire::HiddenEntry& item : items_) keys.keys.emplace_back(item.key);
    const std::vector<Digest> digests = digests_of(scope_, keys.keys);
    StoreLock lock(context_.locked_store);
    TIFFIN_TRY(context_.local_replicas.await_unlocked(digests, deadline));
    const auto is_still_hidden = [&](const auto& item) TIFFIN_REQUIRES(store_mutex) {
      return is_hidden(context_.objects(), item);
    };
    if (!std::ranges::all_of(items_, is_still_hidden))
      return invalid("the hidden objects have changed; list them again");
    LocalReplicas::KeyLock key_lock(context_.local_replicas, scope_);
    std::vector<DirectoryEntry> claims;
    for (std::size_t index = 0; index < items_.size(); ++index)
      claims.push_back(key_lock.add(items_[index].slot, digests[index], keys.keys[index]));
    lock.unlock();
    LocationQuery query(
        context_.peers, view, keys, digests,
        {.depth = LocationQuery::Depth::kAllReplicas, .writing = true, .claims = claims}, deadline);
    const Status queried = query.run();
    lock.lock();
    TIFFIN_TRY(queried);

    KeyIndices writable;
    std::vector<LoggedWrite> writes;
    for (std::size_t index = 0; index < items_.size(); ++index) {
      if (query[index].pending || key_lock.is_superseded(digests[index]))
        return fail(Code::kUnavailable, "others keep writing the same key; try again");
      const auto differs = [&](const LocationQuery::Replica& replica) {
        return replica.meta.version != claims[index].meta.version;
      };
      if (std::ranges::any_of(query[index].replicas, differs)) continue;
      writable.push_back(index);
      writes.push_back({digests[index].low, claims[index].meta.version});
    }
    TIFFIN_TRY(context_.membership.check_fence());
    TIFFIN_TRY(context_.missed_writes.log_writes(view, writes));
    for (const std::size_t index : writable) {
      if (reveal(context_.store(), items_[index])) outcomes_[index] = Outcome::kYes;
    }
    return {};
  }

 private:
  const ClusterContext& context_;
  std::span<const wire::HiddenEntry> items_;
  std::span<Outcome> outcomes_;
  Scope scope_;
};

}  // namespace

wire::HiddenList list_hidden(const store::ObjectTable& objects, Slot first_slot) {
  constexpr std::size_t kPageItems = 1024;
  wire::HiddenList reply;
  for (auto next = objects.hidden().lower_bound(first_slot);
       next != objects.hidden().end() && reply.items.size() < kPageItems; ++next) {
    const store::Object& object = objects[*next];
    if (objects.is_invalidated(*next)) continue;
    reply.items.push_back({*next, objects.namespace_of(*next), object.kind, objects.key_of(*next),
                           objects.size_of(*next), object.version});
  }
  return reply;
}

bool is_hidden(const store::ObjectTable& objects, const wire::HiddenEntry& item) {
  if (!objects.hidden().contains(item.slot)) return false;
  const store::Object& object = objects[item.slot];
  return object.namespace_id == objects.namespaces().find(item.namespace_name) &&
         object.kind == item.kind && object.version == item.version &&
         objects.key_of(item.slot) == item.key;
}

// The same value may have been replicated from another node. Keep the hidden one, which is on disk.
bool reveal(store::Store& store, const wire::HiddenEntry& item) {
  const store::ObjectTable& objects = store.objects();
  if (!is_hidden(objects, item)) return false;
  const Slot visible = objects.find({item.namespace_name, item.kind}, item.key);
  if (visible != store::kNoSlot) {
    if (objects[visible].version != item.version) return false;
    store.unlink(visible, store::RemovalReason::kReplaced);
  }
  return store.reveal(item.slot);
}

Result<wire::Outcomes> restore_hidden(const ClusterContext& context,
                                      std::span<const wire::HiddenEntry> items,
                                      const Time& deadline) {
  wire::Outcomes reply{std::vector(items.size(), Outcome::kNo)};
  for (std::size_t first = 0, end = 0; first < items.size(); first = end) {
    std::unordered_set<std::string_view> keys;
    {
      const StoreLock lock(context.locked_store);
      while (end < items.size() && items[end].namespace_name == items[first].namespace_name &&
             items[end].kind == items[first].kind && is_hidden(context.objects(), items[end]) &&
             keys.insert(items[end].key).second) {
        ++end;
      }
    }
    if (end == first) {
      ++end;
      continue;
    }
    Restorer restorer(context, items.subspan(first, end - first),
                      std::span(reply.outcomes).subspan(first, end - first));
    if (items[first].kind == KeyKind::kBlock) {
      restorer.restore_blocks();
    } else {
      TIFFIN_TRY(context.peers.retry_until(
          deadline, [&](const View& view) { return restorer.restore_named_keys(view, deadline); }));
    }
    context.locked_store.wakeup().notify();
  }
  return reply;
}

}  // namespace tiffin::cluster
