// Serves local clients that are waiting for objects to be read from the disk.
//
// A client holds references to the objects that it requests, so each stays in memory from its
// arrival until the client has copied it. The node responds as soon as any has arrived. The client
// then releases that memory, which lets a batch of any size stream through.
#pragma once

#include <list>

#include "protocol/wire/messages.h"
#include "server/locked_store.h"
#include "server/node/responder.h"

namespace tiffin::node {

class PendingFetches {
 public:
  static constexpr std::size_t kMaxFetches = 4096;

  PendingFetches(LockedStore& locked_store, Responder& responder)
      : locked_store_(locked_store), responder_(responder) {}

  Status add(RequestId request, const wire::Fetch& fetch);
  void cancel(RequestId request);
  void end_session(SessionId session);
  // Starts disk reads, oldest request first, and responds to the requests that have a result.
  // One call examines a bounded number of objects. Returns when to call again.
  Time advance(Time now) TIFFIN_REQUIRES(store_mutex);
  std::size_t count() const { return waiting_.size(); }

 private:
  struct Waiting {
    RequestId request;
    std::vector<store::Slot> slots;
    NumaNodeId preferred_numa_node;
    Time arrived_at;
    // Set if all its objects were loading when it was last examined, to the number of loads that
    // had ended by then. It can have no result before that number changes.
    std::optional<std::uint64_t> loading_since;
  };

  bool try_respond(Waiting& waiting) TIFFIN_REQUIRES(store_mutex);
  void remove_if(const std::function<bool(RequestId)>& condition);

  LockedStore& locked_store_;
  Responder& responder_;
  std::list<Waiting> waiting_;
  // A pass over `waiting_` may take several calls.
  std::list<Waiting>::iterator next_ = waiting_.end();
  std::uint64_t ended_loads_at_start_ = 0;
  bool lacks_memory_ = false;
};

}  // namespace tiffin::node
