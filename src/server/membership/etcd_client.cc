#include "server/membership/etcd_client.h"

#include <curl/curl.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <functional>
#include <nlohmann/json.hpp>

#include "util/errors.h"
#include "util/sizes.h"

namespace tiffin::roster {
namespace {

constexpr std::size_t kMaxAnswerBytes = 64 * kMiB;

std::size_t append(char* bytes, std::size_t /*one*/, std::size_t count, void* answer) {
  std::string& text = *static_cast<std::string*>(answer);
  if (text.size() + count > kMaxAnswerBytes) return 0;
  text.append(bytes, count);
  return count;
}

Status complete(std::string& url) {
  if (url.find("://") == std::string::npos) url.insert(0, "http://");
  while (url.ends_with('/')) url.pop_back();
  const std::unique_ptr<CURLU, void (*)(CURLU*)> parsed(::curl_url(), ::curl_url_cleanup);
  if ((url.starts_with("http://") || url.starts_with("https://")) &&
      url.find('@') == std::string::npos &&
      ::curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0) == CURLUE_OK) {
    return {};
  }
  return invalid(
      "an etcd URL is not valid; write each like https://10.0.0.2:2379, with no password");
}

bool is_loopback_address(const curl_sockaddr& address) {
  if (address.family == AF_INET) {
    const auto& ipv4 = reinterpret_cast<const sockaddr_in&>(address.addr).sin_addr;
    return ntohl(ipv4.s_addr) >> 24U == IN_LOOPBACKNET;
  }
  const auto& ipv6 = reinterpret_cast<const sockaddr_in6&>(address.addr).sin6_addr;
  return address.family == AF_INET6 && IN6_IS_ADDR_LOOPBACK(&ipv6);
}

struct DialPolicy {
  bool loopback_only = false;
  bool refused = false;
};

// The check is on the address that is dialled, so that a host's name cannot get round it.
curl_socket_t open_socket(void* context, curlsocktype /*purpose*/, curl_sockaddr* address) {
  DialPolicy& policy = *static_cast<DialPolicy*>(context);
  policy.refused = policy.loopback_only && !is_loopback_address(*address);
  if (policy.refused) return CURL_SOCKET_BAD;
  return ::socket(address->family, address->socktype | SOCK_CLOEXEC, address->protocol);
}

bool says(const std::string& answer, std::string_view phrase) {
  return answer.find(phrase) != std::string::npos;
}

// Phrases of etcd's errors, which are the same from 3.4 to 3.6 although their statuses are not.
constexpr std::string_view kNoUser = "user name is empty";
constexpr std::array<std::string_view, 3> kTokenIsStale{"invalid auth token", kNoUser,
                                                        "revision of auth store is old"};
struct Remedy {
  std::string_view phrase;
  std::string_view text;
};
constexpr std::array kRemedies{
    Remedy{kNoUser, "it has users and roles, so give --etcd-user and --etcd-password-file"},
    Remedy{"authentication failed", "check --etcd-user and --etcd-password-file"},
    Remedy{
        "permission denied",
        "grant the user's role readwrite on the prefix /tiffin/CLUSTER/, with the cluster's name"},
    Remedy{"CommonName of client",
           "its gateway cannot log in by certificate, so give --etcd-user and "
           "--etcd-password-file, and a certificate without a common name"},
    Remedy{"database space exceeded",
           "it is full, so compact and defragment it, then run `etcdctl alarm disarm`"},
};

// A streamed answer, as that to a keep-alive, has its error under status 200.
bool is_success(long status, const std::string& answer) {
  return status == 200 && !answer.starts_with(R"({"error")");
}

void use_shared_certificate(void* handle, const EtcdOptions& options) {
  std::string pem = options.shared_certificate;
  curl_blob blob{pem.data(), pem.size(), CURL_BLOB_COPY};
  for (const CURLoption option : {CURLOPT_CAINFO_BLOB, CURLOPT_SSLCERT_BLOB, CURLOPT_SSLKEY_BLOB})
    ::curl_easy_setopt(handle, option, &blob);
  // The system's authorities must not count, since they vouch only for a name.
  ::curl_easy_setopt(handle, CURLOPT_CAINFO, nullptr);
  ::curl_easy_setopt(handle, CURLOPT_CAPATH, nullptr);
  ::curl_easy_setopt(handle, CURLOPT_SSL_VERIFYHOST, 0L);
}

}  // namespace

