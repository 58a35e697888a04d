#include "protocol/s3/bucket.h"

#include <fmt/format.h>
#include <openssl/sha.h>

#include <algorithm>
#include <array>
#include <cctype>

#include "util/blocking.h"
#include "util/errors.h"
#include "util/random.h"
#include "util/sizes.h"

namespace tiffin::s3 {
namespace {

using std::chrono::milliseconds;

// These need no escaping in a URL, on which servers and versions of libcurl disagree.
bool is_safe_name(std::string_view text) {
  return !text.empty() && text != "." && text != ".." &&
         std::ranges::all_of(text, [](unsigned char c) {
           return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.';
         });
}

std::string sha256_hex(std::string_view bytes) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  ::SHA256(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(), digest.data());
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

bool is_auth_failure(long status, std::string_view code) {
  return status == 401 || status == 403 || code.find("Token") != std::string_view::npos;
}

bool may_pass(long status, std::string_view code) {
  return status == 0 || status == 408 || status == 429 || status >= 500 || code == "RequestTimeout";
}

// Full jitter, so that throttled requests do not return together.
milliseconds pause_before(unsigned attempt) {
  return milliseconds(random_uint64() % (std::uint64_t{100} << attempt));
}

}  // namespace

Result<std::unique_ptr<Bucket>> Bucket::open(std::string_view url, bool allow_plaintext) {
  constexpr std::string_view kScheme = "s3://";
  constexpr std::size_t kMaxUrlBytes = 512;
  std::string path(url.substr(std::min(url.size(), kScheme.size())));
  if (!path.ends_with('/')) path += '/';
  bool is_valid = url.starts_with(kScheme) && url.size() <= kMaxUrlBytes;
  for (std::size_t start = 0; start < path.size(); start = path.find('/', start) + 1)
    is_valid = is_valid && is_safe_name(path.substr(start, path.find('/', start) - start));
  if (!is_valid) {
    // The text is not repeated, because it may have a secret in it.
    return invalid(
        "the object store's URL is malformed; write it as s3://BUCKET/PREFIX, in up to {} letters, "
        "digits, '-', '_' and '.', and give a server's address in AWS_ENDPOINT_URL",
        kMaxUrlBytes);
  }
  TIFFIN_TRY(http::init_client_library());
  TIFFIN_TRY(http::check_aws_signing());
  TIFFIN_LET(config, AwsConfig::from_environment(allow_plaintext));
  const std::size_t slash = path.find('/');
  return std::make_unique<Bucket>(std::move(config), path.substr(0, slash), path.substr(slash + 1));
}

Bucket::Bucket(AwsConfig config, std::string name, std::string prefix)
    : config_(std::move(config)),
      name_(std::move(name)),
      prefix_(std::move(prefix)),
      region_(config_.region()) {}

Status Bucket::refresh_credentials() {
  // Keys without an expiry are read again too, because their file may have been replaced.
  constexpr std::chrono::seconds kIntervalWithoutExpiry{60};
  constexpr std::chrono::seconds kMaxInterval{1800};
  std::unique_lock lock(mutex_);
  if (Clock::now() < refresh_at_) return {};
  lock.unlock();
  Result<Credentials> found = find_credentials(config_);
  lock.lock();
  if (!found.ok())
    return credentials_ && wall_time() < credentials_->expiry ? Status() : found.error();
  const bool expires = found->expiry != std::chrono::system_clock::time_point::max();
  refresh_at_ = Clock::now() + (expires ? std::min<Clock::duration>(
                                              (found->expiry - wall_time()) / 2, kMaxInterval)
                                        : kIntervalWithoutExpiry);
  credentials_ = std::move(*found);
  return {};
}

Result<std::optional<std::string>> Bucket::get_start(std::string_view key, std::uint64_t max_bytes,
                                                     const RetryPolicy& policy) {
  std::string start;
  const auto append = [&](std::string_view bytes) {
    start += bytes;
    return true;
  };
  TIFFIN_LET(exists, get_range(key, 0, max_bytes, policy, append));
  return exists ? std::optional(std::move(start)) : std::nullopt;
}

Result<bool> Bucket::get_range(std::string_view key, std::uint64_t first, std::uint64_t end,
                               const RetryPolicy& policy,
                               const std::function<bool(std::string_view)>& consume) {
  Request request{.method = "GET", .path = prefix_ + std::string(key), .first = first, .end = end};
  bool is_abandoned = false;
  request.consume = [&](std::string_view bytes) {
    if (bytes.size() > request.end - request.first) return false;
    request.first += bytes.size();
    is_abandoned = !consume(bytes);
    if (is_abandoned) request.first = request.end;
    return !is_abandoned;
  };
  TIFFIN_LET(response, send(request, policy));
  if (is_abandoned) return fail(Code::kCancelled, "the read was abandoned");
  if (response.status == 200) return fail(Code::kUnavailable, "the server ignores byte ranges");
  return response.status == 206;
}

Result<std::string> Bucket::put(std::string_view key, std::string_view body,
                                const RetryPolicy& policy) {
  Request request{"PUT", prefix_ + std::string(key), body};
  TIFFIN_LET(response, send(request, policy));
  if (response.status != 200 || response.etag.empty()) return error_of(response);
  return response.etag;
}

Status Bucket::remove(std::string_view key, const RetryPolicy& policy) {
  Request request{"DELETE", prefix_ + std::string(key)};
  TIFFIN_TRY(send(request, policy));
  return {};
}

Result<ListPage> Bucket::list(std::string_view folder, std::string_view start_after,
                              const std::string& token, const RetryPolicy& policy) {
  const std::string prefix = prefix_ + std::string(folder);
  // The signature needs the parameters in order, and older versions of libcurl do not sort them.
  std::string query = "?";
  if (!token.empty()) query += fmt::format("continuation-token={}&", http::url_encode(token));
  query += "list-type=2&prefix=" + http::url_encode(prefix);
  if (token.empty() && !start_after.empty())
    query += "&start-after=" + http::url_encode(prefix + std::string(start_after));
  Request request{.method = "GET", .path = query, .max_response_bytes = 8 * kMiB};
  TIFFIN_LET(response, send(request, policy));
  std::optional<ListPage> page = parse_list_page(response.body, prefix);
  if (page && (token.empty() || page->next_token != token)) return std::move(*page);
  ++failed_requests_;
  return fail(Code::kUnavailable, "the server's listing is malformed; check the endpoint");
}

Result<Bucket::Response> Bucket::send(Request& request, const RetryPolicy& policy) {
  bool has_followed_region = false;
  for (unsigned attempt = 0; !is_cancelled_;) {
    TIFFIN_LET(signed_request, sign(request));
    signed_request.timeout = policy.timeout;
    ++requests_;
    Response response = transfer(signed_request, policy.stall_timeout * (1U << attempt));
    if (request.consume && request.first == request.end) return Response{.status = 206};
    const long status = response.status;
    // A 404 without this code may be a proxy's, and says nothing about the object.
    if (status / 100 == 2 || (status == 404 && response.error.code == "NoSuchKey") ||
        (status == 416 && request.consume)) {
      return response;
    }
    if (is_cancelled_) break;
    if (!has_followed_region && follow_region(response)) {
      has_followed_region = true;
      continue;
    }
    ++failed_requests_;
    if (++attempt == policy.attempts || response.is_plaintext_refused ||
        !may_pass(status, response.error.code)) {
      return error_of(response);
    }
    sleep_for(pause_before(attempt));
  }
  return fail(Code::kCancelled, "the node is stopping");
}

Result<http::ClientRequest> Bucket::sign(const Request& request) {
  const std::string body_hash = sha256_hex(request.body.value_or(""));
  const std::scoped_lock lock(mutex_);
  if (!credentials_) return fail(Code::kUnavailable, "there are no AWS credentials yet");
  // AWS's certificate does not cover a bucket's name with a dot as a part of the host name.
  std::string base = config_.endpoint_of("S3");
  if (base.empty() && name_.find_first_of("._") == std::string::npos) {
    base = fmt::format("https://{}.{}", name_, aws_host("s3", region_));
  } else {
    base = fmt::format("{}/{}", base.empty() ? "https://" + aws_host("s3", region_) : base, name_);
  }
  http::ClientRequest result = config_.request_to(base + "/" + request.path);
  result.method = request.method;
  result.body = request.body;
  result.max_response_bytes = request.max_response_bytes;
  result.on_partial_content = request.consume;
  result.aws_signing = {region_, "s3", credentials_->access_key, credentials_->secret_key};
  result.headers = {"x-amz-content-sha256: " + body_hash};
  if (!credentials_->session_token.empty())
    result.headers.push_back("x-amz-security-token: " + credentials_->session_token);
  if (request.body) result.headers.emplace_back("content-type: application/octet-stream");
  if (request.consume)
    result.headers.push_back(fmt::format("range: bytes={}-{}", request.first, request.end - 1));
  return result;
}

Bucket::Response Bucket::transfer(const http::ClientRequest& request,
                                  Clock::duration stall_timeout) {
  std::unique_lock lock(mutex_);
  if (idle_clients_.empty()) idle_clients_.push_back(std::make_unique<http::Client>());
  std::unique_ptr<http::Client> client = std::move(idle_clients_.back());
  idle_clients_.pop_back();
  lock.unlock();

  client->start(request);
  std::uint64_t transferred = 0;
  Time progressed_at = Clock::now();
  for (client->advance(); !client->done(); client->advance()) {
    const std::uint64_t before = std::exchange(transferred, client->transferred_bytes());
    if (transferred != before) progressed_at = Clock::now();
    if (is_cancelled_ || Clock::now() > progressed_at + stall_timeout) {
      const double seconds = std::chrono::duration<double>(stall_timeout).count();
      return {.error = {.message = fmt::format("no progress for {:g} s", seconds)}};
    }
    client->wait(milliseconds(100));
  }
  Response response;
  if (const std::optional<http::ClientError>& error = client->error()) {
    response.error.message = error->reason;
    response.is_plaintext_refused = error->kind == http::ClientError::Kind::kNotLoopback;
  } else {
    response = {client->status(), client->take_body(), unquoted_etag(client->header("etag"))};
    if (response.status / 100 != 2) response.error = parse_error(response.body);
    if (response.error.region.empty())
      response.error.region = client->header("x-amz-bucket-region");
  }
  lock.lock();
  idle_clients_.push_back(std::move(client));
  return response;
}

bool Bucket::follow_region(const Response& response) {
  if ((response.status != 301 && response.status != 400) || !is_region(response.error.region))
    return false;
  const std::scoped_lock lock(mutex_);
  region_ = response.error.region;
  return true;
}

Error Bucket::error_of(const Response& response) {
  const auto& [code, message, region] = response.error;
  if (response.is_plaintext_refused) {
    return invalid(
        "the S3 endpoint is unencrypted and not on loopback; use https://, or give "
        "--object-store-plaintext");
  }
  if (code == "NoSuchBucket") return invalid("the bucket '{}' does not exist; create it", name_);
  if (response.status == 0)
    return fail(Code::kUnavailable, "{}; check the endpoint and the network", message);
  std::string_view remedy = "check the server";
  if (response.status == 429 || code == "SlowDown") remedy = "lower --object-store-connections";
  if (is_auth_failure(response.status, code)) {
    remedy = "check the AWS credentials, their permissions and this host's clock";
    const std::scoped_lock lock(mutex_);
    refresh_at_ = Time();
  }
  return fail(Code::kUnavailable, "HTTP {} {} ({}); {}", response.status, printable(code),
              printable(message), remedy);
}

}  // namespace tiffin::s3
