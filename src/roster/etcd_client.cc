#include "roster/etcd_client.h"

#include <curl/curl.h>
#include <unistd.h>

#include <array>

#include "base/clock.h"
#include "base/errors.h"
#include "base/sizes.h"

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
      "an etcd URL is not valid; write each like http://10.0.0.2:2379, with no password");
}

}  // namespace

Result<std::unique_ptr<EtcdClient>> EtcdClient::create(EtcdOptions options) {
  static const CURLcode started = ::curl_global_init(CURL_GLOBAL_DEFAULT);
  if (started != CURLE_OK) return fail(Code::kUnavailable, "libcurl cannot start; reinstall it");
  if (options.cert_file.empty() != options.key_file.empty()) {
    return invalid("give etcd's client certificate and its key together");
  }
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
  for (std::size_t tried = 0; tried < options_.urls.size() && patience.count() > 0; ++tried) {
    std::size_t turn = failures_;
    answer = post_to(handle, options_.urls[turn % options_.urls.size()], path, body, patience);
    if (answer.ok()) break;
    failures_.compare_exchange_strong(turn, turn + 1);
    patience = std::chrono::floor<std::chrono::milliseconds>(until - Clock::now());
  }
  lock.lock();
  idle_handles_.push_back(handle);
  return answer;
}

Result<std::string> EtcdClient::post_to(void* handle, const std::string& url, std::string_view path,
                                        const std::string& body,
                                        std::chrono::milliseconds patience) const {
  std::string answer;
  std::array<char, CURL_ERROR_SIZE> reason{};
  ::curl_easy_setopt(handle, CURLOPT_URL, (url + std::string(path)).c_str());
  ::curl_easy_setopt(handle, CURLOPT_POSTFIELDS, body.c_str());
  ::curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, append);
  ::curl_easy_setopt(handle, CURLOPT_WRITEDATA, &answer);
  ::curl_easy_setopt(handle, CURLOPT_ERRORBUFFER, reason.data());
  ::curl_easy_setopt(handle, CURLOPT_TIMEOUT_MS, static_cast<long>(patience.count()));
  ::curl_easy_setopt(handle, CURLOPT_NOSIGNAL, 1L);
  ::curl_easy_setopt(handle, CURLOPT_PROXY, "");
  ::curl_easy_setopt(handle, CURLOPT_HTTP_VERSION, long{CURL_HTTP_VERSION_1_1});
  const auto set_file = [&](CURLoption option, const std::string& file) {
    if (!file.empty()) ::curl_easy_setopt(handle, option, file.c_str());
  };
  set_file(CURLOPT_CAINFO, options_.ca_file);
  set_file(CURLOPT_SSLCERT, options_.cert_file);
  set_file(CURLOPT_SSLKEY, options_.key_file);
  const CURLcode code = ::curl_easy_perform(handle);
  ::curl_easy_setopt(handle, CURLOPT_ERRORBUFFER, nullptr);
  if (code != CURLE_OK) {
    return fail(Code::kUnavailable, "cannot reach {} at {}: {}; check that it runs, and the URL",
                options_.name, printable(url),
                printable(reason[0] != 0 ? reason.data() : ::curl_easy_strerror(code)));
  }
  long status = 0;
  ::curl_easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &status);
  if (status == 200) return answer;
  return fail(Code::kUnavailable,
              "{} answers {}: {}; check that it is a healthy etcd, 3.4 or later", printable(url),
              status, printable(answer.substr(0, 200)));
}

}  // namespace tiffin::roster
