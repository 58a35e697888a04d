// Serves the requests of a node that is in no cluster, from its own store and on the event loop.
#pragma once

#include "server/node/network.h"
#include "server/node/request_handler.h"
#include "server/node/waits.h"
#include "server/node/writes.h"

namespace tiffin::node {

class StandaloneHandler final : public RequestHandler {
 public:
  StandaloneHandler(LockedStore& desk, const Identity& identity, Writes& writes, Mailbox& mailbox)
      : desk_(desk),
        identity_(identity),
        writes_(writes),
        mailbox_(mailbox),
        waits_(desk, mailbox) {}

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
  Status serve(RequestId request, const wire::Flush& flush, std::string_view body) override
      TIFFIN_REQUIRES(store_mutex);
  Status serve(RequestId request, const wire::ListNodes& list_nodes, std::string_view body) override
      TIFFIN_REQUIRES(store_mutex);
  Status serve(RequestId request, const wire::Drain& drain, std::string_view body) override
      TIFFIN_REQUIRES(store_mutex);
  Status serve(RequestId request, const wire::RestoreHidden& restore,
               std::string_view body) override TIFFIN_REQUIRES(store_mutex);

  void cancel(RequestId request) override { waits_.cancel(request); }
  void end_session(SessionId session) override { waits_.end_session(session); }
  Stats stats() override { return {}; }
  std::size_t waits_for_keys() override { return waits_.count(); }

 private:
  LockedStore& desk_;
  const Identity& identity_;
  Writes& writes_;
  Mailbox& mailbox_;
  Waits waits_;
};

}  // namespace tiffin::node
