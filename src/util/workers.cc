#include "util/workers.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <utility>

#include "util/errors.h"
#include "util/fork.h"
#include "util/thread.h"

namespace tiffin {

Status Workers::run(std::function<void()> task, std::chrono::nanoseconds patience) {
  std::unique_lock lock(mutex_);
  if (!ended_.wait_for(lock, patience, [&] { return in_flight_ < kMaxTasks; })) {
    return fail(Code::kTimeout, "{} jobs are in flight and none ended in time; submit fewer",
                kMaxTasks);
  }
  if (threads_ == in_flight_) {
    TIFFIN_LET(thread, start_thread("tiffin-job", [this] { work(); }));
    thread.detach();
    ++threads_;
  }
  ++in_flight_;
  handed_over_.push_back(std::move(task));
  lock.unlock();
  arrived_.notify_one();
  return {};
}

void Workers::work() {
  constexpr std::chrono::seconds kIdleLife{10};
  std::unique_lock lock(mutex_);
  while (arrived_.wait_for(lock, kIdleLife, [&] { return !handed_over_.empty(); })) {
    std::function<void()> task = std::move(handed_over_.front());
    handed_over_.pop_front();
    lock.unlock();
    std::exchange(task, nullptr)();
    lock.lock();
    --in_flight_;
    ended_.notify_one();
  }
  --threads_;
}

void in_parallel(std::size_t count, const std::function<void(std::size_t)>& task,
                 const std::function<void()>& meanwhile) {
  constexpr std::size_t kMaxThreads = 64;
  constexpr std::chrono::milliseconds kInterval{50};
  if (count == 1) return task(0);
  // A helper that starts late finds no number left, and touches only this.
  struct Progress {
    std::atomic<std::size_t> next = 0;
    std::mutex mutex;
    std::condition_variable all_done;
    std::size_t done = 0;
  };
  const auto progress = std::make_shared<Progress>();
  const auto work = [progress, count, &task](std::size_t number) {
    for (; number < count; number = progress->next++) {
      task(number);
      const std::scoped_lock lock(progress->mutex);
      if (++progress->done == count) progress->all_done.notify_one();
    }
  };
  static auto* const helpers = new PerProcess<Workers>;
  const std::size_t first = progress->next++;
  for (std::size_t helper = 1; helper < std::min(count, kMaxThreads); ++helper) {
    if (!helpers->get().run([work, progress] { work(progress->next++); }, {}).ok()) break;
  }
  work(first);
  std::unique_lock lock(progress->mutex);
  while (!progress->all_done.wait_for(lock, kInterval, [&] { return progress->done == count; })) {
    lock.unlock();
    if (meanwhile) meanwhile();
    lock.lock();
  }
}

}  // namespace tiffin
