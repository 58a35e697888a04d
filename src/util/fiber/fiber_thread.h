// A thread that runs fibers. It sleeps in epoll while all of them wait.
#pragma once

#include <map>
#include <unordered_map>
#include <vector>

#include "util/blocking.h"
#include "util/fd.h"
#include "util/fiber/coroutine.h"

namespace tiffin {

// Never destroy one that has started, because its thread runs until the process ends.
class FiberThread {
 public:
  // What Fiber::spawn() does on this thread's fibers.
  using Spawn = Status (*)(std::function<void()> body);

  explicit FiberThread(Spawn spawn) : spawn_(spawn) {}
  // Null on any other kind of thread.
  static FiberThread* current() { return current_; }

  // Runs `body` on a new fiber, and starts the thread if necessary. Thread-safe.
  Status add(std::function<void()> body);

 private:
  class ThreadFiber;
  // A fiber that waits for a descriptor. Only one may wait for each.
  struct Watch {
    ThreadFiber* fiber;
    pollfd* request;
  };
  static constexpr std::size_t kMaxIdleFibers = 64;

  Status start();
  [[noreturn]] void run();
  void resume(ThreadFiber* fiber);
  void wait_for_events();
  void enqueue(ThreadFiber* fiber);  // Requires `mutex_`.

  static inline constinit thread_local FiberThread* current_ = nullptr;

  const Spawn spawn_;
  Fd epoll_;
  EventFd wakeup_;
  // Only the thread itself uses these two.
  std::multimap<Time, ThreadFiber*> timers_;
  std::unordered_map<int, Watch> watches_;

  std::mutex mutex_;  // Guards all below, and the fibers' states.
  std::vector<ThreadFiber*> runnable_;
  std::vector<ThreadFiber*> idle_;  // Fibers whose stacks are kept for reuse.
  bool is_sleeping_ = false;
};

}  // namespace tiffin
