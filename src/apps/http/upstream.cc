#include "apps/http/upstream.h"

#include <utility>

#include "apps/http/access.h"
#include "util/clock.h"
#include "util/sizes.h"

namespace tiffin::http {
namespace {

constexpr std::size_t kMaxUpstreamBytes = 128 * kMiB;
constexpr std::chrono::seconds kConnectTimeout{3};

}  // namespace

Result<Upstream> Upstream::create(std::string name, std::string url, std::string key,
                                  bool allows_plaintext) {
  TIFFIN_TRY(init_client_library());
  url = normalize_url(std::move(url));
  const std::string host = url_host(url);
  if (host.empty() || url.find_first_of("?#") != std::string::npos) {
    return invalid(
        "the URL of {} is not valid; write it like http://127.0.0.1:8000, with no password", name);
  }
  if (url.starts_with("http://") && !is_loopback_host(host) && !allows_plaintext) {
    return invalid("the documents would reach {} in clear; use https://, or --engine-plaintext",
                   printable(url));
  }
  return Upstream{std::move(name), std::move(url), std::move(key)};
}

UpstreamCall::UpstreamCall(const Upstream& upstream, std::string_view path, const std::string& json,
                           std::chrono::seconds idle_timeout, Caller caller)
    : upstream_(upstream), idle_timeout_(idle_timeout), caller_(std::move(caller)) {
  ClientRequest request{.url = fmt::format("{}{}", upstream.url, path),
                        .tls = {.ca_file = upstream.ca_file},
                        .max_response_bytes = kMaxUpstreamBytes,
                        .connect_timeout = kConnectTimeout};
  if (!json.empty()) {
    request.body = json;
    request.headers = {"Content-Type: application/json", "Expect:"};
  }
  if (!upstream.key.empty()) request.headers.push_back("Authorization: Bearer " + upstream.key);
  client_.start(request);
}

Outcome<std::string> UpstreamCall::read() {
  const Time deadline = Clock::now() + idle_timeout_;
  while (true) {
    TIFFIN_TRY(caller_.check());
    client_.advance();
    if (const auto& error = client_.error()) return translate(*error);
    if (std::string chunk = client_.take_body(); client_.done() || !chunk.empty()) return chunk;
    if (Clock::now() > deadline) {
      return problem(kGatewayTimeout, "{} at {} was silent for {} s; check its load and its log",
                     upstream_.name, upstream_.url, idle_timeout_.count());
    }
    client_.wait(Caller::kCheckInterval);
  }
}

Outcome<std::string> UpstreamCall::read_all() {
  for (std::string body;;) {
    TIFFIN_LET(chunk, read());
    if (chunk.empty()) return body;
    body += chunk;
  }
}

Problem UpstreamCall::translate(const ClientError& error) const {
  if (error.kind == ClientError::Kind::kInternal)
    return problem(kInternalError, "libcurl failed: {}; try again", error.reason);
  if (error.kind == ClientError::Kind::kTooLarge) {
    return problem(kBadGateway, "the answer of {} is larger than {}; ask for less", upstream_.name,
                   format_size(kMaxUpstreamBytes));
  }
  if (error.kind == ClientError::Kind::kUntrusted) {
    return problem(kBadGateway, "cannot trust {} at {}: {}; give its CA with --engine-ca",
                   upstream_.name, upstream_.url, error.reason);
  }
  if (status() != 0) {
    return problem(kBadGateway, "{} at {} broke off its answer: {}; see its log, and try again",
                   upstream_.name, upstream_.url, error.reason);
  }
  return problem(kServiceUnavailable, "cannot reach {} at {}: {}; start it, and try again",
                 upstream_.name, upstream_.url, error.reason);
}

}  // namespace tiffin::http
