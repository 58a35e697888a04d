// Transfer tracks one call's GPU copies in one direction. It is not thread-safe.
#pragma once

#include "client/gpu/arena_registration.h"
#include "client/gpu/device.h"
#include "client/gpu/staging_ring.h"

namespace tiffin::gpu {

// A session's settings and pinned memory, which its transfers use.
struct HostAccess {
  Settings settings;
  std::unique_ptr<StagingRing> ring;
  std::unique_ptr<ArenaRegistration> arena;  // Null if the node is on the network.
  std::atomic<std::uint64_t> staged_arena_bytes = 0;
};

// Each function returns once its work is queued. The destructor waits for all of it, so declare a
// transfer after whatever keeps its memory in place.
class Transfer {
 public:
  Transfer(Device& device, Direction direction, const Settings& settings)
      : queue_(device.queue(direction)), direction_(direction), settings_(settings) {}
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;
  ~Transfer() { static_cast<void>(finish()); }

  // The host side is in `memory`, unless the direction is within the device.
  Status start(std::span<const kernels::Copy> copies, const HostMemory& memory = {});
  // The host side is in the buffer.
  Status start(std::span<const kernels::Copy> copies, StagingRing::Buffer& buffer);
  // The host side is in the arena. What is not registered passes through the ring, and is copied to
  // or from the arena on up to `threads` threads before this returns.
  Status start_with_arena(std::span<const kernels::Copy> copies, HostAccess& host, unsigned threads,
                          const InterruptCheck& check_interrupt);
  // The rows are in device memory, and may be rotated in place. Rotations run after all copies to
  // the device that any thread has started. The cos/sin caches are read before this returns.
  Status start(std::span<const kernels::Rotation> rotations);

  // An engine waits for its load, so that is polled. Nothing waits as urgently for a save.
  Status finish() {
    return direction_ == Direction::kToHost ? queue_.wait(last_) : queue_.wait_promptly(last_);
  }
  bool has_finished() const { return queue_.is_known_to_have_ended(last_); }

 private:
  Status start_batch(std::span<const kernels::Copy>& copies, const HostMemory& memory);
  Status stage(std::span<const kernels::Copy> copies, HostAccess& host, unsigned threads,
               const InterruptCheck& check_interrupt);

  CopyQueue& queue_;
  Direction direction_;
  Settings settings_;
  CopyQueue::Sequence last_ = 0;
};

}  // namespace tiffin::gpu
