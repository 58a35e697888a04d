#include "node/requests.h"

#include <algorithm>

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

Requests::Requests(store::Store& store, Mailbox::Deliver deliver, std::function<Stats()> node_stats)
    : store_(store),
      mailbox_(std::move(deliver)),
      node_stats_(std::move(node_stats)),
      waits_(store, mailbox_),
      writes_(store, waits_, mailbox_),
      fetches_(store, mailbox_) {}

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
    default:
      mailbox_.answer(request, wire::Refusal{Code::kInvalidArgument,
                                             "the node does not know this request; upgrade it"});
      return true;
  }
}

void Requests::dismiss(SessionId session) {
  waits_.end_session(session);
  fetches_.end_session(session);
  writes_.cancel_parked(session);
  store_.leases().end_all_of(session);
}

void Requests::end_session(SessionId session) {
  dismiss(session);
  writes_.end_session(session);
}

// Reads get room before puts do.
Time Requests::maintain() {
  store::DiskTier& disk = store_.disk();
  disk.collect();
  const Time store_due = store_.maintain(Clock::now());
  fetches_.advance();
  const Time writes_due = writes_.retry_parked(Clock::now());
  const auto room = [&] { return std::pair(store_.free_bytes(), disk.writes().backlog_bytes()); };
  const auto room_before = room();
  const Time disk_due = disk.advance(Clock::now());
  // A demotion or a skipped write may have made room for those who wait.
  return room() != room_before ? Clock::now() : std::min({store_due, writes_due, disk_due});
}

template <class Message>
bool Requests::dispatch(RequestId request, std::string_view body) {
  const std::optional<Message> message = wire::decode<Message>(body);
  if (!message) return false;
  Status served;
  if constexpr (std::is_same_v<Message, wire::Reserve>) {
    served = writes_.reserve(request, *message, body);
  } else {
    served = serve(request, *message);
  }
  if (!served.ok()) {
    mailbox_.answer(request, wire::Refusal{served.error().code, served.error().message});
  }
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
  store_.leases().end(earlier);
  return {};
}

Status Requests::serve(RequestId request, const wire::Remove& remove) {
  TIFFIN_TRY(check_disk_keeps_up());
  wire::Outcomes reply = for_each_key(remove.keys, [&](std::string_view key) {
    return store_.remove(remove.keys.scope, key, remove.force);
  });
  // Also for a key that is absent: the record of its eviction may not be durable yet.
  const store::Durability& durability = store_.disk().durability();
  const auto at_risk = [&](std::string_view key) { return durability.at_risk(key); };
  if (durability.any_at_risk() && std::ranges::any_of(remove.keys.keys, at_risk)) {
    store_.disk().after_erasures(mailbox_.later(request, std::move(reply)));
  } else {
    mailbox_.answer(request, reply);
  }
  return {};
}

Status Requests::serve(RequestId request, const wire::SetPin& set_pin) {
  const store::PinRequest pin = pin_request(set_pin.pin);
  mailbox_.answer(request, for_each_key(set_pin.keys, [&](std::string_view key) {
                    return store_.set_pin(set_pin.keys.scope, key, pin);
                  }));
  return {};
}

Status Requests::serve(RequestId request, const wire::Lease& lease) {
  const auto longest = static_cast<std::uint64_t>(std::chrono::milliseconds(kMaxLeaseTtl).count());
  const Time until = Clock::now() + std::chrono::milliseconds(std::min(lease.ttl_ms, longest));
  const LeaseId id =
      store_.leases().open({request.first, lease.origin}, until, lease.keys.keys.size());
  if (id == LeaseId::kNone) {
    return fail(Code::kUnavailable,
                "the node is at its bound of {} leases or {} leased keys; "
                "release some",
                store::Leases::kMaxLeases, store::Leases::kMaxLeasedKeys);
  }
  wire::Outcomes reply = for_each_key(lease.keys, [&](std::string_view key) {
    return store_.lease(id, lease.keys.scope, key, lease.read_ahead);
  });
  reply.lease = id;
  store_.leases().end_if_empty(id);
  mailbox_.answer(request, reply);
  return {};
}

Status Requests::serve(RequestId request, const wire::EndLease& end) {
  for (const std::string_view key : end.keys.keys) store_.end_lease(end.lease, end.keys.scope, key);
  if (end.keys.keys.empty()) {
    store_.leases().end(end.lease);
  } else {
    store_.leases().end_if_empty(end.lease);
  }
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

Status Requests::serve(RequestId request, const wire::GetStats& /*get_stats*/) {
  store_.hear_readers();
  Stats stats = store_.stats();
  stats.merge(node_stats_());
  stats["waiting_calls"] = waits_.count() + writes_.parked_count() + fetches_.count();
  wire::StatsReply reply;
  for (const auto& [name, value] : stats) {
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
