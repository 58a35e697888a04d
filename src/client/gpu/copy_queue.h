// Runs the batches of one direction in the background, for any number of threads.
//
// The copy engines and the kernels have a stream each, so one batch crosses the bus while the
// kernel works on another. All memory is allocated when the queue is created.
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
  using Ticket = std::uint64_t;
  static constexpr std::size_t kMaxBatchesInFlight = 4;

  static Result<std::unique_ptr<CopyQueue>> create(const Context& context);

  // Each of these queues one batch, from the front of its list, and takes that off the list. With
  // kMaxBatchesInFlight queued, it first waits for the oldest. After a failure, nothing is running.
  //
  // A queue that is given Direction::kToHost is given nothing else.
  Result<Ticket> copy(std::span<const kernels::Copy>& copies, Direction direction,
                      const HostMemory& host, const Settings& settings);
  // These begin when the earlier batches have ended. Their rows are in the device's memory, and the
  // turns of each take at most kMaxTurnBytes, in any memory of the host.
  static constexpr std::size_t kMaxTurnBytes = 128 * kKiB;
  Result<Ticket> rotate(std::span<const kernels::Rotation>& rotations, const Settings& settings);

  // Returns when that batch and all before it have ended.
  Status wait(Ticket ticket);

 private:
  static constexpr std::size_t kListBytes = 512 * kKiB;

  // What one batch uses.
  struct Slot {
    std::byte* host_list = nullptr;
    std::byte* device_list = nullptr;
    std::byte* buffer = nullptr;
    Handle first_stage_ended;
    Handle ended;
  };

  explicit CopyQueue(const Context& context) : context_(context) {}

  template <class Enqueue>
  Result<Ticket> submit(std::string_view action, Enqueue enqueue);
  Failure enqueue_to_device(Driver& driver, const Slot& slot, unsigned blocks);
  Failure enqueue_to_host(Driver& driver, const Slot& slot, unsigned blocks);
  Failure run_engines(Driver& driver, const EngineCopies& copies) const;
  Failure run_kernel(Driver& driver, const Slot& slot, unsigned blocks) const;
  Failure wait_with(Driver& driver, Ticket ticket);

  Context context_;
  Memory host_lists_;
  Memory device_memory_;
  Handle engine_stream_;
  Handle kernel_stream_;
  std::array<Slot, kMaxBatchesInFlight> slots_;
  std::atomic<Ticket> known_ended_ = 0;

  std::mutex mutex_;  // Guards all below, and what the slots point at.
  Ticket last_ = 0;
  Batch batch_;
};

}  // namespace tiffin::gpu
