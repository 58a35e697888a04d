// Limits the number of concurrent requests that use the engine, and lets a drain wait for them.
#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <set>

#include "apps/http/caller.h"
#include "util/clock.h"

namespace tiffin::rag {

// Thread-safe.
class AdmissionLimiter {
 public:
  // The request counts as running until the last copy of its permit is destroyed.
  using Permit = std::shared_ptr<void>;

  http::Outcome<Permit> admit();
  // Waits for the requests that are running now, but not for later ones.
  http::VoidOutcome wait_for_running(std::chrono::seconds timeout, const http::Caller& caller);
  std::size_t size() const;

 private:
  mutable std::mutex mutex_;  // Guards the members below.
  std::condition_variable ended_;
  std::set<std::uint64_t> running_;
  std::uint64_t admitted_ = 0;
};

}  // namespace tiffin::rag
