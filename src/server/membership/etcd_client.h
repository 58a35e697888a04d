// Calls etcd's v3 API through its JSON gateway. For any thread.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "tiffin/node.h"
#include "util/clock.h"

namespace tiffin::roster {

class EtcdClient {
 public:
  static Result<std::unique_ptr<EtcdClient>> create(EtcdOptions options);
  explicit EtcdClient(EtcdOptions options) : options_(std::move(options)) {}
  EtcdClient(const EtcdClient&) = delete;
  EtcdClient& operator=(const EtcdClient&) = delete;
  ~EtcdClient();

  // Tries the URLs in turn, for `patience` in all, from the one after the last that failed. Each
  // but the last gets half of the time that is left, so that a silent one does not fail the call.
  // With a user, it logs in first, and again when etcd no longer accepts the auth token.
  Result<std::string> post(std::string_view path, const std::string& body,
                           std::chrono::milliseconds patience);

 private:
  struct Attempt {
    void* handle;  // libcurl's.
    const std::string& url;
    Time deadline;
  };
  struct Response {
    long status = 0;
    std::string body;
  };

  Result<std::string> post_as_user(const Attempt& attempt, std::string_view path,
                                   const std::string& body);
  // Gives an empty token if etcd has authentication turned off.
  Result<std::string> log_in(const Attempt& attempt);
  Result<Response> send(const Attempt& attempt, std::string_view path, const std::string& body,
                        const std::string& auth_token) const;
  Error refusal(const std::string& url, const Response& response) const;

  EtcdOptions options_;
  std::atomic<std::size_t> failures_ = 0;
  std::mutex mutex_;  // Guards the rest.
  std::vector<void*> idle_handles_;
  std::optional<std::string> auth_token_;  // Absent before the first login.
};

}  // namespace tiffin::roster
