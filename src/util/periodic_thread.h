// A background thread that runs one function repeatedly.
#pragma once

#include <functional>
#include <mutex>

#include "tiffin/result.h"
#include "util/clock.h"
#include "util/thread.h"

namespace tiffin {

// Each run of the function returns the time at which the next run is due.
class PeriodicThread {
 public:
  PeriodicThread() = default;
  PeriodicThread(const PeriodicThread&) = delete;
  PeriodicThread& operator=(const PeriodicThread&) = delete;
  ~PeriodicThread() { stop(); }

  Status start(const char* name, std::function<Time()> body);
  // Makes the next run due now. If the body is running, it runs once more afterwards.
  void wake();
  // Blocks until a running body has returned.
  void stop();

 private:
  std::mutex mutex_;
  ConditionVariable changed_;
  bool woken_ = false;
  bool stopping_ = false;
  Thread thread_;
};

}  // namespace tiffin
