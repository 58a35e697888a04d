// The time that one piece of work may take. Time spent on moving payload is added to it.
#pragma once

#include <atomic>
#include <mutex>

#include "server/cluster/peers.h"

namespace tiffin::cluster {

class Budget {
 public:
  // `report` passes each addition on to whoever waits for the work.
  explicit Budget(Clock::duration time, Report report = nullptr)
      : until_(Clock::now() + time), report_(std::move(report)) {}

  // Not while a request under limit() is running.
  const Time& until() const { return until_; }
  Limit limit(Clock::duration silence = kMaxTimeout) {
    const std::scoped_lock lock(mutex_);
    return {until_, silence, [this](Clock::duration credit) { return extend(credit); }};
  }

  // Nobody waits for the work any more.
  void cancel() { cancelled_ = true; }
  Status check() const {
    if (cancelled_) return Error{Code::kCancelled, "the call was cancelled"};
    if (Clock::now() < until_) return {};
    return Error{Code::kUnavailable,
                 "the other nodes took too long; check them, or raise the timeout"};
  }

 private:
  // Transfers that run side by side earn the time only once.
  Time extend(Clock::duration credit) {
    const std::scoped_lock lock(mutex_);
    const Time now = Clock::now();
    credit = std::min(credit, now - std::exchange(last_credit_, now));
    if (report_) report_(credit);
    return until_ += credit;
  }

  std::mutex mutex_;
  Time until_;
  Time last_credit_ = Clock::now();
  Report report_;
  std::atomic<bool> cancelled_ = false;
};

}  // namespace tiffin::cluster
