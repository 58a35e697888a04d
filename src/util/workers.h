// Threads that are made on demand, and end when they have been idle for a while.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>

#include "tiffin/result.h"

namespace tiffin {

// Every task has a thread at once. In a queue, a task could miss its deadline behind tasks that
// wait, or be the very one that they wait for. Never destroy one: its threads may outlive main.
class Workers {
 public:
  static constexpr std::size_t kMaxTasks = 1024;

  // With kMaxTasks running, waits up to `patience` for one to end, and then fails as kTimeout.
  Status run(std::function<void()> task, std::chrono::nanoseconds patience);

 private:
  void work();

  std::mutex mutex_;
  std::condition_variable arrived_;
  std::condition_variable ended_;
  std::deque<std::function<void()>> handed_over_;
  std::size_t threads_ = 0;
  std::size_t in_flight_ = 0;
};

// Calls `task` with each number below `count`, on up to 64 threads with the caller's among them,
// and returns when all have. While the caller only waits, it calls `meanwhile` every 50 ms.
void in_parallel(std::size_t count, const std::function<void(std::size_t)>& task,
                 const std::function<void()>& meanwhile = {});

}  // namespace tiffin
