#include "util/periodic_thread.h"

#include <utility>

#include "util/errors.h"
#include "util/thread.h"

namespace tiffin {

Status PeriodicThread::start(const char* name, std::function<Time()> body) {
  TIFFIN_LET(thread, start_thread(name, [this, body = std::move(body)] {
               std::unique_lock lock(mutex_);
               while (!stopping_) {
                 woken_ = false;
                 lock.unlock();
                 const Time due = std::min(body(), Clock::now() + std::chrono::hours(1));
                 lock.lock();
                 changed_.wait_until(lock, due, [&] { return woken_ || stopping_; });
               }
             }));
  thread_ = std::move(thread);
  return {};
}

void PeriodicThread::wake() {
  const std::scoped_lock lock(mutex_);
  if (!std::exchange(woken_, true)) changed_.notify_one();
}

void PeriodicThread::stop() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
    changed_.notify_one();
  }
  if (thread_.joinable()) thread_.join();
}

}  // namespace tiffin
