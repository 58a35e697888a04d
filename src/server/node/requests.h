// Carries out the requests of sessions that have been welcomed.
#pragma once

#include <functional>

#include "protocol/wire/messages.h"
#include "server/metrics/monitor.h"
#include "server/node/fetches.h"
#include "server/node/mailbox.h"
#include "server/node/network.h"
#include "server/node/pooled.h"
#include "server/node/subscribers.h"
#include "server/node/waits.h"
#include "server/node/writes.h"
#include "storage/store/store.h"

namespace tiffin::node {

class Requests {
 public:
  // `pool` is null on a lone node. `node_stats` gives the figures that the store does not know.
  Requests(cluster::Desk& desk, cluster::Pool* pool, const Identity& identity,
           monitor::Monitor& monitor, Mailbox& mailbox, std::function<Stats()> node_stats);

  const Writes& writes() const { return writes_; }

  // False if the frame is malformed.
  bool handle(SessionId session, const wire::Frame& frame);

  // Ends the session's waits and leases. Its reservations stay, as it may still be filling them.
  void dismiss(SessionId session);
  // The client has gone, so its reservations end too.
  void end_session(SessionId session, const Fd& socket);

  // Call after each round of events. Returns when to call again in any case.
  Time maintain();

 private:
  template <class Message>
  bool dispatch(RequestId request, std::string_view body);

  Status serve(RequestId request, const wire::Commit& commit);
  Status serve(RequestId request, const wire::Cancel& cancel);
  Status serve(RequestId request, const wire::Remove& remove);
  Status serve(RequestId request, const wire::SetPin& set_pin);
  Status serve(RequestId request, const wire::Lease& lease);
  Status serve(RequestId request, const wire::EndLease& end);
  Status serve(RequestId request, const wire::Wait& wait);
  Status serve(RequestId request, const wire::Invalidate& invalidate);
  Status serve(RequestId request, const wire::List& list);
  Status serve(RequestId request, const wire::GetStats& get_stats);
  Status serve(RequestId request, const wire::Fetch& fetch);
  Status serve(RequestId request, const wire::ReadAhead& read_ahead);
  Status serve(RequestId request, const wire::Locate& locate);
  Status serve(RequestId request, const wire::Demote& demote);
  Status serve(RequestId request, const wire::Flush& flush);
  Status serve(RequestId request, const wire::Find& find);
  Status serve(RequestId request, const wire::Count& count);
  Status serve(RequestId request, const wire::ListNodes& list_nodes);
  static Status serve(RequestId request, const wire::Drain& drain);
  Status serve(RequestId request, const wire::GetMetrics& get_metrics);
  Status serve(RequestId request, const wire::ListNamespaces& list_namespaces);
  Status serve(RequestId request, const wire::ReadEvents& read_events);
  Status serve(RequestId request, const wire::ListHidden& list);
  Status serve(RequestId request, const wire::RestoreHidden& restore);
  Status serve(RequestId request, const wire::DiscardHidden& discard);
  Status check_disk_keeps_up() const;
  Stats gather_stats();

  store::Store& store_;
  cluster::Pool* pool_;
  const Identity& identity_;
  const monitor::Traffic& traffic_;
  Mailbox& mailbox_;
  std::function<Stats()> node_stats_;
  Waits waits_;
  Writes writes_;
  Fetches fetches_;
  Subscribers subscribers_;
  std::unique_ptr<Pooled> pooled_;
};

}  // namespace tiffin::node
