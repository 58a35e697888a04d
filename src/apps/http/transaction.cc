#include "apps/http/transaction.h"

#include <microhttpd.h>

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>

#include "apps/http/form.h"
#include "util/sizes.h"

namespace tiffin::http {
namespace {

constexpr std::uint64_t kMaxBodyBytes = 10 * kMiB;
// A refused body is read and dropped, since most clients send it all before they read the response.
constexpr std::uint64_t kMaxDroppedBytes = 256 * kMiB;
constexpr std::chrono::seconds kBodyTimeout{60};
constexpr std::size_t kStreamBufferBytes = 16 * kKiB;
constexpr std::string_view kIdPlaceholder = "{id}";
constexpr const char* kProxyHeaders[] = {"Forwarded", "Via", "X-Forwarded-For", "X-Real-IP"};

constexpr std::pair<const char*, const char*> kCommonHeaders[] = {
    {"Cache-Control", "no-store"},
    {"X-Content-Type-Options", "nosniff"},
    {"Content-Security-Policy",
     "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"},
};

Problem body_too_large() {
  return problem(kContentTooLarge, "the request is larger than {}; split the document",
                 format_size(kMaxBodyBytes));
}

// Returns the text that matches "{id}" (empty if the pattern has none), or nullopt on a mismatch.
std::optional<std::string_view> match(std::string_view pattern, std::string_view path) {
  if (!pattern.ends_with(kIdPlaceholder)) {
    return pattern == path ? std::optional(std::string_view()) : std::nullopt;
  }
  pattern.remove_suffix(kIdPlaceholder.size());
  if (!path.starts_with(pattern) || path.size() == pattern.size()) return std::nullopt;
  return path.substr(pattern.size());
}

MHD_Result collect_query(void* query, MHD_ValueKind /*kind*/, const char* name, const char* value) {
  (*static_cast<decltype(Request::query)*>(query))[name] = value == nullptr ? "" : value;
  return MHD_YES;
}

}  // namespace

Transaction::Transaction(MHD_Connection* connection, std::stop_token stopping)
    : connection_(connection) {
  const auto* const info = ::MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD);
  request_.caller = {std::move(stopping), info->connect_fd};
}

bool Transaction::begin(std::string_view method, std::string_view path, const AccessPolicy& access,
                        std::span<const Route> routes) {
  const VoidOutcome routed = choose_route(method == "HEAD" ? "GET" : method, path, routes);
  const bool is_forwarded = std::ranges::any_of(
      kProxyHeaders, [this](const char* name) { return !header(name).empty(); });
  precheck_ =
      access.authorize({header("Authorization"), header("Host"), header("Origin"), is_forwarded},
                       request_.caller.socket, route_ == nullptr || route_->needs_token);
  if (precheck_.ok()) precheck_ = routed;
  const std::string_view length = header("Content-Length");
  std::uint64_t content_length = 0;
  std::from_chars(length.begin(), length.end(), content_length);
  if (precheck_.ok() && content_length > kMaxBodyBytes) precheck_ = body_too_large();
  const bool can_refuse_now = !header("Expect").empty() || content_length > kMaxDroppedBytes;
  return precheck_.ok() || !can_refuse_now || respond();
}

bool Transaction::receive(std::string_view bytes) {
  received_bytes_ += bytes.size();
  if (precheck_.ok() && received_bytes_ > kMaxBodyBytes) precheck_ = body_too_large();
  if (precheck_.ok()) request_.body += bytes;
  return received_bytes_ <= kMaxDroppedBytes && Clock::now() - started_at_ <= kBodyTimeout;
}

