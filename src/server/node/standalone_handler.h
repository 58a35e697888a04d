// Serves the requests of a node that is in no cluster, from its own store and on the event loop.
#pragma once

#include "server/node/key_waiters.h"
#include "server/node/network.h"
#include "server/node/pending_writes.h"
#include "server/node/request_handler.h"

namespace tiffin::node {

class StandaloneHandler final : public RequestHandler {
 public:
  StandaloneHandler(LockedStore& locked_store, const Identity& identity, PendingWrites& writes,
                    Responder& responder)
      : locked_store_(locked_store),
        identity_(identity),
        writes_(writes),
        responder_(responder),
        key_waiters_(locked_store, responder) {}

  Status serve(RequestId request, const wire::Commit& commit, std::string_view body) override
      TIFFIN_REQUIRES(store_mutex);
  Status serve(RequestId request, const wire::Find& find, std::string_view body) override
      TIFFIN_REQUIRES(store_mutex);
  Status serve(RequestId request, const wire::Remove& remove, std::string_view body) override
      TIFFIN_REQUIRES(store_mutex);
  Status serve(RequestId request, const wire::SetPin& set_pin, std::string_view body) override
      TIFFIN_REQUIRES(store_mutex);
  Status serve(RequestId request, const wire::Lease& lease, std::string_view body) override
      TIFFIN_REQUIRES(store_mutex);
  Status serve(RequestId request, const wire::EndLease& end, std::string_view body) override
      TIFFIN_REQUIRES(store_mutex);
  Status serve(RequestId request, const wire::Wait& wait, std::string_view body) override
      TIFFIN_REQUIRES(store_mutex);
  Status serve(RequestId request, const wire::Invalidate& invalidate,
               std::string_view body) override TIFFIN_REQUIRES(store_mutex);
  Status serve(RequestId request, const wire::List& list, std::string_view body) override
      TIFFIN_REQUIRES(store_mutex);
  Status serve(RequestId request, const wire::ListNamespaces& list, std::string_view body) override
      TIFFIN_REQUIRES(store_mutex);
  Status serve(RequestId request, const wire::Flush& flush, std::string_view body) override
      TIFFIN_REQUIRES(store_mutex);
  Status serve(RequestId request, const wire::ListNodes& list_nodes, std::string_view body) override
      TIFFIN_REQUIRES(store_mutex);
  Status serve(RequestId request, const wire::Drain& drain, std::string_view body) override
      TIFFIN_REQUIRES(store_mutex);
  Status serve(RequestId request, const wire::RestoreHidden& restore,
               std::string_view body) override TIFFIN_REQUIRES(store_mutex);

  void cancel(RequestId request) override { key_waiters_.cancel(request); }
  void end_session(SessionId session) override { key_waiters_.end_session(session); }
  Stats stats() override { return {}; }
  std::size_t key_waiter_count() override { return key_waiters_.count(); }

 private:
  // Calls `serve_part` with the first index and the size of each few of `count` items, in as many
  // turns of the event loop as that takes, and then calls `finish`.
  void serve_in_parts(std::size_t count, std::function<void(std::size_t, std::size_t)> serve_part,
                      std::function<void()> finish) TIFFIN_REQUIRES(store_mutex);
  // The same for the keys of a request. Both functions get the request and its reply so far.
  template <class Request, class ServeKeys, class Finish>
  void serve_keys(const Request& request, std::string_view body, ServeKeys serve_some,
                  Finish finish) TIFFIN_REQUIRES(store_mutex);
  void commit_part(const cluster::PendingPut& put, std::span<const store::Slot> slots,
                   wire::Outcomes& reply, std::vector<std::string>& at_risk)
      TIFFIN_REQUIRES(store_mutex);

  LockedStore& locked_store_;
  const Identity& identity_;
  PendingWrites& writes_;
  Responder& responder_;
  KeyWaiters key_waiters_;
};

}  // namespace tiffin::node
