#include "apps/http/fetch.h"

#include <utility>

#include "apps/http/access.h"
#include "util/clock.h"
#include "util/sizes.h"

namespace tiffin::http {
namespace {

constexpr std::size_t kMaxFetchedBytes = 128 * kMiB;
constexpr long kConnectSeconds = 3;

// Empty if the URL is not valid.
std::string host_in(const std::string& url) {
  const std::unique_ptr<CURLU, void (*)(CURLU*)> parsed(::curl_url(), ::curl_url_cleanup);
  char* host = nullptr;
  if (::curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0) != CURLUE_OK ||
      ::curl_url_get(parsed.get(), CURLUPART_HOST, &host, 0) != CURLUE_OK) {
    return {};
  }
  return std::unique_ptr<char, void (*)(void*)>(host, ::curl_free).get();
}

}  // namespace

Result<Upstream> Upstream::at(std::string name, std::string url, std::string key,
                              bool allows_plaintext) {
  static const CURLcode started = ::curl_global_init(CURL_GLOBAL_DEFAULT);
  if (started != CURLE_OK) return fail(Code::kUnavailable, "libcurl cannot start; reinstall it");
  if (url.find("://") == std::string::npos) url.insert(0, "http://");
  url.erase(url.find_last_not_of('/') + 1);
  const std::string host = host_in(url);
  const bool is_clear = url.starts_with("http://");
  if (host.empty() || url.find_first_of("@?#") != std::string::npos ||
      !(is_clear || url.starts_with("https://"))) {
    return invalid(
        "the URL of {} is not valid; write it like http://127.0.0.1:8000, with no "
        "password",
        name);
  }
  if (is_clear && !names_loopback(host) && !allows_plaintext) {
    return invalid("the documents would reach {} in clear; use https://, or --engine-plaintext",
                   printable(url));
  }
  return Upstream{std::move(name), std::move(url), std::move(key)};
}

Fetch::Fetch(const Upstream& upstream, std::string_view path, const std::string& json,
             std::chrono::seconds patience, Caller caller)
    : upstream_(upstream),
      patience_(patience),
      caller_(std::move(caller)),
      transfers_(::curl_multi_init()),
      transfer_(::curl_easy_init()) {
  if (!upstream.key.empty()) {
    headers_ = ::curl_slist_append(headers_, ("Authorization: Bearer " + upstream.key).c_str());
  }
  if (!json.empty()) {
    headers_ = ::curl_slist_append(headers_, "Content-Type: application/json");
    headers_ = ::curl_slist_append(headers_, "Expect:");
    ::curl_easy_setopt(transfer_, CURLOPT_COPYPOSTFIELDS, json.c_str());
  }
  if (!upstream.ca_file.empty()) {
    ::curl_easy_setopt(transfer_, CURLOPT_CAINFO, upstream.ca_file.c_str());
    ::curl_easy_setopt(transfer_, CURLOPT_CAPATH, nullptr);
  }
  ::curl_easy_setopt(transfer_, CURLOPT_URL, fmt::format("{}{}", upstream.url, path).c_str());
  ::curl_easy_setopt(transfer_, CURLOPT_HTTPHEADER, headers_);
  ::curl_easy_setopt(transfer_, CURLOPT_WRITEFUNCTION, append);
  ::curl_easy_setopt(transfer_, CURLOPT_WRITEDATA, this);
  ::curl_easy_setopt(transfer_, CURLOPT_ERRORBUFFER, reason_.data());
  ::curl_easy_setopt(transfer_, CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
  ::curl_easy_setopt(transfer_, CURLOPT_NOSIGNAL, 1L);
  ::curl_easy_setopt(transfer_, CURLOPT_PROXY, "");
  ::curl_multi_add_handle(transfers_, transfer_);
}

Fetch::~Fetch() {
  ::curl_multi_remove_handle(transfers_, transfer_);
  ::curl_easy_cleanup(transfer_);
  ::curl_multi_cleanup(transfers_);
  ::curl_slist_free_all(headers_);
}

Outcome<std::string> Fetch::read() {
  const Time give_up = Clock::now() + patience_;
  while (true) {
    TIFFIN_TRY(caller_.check());
    if (!has_ended_) TIFFIN_TRY(advance());
    if (has_ended_ || !unread_.empty()) return std::exchange(unread_, {});
    if (Clock::now() > give_up) {
      return problem(kGatewayTimeout, "{} at {} was silent for {} s; check its load and its log",
                     upstream_.name, upstream_.url, patience_.count());
    }
    ::curl_multi_poll(transfers_, nullptr, 0, Caller::kCheckInterval.count(), nullptr);
  }
}

Outcome<std::string> Fetch::read_all() {
  for (std::string body;;) {
    TIFFIN_LET(piece, read());
    if (piece.empty()) return body;
    body += piece;
  }
}

long Fetch::status() const {
  long status = 0;
  ::curl_easy_getinfo(transfer_, CURLINFO_RESPONSE_CODE, &status);
  return status;
}

std::size_t Fetch::append(char* bytes, std::size_t /*one*/, std::size_t count, void* self) {
  Fetch& fetch = *static_cast<Fetch*>(self);
  fetch.received_bytes_ += count;
  if (fetch.received_bytes_ > kMaxFetchedBytes) return 0;
  fetch.unread_.append(bytes, count);
  return count;
}

Done Fetch::advance() {
  int count = 0;
  if (const CURLMcode code = ::curl_multi_perform(transfers_, &count); code != CURLM_OK) {
    return problem(kInternalError, "libcurl failed: {}; try again", ::curl_multi_strerror(code));
  }
  const CURLMsg* const end = ::curl_multi_info_read(transfers_, &count);
  has_ended_ = end != nullptr;
  if (end == nullptr || end->data.result == CURLE_OK) return {};
  if (received_bytes_ > kMaxFetchedBytes) {
    return problem(kBadGateway, "the answer of {} is larger than {}; ask for less", upstream_.name,
                   format_size(kMaxFetchedBytes));
  }
  const std::string reason =
      printable(reason_[0] != 0 ? reason_.data() : ::curl_easy_strerror(end->data.result));
  if (end->data.result == CURLE_PEER_FAILED_VERIFICATION ||
      end->data.result == CURLE_SSL_CACERT_BADFILE) {
    return problem(kBadGateway, "cannot trust {} at {}: {}; give its signer with --engine-ca",
                   upstream_.name, upstream_.url, reason);
  }
  if (status() != 0) {
    return problem(kBadGateway, "{} at {} broke off its answer: {}; see its log, and try again",
                   upstream_.name, upstream_.url, reason);
  }
  return problem(kServiceUnavailable, "cannot reach {} at {}: {}; start it, and try again",
                 upstream_.name, upstream_.url, reason);
}

}  // namespace tiffin::http
