// A thread-safe client of etcd's v3 API, which it calls through etcd's JSON gateway.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "protocol/http/client.h"
#include "tiffin/node.h"
#include "util/clock.h"

namespace tiffin::membership {

class EtcdClient {
 public:
  static Result<std::unique_ptr<EtcdClient>> create(EtcdOptions options);
  explicit EtcdClient(EtcdOptions options) : options_(std::move(options)) {}

  // Tries each URL in turn, starting after the one that failed last, within `timeout` overall.
  // Every attempt but the last gets half of the remaining time, so that one unresponsive endpoint
  // does not fail the call. With a user, it logs in first, and again when the token expires.
  Result<std::string> post(std::string_view path, const std::string& body,
                           std::chrono::milliseconds timeout);

 private:
  struct Attempt {
    http::Client& client;
    const std::string& url;
    Time deadline;
  };
  struct Response {
    long status = 0;
    std::string body;
  };

  Result<std::string> post_as_user(const Attempt& attempt, std::string_view path,
                                   const std::string& body);
  // Returns an empty token if etcd has authentication turned off.
  Result<std::string> log_in(const Attempt& attempt);
  Result<Response> send(const Attempt& attempt, std::string_view path, const std::string& body,
                        const std::string& auth_token) const;
  Error response_error(const std::string& url, const Response& response) const;

  EtcdOptions options_;
  std::atomic<std::size_t> failures_ = 0;
  std::mutex mutex_;  // Guards the members below.
  std::vector<std::unique_ptr<http::Client>> idle_clients_;
  std::optional<std::string> auth_token_;  // Absent before the first login.
};

}  // namespace tiffin::membership
