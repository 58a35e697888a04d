#include "util/thread.h"

#include <pthread.h>
#include <sched.h>

#include <csignal>
#include <system_error>

#include "util/errors.h"

namespace tiffin {

Result<std::thread> start_thread(const char* name, std::function<void()> body) {
  sigset_t blocked;
  ::sigfillset(&blocked);
  // Faults stay unblocked, so that the application's crash reporter still receives them.
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) ::sigdelset(&blocked, fault);
  sigset_t original;
  ::pthread_sigmask(SIG_SETMASK, &blocked, &original);

  Result<std::thread> thread;
  try {
    thread = std::thread([name, body = std::move(body)] {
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
  cpu_set_t cores;
  if (::sched_getaffinity(0, sizeof cores, &cores) != 0) {
    return std::max(1U, std::thread::hardware_concurrency());
  }
  return static_cast<unsigned>(CPU_COUNT(&cores));
}

}  // namespace tiffin
