// TimeBudget is the deadline of one cluster operation. Time spent on transferring payload extends
// the deadline, so a large transfer that makes progress does not time out.
#pragma once

#include <atomic>
#include <mutex>

#include "server/cluster/peers.h"

namespace tiffin::cluster {

class Budget {
 public:
  // `report_progress` forwards each extension to the caller that waits for the operation.
  explicit Budget(Clock::duration timeout, Report report = nullptr)
      : until_(Clock::now() + timeout), report_(std::move(report)) {}

  // Must not be read while an RPC that uses rpc_options() is running.
  const Time& until() const { return until_; }
  Limit limit(Clock::duration silence = kMaxTimeout) {
    const std::scoped_lock lock(mutex_);
    return {until_, silence, [this](Clock::duration credit) { return extend(credit); }};
  }

  // Makes check() fail, because the caller no longer waits for the result.
  void cancel() { cancelled_ = true; }
  Status check() const {
    if (cancelled_) return Error{Code::kCancelled, "the call was cancelled"};
    if (Clock::now() < until_) return {};
    return Error{Code::kUnavailable,
                 "the other nodes took too long; check them, or raise the timeout"};
  }

 private:
  // Concurrent transfers extend the deadline only once for the same interval.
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
