// Serves a standalone node's clients that wait for a key. A commit wakes them, so nothing polls.
#pragma once

#include <map>
#include <span>
#include <string>

#include "protocol/wire/messages.h"
#include "server/locked_store.h"
#include "server/node/responder.h"

namespace tiffin::node {

class KeyWaiters {
 public:
  static constexpr std::size_t kMaxWaits = 65536;

  KeyWaiters(LockedStore& locked_store, Responder& responder)
      : locked_store_(locked_store), responder_(responder) {}

  Status add(RequestId request, const wire::Wait& wait) TIFFIN_REQUIRES(store_mutex);
  void cancel(RequestId request);
  void end_session(SessionId session);
  void on_commit(std::span<const store::Slot> slots) TIFFIN_REQUIRES(store_mutex);
  std::size_t count() const { return by_request_.size(); }

 private:
  struct Waiter {
    RequestId request;
    std::string ns;
    KeyKind kind;
  };
  using ByKey = std::multimap<std::string, Waiter>;

  LockedStore& locked_store_;
  Responder& responder_;
  ByKey by_key_;
  std::map<RequestId, ByKey::iterator> by_request_;
};

}  // namespace tiffin::node
