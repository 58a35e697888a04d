// TimeBudget is the deadline of one cluster operation. Time spent on transferring payload extends
// the deadline, so a large transfer that makes progress does not time out.
#pragma once

#include <atomic>
#include <mutex>

#include "server/cluster/common/peers.h"

namespace tiffin::cluster {

class TimeBudget {
 public:
  // `report_progress` forwards each extension to the caller that waits for the operation.
  explicit TimeBudget(Clock::duration timeout, ProgressCallback report_progress = nullptr)
      : deadline_(Clock::now() + timeout), report_progress_(std::move(report_progress)) {}

  // Must not be read while an RPC that uses rpc_options() is running.
  const Time& deadline() const { return deadline_; }
  RpcOptions rpc_options(Clock::duration idle_timeout = kMaxTimeout) {
    const std::scoped_lock lock(mutex_);
    return {deadline_, idle_timeout,
            [this](Clock::duration extension) { return extend(extension); }};
  }

  // Makes check() fail, because the caller no longer waits for the result.
  void cancel() { cancelled_ = true; }
  Status check() const {
    if (cancelled_) return Error{Code::kCancelled, "the call was cancelled"};
    if (Clock::now() < deadline_) return {};
    return Error{Code::kUnavailable,
                 "the other nodes took too long; check them, or raise the timeout"};
  }

 private:
  // Concurrent transfers extend the deadline only once for the same interval.
  Time extend(Clock::duration extension) {
    const std::scoped_lock lock(mutex_);
    const Time now = Clock::now();
    extension = std::min(extension, now - std::exchange(last_extended_at_, now));
    if (report_progress_) report_progress_(extension);
    return deadline_ += extension;
  }

  Mutex mutex_;  // Held while `report_progress_` waits for the store's lock.
  Time deadline_;
  Time last_extended_at_ = Clock::now();
  ProgressCallback report_progress_;
  std::atomic<bool> cancelled_ = false;
};

}  // namespace tiffin::cluster
