#include "server/node/cluster_handler.h"

#include "server/cluster/changes.h"
#include "server/cluster/hidden.h"
#include "server/cluster/rounds.h"
#include "server/node/counting.h"

namespace tiffin::node {

using cluster::Budget;

std::shared_ptr<Budget> ClusterHandler::budget_for(RequestId request, std::uint32_t budget_ms) {
  constexpr std::uint32_t kIfNotGivenMs = 5000;
  return std::make_shared<Budget>(
      std::chrono::milliseconds(budget_ms != 0 ? budget_ms : kIfNotGivenMs),
      [this, request](Clock::duration credit) {
        answer_now<wire::Progress>(request, wire::Progress{cluster::to_ms(credit)});
      });
}

// The caller must not hold the store's lock.
template <class Reply>
void ClusterHandler::answer_now(RequestId request, const Result<Reply>& reply) {
  const StoreLock lock(site_.desk);
  if (reply.ok()) {
    mailbox_.answer(request, *reply);
  } else {
    mailbox_.refuse(request, reply.error());
  }
  mailbox_.flush();
}

template <class Request, class Work>
Status ClusterHandler::offload(RequestId request, std::uint32_t budget_ms, std::string_view body,
                               Work work) {
  return pool_.spawn(
      [this, request, work, encoded = std::string(body), budget = budget_for(request, budget_ms)] {
        answer_now<typename Request::Reply>(
            request, work(wire::decode<Request>(encoded).value_or(Request{}), *budget));
      });
}

Status ClusterHandler::serve(RequestId request, const wire::Commit& commit,
                             std::string_view /*body*/) {
  const RequestId reservation{request.first, commit.reservation};
  TIFFIN_LET(put, writes_.take(reservation));
  const std::shared_ptr<Budget> budget = budget_for(request, commit.budget_ms);
  Status spawned = pool_.spawn([this, request, reservation, put, budget] {
    const Result<wire::Outcomes> reply = pool_.commit(put, *budget);
    {
      const StoreLock lock(site_.desk);
      commits_.erase(reservation);
    }
    answer_now(request, reply);
    site_.desk.bell().ring();
  });
  if (spawned.ok()) {
    commits_[reservation] = budget;
  } else {
    for (const store::Slot slot : put.slots) site_.desk.store().abort(slot);
  }
  return spawned;
}

Status ClusterHandler::serve(RequestId request, const wire::Find& find, std::string_view body) {
  return offload<wire::Find>(
      request, find.budget_ms, body, [this, request](const wire::Find& kept, Budget& budget) {
        const bool is_local = !is_on_network(request.first);
        Result<wire::Whereabouts> reply = pool_.finder().find(kept, is_local, budget.until());
        if (is_local || !reply.ok()) return reply;
        const StoreLock lock(site_.desk);
        reply->fates = fates_of(site_.desk.objects(), kept.keys);
        return reply;
      });
}

// A read under a lease returns before the lease's release reaches the replica nodes, and the client
// may remove the key straight afterwards.
Status ClusterHandler::serve(RequestId request, const wire::Remove& remove, std::string_view body) {
  return offload<wire::Remove>(request, remove.budget_ms, body,
                               [this](const wire::Remove& kept, Budget& budget) {
                                 if (!kept.force) pool_.leasing().await_endings(budget.until());
                                 return cluster::remove(site_, kept, budget.until());
                               });
}

Status ClusterHandler::serve(RequestId request, const wire::SetPin& set_pin,
                             std::string_view body) {
  return offload<wire::SetPin>(request, set_pin.budget_ms, body,
                               [this](const wire::SetPin& kept, Budget& budget) {
                                 return cluster::set_pin(site_, kept, budget.until());
                               });
}

Status ClusterHandler::serve(RequestId request, const wire::Lease& lease, std::string_view body) {
  TIFFIN_LET(id, pool_.leasing().open({request.first, lease.origin}, lease.ttl_ms));
  return offload<wire::Lease>(request, lease.budget_ms, body,
                              [this, id](const wire::Lease& kept, Budget& budget) {
                                return pool_.leasing().take(id, kept, budget.until());
                              });
}

// The response waits for the replica nodes only when the whole lease ends.
Status ClusterHandler::serve(RequestId request, const wire::EndLease& end,
                             std::string_view /*body*/) {
  if (!pool_.leasing().end(end.lease, end.keys) || !end.keys.keys.empty()) {
    mailbox_.answer(request, wire::Number{});
    return {};
  }
  return pool_.spawn([this, request] {
    pool_.leasing().await_endings(Clock::now() + (2 * cluster::kBrief));
    answer_now<wire::Number>(request, wire::Number{});
  });
}

Status ClusterHandler::serve(RequestId request, const wire::Wait& wait, std::string_view /*body*/) {
  return pool_.vigil().add(request, wait);
}

Status ClusterHandler::serve(RequestId request, const wire::Invalidate& invalidate,
                             std::string_view body) {
  return offload<wire::Invalidate>(request, invalidate.budget_ms, body,
                                   [this](const wire::Invalidate& kept, Budget& budget) {
                                     return cluster::invalidate(site_, kept.space, budget.until());
                                   });
}

Status ClusterHandler::serve(RequestId request, const wire::List& list, std::string_view body) {
  return offload<wire::List>(request, list.budget_ms, body,
                             [this](const wire::List& kept, Budget& budget) {
                               return cluster::list(site_, kept, budget.until());
                             });
}

Status ClusterHandler::serve(RequestId request, const wire::Flush& flush, std::string_view body) {
  return offload<wire::Flush>(
      request, flush.budget_ms, body,
      [this](const wire::Flush&, Budget& budget) { return cluster::flush(site_, budget); });
}

Status ClusterHandler::serve(RequestId request, const wire::ListNodes& list_nodes,
                             std::string_view body) {
  return offload<wire::ListNodes>(request, list_nodes.budget_ms, body,
                                  [this](const wire::ListNodes&, Budget& budget) {
                                    return cluster::list_nodes(site_, budget.until());
                                  });
}

Status ClusterHandler::serve(RequestId request, const wire::Drain& drain,
                             std::string_view /*body*/) {
  mailbox_.answer(request, pool_.drainer().turn(drain.on));
  return {};
}

Status ClusterHandler::serve(RequestId request, const wire::RestoreHidden& restore,
                             std::string_view body) {
  return offload<wire::RestoreHidden>(
      request, restore.budget_ms, body, [this](const wire::RestoreHidden& kept, Budget& budget) {
        Result<wire::Outcomes> reply = cluster::restore_hidden(site_, kept.items, budget.until());
        pool_.vigil().wake_all();
        pool_.keeper().ask_for_audit();
        return reply;
      });
}

void ClusterHandler::cancel(RequestId request) {
  if (const auto commit = commits_.find(request); commit != commits_.end())
    commit->second->cancel();
  pool_.vigil().cancel(request);
  pool_.leasing().end(request);
}

void ClusterHandler::end_session(SessionId session) {
  for (auto [next, end] = requests_of(commits_, session); next != end; ++next)
    next->second->cancel();
  pool_.vigil().end_session(session);
  pool_.leasing().end_all_of(session);
}

}  // namespace tiffin::node
