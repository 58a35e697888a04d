// Env is where the code gets its time, randomness and threads, as in LevelDB. By default that is
// the operating system. The simulator substitutes its own, and so runs whole clusters from a seed.
//
// Threads inherit the Env of the code that starts them. Code reaches it through Clock, wall_time(),
// random_uint64(), start_thread() and the waits in util/blocking.h. The other inputs of a node are
// disk::FileSystem, transport::Network and membership::MembershipStore.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>

namespace tiffin {

namespace transport {
class Network;
}

class Env {
 public:
  virtual ~Env() = default;

  // Returns the calling thread's substitute for the operating system, or null if it has none.
  static Env* substitute() { return substitute_; }
  static void set_substitute(Env* env) { substitute_ = env; }

  virtual std::chrono::steady_clock::time_point now() = 0;
  virtual std::chrono::system_clock::time_point wall_time() = 0;
  virtual std::uint64_t random() = 0;
  virtual void start_thread(const char* name, std::function<void()> body) = 0;
  virtual transport::Network& network() = 0;
  // Called before each Mutex is locked. The Env may run other threads first.
  virtual void allow_preemption() = 0;

 private:
  static inline constinit thread_local Env* substitute_ = nullptr;
};

}  // namespace tiffin
