// Deadline combines all that can end a call early: its timeout, stop token and interrupt hook.
#pragma once

#include <chrono>
#include <stop_token>
#include <string_view>

#include "tiffin/client.h"
#include "util/clock.h"
#include "util/errors.h"

namespace tiffin::client {

class Deadline {
 public:
  Deadline(const CallOptions& call, std::chrono::nanoseconds default_timeout)
      : timeout_(std::clamp<std::chrono::nanoseconds>(call.timeout.value_or(default_timeout), {},
                                                      kMaxTimeout)),
        started_(Clock::now()),
        expiry_(started_ + timeout_),
        stop_(call.stop),
        interrupted_(call.interrupted) {}

  Time started() const { return started_; }
  Time expiry() const { return expiry_; }
  void extend(Clock::duration time) { expiry_ += time; }
  const std::stop_token& stop() const { return stop_; }

  // Returns the time by which a waiting caller must call check().
  Time next_check() const {
    constexpr std::chrono::milliseconds kInterruptInterval{100};
    return interrupted_ != nullptr ? std::min(expiry_, Clock::now() + kInterruptInterval) : expiry_;
  }

  // Fails if the call must end. `awaited` completes the message "waiting for ...". The caller must
  // hold no lock, because the interrupt hook may run the application's signal handlers.
  Status check(std::string_view awaited) const {
    if (is_cancelled()) return cancelled();
    if (Clock::now() >= expiry_) return expired(awaited);
    return {};
  }

  bool is_cancelled() const {
    return stop_.stop_requested() || (interrupted_ != nullptr && interrupted_());
  }

  // Returns the time that a node may spend waiting for other nodes. It is less than the time left,
  // so that the node's error, which names them, arrives before the deadline.
  std::uint32_t budget_ms() const {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(expiry_ - Clock::now()).count();
    return static_cast<std::uint32_t>(
        std::clamp<std::int64_t>(left - std::min<std::int64_t>(left / 8, 100), 1, UINT32_MAX));
  }

  static Error cancelled() { return {Code::kCancelled, "the call was cancelled"}; }

  Error expired(std::string_view awaited) const {
    return fail(Code::kTimeout, "timed out after {:g} s, waiting for {}",
                std::chrono::duration<double>(timeout_).count(), awaited);
  }

 private:
  std::chrono::nanoseconds timeout_;
  Time started_;
  Time expiry_;
  std::stop_token stop_;
  bool (*interrupted_)();
};

inline constexpr std::string_view kAwaitingNode =
    "the node; check that it is not stopped or overloaded, or raise the timeout";

}  // namespace tiffin::client
