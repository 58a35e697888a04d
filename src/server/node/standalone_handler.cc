#include "server/node/standalone_handler.h"

#include <algorithm>

#include "server/cluster/operations/broadcast_ops.h"
#include "server/cluster/operations/hidden.h"
#include "server/node/client_stats.h"

namespace tiffin::node {
namespace {

using wire::Outcome;
using KeyPart = std::span<const std::string_view>;

constexpr std::size_t kItemsPerPart = shm::Writer::kMaxPrefetched;

Outcome removal_outcome(store::RemoveResult removal) {
  return removal == store::RemoveResult::kLeased
             ? Outcome::kLeased
             : outcome_of(removal == store::RemoveResult::kRemoved);
}

}  // namespace

void StandaloneHandler::serve_in_parts(std::size_t count,
                                       std::function<void(std::size_t, std::size_t)> serve_part,
                                       std::function<void()> finish) {
  auto rest = [count, done = std::size_t{0}, serve_part = std::move(serve_part),
               finish = std::move(finish)]() mutable {
    for (store::WorkBudget budget = store::WorkBudget::timed(); done < count;) {
      if (budget.is_spent()) return false;
      const std::size_t size = std::min(kItemsPerPart, count - done);
      serve_part(std::exchange(done, done + size), size);
      budget.spend(size);
    }
    finish();
    return true;
  };
  if (!rest()) responder_.continue_later(std::move(rest));
}

template <class Request, class ServeKeys, class Finish>
void StandaloneHandler::serve_keys(const Request& request, std::string_view body,
                                   ServeKeys serve_some, Finish finish) {
  if (request.keys.keys.size() <= kItemsPerPart) {
    wire::Outcomes reply;
    serve_some(request, request.keys.keys, reply);
    return finish(request, reply);
  }
  struct State {
    std::string body;
    Request request = wire::decode<Request>(body).value_or(Request{});  // Points into `body`.
    wire::Outcomes reply;
  };
  const auto state = std::make_shared<State>(std::string(body));
  serve_in_parts(
      request.keys.keys.size(),
      [this, state, serve_some](std::size_t first, std::size_t count) {
        store_mutex.assert_held();
        const KeyPart keys = KeyPart(state->request.keys.keys).subspan(first, count);
        locked_store_.objects().prefetch(state->request.keys.scope, keys);
        serve_some(state->request, keys, state->reply);
      },
      [state, finish] { finish(state->request, state->reply); });
}

Status StandaloneHandler::serve(RequestId request, const wire::Commit& commit,
                                std::string_view /*body*/) {
  TIFFIN_TRY(locked_store_.check_disk_backpressure());
  TIFFIN_LET(put, writes_.take_filled({request.first, commit.reservation}));
  struct State {
    cluster::PendingPut put;
    wire::Outcomes reply;
    std::vector<std::string> at_risk;
  };
  const auto state = std::make_shared<State>(std::move(put));
  const std::span<const store::Slot> slots = state->put.slots;
  state->reply.outcomes.reserve(slots.size());
  const auto serve_part = [this, state, slots](std::size_t first, std::size_t count) {
    store_mutex.assert_held();
    commit_part(state->put, state->put.atomic ? slots : slots.subspan(first, count), state->reply,
                state->at_risk);
  };
  // The response waits until no crash can bring back a key's previous value.
  const auto finish = [this, state, request] {
    store_mutex.assert_held();
    if (state->at_risk.empty()) return responder_.respond(request, state->reply);
    locked_store_.disk().after_erasures(
        std::vector<std::string_view>(state->at_risk.begin(), state->at_risk.end()),
        responder_.respond_later(request, std::move(state->reply)));
  };
  serve_in_parts(state->put.atomic ? 1 : slots.size(), serve_part, finish);
  return {};
}

void StandaloneHandler::commit_part(const cluster::PendingPut& put,
                                    std::span<const store::Slot> slots, wire::Outcomes& reply,
                                    std::vector<std::string>& at_risk) {
  for (const bool stored :
       locked_store_.store().commit(slots, {put.overwrite, put.atomic, pin_request(put.pin)})) {
    reply.outcomes.push_back(outcome_of(stored));
  }
  const store::Durability& durability = locked_store_.disk().durability();
  if (put.kind == KeyKind::kNamed && durability.any_at_risk()) {
    for (const store::Slot slot : slots) {
      if (!locked_store_.objects().is_stored(slot)) continue;
      std::string key = locked_store_.objects().key_of(slot);
      if (durability.at_risk(key)) at_risk.push_back(std::move(key));
    }
  }
  key_waiters_.on_commit(slots);
}

Status StandaloneHandler::serve(RequestId request, const wire::Find& find,
                                std::string_view /*body*/) {
  wire::Locations reply{{identity_.address}, {}};
  for (const std::string_view key : find.keys.keys) {
    const store::Slot slot = locked_store_.objects().find(find.keys.scope, key);
    wire::Locations::Item& item = reply.items.emplace_back();
    if (find.describe) reply.details.emplace_back();
    if (slot == store::kNoSlot) continue;
    item = {locked_store_.objects().size_of(slot), {0}};
    if (find.describe) {
      reply.details.back().replicas = {
          {locked_store_.objects()[slot].pin, locked_store_.objects()[slot].in_memory()}};
    } else {
      locked_store_.store().on_found(slot);
    }
  }
  if (is_on_network(request.first))
    reply.lookup_results = lookup_results_of(locked_store_.objects(), find.keys);
  responder_.respond(request, reply);
  return {};
}

Status StandaloneHandler::serve(RequestId request, const wire::Remove& remove,
                                std::string_view body) {
  TIFFIN_TRY(locked_store_.check_disk_backpressure());
  const auto remove_some = [this](const wire::Remove& whole, KeyPart keys, wire::Outcomes& reply) {
    store_mutex.assert_held();
    store::Store& store = locked_store_.store();
    if (!whole.force) store.drain_lookup_leases();
    for (const std::string_view key : keys)
      reply.outcomes.push_back(removal_outcome(store.remove(whole.keys.scope, key, whole.force)));
  };
  serve_keys(remove, body, remove_some, [this, request](const auto& whole, wire::Outcomes& reply) {
    store_mutex.assert_held();
    // This applies to absent keys too, because an eviction may not be durable yet.
    const store::Durability& durability = locked_store_.disk().durability();
    const auto at_risk = [&](std::string_view key) { return durability.at_risk(key); };
    if (!durability.any_at_risk() || std::ranges::none_of(whole.keys.keys, at_risk))
      return responder_.respond(request, reply);
    locked_store_.disk().after_erasures(whole.keys.keys,
                                        responder_.respond_later(request, std::move(reply)));
  });
  return {};
}

Status StandaloneHandler::serve(RequestId request, const wire::SetPin& set_pin,
                                std::string_view body) {
  const auto pin_some = [this, pin = pin_request(set_pin.pin)](
                            const wire::SetPin& whole, KeyPart keys, wire::Outcomes& reply) {
    store_mutex.assert_held();
    for (const std::string_view key : keys)
      reply.outcomes.push_back(
          outcome_of(locked_store_.store().set_pin(whole.keys.scope, key, pin)));
  };
  serve_keys(set_pin, body, pin_some, [this, request](const auto&, const wire::Outcomes& reply) {
    store_mutex.assert_held();
    responder_.respond(request, reply);
  });
  return {};
}

Status StandaloneHandler::serve(RequestId request, const wire::Lease& lease,
                                std::string_view body) {
  const store::Leases::Origin origin{request.first, lease.origin};
  const LeaseId id = locked_store_.store().leases().open(
      origin, store::Leases::expiry_after(lease.ttl_ms), lease.keys.keys.size());
  if (id == LeaseId::kNone) return store::Leases::limit_error();
  const auto lease_some = [this, origin, id](const wire::Lease& whole, KeyPart keys,
                                             wire::Outcomes& reply) {
    store_mutex.assert_held();
    store::Store& store = locked_store_.store();
    // The lease may have expired since the last part.
    const bool is_open = store.leases().find(origin) == id;
    for (const std::string_view key : keys) {
      reply.outcomes.push_back(
          outcome_of(is_open ? store.lease(id, whole.keys.scope, key, whole.read_ahead)
                             : store.contains(whole.keys.scope, key)));
    }
  };
  serve_keys(lease, body, lease_some, [this, request, id](const auto&, wire::Outcomes& reply) {
    store_mutex.assert_held();
    locked_store_.store().leases().end_if_empty(id);
    reply.lease = id;
    responder_.respond(request, reply);
  });
  return {};
}

Status StandaloneHandler::serve(RequestId request, const wire::EndLease& end,
                                std::string_view body) {
  const auto end_some = [this](const wire::EndLease& whole, KeyPart keys, wire::Outcomes&) {
    store_mutex.assert_held();
    locked_store_.store().end_lease(whole.lease, whole.keys.scope, keys);
  };
  serve_keys(end, body, end_some, [this, request](const auto&, const wire::Outcomes&) {
    store_mutex.assert_held();
    responder_.respond(request, wire::NumberReply{});
  });
  return {};
}

Status StandaloneHandler::serve(RequestId request, const wire::Wait& wait,
                                std::string_view /*body*/) {
  return key_waiters_.add(request, wait);
}

Status StandaloneHandler::serve(RequestId request, const wire::Invalidate& invalidate,
                                std::string_view /*body*/) {
  TIFFIN_TRY(invalidate.namespaces.check());
  TIFFIN_TRY(locked_store_.check_disk_backpressure());
  locked_store_.disk().after_erasures(responder_.respond_later(
      request, wire::NumberReply{locked_store_.store().invalidate(invalidate.namespaces)}));
  return {};
}

Status StandaloneHandler::serve(RequestId request, const wire::List& list,
                                std::string_view /*body*/) {
  std::vector<ObjectInfo> objects;
  wire::Listing reply;
  reply.cursor =
      locked_store_.store().list(list.scope, list.prefix, list.cursor, objects, list.is_nested);
  for (ObjectInfo& object : objects) reply.items.push_back({std::move(object)});
  responder_.respond(request, reply);
  return {};
}

Status StandaloneHandler::serve(RequestId request, const wire::ListNamespaces& list,
                                std::string_view /*body*/) {
  responder_.respond(
      request, wire::NamespaceList::of(locked_store_.store().namespaces(list.namespace_name)));
  return {};
}

Status StandaloneHandler::serve(RequestId request, const wire::Flush& flush,
                                std::string_view /*body*/) {
  TIFFIN_TRY(locked_store_.check_disk_backpressure());
  const auto respond = responder_.respond_later(request, wire::NumberReply{});
  flush.only_zeroes ? locked_store_.disk().zero_removed(respond)
                    : locked_store_.disk().flush(respond);
  return {};
}

Status StandaloneHandler::serve(RequestId request, const wire::ListNodes& /*list_nodes*/,
                                std::string_view /*body*/) {
  NodeInfo self = cluster::usage_of(locked_store_.store());
  self.address = identity_.address;
  self.host = identity_.host;
  self.release = TIFFIN_VERSION;
  self.health = "alone";
  responder_.respond(request, wire::NodeList::of({&self, 1}));
  return {};
}

Status StandaloneHandler::serve(RequestId /*request*/, const wire::Drain& /*drain*/,
                                std::string_view /*body*/) {
  return invalid(
      "the node is in no cluster, so there is nowhere to drain it to; start it with --etcd");
}

Status StandaloneHandler::serve(RequestId request, const wire::RestoreHidden& restore,
                                std::string_view /*body*/) {
  wire::Outcomes reply;
  for (const wire::HiddenEntry& item : restore.items)
    reply.outcomes.push_back(outcome_of(cluster::reveal(locked_store_.store(), item)));
  responder_.respond(request, reply);
  return {};
}

}  // namespace tiffin::node