bool Transaction::respond() {
  Outcome<Response> handled = handle();
  restart_idle_timeout();
  response_ = handled.ok() ? std::move(*handled)
                           : json_response(json_of(handled.error()), handled.error().status);
  auto& headers = response_.headers;
  headers.insert(std::begin(kCommonHeaders), std::end(kCommonHeaders));
  headers["Content-Type"] = response_.content_type;
  if (response_.status == kUnauthorized) headers["WWW-Authenticate"] = "Bearer";
  if (response_.status == kMethodNotAllowed) headers["Allow"] = allowed_methods_;

  const auto read = [](void* self, std::uint64_t /*offset*/, char* buffer, std::size_t size) {
    return static_cast<Transaction*>(self)->read_stream({buffer, size});
  };
  MHD_Response* const reply =
      response_.stream ? ::MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, kStreamBufferBytes,
                                                             read, this, nullptr)
                       : ::MHD_create_response_from_buffer(
                             response_.body.size(), response_.body.data(), MHD_RESPMEM_MUST_COPY);
  if (reply == nullptr) return false;
  for (const auto& [name, value] : headers) {
    ::MHD_add_response_header(reply, name.c_str(), value.c_str());
  }
  const bool is_queued = ::MHD_queue_response(connection_, response_.status, reply) == MHD_YES;
  ::MHD_destroy_response(reply);
  return is_queued;
}

std::string_view Transaction::header(const char* name) const {
  const char* const value = ::MHD_lookup_connection_value(connection_, MHD_HEADER_KIND, name);
  return value == nullptr ? "" : value;
}

VoidOutcome Transaction::choose_route(std::string_view method, std::string_view path,
                                      std::span<const Route> routes) {
  for (const Route& route : routes) {
    const std::optional<std::string_view> id = match(route.path, path);
    if (!id) continue;
    if (route.method == method) {
      route_ = &route;
      request_.id = *id;
      return {};
    }
    allowed_methods_ += (allowed_methods_.empty() ? "" : ", ") + route.method;
  }
  if (allowed_methods_.empty()) {
    return problem(kNotFound, "there is nothing at '{}'; /openapi.json lists the routes",
                   printable(path));
  }
  return problem(kMethodNotAllowed, "'{}' does not take {}; use {}", printable(path),
                 printable(method), allowed_methods_);
}

// No exception may propagate into libmicrohttpd, which is written in C.
Outcome<Response> Transaction::handle() try {
  TIFFIN_TRY(precheck_);
  if (!header("Content-Encoding").empty() && header("Content-Encoding") != "identity") {
    return problem(kUnsupportedMediaType, "the body is compressed; send it uncompressed");
  }
  ::MHD_get_connection_values(connection_, MHD_GET_ARGUMENT_KIND, collect_query, &request_.query);
  if (header("Content-Type").starts_with("multipart/form-data")) {
    TIFFIN_LET(form, read_form(connection_, std::exchange(request_.body, {})));
    request_.form = std::move(form);
  }
  return route_->handler(request_);
} catch (const std::exception& error) {
  return problem(kInternalError, "the node failed: {}; please report this", error.what());
}

ssize_t Transaction::read_stream(std::span<char> buffer) try {
  std::string& chunk = response_.body;
  if (streamed_bytes_ == chunk.size()) {
    chunk = response_.stream();
    streamed_bytes_ = 0;
    restart_idle_timeout();
  }
  if (chunk.empty()) return MHD_CONTENT_READER_END_OF_STREAM;
  const std::size_t count = chunk.copy(buffer.data(), buffer.size(), streamed_bytes_);
  streamed_bytes_ += count;
  return static_cast<ssize_t>(count);
} catch (const std::exception&) {
  return MHD_CONTENT_READER_END_WITH_ERROR;
}

// Time spent in a handler must not count as client idle time. libmicrohttpd restarts the timer only
// when the timeout changes from 0.
void Transaction::restart_idle_timeout() {
  for (const unsigned seconds : {0U, static_cast<unsigned>(kIdleTimeout.count())}) {
    ::MHD_set_connection_option(connection_, MHD_CONNECTION_OPTION_TIMEOUT, seconds);
  }
}

}  // namespace tiffin::http
