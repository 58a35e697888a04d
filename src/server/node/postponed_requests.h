// Holds the requests that a node cannot serve until it has restored its drives, and joined its
// cluster if it has one. Until then it serves only KV blocks without hard pins, for which a miss is
// always a correct answer.
#pragma once

#include <functional>
#include <list>
#include <string>

#include "server/node/responder.h"

namespace tiffin::node {

class PostponedRequests {
 public:
  static constexpr std::size_t kMaxRequests = 4096;
  static constexpr std::size_t kMaxBytes = 64 * kMiB;

  struct Request {
    RequestId id;
    wire::Type type;
    std::string body;
  };

  // Whether the request could miss, replace or remove a value that is not restored yet.
  static bool needs_restored_drives(const wire::Frame& frame);
  // Whether any other request needs a member to know the other members.
  static bool needs_view(const wire::Frame& frame);

  Status add(SessionId session, const wire::Frame& frame);
  void cancel(RequestId id);
  void end_session(SessionId session);
  std::size_t count() const { return requests_.size(); }
  // Requires that there is one.
  Request take_oldest();

 private:
  void remove_if(const std::function<bool(RequestId)>& condition);

  std::list<Request> requests_;
  std::size_t bytes_ = 0;
};

}  // namespace tiffin::node
