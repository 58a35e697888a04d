// A blocking TCP connection for frames and payloads. One thread at a time may use it.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "protocol/transport/carrier.h"
#include "protocol/transport/messages.h"
#include "protocol/transport/tls.h"
#include "protocol/wire/stream.h"
#include "util/clock.h"

namespace tiffin::net {

// The limits on a connection's blocking calls.
struct Patience {
  // Time spent transferring bytes, at kSlowestCopyBytesPerSecond or faster, extends the deadline.
  Time until = Time::max();
  // The longest time without progress.
  Clock::duration silence = kMaxTimeout;
  // Polled every 50 ms, on the thread that blocks.
  std::function<bool()> given_up = nullptr;
};

// A frame that owns its body.
struct Letter {
  Type type{};
  std::string body;
};

Error malformed(std::string_view peer);

// Decodes the reply in `message`, or returns the error that the peer sent instead.
template <class Reply>
Result<Reply> open_reply(const Letter& letter, std::string_view peer) {
  if (letter.type == Reply::kType) {
    if (auto reply = wire::decode<Reply>(letter.body)) return std::move(*reply);
  } else if (letter.type == wire::Refusal::kType) {
    if (const auto refusal = wire::decode<wire::Refusal>(letter.body)) {
      return fail(refusal->code, "the node at {} returned an error: {}", peer,
                  printable(refusal->message));
    }
  }
  return malformed(peer);
}

class Link {
 public:
  Link(Fd socket, std::string peer);

  const std::string& peer() const { return peer_; }
  const Fd& socket() const { return socket_; }
  // True after a failure to send or receive. An ErrorReply does not break the connection.
  bool is_broken() const { return broken_; }
  bool is_encrypted() const { return cipher_ != nullptr; }
  Error fail_for_good(Error error);

  // Also restarts the idle timeout.
  void be_patient(Patience patience);
  // Breaks the connection if it has timed out or is cancelled. For a thread that blocks elsewhere.
  Status check_patience() { return check_patience(Clock::now()); }
  Clock::duration time_left() const { return limit() - Clock::now(); }

  Status send_frame(std::string frame);
  Result<Letter> receive(std::size_t max_body_bytes = wire::kMaxBodyBytes);

  template <class Message>
  Status send(const Message& message) {
    return send_frame(wire::frame_of(0, message));
  }

  template <class Reply>
  Result<Reply> await() {
    TIFFIN_LET(letter, receive());
    return open_reply<Reply>(letter, peer_);
  }

  template <class Request>
  Result<typename Request::Reply> ask(const Request& request) {
    TIFFIN_TRY(send(request));
    return await<typename Request::Reply>();
  }

  // These transfer a payload and its checksum. A checksum mismatch breaks the connection.
  Status send_payload(const Payload& payload);
  Status receive_payload(const Payload& payload);
  // These do the same in parts, for a payload that is not empty. A part must end with a value, or
  // at a multiple of kMaxMessageBytes within one. The next part lists the rest of a split value as
  // a value of its own.
  Status send_part(const Payload& part, kernels::RunningHash& sum);
  Status send_checksum(const kernels::RunningHash& sum) { return send(Checksum{sum.value()}); }
  Status receive_part(const Payload& part, kernels::RunningHash& sum);
  Status verify_checksum(const kernels::RunningHash& sum);

  void use(std::unique_ptr<Tls> cipher) { cipher_ = std::move(cipher); }
  void use(std::unique_ptr<Carrier> carrier) { carrier_ = std::move(carrier); }
  wire::Stream into_stream() && { return wire::Stream(std::move(socket_), std::move(cipher_)); }

  // The rest is for transports and the handshake. The first two modify `iovecs`.
  Status write_all(std::span<iovec> stretches);
  Status read_all(std::span<iovec> stretches);
  // Sends with sendfile, without a copy. The connection must not be encrypted.
  Status lend(iovec stretch, const Payload::Backing& backing);
  // Blocks until the socket has one of poll's `events`, the transport has work, or it is `wake_by`.
  // Returns the socket's events.
  Result<short> sleep(short events, Time wake_by = Time::max());
  // Fails if the connection has timed out or is cancelled.
  Status note_progress(std::uint64_t bytes);

 private:
  template <class Move>
  Status move_all(std::span<iovec> stretches, short events, Move move);
  Time limit() const;
  Status check_patience(Time now);

  Fd socket_;
  std::string peer_;
  std::unique_ptr<Tls> cipher_;
  std::unique_ptr<Carrier> carrier_;
  Patience patience_;
  Time began_ = Clock::now();
  Time last_progress_ = began_;
  Time last_asked_ = began_;
  std::uint64_t moved_bytes_ = 0;
  bool broken_ = false;
};

}  // namespace tiffin::net
