#include "util/fork.h"

#include <pthread.h>
#include <unistd.h>

#include <vector>

namespace tiffin {
namespace {

struct Registry {
  std::mutex mutex;
  std::vector<bool> descriptors;
  std::vector<const void*> leaked;
};

std::atomic<std::uint64_t> fork_count = 0;

Registry& registry();

void close_descriptors_in_child() {
  Registry& state = registry();
  for (std::size_t descriptor = 0; descriptor < state.descriptors.size(); ++descriptor) {
    if (state.descriptors[descriptor]) ::close(static_cast<int>(descriptor));
  }
  state.descriptors.clear();
  ++fork_count;
  state.mutex.unlock();
}

// Never destroyed: threads and fork handlers may use it during exit.
Registry& registry() {
  static Registry* const instance = [] {
    auto* created = new Registry;
    ::pthread_atfork([] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); },
                     close_descriptors_in_child);
    return created;
  }();
  return *instance;
}

}  // namespace

ProcessStamp::ProcessStamp() : forks_(fork_count.load(std::memory_order_relaxed)) {
  registry();  // Forks are counted from here on.
}

bool ProcessStamp::is_inherited() const {
  return forks_ != fork_count.load(std::memory_order_relaxed);
}

ForkLock::ForkLock() : lock_(registry().mutex) {}

void ForkLock::close_in_children(int descriptor) {
  std::vector<bool>& descriptors = registry().descriptors;
  const auto position = static_cast<std::size_t>(descriptor);
  if (position >= descriptors.size()) descriptors.resize(position + 1);
  descriptors[position] = true;
}

void ForkLock::forget(int descriptor) {
  registry().descriptors[static_cast<std::size_t>(descriptor)] = false;
}

void leak_inherited(const void* state) {
  const ForkLock lock;
  registry().leaked.push_back(state);
}

}  // namespace tiffin
