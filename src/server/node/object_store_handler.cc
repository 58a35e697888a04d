#include "server/node/object_store_handler.h"

#include "server/cluster/cluster_member.h"

namespace tiffin::node {

using object_store::BlockKey;

object_store::CommitBlocks block_committer(LockedStore& locked_store,
                                           cluster::ClusterMember* cluster_member) {
  return [&locked_store, cluster_member](const std::string& name, std::vector<store::Slot> slots) {
    if (cluster_member == nullptr) {
      const StoreLock lock(locked_store);
      locked_store.store().commit(slots, {});
      return;
    }
    // If it fails, the blocks are misses.
    cluster::TimeBudget budget(cluster::kShortTimeout);
    static_cast<void>(cluster_member->commit({name, KeyKind::kBlock, std::move(slots)}, budget));
  };
}

Result<std::vector<BlockKey>> ObjectStoreHandler::keys_of(const wire::BlockKeys& blocks) const {
  if (!has_tier()) return invalid("the node has no object store; start it with --object-store");
  TIFFIN_TRY(check_namespace(blocks.namespace_name));
  std::optional<std::vector<BlockKey>> keys = wire::unpack<BlockKey>(blocks.packed);
  if (keys && keys->size() <= wire::kMaxBlockKeys) return std::move(*keys);
  return invalid("give up to {} block keys of {} bytes each", wire::kMaxBlockKeys,
                 sizeof(BlockKey));
}

// The bucket does not record when a block was put, so such a namespace does without it.
bool ObjectStoreHandler::has_max_age(const wire::BlockKeys& blocks) {
  return locked_store_.store().limits().max_age_of(blocks.namespace_name).has_value();
}

template <class Reply>
void ObjectStoreHandler::respond_now(RequestId request, const Reply& reply) {
  const StoreLock lock(locked_store_);
  responder_.respond(request, reply);
  responder_.flush();
}

Status ObjectStoreHandler::serve(RequestId request, const wire::FindInObjectStore& find,
                                 std::string_view /*body*/) {
  TIFFIN_LET(keys, keys_of(find.blocks));
  if (has_max_age(find.blocks)) {
    const std::vector<std::uint32_t> sizes(keys.size());
    responder_.respond(request, wire::BlockSizes{std::string(wire::pack<std::uint32_t>(sizes))});
    return {};
  }
  return tier_->loader().find(
      std::string(find.blocks.namespace_name), std::move(keys),
      [this, request](const std::vector<std::uint32_t>& sizes) {
        respond_now(request, wire::BlockSizes{std::string(wire::pack<std::uint32_t>(sizes))});
      });
}

Status ObjectStoreHandler::serve(RequestId request, const wire::LoadFromObjectStore& load,
                                 std::string_view /*body*/) {
  TIFFIN_LET(keys, keys_of(load.blocks));
  if (has_max_age(load.blocks)) return responder_.respond(request, wire::NumberReply{}), Status();
  return tier_->loader().load({std::string(load.blocks.namespace_name), std::move(keys),
                               std::chrono::milliseconds(load.max_ms), load.wait},
                              [this, request](bool is_accepted) {
                                respond_now(request, wire::NumberReply{is_accepted ? 1U : 0U});
                              });
}

// If the bucket fails, the request is still served, but its reply is replaced by that error.
template <class Request>
Status ObjectStoreHandler::serve_after_invalidation(RequestId request, const Request& message,
                                                    std::string_view body,
                                                    const NamespaceSet& namespaces,
                                                    Clock::duration delay) {
  constexpr std::uint32_t kDefaultBudgetMs = 5000;
  const std::chrono::milliseconds budget(message.budget_ms != 0 ? message.budget_ms
                                                                : kDefaultBudgetMs);
  return tier_->invalidate(
      namespaces, Clock::now() + (budget / 2),
      [this, request, delay, encoded = std::string(body)](const Status& invalidated) {
        if (invalidated.ok() && delay.count() > 0) {
          respond_now(request, wire::Progress{cluster::to_ms(delay)});
          sleep_for(delay);
        }
        const StoreLock lock(locked_store_);
        // No request has this id, so the client ignores a reply with it.
        const RequestId answered =
            invalidated.ok() ? request : RequestId{request.first, UINT64_MAX};
        const Status served =
            next_.serve(answered, wire::decode<Request>(encoded).value_or(Request{}), encoded);
        if (!served.ok()) responder_.respond_with_error(answered, served.error());
        // Only the event loop can leave a part of a request for its next turn.
        for (const auto rest = responder_.take_continuation(); rest && !rest();) {
          const StoreUnlock unlock(locked_store_);
          yield();
        }
        if (!invalidated.ok()) {
          responder_.respond_with_error(
              request, fail(Code::kUnavailable,
                            "the object store cannot be written, so blocks could return from it; "
                            "repeat the call. The cause: {}",
                            invalidated.error().message));
        }
        responder_.flush();
        locked_store_.wakeup().notify();
      });
}

Status ObjectStoreHandler::serve(RequestId request, const wire::Invalidate& invalidate,
                                 std::string_view body) {
  if (!has_tier()) return next_.serve(request, invalidate, body);
  TIFFIN_TRY(invalidate.namespaces.check());
  return serve_after_invalidation(request, invalidate, body, invalidate.namespaces, {});
}

// Packs are immutable, and other nodes may be uploading the blocks. So the bucket loses the whole
// namespace. A removal reaches only the nodes that have a block, so it first waits until no other
// node can commit a load that it confirmed earlier.
Status ObjectStoreHandler::serve(RequestId request, const wire::Remove& remove,
                                 std::string_view body) {
  if (!has_tier() || remove.keys.scope.kind != KeyKind::kBlock)
    return next_.serve(request, remove, body);
  return serve_after_invalidation(request, remove, body,
                                  {std::string(remove.keys.scope.namespace_name)},
                                  Clock::duration(object_store::kConfirmationLifetime) * 5 / 4);
}

}  // namespace tiffin::node
