// Safety across fork.
//
// A child inherits memory whose locks may be held by threads that it lacks, and descriptors that
// would keep its parent's holds alive. So the child closes every descriptor of ours at once, and
// state made before the fork is abandoned there, never used or destroyed.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>

namespace tiffin {

// Remembers which process made its owner.
class ProcessStamp {
 public:
  ProcessStamp();
  bool inherited() const;

 private:
  std::uint64_t forks_;
};

// Holds fork off, so that a descriptor can be opened and registered, or closed and forgotten, as
// one step. Nothing may block under it.
class ForkLock {
 public:
  ForkLock();
  void close_in_children(int descriptor);
  void forget(int descriptor);

 private:
  std::unique_lock<std::mutex> lock_;
};

// Keeps inherited state reachable for good, so that it is neither destroyed nor reported as leaked.
void abandon(const void* state);

// A T of its own for each process, made on first use.
template <class T>
class PerProcess {
 public:
  PerProcess() = default;
  PerProcess(const PerProcess&) = delete;
  PerProcess& operator=(const PerProcess&) = delete;
  ~PerProcess() {
    Stamped* last = current_.load();
    if (last != nullptr && last->stamp.inherited()) {
      abandon(last);
    } else {
      delete last;
    }
  }

  T& get() {
    Stamped* seen = current_.load(std::memory_order_acquire);
    if (seen != nullptr && !seen->stamp.inherited()) [[likely]]
      return seen->value;
    auto fresh = std::make_unique<Stamped>();
    if (!current_.compare_exchange_strong(seen, fresh.get())) return seen->value;
    if (seen != nullptr) abandon(seen);
    return fresh.release()->value;
  }

 private:
  struct Stamped {
    ProcessStamp stamp;
    T value;
  };
  std::atomic<Stamped*> current_ = nullptr;
};

// A shared T, with a `stamp()`, that is destroyed only by the process that made it.
template <class T>
std::shared_ptr<T> share_within_process(std::unique_ptr<T> owned) {
  return {owned.release(), [](T* state) {
            if (state->stamp().inherited()) {
              abandon(state);
            } else {
              delete state;
            }
          }};
}

}  // namespace tiffin
