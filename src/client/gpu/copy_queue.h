// CopyQueue runs the GPU copies of one direction in the background. It is thread-safe.
//
// The copy engines and the kernels have a stream each, so one batch crosses PCIe while the kernel
// works on another. All memory is allocated when the queue is created.
#pragma once

#include <array>
#include <atomic>
#include <mutex>

#include "client/gpu/batch.h"
#include "client/gpu/context.h"

namespace tiffin::gpu {

class CopyQueue {
 public:
  // Numbers the batches from 1. They end in that order.
  using Sequence = std::uint64_t;
  static constexpr std::uint64_t kMaxBytesInFlight = 4 * Settings::kMaxBatchBytes;

  static Result<std::unique_ptr<CopyQueue>> create(const Context& context);

  // copy() and rotate() remove one batch from the front of the list and queue it. If the queue is
  // full, they first wait for its oldest batches. After a failure, nothing is running.
  //
  // A queue that is used for Direction::kToHost must be used for nothing else.
  Result<Sequence> copy(std::span<const kernels::Copy>& copies, Direction direction,
                        const HostMemory& host, const Settings& settings);
  // Rotations begin when the earlier batches have ended. Their rows are in device memory. The
  // cos/sin cache of each takes at most kMaxCosSinBytes, and need not be pinned.
  static constexpr std::size_t kMaxCosSinBytes = 128 * kKiB;
  Result<Sequence> rotate(std::span<const kernels::Rotation>& rotations, const Settings& settings);

  // Returns when that batch and all before it have ended.
  Status wait(Sequence sequence);
  // The same, but polls during the last batch. A sleeping thread wakes about 0.1 ms late.
  Status wait_promptly(Sequence sequence);
  bool is_known_to_have_ended(Sequence sequence) const { return sequence <= last_known_ended_; }

 private:
  // The queue's memory is a ring of slots, and a batch takes as many adjacent ones as it needs. So
  // small batches can have as many bytes in flight as large ones. That matters on a busy GPU, where
  // the kernels of all queued batches run together, once one of the engine's kernels ends.
  static constexpr std::size_t kSlots = 16;
  static constexpr std::uint64_t kSlotBytes = kMaxBytesInFlight / kSlots;
  static constexpr std::size_t kSlotListBytes =
      Batch::kMaxListBytes / (Settings::kMaxBatchBytes / kSlotBytes);

  struct Events {
    Handle first_stage_ended;
    Handle ended;
  };

  // The memory and events of one batch.
  struct Resources {
    std::byte* host_list;
    std::byte* device_list;
    std::byte* buffer;
    const Events& events;
  };

  explicit CopyQueue(const Context& context) : context_(context) {}

  // The caller of submit() and the four that follow holds `mutex_`.
  template <class Enqueue>
  Result<Sequence> submit(std::string_view action, std::uint64_t buffer_bytes,
                          std::size_t list_bytes, Enqueue enqueue);
  DriverError enqueue_to_device(Driver& driver, const Resources& taken, unsigned blocks);
  DriverError enqueue_to_host(Driver& driver, const Resources& taken, unsigned blocks);
  DriverError run_engines(Driver& driver, const EngineCopies& copies) const;
  DriverError run_kernel(Driver& driver, const std::byte* list, unsigned blocks) const;
  DriverError wait_with(Driver& driver, Sequence sequence);
  Event end_of(Sequence sequence) const { return events_[sequence % kSlots].ended.get(); }

  Context context_;
  Memory host_lists_;
  Memory device_memory_;  // The slots' buffers, followed by their lists.
  Handle engine_stream_;
  Handle kernel_stream_;
  std::array<Events, kSlots> events_;  // By sequence, modulo their number.
  std::atomic<Sequence> last_known_ended_ = 0;

  std::mutex mutex_;  // Guards all below, and the slots' memory.
  Sequence last_ = 0;
  std::size_t next_slot_ = 0;
  std::array<Sequence, kSlots> last_use_of_slot_{};
  Batch batch_;
};

}  // namespace tiffin::gpu
