// Serves the requests that involve the node's object store.
#pragma once

#include "protocol/wire/object_store_messages.h"
#include "server/node/request_handler.h"
#include "server/object_store/object_store_tier.h"

namespace tiffin::cluster {
class ClusterMember;
}

namespace tiffin::node {

// Returns how the tier commits what it has loaded. `cluster_member` is null on a standalone node.
object_store::CommitBlocks block_committer(LockedStore& locked_store,
                                           cluster::ClusterMember* cluster_member);

class ObjectStoreHandler {
 public:
  // `tier` is null if the node has none. `next` serves removals from the node's other tiers.
  ObjectStoreHandler(LockedStore& locked_store, object_store::ObjectStoreTier* tier,
                     RequestHandler& next, Responder& responder)
      : locked_store_(locked_store), tier_(tier), next_(next), responder_(responder) {}

  bool has_tier() const { return tier_ != nullptr; }
  Stats stats() const TIFFIN_REQUIRES(store_mutex) { return has_tier() ? tier_->stats() : Stats(); }

  // These follow the contract of RequestHandler::serve().
  Status serve(RequestId request, const wire::FindInObjectStore& find, std::string_view body)
      TIFFIN_REQUIRES(store_mutex);
  Status serve(RequestId request, const wire::LoadFromObjectStore& load, std::string_view body)
      TIFFIN_REQUIRES(store_mutex);
  Status serve(RequestId request, const wire::Invalidate& invalidate, std::string_view body)
      TIFFIN_REQUIRES(store_mutex);
  Status serve(RequestId request, const wire::Remove& remove, std::string_view body)
      TIFFIN_REQUIRES(store_mutex);

 private:
  bool has_max_age(const wire::BlockKeys& blocks) TIFFIN_REQUIRES(store_mutex);
  Result<std::vector<object_store::BlockKey>> keys_of(const wire::BlockKeys& blocks) const;
  template <class Reply>
  void respond_now(RequestId request, const Reply& reply);
  // Invalidates the namespace in the bucket, waits for `delay`, and passes the request on.
  template <class Request>
  Status serve_after_invalidation(RequestId request, const Request& message, std::string_view body,
                                  const NamespaceSet& namespaces, Clock::duration delay);

  LockedStore& locked_store_;
  object_store::ObjectStoreTier* const tier_;
  RequestHandler& next_;
  Responder& responder_;
};

}  // namespace tiffin::node
