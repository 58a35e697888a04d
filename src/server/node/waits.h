// Serves the clients of a standalone node that are waiting for a key. A commit wakes them, so
// nothing polls.
#pragma once

#include <map>
#include <span>
#include <string>

#include "protocol/wire/messages.h"
#include "server/locked_store.h"
#include "server/node/mailbox.h"

namespace tiffin::node {

class Waits {
 public:
  static constexpr std::size_t kMaxWaits = 65536;

  Waits(LockedStore& desk, Mailbox& mailbox) : desk_(desk), mailbox_(mailbox) {}

  Status add(RequestId request, const wire::Wait& wait) TIFFIN_REQUIRES(store_mutex);
  void cancel(RequestId request);
  void end_session(SessionId session);
  void on_commit(std::span<const store::Slot> slots) TIFFIN_REQUIRES(store_mutex);
  std::size_t count() const { return by_request_.size(); }

 private:
  struct Waiter {
    RequestId request;
    std::string space;
    KeyKind kind;
  };
  using ByKey = std::multimap<std::string, Waiter>;

  LockedStore& desk_;
  Mailbox& mailbox_;
  ByKey by_key_;
  std::map<RequestId, ByKey::iterator> by_request_;
};

}  // namespace tiffin::node