Result<std::unique_ptr<EtcdClient>> EtcdClient::create(EtcdOptions options) {
  static const CURLcode started = ::curl_global_init(CURL_GLOBAL_DEFAULT);
  if (started != CURLE_OK) return fail(Code::kUnavailable, "libcurl cannot start; reinstall it");
  if (options.cert_file.empty() != options.key_file.empty()) {
    return invalid("give etcd's client certificate and its key together");
  }
  if (options.user.empty() != options.password.empty())
    return invalid("give etcd's user and its password together");
  for (std::string& url : options.urls) TIFFIN_TRY(complete(url));
  for (const std::string& file : {options.ca_file, options.cert_file, options.key_file}) {
    if (file.empty()) continue;
    if (::access(file.c_str(), R_OK) != 0) {
      return invalid("{}; check the path", errno_error("read '" + printable(file) + "'").message);
    }
    for (const std::string& url : options.urls) {
      if (url.starts_with("https://")) continue;
      return invalid("certificates are given, but '{}' has no TLS; use https://", printable(url));
    }
  }
  return std::make_unique<EtcdClient>(std::move(options));
}

EtcdClient::~EtcdClient() {
  for (void* const handle : idle_handles_) ::curl_easy_cleanup(handle);
}

Result<std::string> EtcdClient::post(std::string_view path, const std::string& body,
                                     std::chrono::milliseconds patience) {
  std::unique_lock lock(mutex_);
  if (idle_handles_.empty()) idle_handles_.push_back(::curl_easy_init());
  void* const handle = idle_handles_.back();
  idle_handles_.pop_back();
  lock.unlock();

  const Time until = Clock::now() + patience;
  Result<std::string> answer;
  for (std::size_t untried = options_.urls.size(); untried > 0; --untried) {
    const Time now = Clock::now();
    std::size_t turn = failures_;
    const Attempt attempt{handle, options_.urls[turn % options_.urls.size()],
                          untried == 1 ? until : now + ((until - now) / 2)};
    answer = post_as_user(attempt, path, body);
    if (answer.ok()) break;
    failures_.compare_exchange_strong(turn, turn + 1);
  }
  lock.lock();
  idle_handles_.push_back(handle);
  return answer;
}

Result<std::string> EtcdClient::post_as_user(const Attempt& attempt, std::string_view path,
                                             const std::string& body) {
  std::unique_lock lock(mutex_);
  const std::optional<std::string> known = options_.user.empty() ? "" : auth_token_;
  lock.unlock();
  if (known) {
    TIFFIN_LET(response, send(attempt, path, body, *known));
    if (is_success(response.status, response.body)) return std::move(response.body);
    const bool is_stale = response.status == 401 ||
                          std::ranges::any_of(kTokenIsStale, std::bind_front(says, response.body));
    if (options_.user.empty() || !is_stale) return refusal(attempt.url, response);
  }
  TIFFIN_LET(token, log_in(attempt));
  TIFFIN_LET(response, send(attempt, path, body, token));
  if (is_success(response.status, response.body)) return std::move(response.body);
  return refusal(attempt.url, response);
}

Result<std::string> EtcdClient::log_in(const Attempt& attempt) {
  const nlohmann::json request{{"name", options_.user}, {"password", options_.password}};
  const std::string text = request.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  TIFFIN_LET(response, send(attempt, "/v3/auth/authenticate", text, ""));
  std::string token;
  if (!says(response.body, "authentication is not enabled")) {
    const auto answer = nlohmann::json::parse(response.body, nullptr, false);
    const auto found = answer.find("token");
    if (found != answer.end() && found->is_string()) token = *found;
    // It goes into a header.
    const auto is_visible = [](unsigned char letter) { return std::isgraph(letter) != 0; };
    if (response.status != 200 || token.empty() || !std::ranges::all_of(token, is_visible))
      return refusal(attempt.url, response);
  }
  const std::scoped_lock lock(mutex_);
  auth_token_ = token;
  return token;
}

