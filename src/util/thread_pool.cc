#include "util/thread_pool.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "util/clock.h"
#include "util/errors.h"
#include "util/fork.h"
#include "util/thread.h"

namespace tiffin {

Status ThreadPool::run(std::function<void()> task, std::chrono::nanoseconds timeout) {
  Lock lock(mutex_);
  if (!task_ended_.wait_for(lock, timeout, [&] { return tasks_in_flight_ < kMaxTasks; })) {
    return fail(Code::kTimeout, "{} jobs are in flight and none ended in time; submit fewer",
                kMaxTasks);
  }
  if (threads_ == tasks_in_flight_ + active_helpers_) TIFFIN_TRY(add_thread("tiffin-job"));
  ++tasks_in_flight_;
  unstarted_tasks_.push_back(std::move(task));
  lock.unlock();
  work_available_.notify_one();
  return {};
}

void ThreadPool::run_with_helpers(unsigned helpers, const std::function<void()>& work,
                                  const std::function<void()>& own_work) {
  // A helper's last slice of a copy ends sooner than a sleeping caller could be woken.
  constexpr std::chrono::microseconds kSpinForHelpers{50};
  if (helpers == 0) return own_work();
  SharedWork shared{&work, helpers};
  Lock lock(mutex_);
  min_threads_ = std::max<std::size_t>(min_threads_, helpers);
  // With fewer threads the work is only slower, so a failure to start one is not an error.
  while (threads_ < helpers && add_thread("tiffin-copy").ok()) {
  }
  shared_work_.push_back(&shared);
  lock.unlock();
  for (unsigned woken = 0; woken < helpers; ++woken) work_available_.notify_one();
  own_work();

  lock.lock();
  std::erase(shared_work_, &shared);
  lock.unlock();
  const Time until = Clock::now() + kSpinForHelpers;
  while (shared.active_helpers > 0 && Clock::now() < until) std::this_thread::yield();
  lock.lock();
  helper_left_.wait(lock, [&] { return shared.active_helpers == 0; });
}

Status ThreadPool::add_thread(const char* name) {
  TIFFIN_LET(thread, start_thread(name, [this] { thread_main(); }));
  thread.detach();
  ++threads_;
  return {};
}

void ThreadPool::thread_main() {
  constexpr std::chrono::seconds kIdleTimeout{10};
  const auto has_work = [&] { return !unstarted_tasks_.empty() || !shared_work_.empty(); };
  Lock lock(mutex_);
  while (true) {
    // Tasks come first, because run() has counted on an idle thread for each.
    if (!unstarted_tasks_.empty()) {
      run_next_task(lock);
    } else if (!shared_work_.empty()) {
      join_shared_work(lock);
    } else if (threads_ <= min_threads_) {
      work_available_.wait(lock, has_work);
    } else if (!work_available_.wait_for(lock, kIdleTimeout, has_work) && threads_ > min_threads_) {
      --threads_;
      return;
    }
  }
}

void ThreadPool::run_next_task(Lock& lock) {
  std::function<void()> task = std::move(unstarted_tasks_.front());
  unstarted_tasks_.pop_front();
  lock.unlock();
  std::exchange(task, nullptr)();  // Destroys the captures outside the lock, too.
  lock.lock();
  --tasks_in_flight_;
  task_ended_.notify_one();
}

void ThreadPool::join_shared_work(Lock& lock) {
  SharedWork& shared = *shared_work_.front();
  if (--shared.vacancies == 0) shared_work_.erase(shared_work_.begin());
  ++shared.active_helpers;
  ++active_helpers_;
  lock.unlock();
  (*shared.work)();
  lock.lock();
  --active_helpers_;
  --shared.active_helpers;
  helper_left_.notify_all();
}

void run_with_helpers(unsigned helpers, const std::function<void()>& work,
                      const std::function<void()>& own_work) {
  if (Env::substitute() != nullptr) return own_work();
  static auto* const pool = new PerProcess<ThreadPool>;
  pool->get().run_with_helpers(helpers, work, own_work);
}

Status run_blocking(const std::function<void()>& call) {
  if (Fiber::current() == nullptr || Env::substitute() != nullptr) return call(), Status();
  std::mutex mutex;
  ConditionVariable returned;
  bool has_returned = false;
  const auto task = [&] {
    call();
    const std::scoped_lock lock(mutex);
    has_returned = true;
    returned.notify_one();
  };
  static auto* const pool = new PerProcess<ThreadPool>;
  TIFFIN_TRY(pool->get().run(task, {}));
  std::unique_lock lock(mutex);
  returned.wait(lock, [&] { return has_returned; });
  return {};
}

void in_parallel(std::size_t count, const std::function<void(std::size_t)>& task,
                 const std::function<void()>& on_wait) {
  Fiber* const fiber = Fiber::current();
  const std::size_t max_parallel = fiber != nullptr ? 512 : 64;
  constexpr std::chrono::milliseconds kInterval{50};
  if (count == 1) return task(0);
  // A helper that starts late finds no number left, and touches only this shared state.
  struct Progress {
    std::atomic<std::size_t> next = 0;
    std::mutex mutex;
    ConditionVariable all_done;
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
  static auto* const pool = new PerProcess<ThreadPool>;
  const std::size_t first = progress->next++;
  for (std::size_t helper = 1; helper < std::min(count, max_parallel); ++helper) {
    const auto help = [work, progress] { work(progress->next++); };
    if (!(fiber != nullptr ? fiber->spawn(help) : pool->get().run(help, {})).ok()) break;
  }
  work(first);
  std::unique_lock lock(progress->mutex);
  while (!progress->all_done.wait_until(lock, on_wait ? Clock::now() + kInterval : Time::max(),
                                        [&] { return progress->done == count; })) {
    lock.unlock();
    on_wait();
    lock.lock();
  }
}

}  // namespace tiffin
