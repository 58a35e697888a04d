#include "util/blocking.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <linux/futex.h>

#include <array>
#include <thread>

namespace tiffin {
namespace {

class ThreadWaiter final : public Waiter {
 public:
  void park(Time deadline) override {
    if (state_.exchange(kParked) != kUnparked) {
      const Clock::duration since_boot = deadline.time_since_epoch();
      const auto seconds = std::chrono::floor<std::chrono::seconds>(since_boot);
      const timespec until{seconds.count(), (since_boot - seconds).count()};
      ::syscall(SYS_futex, &state_, FUTEX_WAIT_BITSET_PRIVATE, kParked,
                deadline == Time::max() ? nullptr : &until, nullptr, FUTEX_BITSET_MATCH_ANY);
    }
    state_ = kRunning;
  }

  void unpark() override {
    if (state_.exchange(kUnparked) == kParked) ::syscall(SYS_futex, &state_, FUTEX_WAKE_PRIVATE, 1);
  }

 private:
  static constexpr std::uint32_t kRunning = 0;
  static constexpr std::uint32_t kParked = 1;
  static constexpr std::uint32_t kUnparked = 2;

  std::atomic<std::uint32_t> state_ = kRunning;
};

}  // namespace

Waiter& Waiter::current() {
  if (Fiber* const fiber = Fiber::current()) return *fiber;
  // The waiter is never destroyed, because destructors may still wait while the thread exits.
  alignas(ThreadWaiter) thread_local std::array<std::byte, sizeof(ThreadWaiter)> storage;
  thread_local Waiter* const waiter = new (storage.data()) ThreadWaiter;
  return *waiter;
}

void sleep_for(Clock::duration time) {
  for (const Time deadline = Clock::now() + time; Clock::now() < deadline;)
    Waiter::current().park(deadline);
}

void yield() {
  if (Fiber* const fiber = Fiber::current()) return fiber->yield();
  std::this_thread::yield();
}

int poll_until(std::span<pollfd> watched, Time deadline) {
  if (Fiber* const fiber = Fiber::current()) return fiber->poll(watched, deadline);
  return ::poll(watched.data(), watched.size(), poll_timeout(deadline));
}

int epoll_wait_until(int epoll, std::span<epoll_event> events, Time deadline) {
  const auto wait = [&](int timeout) {
    return ::epoll_wait(epoll, events.data(), static_cast<int>(events.size()), timeout);
  };
  if (Fiber::current() == nullptr) return wait(poll_timeout(deadline));
  pollfd watched{epoll, POLLIN, 0};
  return poll_until({&watched, 1}, deadline) > 0 ? wait(0) : 0;
}

void WaitQueue::add(Entry& entry) {
  const std::scoped_lock lock(mutex_);
  entry.previous = last_;
  (last_ != nullptr ? last_->next : first_) = &entry;
  last_ = &entry;
  ++size_;
}

// The lock also keeps the waiter alive until a concurrent notify() has finished with it.
void WaitQueue::remove(Entry& entry) {
  const std::scoped_lock lock(mutex_);
  if (entry.is_queued) unlink(entry);
}

void WaitQueue::unlink(Entry& entry) {
  (entry.previous != nullptr ? entry.previous->next : first_) = entry.next;
  (entry.next != nullptr ? entry.next->previous : last_) = entry.previous;
  entry.is_queued = false;
  --size_;
}

void WaitQueue::notify(std::size_t count) {
  const std::scoped_lock lock(mutex_);
  for (; count > 0 && first_ != nullptr; --count) {
    Waiter& waiter = *first_->waiter;
    unlink(*first_);
    waiter.unpark();
  }
}

// A waiter tries the lock after each wake-up, even a late one, so that no wake-up is wasted.
bool Mutex::try_lock_until(Time deadline) {
  const auto wait = [&](const auto& should_park) {
    if (deadline != Time::max() && Clock::now() >= deadline) return false;
    waiters_.wait(deadline, should_park);
    return true;
  };
  if (try_lock()) return true;
  if (!wait([this] { return is_locked_ || overtaken_waiters_ > 0; })) return false;
  if (!is_locked_.exchange(true)) return true;
  ++overtaken_waiters_;
  bool has_lock = false;
  while (!has_lock && wait([this] { return is_locked_.load(); }))
    has_lock = !is_locked_.exchange(true);
  --overtaken_waiters_;
  // A newcomer may have parked only because of this waiter.
  if (!has_lock) waiters_.notify_one();
  return has_lock;
}

}  // namespace tiffin
