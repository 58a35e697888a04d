// The thread pool, which starts threads on demand, and the two parallel loops built on it.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <vector>

#include "tiffin/result.h"

namespace tiffin {

// Thread-safe. Never destroy a pool, because its threads may outlive main.
class ThreadPool {
 public:
  static constexpr std::size_t kMaxTasks = 1024;

  // Gives `task` a thread at once. In a queue, it could miss its deadline behind blocked tasks, or
  // be the task that they wait for. With kMaxTasks running, waits up to `timeout` for one to end,
  // and then fails as kTimeout.
  Status run(std::function<void()> task, std::chrono::nanoseconds timeout);

  // Runs `own_work` on the calling thread and `work` on up to `helpers` idle threads, and returns
  // when all of them have returned. `own_work` alone must be enough to finish the work. The pool
  // keeps that many threads permanently, so later calls neither start a thread nor allocate.
  void run_with_helpers(unsigned helpers, const std::function<void()>& work,
                        const std::function<void()>& own_work);

 private:
  // A running call of run_with_helpers().
  struct SharedWork {
    const std::function<void()>* work;
    unsigned vacancies;
    std::atomic<unsigned> active_helpers = 0;
  };
  using Lock = std::unique_lock<std::mutex>;

  Status add_thread(const char* name);
  void thread_main();
  void run_next_task(Lock& lock);
  void join_shared_work(Lock& lock);

  std::mutex mutex_;  // Guards all below.
  std::condition_variable work_available_;
  std::condition_variable task_ended_;
  std::condition_variable helper_left_;
  std::deque<std::function<void()>> unstarted_tasks_;
  std::vector<SharedWork*> shared_work_;  // Only the calls that have vacancies.
  std::size_t threads_ = 0;
  std::size_t min_threads_ = 0;  // Threads beyond this number exit when they have been idle.
  std::size_t tasks_in_flight_ = 0;
  std::size_t active_helpers_ = 0;
};

// Calls ThreadPool::run_with_helpers() on the process's pool of copy threads.
void run_with_helpers(unsigned helpers, const std::function<void()>& work,
                      const std::function<void()>& own_work);
inline void run_with_helpers(unsigned helpers, const std::function<void()>& work) {
  run_with_helpers(helpers, work, work);
}

// Runs a call that blocks its thread, such as a library's network request. A caller on a fiber
// waits for another thread to run it, so that the fibers beside it keep running.
Status run_blocking(const std::function<void()>& call);

// Calls `task` with each number below `count`, on up to 64 threads including the caller's, and
// returns when all have returned. A caller on a fiber uses fibers instead. While the caller only
// waits, it calls `on_wait` every 50 ms.
void in_parallel(std::size_t count, const std::function<void(std::size_t)>& task,
                 const std::function<void()>& on_wait = {});

}  // namespace tiffin
