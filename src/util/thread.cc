#include "util/thread.h"

#include <pthread.h>
#include <sched.h>

#include <csignal>
#include <system_error>
#include <utility>

#include "util/errors.h"

namespace tiffin {

struct Thread::Exit {
  std::mutex mutex;
  ConditionVariable happened;
  bool has_happened = false;
};

void Thread::join() {
  if (!exit_) return thread_.join();
  const std::shared_ptr<Exit> exit = std::move(exit_);
  std::unique_lock lock(exit->mutex);
  exit->happened.wait(lock, [&] { return exit->has_happened; });
}

void Thread::detach() {
  if (!std::exchange(exit_, nullptr)) thread_.detach();
}

Result<Thread> start_thread(const char* name, std::function<void()> body) {
  Result<Thread> thread;
  if (Env* const env = Env::substitute()) {
    thread->exit_ = std::make_shared<Thread::Exit>();
    env->start_thread(name, [exit = thread->exit_, body = std::move(body)]() mutable {
      std::exchange(body, nullptr)();
      const std::scoped_lock lock(exit->mutex);
      exit->has_happened = true;
      exit->happened.notify_all();
    });
    return thread;
  }
  sigset_t blocked;
  ::sigfillset(&blocked);
  // Faults stay unblocked, so that the application's crash reporter still receives them.
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) ::sigdelset(&blocked, fault);
  sigset_t original;
  ::pthread_sigmask(SIG_SETMASK, &blocked, &original);

  try {
    thread->thread_ = std::thread([name, body = std::move(body)] {
      ::pthread_setname_np(::pthread_self(), name);
      body();
    });
  } catch (const std::system_error& error) {
    thread = fail(Code::kUnavailable, "cannot start a thread: {}; raise `ulimit -u` or pids.max",
                  error.what());
  }
  ::pthread_sigmask(SIG_SETMASK, &original, nullptr);
  return thread;
}

unsigned usable_cores() {
  if (Env::substitute() != nullptr) return 1;
  cpu_set_t cores;
  if (::sched_getaffinity(0, sizeof cores, &cores) != 0) {
    return std::max(1U, std::thread::hardware_concurrency());
  }
  return static_cast<unsigned>(CPU_COUNT(&cores));
}

}  // namespace tiffin
