// TLS 1.3 with a key that both ends derive from the token, so there are no certificates to keep.
#pragma once

#include <memory>
#include <string>

#include "wire/stream.h"

struct ssl_st;

namespace tiffin::net {

class Tls final : public wire::Cipher {
 public:
  enum class Step : std::uint8_t { kDone, kWantsToRead, kWantsToWrite, kFailed };

  static Result<std::unique_ptr<Tls>> create(int socket, std::string key, bool is_server);
  Tls(int socket, std::string key) : socket_(socket), key_(std::move(key)) {}
  Tls(const Tls&) = delete;
  Tls& operator=(const Tls&) = delete;
  ~Tls() override;

  Step shake_hands();
  ssize_t send(const void* bytes, std::size_t size) override;
  ssize_t receive(void* space, std::size_t size) override;

  int socket() const { return socket_; }
  const std::string& key() const { return key_; }

 private:
  ssize_t failure(int result) const;

  int socket_;
  std::string key_;
  ssl_st* ssl_ = nullptr;
};

}  // namespace tiffin::net
