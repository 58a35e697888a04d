// The HTTP client that calls etcd, the inference engine and the object store. It wraps libcurl, and
// follows no redirects.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tiffin/result.h"

struct curl_slist;  // NOLINT(readability-identifier-naming): libcurl's name.

namespace tiffin::http {

// Initializes libcurl once per process. It must have succeeded before a Client is constructed.
Status init_client_library();

// Adds "http://" to a URL that has no scheme, and removes trailing slashes.
std::string normalize_url(std::string url);
// Returns the URL's host, or an empty string if the URL is malformed, is neither http nor https, or
// may contain a password.
std::string url_host(const std::string& url);
// Percent-encodes all but the unreserved characters.
std::string url_encode(std::string_view text);
// Fails if libcurl is too old to sign requests to S3.
Status check_aws_signing();

// Makes libcurl sign a request with AWS Signature Version 4.
struct AwsSigning {
  std::string region;
  std::string service;
  std::string access_key;
  std::string secret_key;
};

struct ClientTlsOptions {
  std::string ca_file;    // If given, only the CAs in this PEM file are trusted.
  std::string cert_file;  // With `key_file`, the client's certificate.
  std::string key_file;
  // The PEM text of a certificate and its key. The client presents this certificate, and accepts
  // only a server that presents it too, whatever the server's name.
  std::string shared_certificate;
};

struct ClientRequest {
  std::string url;
  std::optional<std::string_view> body;  // With a body the method is POST, and otherwise GET.
  std::vector<std::string> headers;      // Each is "Name: value".
  ClientTlsOptions tls;
  std::size_t max_response_bytes = 0;
  std::chrono::milliseconds timeout{0};          // For the whole request. 0 means no limit.
  std::chrono::milliseconds connect_timeout{0};  // 0 means libcurl's default.
  bool loopback_only = false;                    // Checked after the host's name is resolved.
  bool force_http1 = false;
  bool use_proxy = false;  // Follows the environment's proxy settings.
  // Replaces GET or POST. The body is then not copied, and must outlive the request.
  std::string method;
  std::optional<AwsSigning> aws_signing;
  // If set, receives the body of a 206 response as it arrives, whatever its size. Returning false
  // aborts the request.
  std::function<bool(std::string_view)> on_partial_content;
};

struct ClientError {
  enum class Kind : std::uint8_t { kInternal, kNotLoopback, kTooLarge, kUntrusted, kNetwork };

  Kind kind;
  std::string reason;  // libcurl's explanation, made printable.
};

// Runs one request at a time, and keeps connections open for later requests. Destroying the client
// cancels its request and closes its connections. Not thread-safe.
class Client {
 public:
  Client();
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;
  ~Client();

  // Blocks until the request is done.
  void run(const ClientRequest& request);

  // To stream a response, call start(), and then advance() and wait() in turn until done(). Only
  // wait() blocks: it returns when advance() has work to do, or after `timeout`.
  void start(const ClientRequest& request);
  void advance();
  void wait(std::chrono::milliseconds timeout);

  bool done() const { return done_; }
  const std::optional<ClientError>& error() const { return error_; }
  // The response's status code, or 0 until it has arrived.
  long status() const;
  // Returns a header of the response, or an empty string. `name` is in lower case.
  std::string header(const std::string& name) const;
  // The bytes of both bodies that have been transferred so far.
  std::uint64_t transferred_bytes() const;
  // Returns the bytes of the body that have arrived since the last call.
  std::string take_body() { return std::exchange(body_, {}); }

 private:
  struct Callbacks;

  void* const multi_handle_;
  void* const easy_handle_;
  curl_slist* headers_ = nullptr;
  std::array<char, 256> error_buffer_{};
  std::size_t remaining_bytes_ = 0;  // How much more of the body is allowed.
  // Why a callback aborted the request. kNetwork if none did.
  ClientError::Kind abort_reason_ = ClientError::Kind::kNetwork;
  std::string body_;
  std::map<std::string, std::string> response_headers_;  // libcurl limits their size.
  std::function<bool(std::string_view)> on_partial_content_;
  std::optional<ClientError> error_;
  bool done_ = true;
};

}  // namespace tiffin::http
