// Pinned buffers for bytes that a GPU cannot access in place, because they are on another node or
// in an unregistered part of the arena. Any number of threads and GPUs may share the ring.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <list>
#include <mutex>

#include "client/gpu/copy_queue.h"

namespace tiffin::gpu {

// Called between the steps of a transfer, and during waits. An error ends the transfer.
using InterruptCheck = std::function<Status()>;

class StagingRing {
  struct Slot {
    Memory memory;
    // The last batch that used the memory, which may still be running.
    CopyQueue* queue = nullptr;
    CopyQueue::Sequence sequence = 0;
  };

 public:
  static constexpr std::uint64_t kBufferBytes = 4 * kMiB;
  static constexpr std::size_t kBuffers = 16;

  // A buffer returns to the ring when it is destroyed.
  class Buffer {
   public:
    Buffer(StagingRing& ring, Slot slot) : ring_(&ring), slot_(std::move(slot)) {}
    Buffer(Buffer&& other) noexcept = default;
    Buffer& operator=(Buffer&& other) noexcept;
    ~Buffer();

    std::byte* data() const { return slot_.memory.get(); }
    void set_last_use(CopyQueue& queue, CopyQueue::Sequence sequence);
    void forget_last_use() { slot_.queue = nullptr; }
    // Blocks until the GPU has finished with the buffer.
    Status wait() const;

   private:
    StagingRing* ring_;
    Slot slot_;
  };

  static Result<std::unique_ptr<StagingRing>> create(const Context& context);

  // Callers are served in order. A caller that holds a buffer must use acquire_next() instead.
  Result<Buffer> acquire(const InterruptCheck& check_interrupt);
  // If this must wait for other callers, it first calls `release_held`, which prevents deadlock.
  Result<Buffer> acquire_next(const std::function<Status()>& release_held,
                              const InterruptCheck& check_interrupt);

 private:
  Result<Buffer> acquire_front(std::unique_lock<std::mutex>& lock);

  std::mutex mutex_;  // Guards all below.
  std::condition_variable changed_;
  std::deque<Slot> free_;  // Least recently used first.
  std::list<int> waiters_;
};

}  // namespace tiffin::gpu
