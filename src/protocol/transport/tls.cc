#include "protocol/transport/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>

namespace tiffin::transport {
namespace {

constexpr std::array<unsigned char, 6> kIdentity{'t', 'i', 'f', 'f', 'i', 'n'};

// The most that TLS puts in one record.
constexpr std::size_t kRecordBytes = SSL3_RT_MAX_PLAIN_LENGTH;
constexpr std::size_t kReadAheadBytes = 8 * kRecordBytes;

const Tls& tls_of(BIO* bio) { return *static_cast<const Tls*>(::BIO_get_data(bio)); }

int set_retry_flags(BIO* bio, ssize_t count, int direction) {
  BIO_clear_retry_flags(bio);
  if (count < 0 && (errno == EAGAIN || errno == EINTR)) {
    ::BIO_set_flags(bio, direction | BIO_FLAGS_SHOULD_RETRY);
  }
  return static_cast<int>(count);
}

// OpenSSL's own socket BIO would raise SIGPIPE in the application.
BIO_METHOD* make_socket_method() {
  BIO_METHOD* const method = ::BIO_meth_new(BIO_TYPE_SOURCE_SINK, "tiffin");
  ::BIO_meth_set_write(method, [](BIO* bio, const char* bytes, int size) {
    // Without MSG_MORE each record would go through the network stack as a segment of its own.
    const int flags = MSG_NOSIGNAL | (tls_of(bio).has_more_to_send() ? MSG_MORE : 0);
    return set_retry_flags(
        bio, ::send(tls_of(bio).socket(), bytes, static_cast<std::size_t>(size), flags),
        BIO_FLAGS_WRITE);
  });
  ::BIO_meth_set_read(method, [](BIO* bio, char* buffer, int size) {
    return set_retry_flags(bio,
                           ::recv(tls_of(bio).socket(), buffer, static_cast<std::size_t>(size), 0),
                           BIO_FLAGS_READ);
  });
  ::BIO_meth_set_ctrl(
      method, [](BIO*, int command, long, void*) { return command == BIO_CTRL_FLUSH ? 1L : 0L; });
  return method;
}

SSL_SESSION* shared_session(SSL* ssl) {
  constexpr std::array<unsigned char, 2> kAes128GcmSha256{0x13, 0x01};
  const std::string& key = static_cast<const Tls*>(SSL_get_app_data(ssl))->key();
  SSL_SESSION* const session = ::SSL_SESSION_new();
  if (session == nullptr) return nullptr;
  ::SSL_SESSION_set1_master_key(session, reinterpret_cast<const unsigned char*>(key.data()),
                                key.size());
  ::SSL_SESSION_set_cipher(session, ::SSL_CIPHER_find(ssl, kAes128GcmSha256.data()));
  ::SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION);
  return session;
}

SSL_CTX* make_context() {
  SSL_CTX* const context = ::SSL_CTX_new(::TLS_method());
  if (context == nullptr) return nullptr;
  SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION);
  ::SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256");
  ::SSL_CTX_set_num_tickets(context, 0);
  SSL_CTX_set_mode(context, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER);
  ::SSL_CTX_set_psk_use_session_callback(
      context, [](SSL* ssl, const EVP_MD*, const unsigned char** identity, std::size_t* size,
                  SSL_SESSION** session) {
        *identity = kIdentity.data();
        *size = kIdentity.size();
        *session = shared_session(ssl);
        return *session != nullptr ? 1 : 0;
      });
  ::SSL_CTX_set_psk_find_session_callback(
      context, [](SSL* ssl, const unsigned char*, std::size_t, SSL_SESSION** session) {
        *session = shared_session(ssl);
        return *session != nullptr ? 1 : 0;
      });
  return context;
}

}  // namespace

Result<std::unique_ptr<Tls>> Tls::create(int socket, std::string key, bool is_server) {
  static SSL_CTX* const context = make_context();
  static const BIO_METHOD* const method = make_socket_method();
  auto tls = std::make_unique<Tls>(socket, std::move(key));
  tls->ssl_ = context != nullptr ? ::SSL_new(context) : nullptr;
  BIO* const bio = tls->ssl_ != nullptr ? ::BIO_new(method) : nullptr;
  if (bio == nullptr)
    return fail(Code::kUnavailable, "OpenSSL cannot start TLS 1.3; check its setup");
  ::BIO_set_data(bio, tls.get());
  ::BIO_set_init(bio, 1);
  ::SSL_set_bio(tls->ssl_, bio, bio);
  SSL_set_app_data(tls->ssl_, tls.get());
  // The client trusts no authority, so it rejects a server that offers a certificate, not the key.
  if (!is_server) ::SSL_set_verify(tls->ssl_, SSL_VERIFY_PEER, nullptr);
  (is_server ? ::SSL_set_accept_state : ::SSL_set_connect_state)(tls->ssl_);
  return tls;
}

Tls::~Tls() { ::SSL_free(ssl_); }

void Tls::read_ahead() {
  ::SSL_set_read_ahead(ssl_, 1);
  ::SSL_set_default_read_buffer_len(ssl_, kReadAheadBytes);
}

Tls::Step Tls::continue_handshake() {
  ::ERR_clear_error();
  switch (::SSL_get_error(ssl_, ::SSL_do_handshake(ssl_))) {
    case SSL_ERROR_NONE:
      return Step::kDone;
    case SSL_ERROR_WANT_READ:
      return Step::kWantsToRead;
    case SSL_ERROR_WANT_WRITE:
      return Step::kWantsToWrite;
    default:
      ::ERR_clear_error();
      return Step::kFailed;
  }
}

ssize_t Tls::send_all(std::span<const iovec> iovecs) {
  ::ERR_clear_error();
  std::size_t sent = 0;
  for (const iovec& iov : iovecs) {
    for (std::size_t i = 0, count = 0; i < iov.iov_len; i += count, sent += count) {
      const std::size_t size = std::min(iov.iov_len - i, kRecordBytes);
      has_more_to_send_ = i + size < iov.iov_len || &iov != &iovecs.back();
      const int result =
          ::SSL_write_ex(ssl_, static_cast<const char*>(iov.iov_base) + i, size, &count);
      has_more_to_send_ = false;
      if (result != 1) return sent > 0 ? static_cast<ssize_t>(sent) : failure(result);
    }
  }
  return static_cast<ssize_t>(sent);
}

ssize_t Tls::send(const void* bytes, std::size_t size) {
  const iovec all{const_cast<void*>(bytes), size};
  return send_all({&all, 1});
}

ssize_t Tls::receive(void* buffer, std::size_t size) {
  ::ERR_clear_error();
  std::size_t count = 0;
  const int result = ::SSL_read_ex(ssl_, buffer, size, &count);
  return result == 1 ? static_cast<ssize_t>(count) : failure(result);
}

ssize_t Tls::failure(int result) const {
  const int cause = ::SSL_get_error(ssl_, result);
  ::ERR_clear_error();
  errno = cause == SSL_ERROR_WANT_READ || cause == SSL_ERROR_WANT_WRITE ? EAGAIN : ECONNRESET;
  return -1;
}

}  // namespace tiffin::transport
