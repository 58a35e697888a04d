#include "apps/rag/admission_limiter.h"

namespace tiffin::rag {
namespace {

// Half of the server's connections. The rest are left for listings, deletions and health checks.
constexpr std::size_t kMaxRunning = 64;

}  // namespace

http::Outcome<AdmissionLimiter::Permit> AdmissionLimiter::admit() {
  std::unique_lock lock(mutex_);
  if (running_.size() == kMaxRunning) {
    return problem(http::kTooManyRequests, "{} requests wait for the engine; try again later",
                   kMaxRunning);
  }
  const std::uint64_t number = ++admitted_;
  running_.insert(number);
  lock.unlock();
  return Permit(nullptr, [this, number](void* /*nothing*/) {
    const std::lock_guard ending(mutex_);
    running_.erase(number);
    ended_.notify_all();
  });
}

http::VoidOutcome AdmissionLimiter::wait_for_running(std::chrono::seconds timeout,
                                                     const http::Caller& caller) {
  const Time deadline = Clock::now() + timeout;
  std::unique_lock lock(mutex_);
  for (const std::uint64_t last = admitted_; !running_.empty() && *running_.begin() <= last;) {
    TIFFIN_TRY(caller.check());
    if (Clock::now() > deadline) {
      return problem(http::kGatewayTimeout, "requests still run after {} s; drain again",
                     timeout.count());
    }
    ended_.wait_for(lock, http::Caller::kCheckInterval);
  }
  return {};
}

std::size_t AdmissionLimiter::size() const {
  const std::lock_guard lock(mutex_);
  return running_.size();
}

}  // namespace tiffin::rag
