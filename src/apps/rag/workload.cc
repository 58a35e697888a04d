#include "apps/rag/workload.h"

namespace tiffin::service {
namespace {

// Half of the server's connections. The rest stay available for listings, deletions and health
// checks.
constexpr std::size_t kMaxRunning = 64;

}  // namespace

http::Outcome<Workload::Ticket> Workload::admit() {
  std::unique_lock lock(mutex_);
  if (running_.size() == kMaxRunning) {
    return problem(http::kTooManyRequests, "{} requests wait for the engine; try again later",
                   kMaxRunning);
  }
  const std::uint64_t number = ++admitted_;
  running_.insert(number);
  lock.unlock();
  return Ticket(nullptr, [this, number](void* /*nothing*/) {
    const std::lock_guard ending(mutex_);
    running_.erase(number);
    ended_.notify_all();
  });
}

http::Done Workload::await_earlier(std::chrono::seconds patience, const http::Caller& caller) {
  const Time give_up = Clock::now() + patience;
  std::unique_lock lock(mutex_);
  for (const std::uint64_t last = admitted_; !running_.empty() && *running_.begin() <= last;) {
    TIFFIN_TRY(caller.check());
    if (Clock::now() > give_up) {
      return problem(http::kGatewayTimeout, "requests still run after {} s; drain again",
                     patience.count());
    }
    ended_.wait_for(lock, http::Caller::kCheckInterval);
  }
  return {};
}

std::size_t Workload::size() const {
  const std::lock_guard lock(mutex_);
  return running_.size();
}

}  // namespace tiffin::service
