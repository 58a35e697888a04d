// Everything that can end a call early.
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
        began_(Clock::now()),
        at_(began_ + timeout_),
        stop_(call.stop),
        interrupted_(call.interrupted) {}

  Time began() const { return began_; }
  Time at() const { return at_; }
  void extend(Clock::duration time) { at_ += time; }
  const std::stop_token& stop() const { return stop_; }

  // How long a wait may last before check() is due.
  Time next_check() const {
    constexpr std::chrono::milliseconds kInterruptInterval{100};
    return interrupted_ != nullptr ? std::min(at_, Clock::now() + kInterruptInterval) : at_;
  }

  // Fails if the call must end. `awaited` completes "waiting for". Hold no lock: the interrupt
  // hook may run the host's signal handlers.
  Status check(std::string_view awaited) const {
    if (is_cancelled()) return cancelled();
    if (Clock::now() >= at_) return expired(awaited);
    return {};
  }

  bool is_cancelled() const {
    return stop_.stop_requested() || (interrupted_ != nullptr && interrupted_());
  }

  // What a node may spend on other nodes. The rest is for its answer, which can then name them.
  std::uint32_t budget_ms() const {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(at_ - Clock::now()).count();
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
  Time began_;
  Time at_;
  std::stop_token stop_;
  bool (*interrupted_)();
};

inline constexpr std::string_view kAwaitingNode =
    "the node; check that it is not stopped or overloaded, or raise the timeout";

}  // namespace tiffin::client
