#include "protocol/http/client.h"

#include <curl/curl.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <memory>

#include "util/errors.h"

namespace tiffin::http {
namespace {

using Kind = ClientError::Kind;

bool is_loopback_address(const curl_sockaddr& address) {
  if (address.family == AF_INET) {
    const auto& ipv4 = reinterpret_cast<const sockaddr_in&>(address.addr).sin_addr;
    return ntohl(ipv4.s_addr) >> 24U == IN_LOOPBACKNET;
  }
  const auto& ipv6 = reinterpret_cast<const sockaddr_in6&>(address.addr).sin6_addr;
  return address.family == AF_INET6 && IN6_IS_ADDR_LOOPBACK(&ipv6);
}

void set_tls_options(CURL* handle, const ClientTlsOptions& tls) {
  const auto set_file = [&](CURLoption option, const std::string& file) {
    if (!file.empty()) ::curl_easy_setopt(handle, option, file.c_str());
  };
  set_file(CURLOPT_CAINFO, tls.ca_file);
  set_file(CURLOPT_SSLCERT, tls.cert_file);
  set_file(CURLOPT_SSLKEY, tls.key_file);
  // libcurl would also trust the system's folder of CAs.
  if (!tls.ca_file.empty()) ::curl_easy_setopt(handle, CURLOPT_CAPATH, nullptr);
  if (tls.shared_certificate.empty()) return;
  std::string pem = tls.shared_certificate;
  curl_blob blob{pem.data(), pem.size(), CURL_BLOB_COPY};
  for (const CURLoption option : {CURLOPT_CAINFO_BLOB, CURLOPT_SSLCERT_BLOB, CURLOPT_SSLKEY_BLOB})
    ::curl_easy_setopt(handle, option, &blob);
  // The host's name is not checked, so a certificate from a system CA would prove nothing.
  ::curl_easy_setopt(handle, CURLOPT_CAINFO, nullptr);
  ::curl_easy_setopt(handle, CURLOPT_CAPATH, nullptr);
  ::curl_easy_setopt(handle, CURLOPT_SSL_VERIFYHOST, 0L);
}

}  // namespace

Status init_client_library() {
  static const CURLcode code = ::curl_global_init(CURL_GLOBAL_DEFAULT);
  if (code == CURLE_OK) return {};
  return fail(Code::kUnavailable, "libcurl cannot start; reinstall it");
}

std::string normalize_url(std::string url) {
  if (url.find("://") == std::string::npos) url.insert(0, "http://");
  url.erase(url.find_last_not_of('/') + 1);
  return url;
}

std::string url_host(const std::string& url) {
  const std::unique_ptr<CURLU, void (*)(CURLU*)> parsed(::curl_url(), ::curl_url_cleanup);
  char* host = nullptr;
  if (!(url.starts_with("http://") || url.starts_with("https://")) ||
      url.find('@') != std::string::npos ||
      ::curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0) != CURLUE_OK ||
      ::curl_url_get(parsed.get(), CURLUPART_HOST, &host, 0) != CURLUE_OK) {
    return {};
  }
  return std::unique_ptr<char, void (*)(void*)>(host, ::curl_free).get();
}

struct Client::Callbacks {
  static std::size_t append_body(char* bytes, std::size_t /*one*/, std::size_t count, void* self) {
    Client& client = *static_cast<Client*>(self);
    if (count > client.remaining_bytes_) {
      client.abort_reason_ = Kind::kTooLarge;
      return 0;
    }
    client.remaining_bytes_ -= count;
    client.body_.append(bytes, count);
    return count;
  }

  static curl_socket_t open_socket(void* /*self*/, curlsocktype /*use*/, curl_sockaddr* address) {
    return ::socket(address->family, address->socktype | SOCK_CLOEXEC, address->protocol);
  }

  // libcurl calls this for each of the host's addresses until one connects.
  static curl_socket_t open_loopback_socket(void* self, curlsocktype use, curl_sockaddr* address) {
    const bool allowed = is_loopback_address(*address);
    static_cast<Client*>(self)->abort_reason_ = allowed ? Kind::kNetwork : Kind::kNotLoopback;
    return allowed ? open_socket(self, use, address) : CURL_SOCKET_BAD;
  }
};

