// The requests that keep the engine busy: bounds them, and lets a drain wait for them.
#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <set>

#include "apps/http/caller.h"
#include "util/clock.h"

namespace tiffin::service {

// Safe for any number of threads.
class Workload {
 public:
  // The request lasts until its last copy is dropped.
  using Ticket = std::shared_ptr<void>;

  http::Outcome<Ticket> admit();
  // Later requests do not hold it up.
  http::Done await_earlier(std::chrono::seconds patience, const http::Caller& caller);
  std::size_t size() const;

 private:
  mutable std::mutex mutex_;  // Guards all below.
  std::condition_variable ended_;
  std::set<std::uint64_t> running_;
  std::uint64_t admitted_ = 0;
};

}  // namespace tiffin::service
