// Identifies sessions and requests, and routes each response to the session that made the request.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <utility>

#include "protocol/wire/messages.h"
#include "server/locked_store.h"

namespace tiffin::node {

using SessionId = std::uint64_t;

// Marks a session of a client on the network. The other bits of its id are random, because a Write
// on another connection identifies the session by that id.
inline constexpr SessionId kNetworkSessionBit = SessionId{1} << 61U;
inline bool is_on_network(SessionId session) { return session >= kNetworkSessionBit; }

// A session and the id of one of its requests.
using RequestId = std::pair<SessionId, std::uint64_t>;

inline wire::Outcome outcome_of(bool yes) { return yes ? wire::Outcome::kYes : wire::Outcome::kNo; }

class Responder {
 public:
  using Deliver = std::function<void(SessionId, std::string_view frame)>;
  Responder(Deliver deliver, std::function<void()> flush)
      : deliver_(std::move(deliver)), flush_(std::move(flush)) {}

  // Sends the queued responses. The event loop does this itself before it sleeps.
  void flush() TIFFIN_REQUIRES(store_mutex) { flush_(); }

  // The rest of a request that takes several turns of the event loop. Each call does a bounded part
  // of it, and returns true after the last. The session's later requests wait until then.
  using Continuation = std::function<bool()>;
  // For the request that is being served.
  void continue_later(Continuation rest) { continuation_ = std::move(rest); }
  Continuation take_continuation() { return std::exchange(continuation_, nullptr); }

  template <class Message>
  void respond(RequestId request, const Message& message) TIFFIN_REQUIRES(store_mutex) {
    frame_.clear();
    wire::append_frame(frame_, request.second, message);
    deliver_(request.first, frame_);
  }

  void respond_with_error(RequestId request, const Error& error) TIFFIN_REQUIRES(store_mutex) {
    respond(request, wire::ErrorReply{error.code, error.message});
  }

  // Returns a callback for the disk tier that responds with `message`, or with the error that the
  // callback receives.
  template <class Message>
  std::function<void(Status)> respond_later(RequestId request, Message message) {
    return [this, request, message = std::move(message)](const Status& status) {
      store_mutex.assert_held();
      if (status.ok()) return respond(request, message);
      respond_with_error(request, status.error());
    };
  }

 private:
  Deliver deliver_;
  std::function<void()> flush_;
  std::string frame_;
  Continuation continuation_;
};

// Returns the range of one session's entries in a map that is keyed by RequestId.
template <class Map>
auto requests_of(Map& map, SessionId session) {
  return std::pair(map.lower_bound({session, 0}), map.lower_bound({session + 1, 0}));
}

}  // namespace tiffin::node
