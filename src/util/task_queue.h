// A queue of tasks that a bounded number of threads run in order. The threads start on demand.
#pragma once

#include <deque>
#include <functional>
#include <mutex>
#include <vector>

#include "util/thread.h"

namespace tiffin {

// Thread-safe.
class TaskQueue {
 public:
  // `name` is the threads' name, and must outlive the queue.
  TaskQueue(const char* name, std::size_t max_threads, std::size_t max_waiting)
      : name_(name), max_threads_(max_threads), max_waiting_(max_waiting) {}
  TaskQueue(const TaskQueue&) = delete;
  TaskQueue& operator=(const TaskQueue&) = delete;
  ~TaskQueue() { stop(); }

  // Returns false, and drops the task, if the queue is full or stopped or has no thread.
  bool add(std::function<void()> task);
  // Adds the task only if a thread can take it at once.
  bool add_if_idle(std::function<void()> task);
  // Drops the waiting tasks, and blocks until the running ones have returned.
  void stop();

 private:
  bool add_locked(std::function<void()> task);
  void run();

  const char* const name_;
  const std::size_t max_threads_;
  const std::size_t max_waiting_;
  std::mutex mutex_;  // Guards all below.
  ConditionVariable changed_;
  std::deque<std::function<void()>> waiting_;
  std::vector<Thread> threads_;
  std::size_t running_ = 0;
  bool is_stopped_ = false;
};

}  // namespace tiffin