Result<EtcdClient::Response> EtcdClient::send(const Attempt& attempt, std::string_view path,
                                              const std::string& body,
                                              const std::string& auth_token) const {
  void* const handle = attempt.handle;
  // To libcurl, 0 would be no limit.
  const long timeout_ms = std::max<long>(
      1, std::chrono::floor<std::chrono::milliseconds>(attempt.deadline - Clock::now()).count());
  const std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(
      auth_token.empty() ? nullptr
                         : ::curl_slist_append(nullptr, ("Authorization: " + auth_token).c_str()),
      ::curl_slist_free_all);
  DialPolicy policy{.loopback_only =
                        attempt.url.starts_with("http://") && !options_.allow_plaintext};
  Response response;
  std::array<char, CURL_ERROR_SIZE> reason{};
  ::curl_easy_setopt(handle, CURLOPT_URL, (attempt.url + std::string(path)).c_str());
  ::curl_easy_setopt(handle, CURLOPT_POSTFIELDS, body.c_str());
  ::curl_easy_setopt(handle, CURLOPT_HTTPHEADER, headers.get());
  ::curl_easy_setopt(handle, CURLOPT_OPENSOCKETFUNCTION, open_socket);
  ::curl_easy_setopt(handle, CURLOPT_OPENSOCKETDATA, &policy);
  ::curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, append);
  ::curl_easy_setopt(handle, CURLOPT_WRITEDATA, &response.body);
  ::curl_easy_setopt(handle, CURLOPT_ERRORBUFFER, reason.data());
  ::curl_easy_setopt(handle, CURLOPT_TIMEOUT_MS, timeout_ms);
  ::curl_easy_setopt(handle, CURLOPT_NOSIGNAL, 1L);
  ::curl_easy_setopt(handle, CURLOPT_PROXY, "");
  ::curl_easy_setopt(handle, CURLOPT_HTTP_VERSION, long{CURL_HTTP_VERSION_1_1});
  const auto set_file = [&](CURLoption option, const std::string& file) {
    if (!file.empty()) ::curl_easy_setopt(handle, option, file.c_str());
  };
  set_file(CURLOPT_CAINFO, options_.ca_file);
  set_file(CURLOPT_SSLCERT, options_.cert_file);
  set_file(CURLOPT_SSLKEY, options_.key_file);
  if (!options_.shared_certificate.empty()) use_shared_certificate(handle, options_);
  const CURLcode code = ::curl_easy_perform(handle);
  ::curl_easy_setopt(handle, CURLOPT_ERRORBUFFER, nullptr);
  if (code != CURLE_OK && policy.refused) {
    return invalid(
        "{} is beyond loopback and has no TLS, so others could read or change the roster; use "
        "https://, or give --etcd-plaintext on a network that you trust",
        printable(attempt.url));
  }
  if (code != CURLE_OK) {
    return fail(Code::kUnavailable, "cannot reach {} at {}: {}; check that it runs, and the URL",
                options_.name, printable(attempt.url),
                printable(reason[0] != 0 ? reason.data() : ::curl_easy_strerror(code)));
  }
  ::curl_easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &response.status);
  return response;
}

Error EtcdClient::refusal(const std::string& url, const Response& response) const {
  std::string_view remedy = "check that it is a healthy etcd, 3.4 or later";
  if (response.status == 404) {
    remedy =
        "check that it is etcd 3.4 or later, and that its config file, if it has one, sets "
        "enable-grpc-gateway: true";
  }
  for (const Remedy& known : kRemedies) {
    if (says(response.body, known.phrase)) remedy = known.text;
  }
  return fail(Code::kUnavailable, "{} at {} answers {}: {}; {}", options_.name, printable(url),
              response.status, printable(response.body.substr(0, 200)), remedy);
}

}  // namespace tiffin::roster
