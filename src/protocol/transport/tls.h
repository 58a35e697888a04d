// TLS 1.3 with a pre-shared key that both ends derive from the token. It needs no certificates.
#pragma once

#include <sys/uio.h>

#include <memory>
#include <span>
#include <string>

#include "protocol/wire/stream.h"

struct ssl_st;

namespace tiffin::transport {

class Tls final : public wire::Cipher {
 public:
  enum class Step : std::uint8_t { kDone, kWantsToRead, kWantsToWrite, kFailed };

  static Result<std::unique_ptr<Tls>> create(int socket, std::string key, bool is_server);
  Tls(int socket, std::string key) : socket_(socket), key_(std::move(key)) {}
  Tls(const Tls&) = delete;
  Tls& operator=(const Tls&) = delete;
  ~Tls() override;

  // Makes receive() read many records at once. It may then have data while the socket is empty, so
  // the owner must call it before polling. Call this before the handshake.
  void read_ahead();
  Step continue_handshake();
  // Behaves as sendmsg does.
  ssize_t send_all(std::span<const iovec> iovecs);
  ssize_t send(const void* bytes, std::size_t size) override;
  ssize_t receive(void* buffer, std::size_t size) override;

  int socket() const { return socket_; }
  bool has_more_to_send() const { return has_more_to_send_; }
  const std::string& key() const { return key_; }

 private:
  ssize_t failure(int result) const;

  int socket_;
  std::string key_;
  ssl_st* ssl_ = nullptr;
  bool has_more_to_send_ = false;  // Whether more follows the record that is being written.
};

}  // namespace tiffin::transport
