#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <utility>

#include "wire/messages.h"

namespace tiffin::node {

using SessionId = std::uint64_t;

// A session and the id of one of its requests.
using RequestId = std::pair<SessionId, std::uint64_t>;

// Takes answers to the sessions that asked.
class Mailbox {
 public:
  using Deliver = std::function<void(SessionId, std::string_view frame)>;
  explicit Mailbox(Deliver deliver) : deliver_(std::move(deliver)) {}

  template <class Message>
  void answer(RequestId request, const Message& message) {
    frame_.clear();
    wire::append_frame(frame_, request.second, message);
    deliver_(request.first, frame_);
  }

  // For an answer that waits for the disk: gives `message`, or the error that it is called with.
  template <class Message>
  std::function<void(Status)> later(RequestId request, Message message) {
    return [this, request, message = std::move(message)](const Status& status) {
      if (status.ok()) return answer(request, message);
      answer(request, wire::Refusal{status.error().code, status.error().message});
    };
  }

 private:
  Deliver deliver_;
  std::string frame_;
};

// The part of a map by RequestId that belongs to one session.
template <class Map>
auto requests_of(Map& map, SessionId session) {
  return std::pair(map.lower_bound({session, 0}), map.lower_bound({session + 1, 0}));
}

}  // namespace tiffin::node
