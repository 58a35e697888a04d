#include "protocol/http/client.h"

#include <curl/curl.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <cctype>
#include <memory>

#include "util/errors.h"

namespace tiffin::http {
namespace {

using Kind = ClientError::Kind;

constexpr long kStreamingBufferBytes = 256L * 1024;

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

void set_aws_signing(CURL* handle, const AwsSigning& signing) {
  const std::string scope = fmt::format("aws:amz:{}:{}", signing.region, signing.service);
  ::curl_easy_setopt(handle, CURLOPT_AWS_SIGV4, scope.c_str());
  ::curl_easy_setopt(handle, CURLOPT_USERNAME, signing.access_key.c_str());
  ::curl_easy_setopt(handle, CURLOPT_PASSWORD, signing.secret_key.c_str());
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

std::string url_encode(std::string_view text) {
  if (text.empty()) return {};
  char* const encoded = ::curl_easy_escape(nullptr, text.data(), static_cast<int>(text.size()));
  return std::unique_ptr<char, void (*)(void*)>(encoded, ::curl_free).get();
}

// Earlier versions leave S3's own headers out of the signature.
Status check_aws_signing() {
  const curl_version_info_data& info = *::curl_version_info(CURLVERSION_NOW);
  if (info.version_num >= 0x07'56'00) return {};
  return invalid("libcurl {} cannot sign requests to S3; install 7.86 or later", info.version);
}

struct Client::Callbacks {
  static std::size_t add_header(char* bytes, std::size_t /*one*/, std::size_t count, void* self) {
    constexpr std::size_t kMaxHeaders = 256;
    std::map<std::string, std::string>& headers = static_cast<Client*>(self)->response_headers_;
    const std::string_view line(bytes, count);
    const std::size_t colon = line.find(':');
    if (colon == std::string_view::npos || headers.size() >= kMaxHeaders) return count;
    std::string name(line.substr(0, colon));
    std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
    std::string value(line.substr(colon + 1));
    value.erase(value.find_last_not_of(" \t\r\n") + 1).erase(0, value.find_first_not_of(" \t"));
    headers[name] = std::move(value);
    return count;
  }

  static std::size_t append_body(char* bytes, std::size_t /*one*/, std::size_t count, void* self) {
    Client& client = *static_cast<Client*>(self);
    if (client.on_partial_content_ && client.status() == 206)
      return client.on_partial_content_({bytes, count}) ? count : 0;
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
  response_headers_.clear();
  on_partial_content_ = request.on_partial_content;
  error_.reset();
  done_ = false;

  const auto set = [this](CURLoption option, auto value) {
    ::curl_easy_setopt(easy_handle_, option, value);
  };
  for (const std::string& header : request.headers)
    headers_ = ::curl_slist_append(headers_, header.c_str());
  if (request.body) {
    set(CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(request.body->size()));
    set(request.method.empty() ? CURLOPT_COPYPOSTFIELDS : CURLOPT_POSTFIELDS,
        request.body->empty() ? "" : request.body->data());
  }
  if (!request.method.empty()) set(CURLOPT_CUSTOMREQUEST, request.method.c_str());
  if (on_partial_content_) set(CURLOPT_BUFFERSIZE, kStreamingBufferBytes);
  if (request.aws_signing) set_aws_signing(easy_handle_, *request.aws_signing);
  set(CURLOPT_HEADERFUNCTION, Callbacks::add_header);
  set(CURLOPT_HEADERDATA, this);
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
  if (!request.use_proxy) set(CURLOPT_PROXY, "");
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

std::string Client::header(const std::string& name) const {
  const auto found = response_headers_.find(name);
  return found != response_headers_.end() ? found->second : std::string();
}

std::uint64_t Client::transferred_bytes() const {
  curl_off_t sent = 0;
  curl_off_t received = 0;
  ::curl_easy_getinfo(easy_handle_, CURLINFO_SIZE_UPLOAD_T, &sent);
  ::curl_easy_getinfo(easy_handle_, CURLINFO_SIZE_DOWNLOAD_T, &received);
  return static_cast<std::uint64_t>(sent + received);
}

long Client::status() const {
  long status = 0;
  ::curl_easy_getinfo(easy_handle_, CURLINFO_RESPONSE_CODE, &status);
  return status;
}

}  // namespace tiffin::http
