// The ways to wait. On a thread they block the thread. On a fiber they suspend only the fiber, so
// that its thread runs other fibers meanwhile.
//
// Code that may run on a fiber must not hold a std::mutex while it waits; it uses Mutex for that.
#pragma once

#include <poll.h>
#include <sys/epoll.h>

#include <atomic>
#include <functional>
#include <mutex>
#include <span>

#include "tiffin/result.h"
#include "util/clock.h"

namespace tiffin {

// A thread or a fiber, as something that can be suspended.
class Waiter {
 public:
  virtual ~Waiter() = default;
  static Waiter& current();

  // Waits for unpark() or the deadline, and may return early. An earlier unpark() counts.
  virtual void park(Time deadline) = 0;
  // May be called on any thread.
  virtual void unpark() = 0;
};

// A function with its own stack, which shares a thread with other fibers and never leaves it.
class Fiber : public Waiter {
 public:
  // Null on a plain thread.
  static Fiber* current() { return current_; }
  static void set_current(Fiber* fiber) { current_ = fiber; }

  virtual void yield() = 0;
  // Like poll(2).
  virtual int poll(std::span<pollfd> watched, Time deadline) = 0;
  // Starts another fiber beside this one.
  virtual Status spawn(std::function<void()> body) = 0;

 private:
  static inline constinit thread_local Fiber* current_ = nullptr;
};

void sleep_for(Clock::duration time);
void yield();
// These are poll(2) and epoll_wait(2) with a deadline. They may return 0 before it.
int poll_until(std::span<pollfd> watched, Time deadline);
int epoll_wait_until(int epoll, std::span<epoll_event> events, Time deadline);

// The waiters of a mutex or a condition variable, in order of arrival.
class WaitQueue {
 public:
  // Joins the queue, and then parks if `should_park` returns true. May return early.
  template <class Predicate>
  void wait(Time deadline, Predicate should_park) {
    Entry entry{&Waiter::current()};
    add(entry);
    if (should_park()) entry.waiter->park(deadline);
    remove(entry);
  }
  void notify_one() {
    if (size_ > 0) notify(1);
  }
  void notify_all() {
    if (size_ > 0) notify(SIZE_MAX);
  }

 private:
  struct Entry {
    Waiter* waiter;
    Entry* previous = nullptr;
    Entry* next = nullptr;
    bool is_queued = true;
  };

  void add(Entry& entry);
  void remove(Entry& entry);
  void unlink(Entry& entry);
  void notify(std::size_t count);

  std::atomic<std::size_t> size_ = 0;
  std::mutex mutex_;  // Guards the list.
  Entry* first_ = nullptr;
  Entry* last_ = nullptr;
};

// A mutex that may be held while waiting. It must outlive every call of unlock().
//
// A newcomer may overtake the waiters, which is fast, but no longer once one of them has been woken
// in vain. So a thread that unlocks and locks again at once cannot starve the others.
class Mutex {
 public:
  bool try_lock() { return overtaken_waiters_ == 0 && !is_locked_.exchange(true); }
  void lock() {
    if (Env* const env = Env::substitute()) env->allow_preemption();
    if (!try_lock()) try_lock_until(Time::max());
  }
  bool try_lock_until(Time deadline);
  void unlock() {
    is_locked_ = false;
    waiters_.notify_one();
  }

 private:
  std::atomic<bool> is_locked_ = false;
  std::atomic<unsigned> overtaken_waiters_ = 0;
  WaitQueue waiters_;
};

// Like std::condition_variable_any, except that it must outlive every wait.
class ConditionVariable {
 public:
  void notify_one() { waiters_.notify_one(); }
  void notify_all() { waiters_.notify_all(); }

  template <class Lock>
  void wait_until(Lock& lock, Time deadline) {
    waiters_.wait(deadline, [&] {
      lock.unlock();
      return true;
    });
    lock.lock();
  }
  // Returns the last result of `is_done`.
  template <class Lock, class Predicate>
  bool wait_until(Lock& lock, Time deadline, Predicate is_done) {
    while (!is_done()) {
      if (deadline != Time::max() && Clock::now() >= deadline) return false;
      wait_until(lock, deadline);
    }
    return true;
  }
  template <class Lock, class Predicate>
  bool wait_for(Lock& lock, Clock::duration timeout, Predicate is_done) {
    return wait_until(lock, Clock::now() + timeout, std::move(is_done));
  }
  template <class Lock, class Predicate>
  void wait(Lock& lock, Predicate is_done) {
    wait_until(lock, Time::max(), std::move(is_done));
  }

 private:
  WaitQueue waiters_;
};

}  // namespace tiffin
