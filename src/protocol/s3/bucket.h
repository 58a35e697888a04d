// A client for the objects under one prefix of an S3 bucket. libcurl signs the requests.
//
// All calls are thread-safe and block. One fails with kInvalidArgument if the settings are wrong,
// with kCancelled after cancel(), and otherwise with kUnavailable.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>

#include "protocol/s3/credentials.h"
#include "protocol/s3/replies.h"
#include "util/clock.h"

namespace tiffin::s3 {

// How long a request may take, and how often it is tried if it fails in a way that may pass.
struct RetryPolicy {
  unsigned attempts;
  // The longest time without progress in the first attempt. It doubles with each further one.
  std::chrono::milliseconds stall_timeout;
  std::chrono::milliseconds timeout;  // For each attempt.
};

class Bucket {
 public:
  // `url` is s3://BUCKET/PREFIX. Sends no request.
  static Result<std::unique_ptr<Bucket>> open(std::string_view url, bool allow_plaintext);
  Bucket(AwsConfig config, std::string name, std::string prefix);

  // Always ends in a slash.
  std::string url() const { return "s3://" + name_ + "/" + prefix_; }

  // Looks for credentials if there are none, or they were refused or will soon expire. No other
  // call does so, because none should wait for it. Only one thread may call this.
  Status refresh_credentials();
  // Ends all present and future calls within 100 ms.
  void cancel() { is_cancelled_ = true; }

  // Returns up to `max_bytes` from the object's start, or nothing if it does not exist or is empty.
  Result<std::optional<std::string>> get_start(std::string_view key, std::uint64_t max_bytes,
                                               const RetryPolicy& policy);
  // Passes the bytes from `first` to `end` to `consume`, in order and each at most once. They end
  // early if the object does. Returns false if it does not exist, or ends before `first`. If
  // `consume` returns false, the call fails with kCancelled.
  Result<bool> get_range(std::string_view key, std::uint64_t first, std::uint64_t end,
                         const RetryPolicy& policy,
                         const std::function<bool(std::string_view)>& consume);
  // Returns the ETag.
  Result<std::string> put(std::string_view key, std::string_view body, const RetryPolicy& policy);
  Status remove(std::string_view key, const RetryPolicy& policy);
  // Lists `folder` from after the name `start_after`, or from `token` if that is not empty.
  Result<ListPage> list(std::string_view folder, std::string_view start_after,
                        const std::string& token, const RetryPolicy& policy);

  std::uint64_t requests() const { return requests_; }
  // Counts attempts, so some of these calls have succeeded later.
  std::uint64_t failed_requests() const { return failed_requests_; }

 private:
  struct Request {
    std::string method;
    std::string path;  // After the bucket's URL and a slash. It may have a query.
    std::optional<std::string_view> body;
    std::size_t max_response_bytes = 64 * std::size_t{1024};
    // For a range. `consume` advances `first`, so that the next attempt resumes there.
    std::uint64_t first = 0;
    std::uint64_t end = 0;
    std::function<bool(std::string_view)> consume;
  };
  struct Response {
    long status = 0;  // 0 if no whole response arrived.
    std::string body;
    std::string etag;
    ErrorReply error;
    bool is_plaintext_refused = false;
  };

  // Returns a response of success, or one that says that the object or the range does not exist.
  Result<Response> send(Request& request, const RetryPolicy& policy);
  Result<http::ClientRequest> sign(const Request& request);
  Response transfer(const http::ClientRequest& request, Clock::duration stall_timeout);
  // Returns whether the response names another region, which later requests then use.
  bool follow_region(const Response& response);
  Error error_of(const Response& response);

  const AwsConfig config_;
  const std::string name_;
  const std::string prefix_;  // Empty, or ends in a slash.
  std::atomic<bool> is_cancelled_ = false;
  std::atomic<std::uint64_t> requests_ = 0;
  std::atomic<std::uint64_t> failed_requests_ = 0;

  std::mutex mutex_;  // Guards all below.
  std::string region_;
  std::optional<Credentials> credentials_;
  Time refresh_at_;
  // Each keeps its connection open. There are at most as many as there were parallel calls.
  std::vector<std::unique_ptr<http::Client>> idle_clients_;
};

}  // namespace tiffin::s3
