#include "server/membership/etcd_client.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <functional>
#include <nlohmann/json.hpp>

#include "util/errors.h"
#include "util/sizes.h"
#include "util/thread_pool.h"

namespace tiffin::membership {
namespace {

constexpr std::size_t kMaxResponseBytes = 64 * kMiB;

bool has_phrase(const std::string& body, std::string_view phrase) {
  return body.find(phrase) != std::string::npos;
}

// Errors are matched by their text, which unlike their status is the same from etcd 3.4 to 3.6.
constexpr std::string_view kNoUser = "user name is empty";
constexpr std::array<std::string_view, 3> kStaleTokenPhrases{"invalid auth token", kNoUser,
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

// A streamed response, such as that to a keep-alive, reports its error with status 200.
bool is_success(long status, const std::string& body) {
  return status == 200 && !body.starts_with(R"({"error")");
}

}  // namespace

Result<std::unique_ptr<EtcdClient>> EtcdClient::create(EtcdOptions options) {
  TIFFIN_TRY(http::init_client_library());
  if (options.cert_file.empty() != options.key_file.empty()) {
    return invalid("give etcd's client certificate and its key together");
  }
  if (options.user.empty() != options.password.empty())
    return invalid("give etcd's user and its password together");
  for (std::string& url : options.urls) {
    url = http::normalize_url(url);
    if (!http::url_host(url).empty()) continue;
    return invalid(
        "an etcd URL is not valid; write each like https://10.0.0.2:2379, with no password");
  }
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

Result<std::string> EtcdClient::post(std::string_view path, const std::string& body,
                                     std::chrono::milliseconds timeout) {
  std::unique_lock lock(mutex_);
  if (idle_clients_.empty()) idle_clients_.push_back(std::make_unique<http::Client>());
  std::unique_ptr<http::Client> client = std::move(idle_clients_.back());
  idle_clients_.pop_back();
  lock.unlock();

  const Time deadline = Clock::now() + timeout;
  Result<std::string> result;
  for (std::size_t untried = options_.urls.size(); untried > 0; --untried) {
    const Time now = Clock::now();
    std::size_t failures = failures_;
    const Attempt attempt{*client, options_.urls[failures % options_.urls.size()],
                          untried == 1 ? deadline : now + ((deadline - now) / 2)};
    const Status ran = run_blocking([&] { result = post_as_user(attempt, path, body); });
    if (!ran.ok()) result = ran.error();
    if (result.ok()) break;
    failures_.compare_exchange_strong(failures, failures + 1);
  }
  lock.lock();
  idle_clients_.push_back(std::move(client));
  return result;
}

Result<std::string> EtcdClient::post_as_user(const Attempt& attempt, std::string_view path,
                                             const std::string& body) {
  std::unique_lock lock(mutex_);
  const std::optional<std::string> cached_token = options_.user.empty() ? "" : auth_token_;
  lock.unlock();
  if (cached_token) {
    TIFFIN_LET(response, send(attempt, path, body, *cached_token));
    if (is_success(response.status, response.body)) return std::move(response.body);
    const bool is_stale =
        response.status == 401 ||
        std::ranges::any_of(kStaleTokenPhrases, std::bind_front(has_phrase, response.body));
    if (options_.user.empty() || !is_stale) return response_error(attempt.url, response);
  }
  TIFFIN_LET(token, log_in(attempt));
  TIFFIN_LET(response, send(attempt, path, body, token));
  if (is_success(response.status, response.body)) return std::move(response.body);
  return response_error(attempt.url, response);
}

Result<std::string> EtcdClient::log_in(const Attempt& attempt) {
  const nlohmann::json request{{"name", options_.user}, {"password", options_.password}};
  const std::string text = request.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  TIFFIN_LET(response, send(attempt, "/v3/auth/authenticate", text, ""));
  std::string token;
  if (!has_phrase(response.body, "authentication is not enabled")) {
    const auto parsed = nlohmann::json::parse(response.body, nullptr, false);
    const auto found = parsed.find("token");
    if (found != parsed.end() && found->is_string()) token = *found;
    // The token goes into a header, so it must not contain a line break.
    const auto is_visible = [](unsigned char character) { return std::isgraph(character) != 0; };
    if (response.status != 200 || token.empty() || !std::ranges::all_of(token, is_visible))
      return response_error(attempt.url, response);
  }
  const std::scoped_lock lock(mutex_);
  auth_token_ = token;
  return token;
}

Result<EtcdClient::Response> EtcdClient::send(const Attempt& attempt, std::string_view path,
                                              const std::string& body,
                                              const std::string& auth_token) const {
  // A timeout of 0 would mean no limit.
  const auto timeout =
      std::max(std::chrono::milliseconds(1),
               std::chrono::floor<std::chrono::milliseconds>(attempt.deadline - Clock::now()));
  http::ClientRequest request{
      .url = attempt.url + std::string(path),
      .body = body,
      .tls = {.ca_file = options_.ca_file,
              .cert_file = options_.cert_file,
              .key_file = options_.key_file,
              .shared_certificate = options_.shared_certificate},
      .max_response_bytes = kMaxResponseBytes,
      .timeout = timeout,
      .loopback_only = attempt.url.starts_with("http://") && !options_.allow_plaintext,
      .force_http1 = true};
  if (!auth_token.empty()) request.headers.push_back("Authorization: " + auth_token);
  attempt.client.run(request);
  Response response{attempt.client.status(), attempt.client.take_body()};
  const std::optional<http::ClientError>& error = attempt.client.error();
  if (!error) return response;
  if (error->kind == http::ClientError::Kind::kNotLoopback) {
    return invalid(
        "{} is beyond loopback and has no TLS, so others could read or change the membership; use "
        "https://, or give --etcd-plaintext on a network that you trust",
        printable(attempt.url));
  }
  return fail(Code::kUnavailable, "cannot reach {} at {}: {}; check that it runs, and the URL",
              options_.name, printable(attempt.url), error->reason);
}

Error EtcdClient::response_error(const std::string& url, const Response& response) const {
  std::string_view remedy = "check that it is a healthy etcd, 3.4 or later";
  if (response.status == 404) {
    remedy =
        "check that it is etcd 3.4 or later, and that its config file, if it has one, sets "
        "enable-grpc-gateway: true";
  }
  for (const Remedy& known : kRemedies) {
    if (has_phrase(response.body, known.phrase)) remedy = known.text;
  }
  return fail(Code::kUnavailable, "{} at {} answers {}: {}; {}", options_.name, printable(url),
              response.status, printable(response.body.substr(0, 200)), remedy);
}

}  // namespace tiffin::membership
