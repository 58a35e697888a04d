// Stream sends and receives frames over a non-blocking socket. It is not thread-safe.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "protocol/wire/codec.h"
#include "util/fd.h"

namespace tiffin::wire {

// Encrypts a stream. Both calls behave as send and recv do on the socket.
class Cipher {
 public:
  virtual ~Cipher() = default;
  virtual ssize_t send(const void* bytes, std::size_t size) = 0;
  virtual ssize_t receive(void* buffer, std::size_t size) = 0;
};

class Stream {
 public:
  explicit Stream(Fd socket, std::unique_ptr<Cipher> cipher = nullptr)
      : socket_(std::move(socket)), cipher_(std::move(cipher)) {}

  const Fd& socket() const { return socket_; }

  template <class Message>
  void queue(std::uint64_t id, const Message& message) {
    append_frame(outgoing_, id, message);
  }
  void queue_encoded(std::string_view frames) { outgoing_ += frames; }
  std::size_t queued_bytes() const { return outgoing_.size() - sent_; }

  // Sends as much as the socket accepts, with any `descriptors`. Returns false if the peer is gone.
  bool flush(std::span<const int> descriptors = {});

  // Reads a bounded amount, and appends any descriptors. Returns false at the end of the stream.
  bool receive(std::vector<Fd>* descriptors = nullptr);

  // Returns the next complete frame, which is valid until receive() is called.
  std::optional<Frame> next_frame();
  bool has_unparsed_bytes() const { return parsed_ < received_; }
  // The peer announced a frame beyond the limit; nothing after it can be read.
  bool oversized() const { return oversized_; }

 private:
  void reserve_receive_buffer();

  Fd socket_;
  std::unique_ptr<Cipher> cipher_;
  std::string outgoing_;
  std::size_t sent_ = 0;
  std::vector<char> incoming_;
  std::size_t parsed_ = 0;
  std::size_t received_ = 0;
  bool oversized_ = false;
};

}  // namespace tiffin::wire
