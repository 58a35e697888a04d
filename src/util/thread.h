// Starts the library's threads, and counts the cores that they can use.
#pragma once

#include <functional>
#include <memory>
#include <thread>

#include "util/blocking.h"

namespace tiffin {

// Like std::thread, for a thread of the operating system or of a substitute Env.
class Thread {
 public:
  bool joinable() const { return thread_.joinable() || exit_; }
  void join();
  void detach();

 private:
  friend Result<Thread> start_thread(const char* name, std::function<void()> body);
  struct Exit;

  std::thread thread_;
  std::shared_ptr<Exit> exit_;  // Set instead of `thread_` in a substitute Env.
};

// Starts a thread with the application's signals blocked. `name` has at most 15 characters.
Result<Thread> start_thread(const char* name, std::function<void()> body);

unsigned usable_cores();

}  // namespace tiffin
