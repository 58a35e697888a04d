// The interface for the requests that a standalone node and a cluster member serve differently.
// StandaloneHandler and ClusterHandler implement it.
#pragma once

#include "protocol/wire/block_messages.h"
#include "server/locked_store.h"
#include "server/node/responder.h"

namespace tiffin::node {

class RequestHandler {
 public:
  virtual ~RequestHandler() = default;

  // Each either responds, now or later, or returns the error that the caller responds with. `body`
  // is the encoded request; like the decoded one, it is valid only during the call.
  virtual Status serve(RequestId request, const wire::Commit& commit, std::string_view body)
      TIFFIN_REQUIRES(store_mutex) = 0;
  virtual Status serve(RequestId request, const wire::Find& find, std::string_view body)
      TIFFIN_REQUIRES(store_mutex) = 0;
  virtual Status serve(RequestId request, const wire::Remove& remove, std::string_view body)
      TIFFIN_REQUIRES(store_mutex) = 0;
  virtual Status serve(RequestId request, const wire::SetPin& set_pin, std::string_view body)
      TIFFIN_REQUIRES(store_mutex) = 0;
  virtual Status serve(RequestId request, const wire::Lease& lease, std::string_view body)
      TIFFIN_REQUIRES(store_mutex) = 0;
  virtual Status serve(RequestId request, const wire::EndLease& end, std::string_view body)
      TIFFIN_REQUIRES(store_mutex) = 0;
  virtual Status serve(RequestId request, const wire::Wait& wait, std::string_view body)
      TIFFIN_REQUIRES(store_mutex) = 0;
  virtual Status serve(RequestId request, const wire::Invalidate& invalidate, std::string_view body)
      TIFFIN_REQUIRES(store_mutex) = 0;
  virtual Status serve(RequestId request, const wire::List& list, std::string_view body)
      TIFFIN_REQUIRES(store_mutex) = 0;
  virtual Status serve(RequestId request, const wire::ListNamespaces& list, std::string_view body)
      TIFFIN_REQUIRES(store_mutex) = 0;
  virtual Status serve(RequestId request, const wire::Flush& flush, std::string_view body)
      TIFFIN_REQUIRES(store_mutex) = 0;
  virtual Status serve(RequestId request, const wire::ListNodes& list_nodes, std::string_view body)
      TIFFIN_REQUIRES(store_mutex) = 0;
  virtual Status serve(RequestId request, const wire::Drain& drain, std::string_view body)
      TIFFIN_REQUIRES(store_mutex) = 0;
  virtual Status serve(RequestId request, const wire::RestoreHidden& restore, std::string_view body)
      TIFFIN_REQUIRES(store_mutex) = 0;

  // Only a cluster member serves these four.
  virtual Status serve(RequestId /*request*/, const wire::FindBlocks& /*find*/,
                       std::string_view /*body*/) TIFFIN_REQUIRES(store_mutex) {
    return no_cluster_error();
  }
  virtual Status serve(RequestId /*request*/, const wire::LeaseBlocks& /*lease*/,
                       std::string_view /*body*/) TIFFIN_REQUIRES(store_mutex) {
    return no_cluster_error();
  }
  virtual Status serve(RequestId /*request*/, const wire::PullBlocks& /*pull*/,
                       std::string_view /*body*/) TIFFIN_REQUIRES(store_mutex) {
    return no_cluster_error();
  }
  virtual Status serve(RequestId /*request*/, const wire::CheckNamespace& /*check*/,
                       std::string_view /*body*/) TIFFIN_REQUIRES(store_mutex) {
    return no_cluster_error();
  }

  virtual void cancel(RequestId request) TIFFIN_REQUIRES(store_mutex) = 0;
  virtual void end_session(SessionId session) TIFFIN_REQUIRES(store_mutex) = 0;
  virtual Stats stats() TIFFIN_REQUIRES(store_mutex) = 0;
  virtual std::size_t key_waiter_count() TIFFIN_REQUIRES(store_mutex) = 0;

 private:
  static Error no_cluster_error() {
    return invalid("the request needs a cluster; start the node with --etcd");
  }
};

}  // namespace tiffin::node
