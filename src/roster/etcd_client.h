// Calls etcd's v3 API through its JSON gateway. For any thread.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "tiffin/node.h"

namespace tiffin::roster {

class EtcdClient {
 public:
  static Result<std::unique_ptr<EtcdClient>> create(EtcdOptions options);
  explicit EtcdClient(EtcdOptions options) : options_(std::move(options)) {}
  EtcdClient(const EtcdClient&) = delete;
  EtcdClient& operator=(const EtcdClient&) = delete;
  ~EtcdClient();

  // Tries the URLs in turn, for `patience` in all, from the one after the last that failed.
  Result<std::string> post(std::string_view path, const std::string& body,
                           std::chrono::milliseconds patience);

 private:
  Result<std::string> post_to(void* handle, const std::string& url, std::string_view path,
                              const std::string& body, std::chrono::milliseconds patience) const;

  EtcdOptions options_;
  std::atomic<std::size_t> failures_ = 0;
  std::mutex mutex_;
  std::vector<void*> idle_handles_;
};

}  // namespace tiffin::roster
