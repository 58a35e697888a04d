// A blocking TCP connection for frames and payloads. One thread or fiber at a time may use it.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "protocol/transport/keyring.h"
#include "protocol/transport/messages.h"
#include "protocol/transport/network.h"
#include "protocol/transport/payload_transport.h"
#include "protocol/transport/tls.h"
#include "protocol/wire/stream.h"
#include "util/clock.h"

namespace tiffin::transport {

struct Timeouts {
  // Time spent transferring bytes, at kSlowestCopyBytesPerSecond or faster, extends the deadline.
  Time deadline = Time::max();
  // The longest time without progress.
  Clock::duration idle_timeout = kMaxTimeout;
  // Polled every 50 ms, on the thread that blocks.
  std::function<bool()> is_cancelled = nullptr;
};

// A frame that owns its body.
struct Message {
  Type type{};
  std::string body;
};

Error protocol_error(std::string_view peer);

// Decodes the reply in `message`, or returns the error that the peer sent instead.
template <class Reply>
Result<Reply> decode_reply(const Message& message, std::string_view peer) {
  if (message.type == Reply::kType) {
    if (auto reply = wire::decode<Reply>(message.body)) return std::move(*reply);
  } else if (message.type == wire::ErrorReply::kType) {
    if (const auto error = wire::decode<wire::ErrorReply>(message.body)) {
      return fail(error->code, "the node at {} returned an error: {}", peer,
                  printable(error->message));
    }
  }
  return protocol_error(peer);
}

class Connection {
 public:
  Connection(std::unique_ptr<Socket> socket, std::string peer);
  Connection(Fd socket, std::string peer)
      : Connection(adopt_socket(std::move(socket)), std::move(peer)) {}

  const std::string& peer() const { return peer_; }
  Socket& socket() const { return *socket_; }
  // True after a failure to send or receive. An ErrorReply does not break the connection.
  bool is_broken() const { return broken_; }
  bool is_encrypted() const { return cipher_ != nullptr; }
  Error mark_broken(Error error);
  // Set by the handshake, at the end that has accepted the connection.
  const Caller& caller() const { return caller_; }
  void set_caller(Caller caller) { caller_ = std::move(caller); }

  // Also restarts the idle timeout.
  void set_timeouts(Timeouts timeouts);
  // Breaks the connection if it has timed out or is cancelled. For a thread that blocks elsewhere.
  Status check_timeouts() { return check_timeouts(Clock::now()); }
  Clock::duration time_left() const { return effective_deadline() - Clock::now(); }

  Status send_frame(std::string frame);
  Result<Message> receive(std::size_t max_body_bytes = wire::kMaxBodyBytes);

  template <class Message>
  Status send(const Message& message) {
    return send_frame(wire::encode_frame(0, message));
  }

  template <class Reply>
  Result<Reply> receive_reply() {
    TIFFIN_LET(message, receive());
    return decode_reply<Reply>(message, peer_);
  }

  template <class Request>
  Result<typename Request::Reply> send_request(const Request& request) {
    TIFFIN_TRY(send(request));
    return receive_reply<typename Request::Reply>();
  }

  // These transfer a payload and its checksum. A checksum mismatch breaks the connection.
  Status send_payload(const Payload& payload);
  Status receive_payload(const Payload& payload);
  // These do the same in parts, for a payload that is not empty. A part must end with a value, or
  // at a multiple of kMaxMessageBytes within one. The next part lists the rest of a split value as
  // a value of its own.
  Status send_part(const Payload& part, kernels::RunningHash& checksum);
  Status send_checksum(const kernels::RunningHash& checksum) {
    return send(Checksum{checksum.value()});
  }
  Status receive_part(const Payload& part, kernels::RunningHash& checksum);
  Status verify_checksum(const kernels::RunningHash& checksum);

  void install(std::unique_ptr<Tls> cipher) { cipher_ = std::move(cipher); }
  void install(std::unique_ptr<PayloadTransport> transport) { transport_ = std::move(transport); }
  wire::Stream into_stream() && {
    return wire::Stream(std::move(socket_->descriptor), std::move(cipher_));
  }

  // The rest is for transports and the handshake. The first two modify `iovecs`.
  Status write_all(std::span<iovec> iovecs);
  Status read_all(std::span<iovec> iovecs);
  // Sends with sendfile, without a copy. The connection must not be encrypted.
  Status send_from_file(iovec iov, const Payload::BackingFile& backing);
  // Blocks until the socket has one of poll's `events`, the transport has work, or it is `wake_by`.
  // Returns the socket's events.
  Result<short> wait_for_events(short events, Time wake_by = Time::max());
  // Fails if the connection has timed out or is cancelled.
  Status record_progress(std::uint64_t bytes);

 private:
  template <class SystemCall>
  Status transfer_all(std::span<iovec> iovecs, short events, SystemCall system_call);
  Time effective_deadline() const;
  Status check_timeouts(Time now);

  std::unique_ptr<Socket> socket_;
  std::string peer_;
  Caller caller_;
  std::unique_ptr<Tls> cipher_;
  std::unique_ptr<PayloadTransport> transport_;
  Timeouts timeouts_;
  Time started_ = Clock::now();
  Time last_progress_ = started_;
  Time last_cancel_check_ = started_;
  std::uint64_t transferred_bytes_ = 0;
  std::uint64_t bytes_since_wait_ = 0;
  bool broken_ = false;
};

}  // namespace tiffin::transport
