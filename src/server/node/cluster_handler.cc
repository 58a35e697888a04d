#include "server/node/cluster_handler.h"

#include "server/cluster/operations/block_requests.h"
#include "server/cluster/operations/broadcast_ops.h"
#include "server/cluster/operations/hidden.h"
#include "server/cluster/operations/mutations.h"
#include "server/node/client_stats.h"

namespace tiffin::node {

using cluster::TimeBudget;

std::shared_ptr<TimeBudget> ClusterHandler::budget_for(RequestId request, std::uint32_t budget_ms) {
  constexpr std::uint32_t kDefaultBudgetMs = 5000;
  return std::make_shared<TimeBudget>(
      std::chrono::milliseconds(budget_ms != 0 ? budget_ms : kDefaultBudgetMs),
      [this, request](Clock::duration extension) {
        respond_now<wire::Progress>(request, wire::Progress{cluster::to_ms(extension)});
      });
}

// The caller must not hold the store's lock.
template <class Reply>
void ClusterHandler::respond_now(RequestId request, const Result<Reply>& reply) {
  const StoreLock lock(context_.locked_store);
  if (reply.ok()) {
    responder_.respond(request, *reply);
  } else {
    responder_.respond_with_error(request, reply.error());
  }
  responder_.flush();
}

template <class Request, class Work>
Status ClusterHandler::offload(RequestId request, const Request& message, std::string_view body,
                               Work work) {
  return member_.spawn([this, request, work, encoded = std::string(body),
                        budget = budget_for(request, message.budget_ms)] {
    respond_now<typename Request::Reply>(
        request, work(wire::decode<Request>(encoded).value_or(Request{}), *budget));
  });
}

Status ClusterHandler::serve(RequestId request, const wire::Commit& commit,
                             std::string_view /*body*/) {
  const RequestId reservation{request.first, commit.reservation};
  TIFFIN_LET(put, writes_.take_filled(reservation));
  const std::shared_ptr<TimeBudget> budget = budget_for(request, commit.budget_ms);
  Status spawned = member_.spawn([this, request, reservation, put, budget] {
    const Result<wire::Outcomes> reply = member_.commit(put, *budget);
    {
      const StoreLock lock(context_.locked_store);
      commits_.erase(reservation);
    }
    respond_now(request, reply);
    context_.locked_store.wakeup().notify();
  });
  if (spawned.ok()) {
    commits_[reservation] = budget;
  } else {
    for (const store::Slot slot : put.slots) context_.store().abort(slot);
  }
  return spawned;
}

Status ClusterHandler::serve(RequestId request, const wire::Find& find, std::string_view body) {
  return offload(
      request, find, body, [this, request](const wire::Find& decoded, TimeBudget& budget) {
        Result<wire::Locations> reply = member_.locator().find(decoded, budget.deadline());
        if (!is_on_network(request.first) || !reply.ok()) return reply;
        const StoreLock lock(context_.locked_store);
        reply->lookup_results = lookup_results_of(context_.objects(), decoded.keys);
        return reply;
      });
}

// A read under a lease returns before the lease's release reaches the replica nodes, and the client
// may remove the key straight afterwards.
Status ClusterHandler::serve(RequestId request, const wire::Remove& remove, std::string_view body) {
  return offload(request, remove, body, [this](const wire::Remove& decoded, TimeBudget& budget) {
    if (!decoded.force) member_.leases().await_releases(budget.deadline());
    return cluster::remove(context_, decoded, budget.deadline());
  });
}

Status ClusterHandler::serve(RequestId request, const wire::SetPin& set_pin,
                             std::string_view body) {
  return offload(request, set_pin, body, [this](const wire::SetPin& decoded, TimeBudget& budget) {
    return cluster::set_pin(context_, decoded, budget.deadline());
  });
}

Status ClusterHandler::serve(RequestId request, const wire::Lease& lease, std::string_view body) {
  TIFFIN_LET(id, member_.leases().open({request.first, lease.origin}, lease.ttl_ms));
  return offload(
      request, lease, body,
      [this, id](const wire::Lease& decoded, TimeBudget& budget) -> Result<wire::Outcomes> {
        TIFFIN_LET(leased, member_.leases().acquire(id, decoded, {}, budget.deadline()));
        wire::Outcomes reply{.lease = id};
        for (const auto& replica : leased) reply.outcomes.push_back(outcome_of(replica.size != 0));
        return reply;
      });
}

Status ClusterHandler::serve(RequestId request, const wire::FindBlocks& find,
                             std::string_view body) {
  return offload(request, find, body,
                 [this, request](const wire::FindBlocks& decoded, TimeBudget& budget) {
                   return cluster::find_blocks(context_, member_.locator(), decoded,
                                               !is_on_network(request.first), budget.deadline());
                 });
}

Status ClusterHandler::serve(RequestId request, const wire::LeaseBlocks& lease,
                             std::string_view body) {
  TIFFIN_LET(id, member_.leases().open({request.first, lease.origin}, lease.ttl_ms));
  return offload(request, lease, body,
                 [this, request, id](const wire::LeaseBlocks& decoded, TimeBudget& budget) {
                   return cluster::lease_blocks(context_, member_.locator(), member_.leases(), id,
                                                decoded, !is_on_network(request.first),
                                                budget.deadline());
                 });
}

Status ClusterHandler::serve(RequestId request, const wire::PullBlocks& pull,
                             std::string_view body) {
  return offload(request, pull, body, [this](const wire::PullBlocks& decoded, TimeBudget& budget) {
    return member_.locator().pull(decoded, budget.deadline());
  });
}

Status ClusterHandler::serve(RequestId request, const wire::CheckNamespace& check,
                             std::string_view body) {
  return offload(
      request, check, body,
      [this](const wire::CheckNamespace& decoded, TimeBudget& budget) -> Result<wire::NumberReply> {
        TIFFIN_TRY(
            member_.invalidation_check().await_valid(decoded.namespace_name, budget.deadline()));
        return wire::NumberReply{};
      });
}

// The response waits for the replica nodes only when the whole lease ends.
Status ClusterHandler::serve(RequestId request, const wire::EndLease& end,
                             std::string_view /*body*/) {
  if (!member_.leases().end(end.lease, end.keys) || !end.keys.keys.empty()) {
    responder_.respond(request, wire::NumberReply{});
    return {};
  }
  return member_.spawn([this, request] {
    member_.leases().await_releases(Clock::now() + (2 * cluster::kShortTimeout));
    respond_now<wire::NumberReply>(request, wire::NumberReply{});
  });
}

Status ClusterHandler::serve(RequestId request, const wire::Wait& wait, std::string_view /*body*/) {
  return member_.key_watcher().add(request, wait);
}

Status ClusterHandler::serve(RequestId request, const wire::Invalidate& invalidate,
                             std::string_view body) {
  return offload(request, invalidate, body,
                 [this](const wire::Invalidate& decoded, TimeBudget& budget) {
                   return cluster::invalidate(context_, decoded.namespaces, budget.deadline());
                 });
}

Status ClusterHandler::serve(RequestId request, const wire::List& list, std::string_view body) {
  return offload(request, list, body, [this](const wire::List& decoded, TimeBudget& budget) {
    return cluster::list(context_, decoded, budget.deadline());
  });
}

Status ClusterHandler::serve(RequestId request, const wire::ListNamespaces& list,
                             std::string_view body) {
  if (!list.sums_cluster || !context_.peers.view()) {
    responder_.respond(request,
                       wire::NamespaceList::of(context_.store().namespaces(list.namespace_name)));
    return {};
  }
  return offload(
      request, list, body, [this](const wire::ListNamespaces& decoded, TimeBudget& budget) {
        return cluster::list_namespaces(context_, decoded.namespace_name, budget.deadline());
      });
}

Status ClusterHandler::serve(RequestId request, const wire::Flush& flush, std::string_view body) {
  return offload(request, flush, body, [this](const wire::Flush& decoded, TimeBudget& budget) {
    return cluster::flush(context_, decoded, budget);
  });
}

Status ClusterHandler::serve(RequestId request, const wire::ListNodes& list_nodes,
                             std::string_view body) {
  return offload(request, list_nodes, body, [this](const wire::ListNodes&, TimeBudget& budget) {
    return cluster::list_nodes(context_, budget.deadline());
  });
}

Status ClusterHandler::serve(RequestId request, const wire::Drain& drain,
                             std::string_view /*body*/) {
  responder_.respond(request, member_.drainer().set_draining(drain.on));
  return {};
}

Status ClusterHandler::serve(RequestId request, const wire::RestoreHidden& restore,
                             std::string_view body) {
  return offload(request, restore, body,
                 [this](const wire::RestoreHidden& decoded, TimeBudget& budget) {
                   Result<wire::Outcomes> reply =
                       cluster::restore_hidden(context_, decoded.items, budget.deadline());
                   member_.key_watcher().wake_all();
                   member_.anti_entropy().request_full_scan();
                   return reply;
                 });
}

void ClusterHandler::cancel(RequestId request) {
  if (const auto commit = commits_.find(request); commit != commits_.end())
    commit->second->cancel();
  member_.key_watcher().cancel(request);
  member_.leases().end(request);
}

void ClusterHandler::end_session(SessionId session) {
  for (auto [next, end] = requests_of(commits_, session); next != end; ++next)
    next->second->cancel();
  member_.key_watcher().end_session(session);
  member_.leases().end_all_of(session);
}

}  // namespace tiffin::node