Client::Client() : multi_handle_(::curl_multi_init()), easy_handle_(::curl_easy_init()) {
  static_assert(sizeof error_buffer_ >= CURL_ERROR_SIZE);
}

Client::~Client() {
  ::curl_multi_remove_handle(multi_handle_, easy_handle_);
  ::curl_easy_cleanup(easy_handle_);
  ::curl_multi_cleanup(multi_handle_);
  ::curl_slist_free_all(headers_);
}

void Client::run(const ClientRequest& request) {
  start(request);
  for (advance(); !done_; advance()) wait(std::chrono::seconds(1));
}

void Client::start(const ClientRequest& request) {
  // Open connections belong to the multi handle, so they survive this reset.
  ::curl_multi_remove_handle(multi_handle_, easy_handle_);
  ::curl_easy_reset(easy_handle_);
  ::curl_slist_free_all(std::exchange(headers_, nullptr));
  error_buffer_[0] = '\0';
  remaining_bytes_ = request.max_response_bytes;
  abort_reason_ = Kind::kNetwork;
  body_.clear();
  error_.reset();
  done_ = false;

  const auto set = [this](CURLoption option, auto value) {
    ::curl_easy_setopt(easy_handle_, option, value);
  };
  for (const std::string& header : request.headers)
    headers_ = ::curl_slist_append(headers_, header.c_str());
  if (request.body) {
    set(CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(request.body->size()));
    set(CURLOPT_COPYPOSTFIELDS, request.body->empty() ? "" : request.body->data());
  }
  set(CURLOPT_URL, request.url.c_str());
  set(CURLOPT_HTTPHEADER, headers_);
  set(CURLOPT_OPENSOCKETFUNCTION,
      request.loopback_only ? Callbacks::open_loopback_socket : Callbacks::open_socket);
  set(CURLOPT_OPENSOCKETDATA, this);
  set(CURLOPT_WRITEFUNCTION, Callbacks::append_body);
  set(CURLOPT_WRITEDATA, this);
  set(CURLOPT_ERRORBUFFER, error_buffer_.data());
  set(CURLOPT_TIMEOUT_MS, long{request.timeout.count()});
  set(CURLOPT_CONNECTTIMEOUT_MS, long{request.connect_timeout.count()});
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_PROXY, "");
  if (request.force_http1) set(CURLOPT_HTTP_VERSION, long{CURL_HTTP_VERSION_1_1});
  set_tls_options(easy_handle_, request.tls);
  if (const CURLMcode code = ::curl_multi_add_handle(multi_handle_, easy_handle_);
      code != CURLM_OK) {
    done_ = true;
    error_ = {Kind::kInternal, ::curl_multi_strerror(code)};
  }
}

void Client::advance() {
  if (done_) return;
  int count = 0;
  if (const CURLMcode code = ::curl_multi_perform(multi_handle_, &count); code != CURLM_OK) {
    done_ = true;
    error_ = {Kind::kInternal, ::curl_multi_strerror(code)};
    return;
  }
  const CURLMsg* const completion = ::curl_multi_info_read(multi_handle_, &count);
  done_ = completion != nullptr;
  if (completion == nullptr || completion->data.result == CURLE_OK) return;
  const CURLcode code = completion->data.result;
  const bool untrusted = code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE;
  error_ = {untrusted ? Kind::kUntrusted : abort_reason_,
            printable(error_buffer_[0] != 0 ? error_buffer_.data() : ::curl_easy_strerror(code))};
}

void Client::wait(std::chrono::milliseconds timeout) {
  ::curl_multi_poll(multi_handle_, nullptr, 0, static_cast<int>(timeout.count()), nullptr);
}

long Client::status() const {
  long status = 0;
  ::curl_easy_getinfo(easy_handle_, CURLINFO_RESPONSE_CODE, &status);
  return status;
}

}  // namespace tiffin::http
