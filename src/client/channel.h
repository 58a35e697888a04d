// Channel multiplexes the requests of many threads over one socket.
//
// There is no reader thread, which would add a wake-up to every round trip. One of the waiting
// threads reads for all of them, and passes that role on when its own reply has arrived.
#pragma once

#include <atomic>
#include <list>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>

#include "client/deadline.h"
#include "protocol/wire/messages.h"
#include "protocol/wire/stream.h"
#include "util/thread.h"

namespace tiffin::client {

class Channel {
 public:
  // A request whose reply has not been taken yet. Destroying it drops the reply.
  class PendingRequest {
   public:
    PendingRequest() = default;
    PendingRequest(const PendingRequest&) = delete;
    PendingRequest& operator=(const PendingRequest&) = delete;
    ~PendingRequest();

    // Makes the request fail as kStoreFull as soon as the node reports that it is blocked.
    bool fails_if_blocked = false;

   private:
    friend class Channel;

    Channel* channel_ = nullptr;  // Set while the channel refers to this object.
    std::uint64_t id_ = 0;
    ConditionVariable changed_;
    std::optional<wire::Type> reply_;
    std::string body_;
    bool is_blocked_ = false;
    Clock::duration credit_{};
  };

  Channel(wire::Stream stream, EventFd wake) : stream_(std::move(stream)), wake_(std::move(wake)) {}
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel();

  std::uint64_t new_id() { return ++last_id_; }

  // After a failure the node may still execute the request, so send it a Cancel. A request that was
  // blocked until the deadline fails as kStoreFull.
  template <class Request>
  Result<typename Request::Reply> send_request(std::uint64_t id, const Request& request,
                                               const Deadline& deadline,
                                               std::string_view awaited = kAwaitingNode) {
    PendingRequest pending;
    TIFFIN_TRY(queue_request(pending, id, request));
    return await_reply<typename Request::Reply>(pending, deadline, awaited);
  }

  // The steps of send_request(), with which one thread can have several requests in flight. Queued
  // requests go out together, at the latest in the next flush() or await_reply().
  template <class Request>
  Status queue_request(PendingRequest& pending, std::uint64_t id, const Request& request) {
    return queue_frame(pending, id, wire::encode_frame(id, request));
  }
  void flush();
  template <class Reply>
  Result<Reply> await_reply(PendingRequest& pending, const Deadline& deadline,
                            std::string_view awaited = kAwaitingNode) {
    TIFFIN_LET(body, await_body(pending, Reply::kType, deadline, awaited));
    auto reply = wire::decode<Reply>(body);
    if (!reply) return malformed_reply();
    return std::move(*reply);
  }

  // Never blocks, and ignores any reply.
  template <class Message>
  void send(const Message& message) {
    send_one_way(wire::encode_frame(new_id(), message));
  }

  // Like send(), but saves a system call by going out with the next frame. The message is dropped
  // if the node has stalled.
  template <class Message>
  void send_buffered(const Message& message) {
    queue_one_way(wire::encode_frame(new_id(), message));
  }

  // Fails all pending and later requests with `reason`. send() still works.
  void fail_requests(const Error& reason);
  bool has_failed() const { return has_failed_.load(std::memory_order_relaxed); }
  // The error that requests now fail with, if any.
  std::optional<Error> failure();
  bool peer_hung_up() const;
  const Fd& socket() const { return stream_.socket(); }

  static Error malformed_reply();
  static Error disconnected_error();

 private:
  using Lock = std::unique_lock<std::mutex>;

  Status queue_frame(PendingRequest& pending, std::uint64_t id, std::string_view frame);
  Result<std::string> await_body(PendingRequest& pending, wire::Type expected,
                                 const Deadline& deadline, std::string_view awaited);
  void send_one_way(std::string_view frame);
  void queue_one_way(std::string_view frame);
  void flush_in_background();

  // The caller of these holds `mutex_`.
  void write_frame(std::string_view frame);
  void wait_until(Lock& lock, PendingRequest& pending, Time until,
                  const std::function<bool()>& is_done);
  void poll_socket(Lock& lock, Time until);
  // Only the reading thread calls this, without the mutex. Returns whether a descriptor is ready.
  bool spin_until_ready(std::span<pollfd> watched);
  void dispatch_frame(const wire::Frame& frame);
  void mark_disconnected(const Error& reason);
  void set_failure(const Error& reason);

  std::atomic<std::uint64_t> last_id_ = 0;
  std::atomic<bool> has_failed_ = false;
  Time next_spin_;  // Belongs to the reading thread.

  std::mutex mutex_;  // Guards all below.
  wire::Stream stream_;
  EventFd wake_;  // Interrupts the thread that reads.
  std::unordered_map<std::uint64_t, PendingRequest*> pending_;
  std::list<PendingRequest*> waiters_;
  bool has_reader_ = false;
  std::optional<Error> failure_;
  bool disconnected_ = false;
  // Runs only while one-way messages are unsent because the node has stalled.
  Thread flusher_;
  bool flushing_ = false;
};

}  // namespace tiffin::client
