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
      writes_(store, waits_, mailbox_) {}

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
    default:
      mailbox_.answer(request, wire::Refusal{Code::kInvalidArgument,
                                             "the node does not know this request; upgrade it"});
      return true;
  }
}

void Requests::dismiss(SessionId session) {
  waits_.end_session(session);
  writes_.cancel_parked(session);
  store_.leases().end_all_of(session);
}

void Requests::end_session(SessionId session) {
  dismiss(session);
  writes_.end_session(session);
}

Time Requests::maintain() {
  const Time store_due = store_.maintain(Clock::now());
  return std::min(store_due, writes_.retry_parked(Clock::now()));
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
  return writes_.commit(request, commit);
}

Status Requests::serve(RequestId request, const wire::Cancel& cancel) {
  const RequestId earlier{request.first, cancel.request};
  writes_.cancel(earlier);
  waits_.cancel(earlier);
  store_.leases().end(earlier);
  return {};
}

Status Requests::serve(RequestId request, const wire::Remove& remove) {
  mailbox_.answer(request, for_each_key(remove.keys, [&](std::string_view key) {
                    return store_.remove(remove.keys.scope, key, remove.force);
                  }));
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
  wire::Outcomes reply = for_each_key(
      lease.keys, [&](std::string_view key) { return store_.lease(id, lease.keys.scope, key); });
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
  mailbox_.answer(request, wire::Number{store_.invalidate(invalidate.space)});
  return {};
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
  stats["waiting_calls"] = waits_.count() + writes_.parked_count();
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
