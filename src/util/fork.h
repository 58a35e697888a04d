// These classes make the library safe across fork.
//
// A child inherits locks that may be held by threads that it lacks, and descriptors that would keep
// its parent's references and leases alive. So the child closes all of Tiffin's descriptors at
// once, and leaks the state that was made before the fork instead of using or destroying it.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>

namespace tiffin {

// Detects that its owner was created in a parent process.
class ProcessStamp {
 public:
  ProcessStamp();
  bool is_inherited() const;

 private:
  std::uint64_t forks_;
};

// Delays fork, so that a descriptor can be opened and registered, or closed and unregistered, as
// one step. Do not block while holding this lock.
class ForkLock {
 public:
  ForkLock();
  void close_in_children(int descriptor);
  void forget(int descriptor);

 private:
  std::unique_lock<std::mutex> lock_;
};

// Keeps inherited state reachable forever, so that leak checkers do not report it.
void leak_inherited(const void* state);

// Holds a separate T for each process, created on first use.
template <class T>
class PerProcess {
 public:
  PerProcess() = default;
  PerProcess(const PerProcess&) = delete;
  PerProcess& operator=(const PerProcess&) = delete;
  ~PerProcess() {
    Stamped* instance = current_.load();
    if (instance != nullptr && instance->stamp.is_inherited()) {
      leak_inherited(instance);
    } else {
      delete instance;
    }
  }

  T& get() {
    Stamped* existing = current_.load(std::memory_order_acquire);
    if (existing != nullptr && !existing->stamp.is_inherited()) [[likely]]
      return existing->value;
    auto created = std::make_unique<Stamped>();
    if (!current_.compare_exchange_strong(existing, created.get())) return existing->value;
    if (existing != nullptr) leak_inherited(existing);
    return created.release()->value;
  }

 private:
  struct Stamped {
    ProcessStamp stamp;
    T value;
  };
  std::atomic<Stamped*> current_ = nullptr;
};

// Only the process that created the T destroys it. T needs a `stamp()`.
template <class T>
std::shared_ptr<T> make_fork_safe_shared(std::unique_ptr<T> owned) {
  return {owned.release(), [](T* state) {
            if (state->stamp().is_inherited()) {
              leak_inherited(state);
            } else {
              delete state;
            }
          }};
}

}  // namespace tiffin
