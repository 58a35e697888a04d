#include "server/node/standalone_handler.h"

#include <algorithm>

#include "server/cluster/operations/broadcast_ops.h"
#include "server/cluster/operations/hidden.h"
#include "server/node/client_stats.h"

namespace tiffin::node {
namespace {

using wire::Outcome;

Outcome removal_outcome(store::RemoveResult removal) {
  return removal == store::RemoveResult::kLeased
             ? Outcome::kLeased
             : outcome_of(removal == store::RemoveResult::kRemoved);
}

}  // namespace

Status StandaloneHandler::serve(RequestId request, const wire::Commit& commit,
                                std::string_view /*body*/) {
  TIFFIN_TRY(locked_store_.check_disk_backpressure());
  TIFFIN_LET(put, writes_.take_filled({request.first, commit.reservation}));
  wire::Outcomes reply;
  for (const bool stored :
       locked_store_.store().commit(put.slots, {put.overwrite, put.atomic, pin_request(put.pin)})) {
    reply.outcomes.push_back(outcome_of(stored));
  }
  // The response waits until no crash can bring back a key's previous value.
  const store::Durability& durability = locked_store_.disk().durability();
  std::vector<std::string> at_risk;
  if (put.kind == KeyKind::kNamed && durability.any_at_risk()) {
    for (const store::Slot slot : put.slots) {
      if (!locked_store_.objects().is_stored(slot)) continue;
      std::string key = locked_store_.objects().key_of(slot);
      if (durability.at_risk(key)) at_risk.push_back(std::move(key));
    }
  }
  if (!at_risk.empty()) {
    locked_store_.disk().after_erasures(
        std::vector<std::string_view>(at_risk.begin(), at_risk.end()),
        responder_.respond_later(request, std::move(reply)));
  } else {
    responder_.respond(request, reply);
  }
  key_waiters_.on_commit(put.slots);
  return {};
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
                                std::string_view /*body*/) {
  TIFFIN_TRY(locked_store_.check_disk_backpressure());
  if (!remove.force) locked_store_.store().drain_some_hits();
  wire::Outcomes reply;
  for (const std::string_view key : remove.keys.keys)
    reply.outcomes.push_back(
        removal_outcome(locked_store_.store().remove(remove.keys.scope, key, remove.force)));
  // This applies to absent keys too, because an eviction may not be durable yet.
  const store::Durability& durability = locked_store_.disk().durability();
  const auto at_risk = [&](std::string_view key) { return durability.at_risk(key); };
  if (durability.any_at_risk() && std::ranges::any_of(remove.keys.keys, at_risk)) {
    locked_store_.disk().after_erasures(remove.keys.keys,
                                        responder_.respond_later(request, std::move(reply)));
  } else {
    responder_.respond(request, reply);
  }
  return {};
}

Status StandaloneHandler::serve(RequestId request, const wire::SetPin& set_pin,
                                std::string_view /*body*/) {
  const store::PinRequest pin = pin_request(set_pin.pin);
  wire::Outcomes reply;
  for (const std::string_view key : set_pin.keys.keys)
    reply.outcomes.push_back(
        outcome_of(locked_store_.store().set_pin(set_pin.keys.scope, key, pin)));
  responder_.respond(request, reply);
  return {};
}

Status StandaloneHandler::serve(RequestId request, const wire::Lease& lease,
                                std::string_view /*body*/) {
  const LeaseId id = locked_store_.store().leases().open({request.first, lease.origin},
                                                         store::Leases::expiry_after(lease.ttl_ms),
                                                         lease.keys.keys.size());
  if (id == LeaseId::kNone) return store::Leases::limit_error();
  wire::Outcomes reply{.lease = id};
  for (const std::string_view key : lease.keys.keys)
    reply.outcomes.push_back(
        outcome_of(locked_store_.store().lease(id, lease.keys.scope, key, lease.read_ahead)));
  locked_store_.store().leases().end_if_empty(id);
  responder_.respond(request, reply);
  return {};
}

Status StandaloneHandler::serve(RequestId request, const wire::EndLease& end,
                                std::string_view /*body*/) {
  locked_store_.store().end_lease(end.lease, end.keys.scope, end.keys.keys);
  responder_.respond(request, wire::NumberReply{});
  return {};
}

Status StandaloneHandler::serve(RequestId request, const wire::Wait& wait,
                                std::string_view /*body*/) {
  return key_waiters_.add(request, wait);
}

Status StandaloneHandler::serve(RequestId request, const wire::Invalidate& invalidate,
                                std::string_view /*body*/) {
  TIFFIN_TRY(locked_store_.check_disk_backpressure());
  locked_store_.disk().after_erasures(responder_.respond_later(
      request, wire::NumberReply{locked_store_.store().invalidate(invalidate.namespace_name)}));
  return {};
}

Status StandaloneHandler::serve(RequestId request, const wire::List& list,
                                std::string_view /*body*/) {
  std::vector<ObjectInfo> objects;
  wire::Listing reply;
  reply.cursor = locked_store_.store().list(list.scope, list.prefix, list.cursor, objects);
  for (ObjectInfo& object : objects) reply.items.push_back({std::move(object)});
  responder_.respond(request, reply);
  return {};
}

Status StandaloneHandler::serve(RequestId request, const wire::Flush& /*flush*/,
                                std::string_view /*body*/) {
  TIFFIN_TRY(locked_store_.check_disk_backpressure());
  locked_store_.disk().flush(responder_.respond_later(request, wire::NumberReply{}));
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
