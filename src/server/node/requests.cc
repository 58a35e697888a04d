#include "server/node/requests.h"

#include <algorithm>

#include "server/cluster/hidden.h"
#include "server/metrics/metrics.h"
#include "server/node/cluster_handler.h"
#include "server/node/counting.h"
#include "server/node/standalone_handler.h"

namespace tiffin::node {
namespace {

Status check_is_local(RequestId request) {
  return is_on_network(request.first) ? invalid("only a local client can refer to index slots")
                                      : Status();
}

}  // namespace

Requests::Requests(LockedStore& desk, cluster::Pool* pool, const Identity& identity,
                   monitor::Monitor& monitor, Mailbox& mailbox, std::function<Stats()> node_stats)
    : desk_(desk),
      monitor_(monitor),
      mailbox_(mailbox),
      node_stats_(std::move(node_stats)),
      writes_(desk, pool, mailbox),
      fetches_(desk, mailbox),
      subscribers_(monitor.events, mailbox) {
  if (pool != nullptr) {
    handler_ = std::make_unique<ClusterHandler>(*pool, writes_, mailbox);
  } else {
    handler_ = std::make_unique<StandaloneHandler>(desk, identity, writes_, mailbox);
  }
}

bool Requests::handle(SessionId session, const wire::Frame& frame) {
  const RequestId request{session, frame.id};
  using enum wire::Type;
  switch (frame.type) {
    case kReserve:
      return delegate<wire::Reserve>(writes_, request, frame.body);
    case kCommit:
      return delegate<wire::Commit>(*handler_, request, frame.body);
    case kCancel:
      return dispatch<wire::Cancel>(request, frame.body);
    case kRemove:
      return delegate<wire::Remove>(*handler_, request, frame.body);
    case kSetPin:
      return delegate<wire::SetPin>(*handler_, request, frame.body);
    case kLease:
      return delegate<wire::Lease>(*handler_, request, frame.body);
    case kEndLease:
      return delegate<wire::EndLease>(*handler_, request, frame.body);
    case kWait:
      return delegate<wire::Wait>(*handler_, request, frame.body);
    case kInvalidate:
      return delegate<wire::Invalidate>(*handler_, request, frame.body);
    case kList:
      return delegate<wire::List>(*handler_, request, frame.body);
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
      return delegate<wire::Flush>(*handler_, request, frame.body);
    case kFind:
      return delegate<wire::Find>(*handler_, request, frame.body);
    case kCount:
      return dispatch<wire::Count>(request, frame.body);
    case kListNodes:
      return delegate<wire::ListNodes>(*handler_, request, frame.body);
    case kDrain:
      return delegate<wire::Drain>(*handler_, request, frame.body);
    case kGetMetrics:
      return dispatch<wire::GetMetrics>(request, frame.body);
    case kListNamespaces:
      return dispatch<wire::ListNamespaces>(request, frame.body);
    case kReadEvents:
      return dispatch<wire::ReadEvents>(request, frame.body);
    case kListHidden:
      return dispatch<wire::ListHidden>(request, frame.body);
    case kRestoreHidden:
      return delegate<wire::RestoreHidden>(*handler_, request, frame.body);
    case kDiscardHidden:
      return dispatch<wire::DiscardHidden>(request, frame.body);
    default:
      mailbox_.refuse(request, invalid("the node does not know this request; upgrade it"));
      return true;
  }
}

void Requests::dismiss(SessionId session) {
  fetches_.end_session(session);
  subscribers_.end_session(session);
  writes_.cancel_parked(session);
  handler_->end_session(session);
  desk_.store().leases().end_all_of(session);
}

void Requests::end_session(SessionId session, const Fd& socket) {
  dismiss(session);
  writes_.end_session(session, socket);
}

// Fetches come before blocked puts, so that reads get free memory first.
Time Requests::maintain() {
  store::DiskTier& disk = desk_.store().disk();
  disk.collect();
  const Time store_due = desk_.store().maintain(Clock::now());
  const Time exits_due = writes_.release_after_exits(Clock::now());
  fetches_.advance();
  const Time writes_due = std::min(exits_due, writes_.retry_parked(Clock::now()));
  const auto usage = [&]() TIFFIN_REQUIRES(store_mutex) {
    return std::pair(desk_.store().free_bytes(), disk.writes().backlog_bytes());
  };
  const auto usage_before = usage();
  const Time disk_due = disk.advance(Clock::now());
  const Time events_due = subscribers_.advance(Clock::now());
  // A demotion or a skipped write may have freed space for blocked requests.
  return usage() != usage_before ? Clock::now()
                                 : std::min({store_due, writes_due, disk_due, events_due});
}

template <class Message>
bool Requests::dispatch(RequestId request, std::string_view body) {
  const std::optional<Message> message = wire::decode<Message>(body);
  if (!message) return false;
  if (const Status served = serve(request, *message); !served.ok())
    mailbox_.refuse(request, served.error());
  return true;
}

template <class Message, class Handler>
bool Requests::delegate(Handler& handler, RequestId request, std::string_view body) {
  const std::optional<Message> message = wire::decode<Message>(body);
  if (!message) return false;
  if (const Status served = handler.serve(request, *message, body); !served.ok())
    mailbox_.refuse(request, served.error());
  return true;
}

Status Requests::serve(RequestId request, const wire::Cancel& cancel) {
  const RequestId earlier{request.first, cancel.request};
  writes_.cancel(earlier);
  fetches_.cancel(earlier);
  subscribers_.cancel(earlier);
  handler_->cancel(earlier);
  desk_.store().leases().end(earlier);
  return {};
}

Status Requests::serve(RequestId request, const wire::Fetch& fetch) {
  TIFFIN_TRY(check_is_local(request));
  return fetches_.add(request, fetch);
}

Status Requests::serve(RequestId request, const wire::ReadAhead& read_ahead) {
  TIFFIN_TRY(check_is_local(request));
  for (const store::Slot slot : read_ahead.slots) desk_.store().disk().loader().read_ahead(slot);
  return {};
}

Status Requests::serve(RequestId request, const wire::Locate& locate) {
  TIFFIN_TRY(check_is_local(request));
  wire::Places reply{desk_.store().disk().payload_paths(), {}};
  for (const store::Slot slot : locate.slots) {
    const store::DiskTier::Location location = desk_.store().disk().locate(slot);
    reply.items.push_back({location.drive, location.sum, {}});
    for (const disk::Piece& piece : location.pieces) {
      reply.items.back().pieces.push_back({piece.offset, piece.bytes});
    }
  }
  mailbox_.answer(request, reply);
  return {};
}

Status Requests::serve(RequestId request, const wire::Demote& demote) {
  if (!desk_.has_disk()) return invalid("the node has no disk to demote to; start it with one");
  TIFFIN_TRY(desk_.check_disk_keeps_up());
  desk_.store().demote(demote.keys.scope, demote.keys.keys,
                       [this, request](const std::vector<bool>& demoted) {
                         store_mutex.assert_held();
                         wire::Outcomes reply;
                         for (const bool one : demoted) reply.outcomes.push_back(outcome_of(one));
                         mailbox_.answer(request, reply);
                       });
  return {};
}

Status Requests::serve(RequestId /*request*/, const wire::Count& count) {
  take_counts(desk_.store(), count);
  return {};
}

Status Requests::serve(RequestId request, const wire::ListHidden& list) {
  mailbox_.answer(request, cluster::list_hidden(desk_.objects(), list.first_slot));
  return {};
}

Status Requests::serve(RequestId request, const wire::DiscardHidden& discard) {
  TIFFIN_TRY(desk_.check_disk_keeps_up());
  wire::Outcomes reply;
  for (const wire::Hidden& item : discard.items) {
    const bool is_there = cluster::is_hidden(desk_.objects(), item);
    if (is_there) desk_.store().unlink(item.slot, store::Exit::kRemoved);
    reply.outcomes.push_back(outcome_of(is_there));
  }
  desk_.store().disk().after_erasures(mailbox_.later(request, std::move(reply)));
  return {};
}

Stats Requests::gather_stats() {
  desk_.store().hear_readers();
  Stats stats = desk_.store().stats();
  stats.merge(node_stats_());
  stats.merge(handler_->stats());
  stats["waiting_calls"] = handler_->waits_for_keys() + writes_.parked_count() + fetches_.count();
  stats["waiting_subscribers"] = subscribers_.count();
  return stats;
}

Status Requests::serve(RequestId request, const wire::GetMetrics& /*get_metrics*/) {
  std::string text =
      monitor::render_metrics(gather_stats(), desk_.store().counts(), monitor_.traffic,
                              desk_.store().namespaces(), desk_.store().placement().usage());
  mailbox_.answer(request, wire::Metrics{std::move(text)});
  return {};
}

Status Requests::serve(RequestId request, const wire::ListNamespaces& /*list_namespaces*/) {
  wire::NamespaceList reply;
  for (NamespaceInfo& space : desk_.store().namespaces()) reply.items.push_back({std::move(space)});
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
