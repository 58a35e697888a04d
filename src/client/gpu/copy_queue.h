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
  static constexpr std::size_t kMaxBatchesInFlight = 4;

  static Result<std::unique_ptr<CopyQueue>> create(const Context& context);

  // copy() and rotate() remove one batch from the front of the list and queue it. If the queue is
  // full, they first wait for its oldest batch. After a failure, nothing is running.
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

 private:
  static constexpr std::size_t kListBytes = 512 * kKiB;

  // The memory and events of one batch in flight.
  struct Slot {
    std::byte* host_list = nullptr;
    std::byte* device_list = nullptr;
    std::byte* buffer = nullptr;
    Handle first_stage_ended;
    Handle ended;
  };

  explicit CopyQueue(const Context& context) : context_(context) {}

  template <class Enqueue>
  Result<Sequence> submit(std::string_view action, Enqueue enqueue);
  DriverError enqueue_to_device(Driver& driver, const Slot& slot, unsigned blocks);
  DriverError enqueue_to_host(Driver& driver, const Slot& slot, unsigned blocks);
  DriverError run_engines(Driver& driver, const EngineCopies& copies) const;
  DriverError run_kernel(Driver& driver, const Slot& slot, unsigned blocks) const;
  DriverError wait_with(Driver& driver, Sequence sequence);

  Context context_;
  Memory host_lists_;
  Memory device_memory_;
  Handle engine_stream_;
  Handle kernel_stream_;
  std::array<Slot, kMaxBatchesInFlight> slots_;
  std::atomic<Sequence> last_known_ended_ = 0;

  std::mutex mutex_;  // Guards all below, and what the slots point at.
  Sequence last_ = 0;
  Batch batch_;
};

}  // namespace tiffin::gpu
