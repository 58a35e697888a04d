#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "tiffin/result.h"
#include "util/clock.h"

namespace tiffin {

// A thread that runs one function again and again: at the time that it returned, or when woken.
class Chore {
 public:
  Chore() = default;
  Chore(const Chore&) = delete;
  Chore& operator=(const Chore&) = delete;
  ~Chore() { stop(); }

  Status start(const char* name, std::function<Time()> body);
  // If the body is running, it runs once more.
  void wake();
  // Waits for a body that is running.
  void stop();

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  bool woken_ = false;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace tiffin
