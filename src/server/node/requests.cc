#include "server/node/requests.h"

#include <algorithm>

#include "server/cluster/hidden.h"
#include "server/cluster/rounds.h"
#include "server/metrics/metrics.h"
#include "server/node/counting.h"

namespace tiffin::node {
namespace {

using wire::Outcome;

Outcome outcome_of(bool found) { return found ? Outcome::kYes : Outcome::kNo; }

Outcome outcome_of(store::Removal removal) {
  return removal == store::Removal::kLeased ? Outcome::kLeased
                                            : outcome_of(removal == store::Removal::kRemoved);
}

template <class Action>
wire::Outcomes for_each_key(const wire::Keys& keys, Action action) {
  wire::Outcomes reply;
  for (const std::string_view key : keys.keys) reply.outcomes.push_back(outcome_of(action(key)));
  return reply;
}

}  // namespace

Requests::Requests(cluster::Desk& desk, cluster::Pool* pool, const Identity& identity,
                   monitor::Monitor& monitor, Mailbox& mailbox, std::function<Stats()> node_stats)
    : store_(desk.store()),
      pool_(pool),
      identity_(identity),
      traffic_(monitor.traffic),
      mailbox_(mailbox),
      node_stats_(std::move(node_stats)),
      waits_(store_, mailbox),
      writes_(desk, pool, waits_, mailbox),
      fetches_(store_, mailbox),
      subscribers_(monitor.events, mailbox),
      pooled_(pool != nullptr ? std::make_unique<Pooled>(*pool, writes_, mailbox) : nullptr) {}

bool Requests::handle(SessionId session, const wire::Frame& frame) {
  const RequestId request{session, frame.id};
  using enum wire::Type;
  switch (frame.type) {
    case kReserve:
      return dispatch<wire::Reserve>(request, frame.body);
    case kCommit:
      return dispatch<wire::Commit>(request, frame.body);
    case kCancel:
      return dispatch<wire::Cancel>(request, frame.body);
    case kRemove:
      return dispatch<wire::Remove>(request, frame.body);
    case kSetPin:
      return dispatch<wire::SetPin>(request, frame.body);
    case kLease:
      return dispatch<wire::Lease>(request, frame.body);
    case kEndLease:
      return dispatch<wire::EndLease>(request, frame.body);
    case kWait:
      return dispatch<wire::Wait>(request, frame.body);
    case kInvalidate:
      return dispatch<wire::Invalidate>(request, frame.body);
    case kList:
      return dispatch<wire::List>(request, frame.body);
    case kGetStats:
      return dispatch<wire::GetStats>(request, frame.body);
    case kFetch:
      return dispatch<wire::Fetch>(request, frame.body);
    case kReadAhead:
      return dispatch<wire::ReadAhead>(request, frame.body);
    case kLocate:
      return dispatch<wire::Locate>(request, frame.body);
    case kDemote:
      return dispatch<wire::Demote>(request, frame.body);
    case kFlush:
      return dispatch<wire::Flush>(request, frame.body);
    case kFind:
      return dispatch<wire::Find>(request, frame.body);
    case kCount:
      return dispatch<wire::Count>(request, frame.body);
    case kListNodes:
      return dispatch<wire::ListNodes>(request, frame.body);
    case kDrain:
      return dispatch<wire::Drain>(request, frame.body);
    case kGetMetrics:
      return dispatch<wire::GetMetrics>(request, frame.body);
    case kListNamespaces:
      return dispatch<wire::ListNamespaces>(request, frame.body);
    case kReadEvents:
      return dispatch<wire::ReadEvents>(request, frame.body);
    case kListHidden:
      return dispatch<wire::ListHidden>(request, frame.body);
    case kRestoreHidden:
      return dispatch<wire::RestoreHidden>(request, frame.body);
    case kDiscardHidden:
      return dispatch<wire::DiscardHidden>(request, frame.body);
    default:
      mailbox_.refuse(request, invalid("the node does not know this request; upgrade it"));
      return true;
  }
}

void Requests::dismiss(SessionId session) {
  waits_.end_session(session);
  fetches_.end_session(session);
  subscribers_.end_session(session);
  writes_.cancel_parked(session);
  if (pooled_) pooled_->end_session(session);
  store_.leases().end_all_of(session);
}

void Requests::end_session(SessionId session, const Fd& socket) {
  dismiss(session);
  writes_.end_session(session, socket);
}

// Reads get room before puts do.
Time Requests::maintain() {
  store::DiskTier& disk = store_.disk();
  disk.collect();
  const Time store_due = store_.maintain(Clock::now());
  const Time exits_due = writes_.release_after_exits(Clock::now());
  fetches_.advance();
  const Time writes_due = std::min(exits_due, writes_.retry_parked(Clock::now()));
  const auto room = [&] { return std::pair(store_.free_bytes(), disk.writes().backlog_bytes()); };
  const auto room_before = room();
  const Time disk_due = disk.advance(Clock::now());
  const Time events_due = subscribers_.advance(Clock::now());
  // A demotion or a skipped write may have made room for those who wait.
  return room() != room_before ? Clock::now()
                               : std::min({store_due, writes_due, disk_due, events_due});
}

template <class Message>
bool Requests::dispatch(RequestId request, std::string_view body) {
  const std::optional<Message> message = wire::decode<Message>(body);
  if (!message) return false;
  Status served;
  if constexpr (std::is_same_v<Message, wire::Reserve>) {
    served = writes_.reserve(request, *message, body);
  } else if constexpr (requires { pooled_->serve(request, *message, body); }) {
    served = pooled_ ? pooled_->serve(request, *message, body) : serve(request, *message);
  } else if constexpr (requires { message->slots; }) {
    served = is_on_network(request.first) ? invalid("only a local client can name index entries")
                                          : serve(request, *message);
  } else {
    served = serve(request, *message);
  }
  if (!served.ok()) mailbox_.refuse(request, served.error());
  return true;
}

Status Requests::serve(RequestId request, const wire::Commit& commit) {
  TIFFIN_TRY(check_disk_keeps_up());
  return writes_.commit(request, commit);
}

Status Requests::serve(RequestId request, const wire::Cancel& cancel) {
  const RequestId earlier{request.first, cancel.request};
  writes_.cancel(earlier);
  waits_.cancel(earlier);
  fetches_.cancel(earlier);
  subscribers_.cancel(earlier);
  if (pooled_) pooled_->cancel(earlier);
  store_.leases().end(earlier);
  return {};
}

Status Requests::serve(RequestId request, const wire::Remove& remove) {
  TIFFIN_TRY(check_disk_keeps_up());
  if (!remove.force) store_.hear_readers();
  wire::Outcomes reply = for_each_key(remove.keys, [&](std::string_view key) {
    return store_.remove(remove.keys.scope, key, remove.force);
  });
  // Also for a key that is absent: the record of its eviction may not be durable yet.
  const store::Durability& durability = store_.disk().durability();
  const auto at_risk = [&](std::string_view key) { return durability.at_risk(key); };
  if (durability.any_at_risk() && std::ranges::any_of(remove.keys.keys, at_risk)) {
    store_.disk().after_erasures(remove.keys.keys, mailbox_.later(request, std::move(reply)));
  } else {
    mailbox_.answer(request, reply);
  }
  return {};
}

Status Requests::serve(RequestId request, const wire::SetPin& set_pin) {
  const store::PinRequest pin = cluster::pin_request(set_pin.pin);
  mailbox_.answer(request, for_each_key(set_pin.keys, [&](std::string_view key) {
                    return store_.set_pin(set_pin.keys.scope, key, pin);
                  }));
  return {};
}

Status Requests::serve(RequestId request, const wire::Lease& lease) {
  const LeaseId id = store_.leases().open(
      {request.first, lease.origin}, store::Leases::end_of(lease.ttl_ms), lease.keys.keys.size());
  if (id == LeaseId::kNone) return store::Leases::at_bound();
  wire::Outcomes reply = for_each_key(lease.keys, [&](std::string_view key) {
    return store_.lease(id, lease.keys.scope, key, lease.read_ahead);
  });
  reply.lease = id;
  store_.leases().end_if_empty(id);
  mailbox_.answer(request, reply);
  return {};
}

Status Requests::serve(RequestId request, const wire::EndLease& end) {
  store_.end_lease(end.lease, end.keys.scope, end.keys.keys);
  mailbox_.answer(request, wire::Number{});
  return {};
}

Status Requests::serve(RequestId request, const wire::Wait& wait) {
  return waits_.add(request, wait);
}

Status Requests::serve(RequestId request, const wire::Invalidate& invalidate) {
  TIFFIN_TRY(check_disk_keeps_up());
  store_.disk().after_erasures(
      mailbox_.later(request, wire::Number{store_.invalidate(invalidate.space)}));
  return {};
}

Status Requests::serve(RequestId request, const wire::Fetch& fetch) {
  return fetches_.add(request, fetch);
}

Status Requests::serve(RequestId /*request*/, const wire::ReadAhead& read_ahead) {
  for (const store::Slot slot : read_ahead.slots) store_.disk().loader().read_ahead(slot);
  return {};
}

Status Requests::serve(RequestId request, const wire::Locate& locate) {
  wire::Places reply{store_.disk().payload_paths(), {}};
  for (const store::Slot slot : locate.slots) {
    const store::DiskTier::Location location = store_.disk().locate(slot);
    reply.items.push_back({location.drive, location.sum, {}});
    for (const disk::Piece& piece : location.pieces) {
      reply.items.back().pieces.push_back({piece.offset, piece.bytes});
    }
  }
  mailbox_.answer(request, reply);
  return {};
}

Status Requests::serve(RequestId request, const wire::Demote& demote) {
  if (!store_.disk().exists())
    return invalid("the node has no disk to demote to; start it with one");
  TIFFIN_TRY(check_disk_keeps_up());
  store_.demote(demote.keys.scope, demote.keys.keys,
                [this, request](const std::vector<bool>& demoted) {
                  wire::Outcomes reply;
                  for (const bool one : demoted) reply.outcomes.push_back(outcome_of(one));
                  mailbox_.answer(request, reply);
                });
  return {};
}

Status Requests::serve(RequestId request, const wire::Flush& /*flush*/) {
  TIFFIN_TRY(check_disk_keeps_up());
  store_.disk().flush(mailbox_.later(request, wire::Number{}));
  return {};
}

Status Requests::serve(RequestId request, const wire::Find& find) {
  wire::Whereabouts reply{{identity_.address}, {}};
  for (const std::string_view key : find.keys.keys) {
    const store::Slot slot = store_.catalog().find(find.keys.scope, key);
    wire::Whereabouts::Item& item = reply.items.emplace_back();
    if (find.describe) reply.copies.emplace_back();
    if (slot == store::kNoSlot) continue;
    item = {store_.catalog().size_of(slot), {0}};
    if (find.describe) {
      reply.copies.back().each = {{store_.catalog()[slot].pin, store_.catalog()[slot].in_memory()}};
    } else {
      store_.on_found(slot);
    }
  }
  if (is_on_network(request.first)) reply.fates = fates_of(store_.catalog(), find.keys);
  mailbox_.answer(request, reply);
  return {};
}

Status Requests::serve(RequestId /*request*/, const wire::Count& count) {
  take_counts(store_, count);
  return {};
}

Status Requests::serve(RequestId request, const wire::ListNodes& /*list_nodes*/) {
  NodeInfo self = cluster::fill_of(store_);
  self.address = identity_.address;
  self.host = identity_.host;
  self.release = TIFFIN_VERSION;
  self.health = "alone";
  mailbox_.answer(request, wire::NodeList::of({&self, 1}));
  return {};
}

Status Requests::serve(RequestId /*request*/, const wire::Drain& /*drain*/) {
  return invalid(
      "the node is in no cluster, so there is nowhere to drain it to; start it with --etcd");
}

Status Requests::serve(RequestId request, const wire::ListHidden& list) {
  mailbox_.answer(request, cluster::list_hidden(store_.catalog(), list.first_slot));
  return {};
}

Status Requests::serve(RequestId request, const wire::RestoreHidden& restore) {
  wire::Outcomes reply;
  for (const wire::Hidden& item : restore.items)
    reply.outcomes.push_back(outcome_of(cluster::reveal(store_, item)));
  mailbox_.answer(request, reply);
  return {};
}

Status Requests::serve(RequestId request, const wire::DiscardHidden& discard) {
  TIFFIN_TRY(check_disk_keeps_up());
  wire::Outcomes reply;
  for (const wire::Hidden& item : discard.items) {
    const bool is_there = cluster::is_hidden(store_.catalog(), item);
    if (is_there) store_.catalog().unlink(item.slot, store::Exit::kRemoved);
    reply.outcomes.push_back(outcome_of(is_there));
  }
  store_.disk().after_erasures(mailbox_.later(request, std::move(reply)));
  return {};
}

Status Requests::check_disk_keeps_up() const {
  if (store_.disk().can_take_waiter()) return {};
  return fail(Code::kUnavailable, "{} calls wait for the disk already; check the drive",
              store::DiskTier::kMaxWaiters);
}

Status Requests::serve(RequestId request, const wire::List& list) {
  std::vector<ObjectInfo> objects;
  wire::Listing reply;
  reply.cursor = store_.list(list.scope, list.prefix, list.cursor, objects);
  for (ObjectInfo& object : objects) reply.items.push_back({std::move(object)});
  mailbox_.answer(request, reply);
  return {};
}

Stats Requests::gather_stats() {
  store_.hear_readers();
  Stats stats = store_.stats();
  stats.merge(node_stats_());
  if (pool_ != nullptr) stats.merge(pool_->stats());
  stats["waiting_calls"] = (pool_ != nullptr ? pool_->vigil().count() : waits_.count()) +
                           writes_.parked_count() + fetches_.count();
  stats["waiting_subscribers"] = subscribers_.count();
  return stats;
}

Status Requests::serve(RequestId request, const wire::GetMetrics& /*get_metrics*/) {
  std::string text = monitor::render_metrics(gather_stats(), store_.counts(), traffic_,
                                             store_.namespaces(), store_.placement().usage());
  mailbox_.answer(request, wire::Metrics{std::move(text)});
  return {};
}

Status Requests::serve(RequestId request, const wire::ListNamespaces& /*list_namespaces*/) {
  wire::NamespaceList reply;
  for (NamespaceInfo& space : store_.namespaces()) reply.items.push_back({std::move(space)});
  mailbox_.answer(request, reply);
  return {};
}

Status Requests::serve(RequestId request, const wire::ReadEvents& read_events) {
  return subscribers_.add(request, read_events);
}

Status Requests::serve(RequestId request, const wire::GetStats& /*get_stats*/) {
  wire::StatsReply reply;
  for (const auto& [name, value] : gather_stats()) {
    if (const auto* text = std::get_if<std::string>(&value)) {
      reply.items.push_back({name, true, 0, *text});
    } else {
      reply.items.push_back({name, false, std::get<std::uint64_t>(value), {}});
    }
  }
  mailbox_.answer(request, reply);
  return {};
}

}  // namespace tiffin::node
