// Serves clients that are waiting for events. A subscriber requests each batch, so one that stops
// reading costs the node nothing.
#pragma once

#include <map>

#include "server/metrics/event_log.h"
#include "server/node/responder.h"

namespace tiffin::node {

class Subscribers {
 public:
  static constexpr std::size_t kMaxWaiting = 256;

  Subscribers(metrics::EventLog& log, Responder& responder) : log_(log), responder_(responder) {}

  Status add(RequestId request, const wire::ReadEvents& read) TIFFIN_REQUIRES(store_mutex);
  void cancel(RequestId request) { waiting_.erase(request); }
  void end_session(SessionId session);
  // Responds to the subscribers that have new events or have timed out. Returns when to call again.
  Time advance(Time now) TIFFIN_REQUIRES(store_mutex);
  std::size_t count() const { return waiting_.size(); }

 private:
  struct Waiting {
    EventCursor cursor;
    bool resync;
    Time deadline;
    std::string root;
  };

  metrics::EventLog& log_;
  Responder& responder_;
  std::map<RequestId, Waiting> waiting_;
};

}  // namespace tiffin::node
