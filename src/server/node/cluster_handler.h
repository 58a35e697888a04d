// Serves the requests of a cluster member that involve other nodes. Each runs on a worker thread,
// so the event loop never waits for another node.
#pragma once

#include <map>
#include <memory>

#include "server/cluster/cluster_member.h"
#include "server/node/pending_writes.h"
#include "server/node/request_handler.h"

namespace tiffin::node {

class ClusterHandler final : public RequestHandler {
 public:
  ClusterHandler(cluster::ClusterMember& member, PendingWrites& writes, Responder& responder)
      : member_(member), context_(member.context()), writes_(writes), responder_(responder) {}

  Status serve(RequestId request, const wire::Commit& commit, std::string_view body) override
      TIFFIN_REQUIRES(store_mutex);
  Status serve(RequestId request, const wire::Find& find, std::string_view body) override
      TIFFIN_REQUIRES(store_mutex);
  Status serve(RequestId request, const wire::Remove& remove, std::string_view body) override
      TIFFIN_REQUIRES(store_mutex);
  Status serve(RequestId request, const wire::SetPin& set_pin, std::string_view body) override
      TIFFIN_REQUIRES(store_mutex);
  Status serve(RequestId request, const wire::Lease& lease, std::string_view body) override
      TIFFIN_REQUIRES(store_mutex);
  Status serve(RequestId request, const wire::EndLease& end, std::string_view body) override
      TIFFIN_REQUIRES(store_mutex);
  Status serve(RequestId request, const wire::Wait& wait, std::string_view body) override
      TIFFIN_REQUIRES(store_mutex);
  Status serve(RequestId request, const wire::Invalidate& invalidate,
               std::string_view body) override TIFFIN_REQUIRES(store_mutex);
  Status serve(RequestId request, const wire::List& list, std::string_view body) override
      TIFFIN_REQUIRES(store_mutex);
  Status serve(RequestId request, const wire::ListNamespaces& list, std::string_view body) override
      TIFFIN_REQUIRES(store_mutex);
  Status serve(RequestId request, const wire::Flush& flush, std::string_view body) override
      TIFFIN_REQUIRES(store_mutex);
  Status serve(RequestId request, const wire::ListNodes& list_nodes, std::string_view body) override
      TIFFIN_REQUIRES(store_mutex);
  Status serve(RequestId request, const wire::Drain& drain, std::string_view body) override
      TIFFIN_REQUIRES(store_mutex);
  Status serve(RequestId request, const wire::RestoreHidden& restore,
               std::string_view body) override TIFFIN_REQUIRES(store_mutex);
  Status serve(RequestId request, const wire::FindBlocks& find, std::string_view body) override
      TIFFIN_REQUIRES(store_mutex);
  Status serve(RequestId request, const wire::LeaseBlocks& lease, std::string_view body) override
      TIFFIN_REQUIRES(store_mutex);
  Status serve(RequestId request, const wire::PullBlocks& pull, std::string_view body) override
      TIFFIN_REQUIRES(store_mutex);
  Status serve(RequestId request, const wire::CheckNamespace& check, std::string_view body) override
      TIFFIN_REQUIRES(store_mutex);

  void cancel(RequestId request) override TIFFIN_REQUIRES(store_mutex);
  void end_session(SessionId session) override TIFFIN_REQUIRES(store_mutex);
  Stats stats() override TIFFIN_REQUIRES(store_mutex) { return member_.stats(); }
  std::size_t key_waiter_count() override { return member_.key_watcher().count(); }

 private:
  std::shared_ptr<cluster::TimeBudget> budget_for(RequestId request, std::uint32_t budget_ms);
  // Runs `work` on a worker thread. It receives the time budget and a request that is decoded from
  // a copy of `body`, and returns the reply.
  template <class Request, class Work>
  Status offload(RequestId request, const Request& message, std::string_view body, Work work);
  template <class Reply>
  void respond_now(RequestId request, const Result<Reply>& reply);

  cluster::ClusterMember& member_;
  const cluster::ClusterContext& context_;
  PendingWrites& writes_;
  Responder& responder_;
  // The commits in progress, by reservation. A cancelled commit must not be stored after its
  // client's next put.
  std::map<RequestId, std::shared_ptr<cluster::TimeBudget>> commits_ TIFFIN_GUARDED_BY(store_mutex);
};

}  // namespace tiffin::node
