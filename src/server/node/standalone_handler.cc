#include "server/node/standalone_handler.h"

#include <algorithm>

#include "server/cluster/hidden.h"
#include "server/cluster/rounds.h"
#include "server/node/counting.h"

namespace tiffin::node {
namespace {

using wire::Outcome;

Outcome removal_outcome(store::Removal removal) {
  return removal == store::Removal::kLeased ? Outcome::kLeased
                                            : outcome_of(removal == store::Removal::kRemoved);
}

}  // namespace

Status StandaloneHandler::serve(RequestId request, const wire::Commit& commit,
                                std::string_view /*body*/) {
  TIFFIN_TRY(desk_.check_disk_keeps_up());
  TIFFIN_LET(put, writes_.take({request.first, commit.reservation}));
  wire::Outcomes reply;
  for (const bool stored :
       desk_.store().commit(put.slots, {put.overwrite, put.atomic, pin_request(put.pin)})) {
    reply.outcomes.push_back(outcome_of(stored));
  }
  // The response waits until no crash can bring back a key's previous value.
  const store::Durability& durability = desk_.store().disk().durability();
  std::vector<std::string> at_risk;
  if (put.kind == KeyKind::kNamed && durability.any_at_risk()) {
    for (const store::Slot slot : put.slots) {
      if (!desk_.objects().is_stored(slot)) continue;
      std::string key = desk_.objects().key_of(slot);
      if (durability.at_risk(key)) at_risk.push_back(std::move(key));
    }
  }
  if (!at_risk.empty()) {
    desk_.store().disk().after_erasures(
        std::vector<std::string_view>(at_risk.begin(), at_risk.end()),
        mailbox_.later(request, std::move(reply)));
  } else {
    mailbox_.answer(request, reply);
  }
  waits_.on_commit(put.slots);
  return {};
}

Status StandaloneHandler::serve(RequestId request, const wire::Find& find,
                                std::string_view /*body*/) {
  wire::Whereabouts reply{{identity_.address}, {}};
  for (const std::string_view key : find.keys.keys) {
    const store::Slot slot = desk_.objects().find(find.keys.scope, key);
    wire::Whereabouts::Item& item = reply.items.emplace_back();
    if (find.describe) reply.copies.emplace_back();
    if (slot == store::kNoSlot) continue;
    item = {desk_.objects().size_of(slot), {0}};
    if (find.describe) {
      reply.copies.back().each = {{desk_.objects()[slot].pin, desk_.objects()[slot].in_memory()}};
    } else {
      desk_.store().on_found(slot);
    }
  }
  if (is_on_network(request.first)) reply.fates = fates_of(desk_.objects(), find.keys);
  mailbox_.answer(request, reply);
  return {};
}

Status StandaloneHandler::serve(RequestId request, const wire::Remove& remove,
                                std::string_view /*body*/) {
  TIFFIN_TRY(desk_.check_disk_keeps_up());
  if (!remove.force) desk_.store().hear_readers();
  wire::Outcomes reply;
  for (const std::string_view key : remove.keys.keys)
    reply.outcomes.push_back(
        removal_outcome(desk_.store().remove(remove.keys.scope, key, remove.force)));
  // This applies to absent keys too, because an eviction may not be durable yet.
  const store::Durability& durability = desk_.store().disk().durability();
  const auto at_risk = [&](std::string_view key) { return durability.at_risk(key); };
  if (durability.any_at_risk() && std::ranges::any_of(remove.keys.keys, at_risk)) {
    desk_.store().disk().after_erasures(remove.keys.keys,
                                        mailbox_.later(request, std::move(reply)));
  } else {
    mailbox_.answer(request, reply);
  }
  return {};
}

Status StandaloneHandler::serve(RequestId request, const wire::SetPin& set_pin,
                                std::string_view /*body*/) {
  const store::PinRequest pin = pin_request(set_pin.pin);
  wire::Outcomes reply;
  for (const std::string_view key : set_pin.keys.keys)
    reply.outcomes.push_back(outcome_of(desk_.store().set_pin(set_pin.keys.scope, key, pin)));
  mailbox_.answer(request, reply);
  return {};
}

Status StandaloneHandler::serve(RequestId request, const wire::Lease& lease,
                                std::string_view /*body*/) {
  const LeaseId id = desk_.store().leases().open(
      {request.first, lease.origin}, store::Leases::end_of(lease.ttl_ms), lease.keys.keys.size());
  if (id == LeaseId::kNone) return store::Leases::at_bound();
  wire::Outcomes reply{.lease = id};
  for (const std::string_view key : lease.keys.keys)
    reply.outcomes.push_back(
        outcome_of(desk_.store().lease(id, lease.keys.scope, key, lease.read_ahead)));
  desk_.store().leases().end_if_empty(id);
  mailbox_.answer(request, reply);
  return {};
}

Status StandaloneHandler::serve(RequestId request, const wire::EndLease& end,
                                std::string_view /*body*/) {
  desk_.store().end_lease(end.lease, end.keys.scope, end.keys.keys);
  mailbox_.answer(request, wire::Number{});
  return {};
}

Status StandaloneHandler::serve(RequestId request, const wire::Wait& wait,
                                std::string_view /*body*/) {
  return waits_.add(request, wait);
}

Status StandaloneHandler::serve(RequestId request, const wire::Invalidate& invalidate,
                                std::string_view /*body*/) {
  TIFFIN_TRY(desk_.check_disk_keeps_up());
  desk_.store().disk().after_erasures(
      mailbox_.later(request, wire::Number{desk_.store().invalidate(invalidate.space)}));
  return {};
}

Status StandaloneHandler::serve(RequestId request, const wire::List& list,
                                std::string_view /*body*/) {
  std::vector<ObjectInfo> objects;
  wire::Listing reply;
  reply.cursor = desk_.store().list(list.scope, list.prefix, list.cursor, objects);
  for (ObjectInfo& object : objects) reply.items.push_back({std::move(object)});
  mailbox_.answer(request, reply);
  return {};
}

Status StandaloneHandler::serve(RequestId request, const wire::Flush& /*flush*/,
                                std::string_view /*body*/) {
  TIFFIN_TRY(desk_.check_disk_keeps_up());
  desk_.store().disk().flush(mailbox_.later(request, wire::Number{}));
  return {};
}

Status StandaloneHandler::serve(RequestId request, const wire::ListNodes& /*list_nodes*/,
                                std::string_view /*body*/) {
  NodeInfo self = cluster::fill_of(desk_.store());
  self.address = identity_.address;
  self.host = identity_.host;
  self.release = TIFFIN_VERSION;
  self.health = "alone";
  mailbox_.answer(request, wire::NodeList::of({&self, 1}));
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
  for (const wire::Hidden& item : restore.items)
    reply.outcomes.push_back(outcome_of(cluster::reveal(desk_.store(), item)));
  mailbox_.answer(request, reply);
  return {};
}

}  // namespace tiffin::node
