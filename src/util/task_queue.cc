#include "util/task_queue.h"

#include <utility>

namespace tiffin {

bool TaskQueue::add(std::function<void()> task) {
  const std::scoped_lock lock(mutex_);
  return waiting_.size() < max_waiting_ && add_locked(std::move(task));
}

bool TaskQueue::add_if_idle(std::function<void()> task) {
  const std::scoped_lock lock(mutex_);
  return running_ + waiting_.size() < max_threads_ && add_locked(std::move(task));
}

bool TaskQueue::add_locked(std::function<void()> task) {
  if (is_stopped_) return false;
  if (running_ + waiting_.size() >= threads_.size() && threads_.size() < max_threads_) {
    Result<Thread> thread = start_thread(name_, [this] { run(); });
    if (thread.ok()) threads_.push_back(std::move(*thread));
  }
  if (threads_.empty()) return false;
  waiting_.push_back(std::move(task));
  changed_.notify_one();
  return true;
}

void TaskQueue::stop() {
  std::unique_lock lock(mutex_);
  is_stopped_ = true;
  const auto dropped = std::exchange(waiting_, {});
  std::vector<Thread> threads = std::exchange(threads_, {});
  changed_.notify_all();
  lock.unlock();
  for (Thread& thread : threads) thread.join();
}

void TaskQueue::run() {
  for (std::unique_lock lock(mutex_);; --running_) {
    changed_.wait(lock, [this] { return is_stopped_ || !waiting_.empty(); });
    if (is_stopped_) return;
    std::function<void()> task = std::move(waiting_.front());
    waiting_.pop_front();
    ++running_;
    lock.unlock();
    std::exchange(task, nullptr)();
    lock.lock();
  }
}

}  // namespace tiffin
