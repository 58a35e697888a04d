// One GPU, behind the module's driver. For any number of threads.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "base/errors.h"
#include "gpu/driver.h"
#include "kernels/copy.h"

namespace tiffin::gpu {

// Memory that gives itself back: a device's own, or the host's while it is pinned.
using Held = std::shared_ptr<std::byte>;

class Device {
 public:
  Device(Driver& driver, int ordinal);

  int ordinal() const { return ordinal_; }

  // Runs `call`, which returns a Failure, with this as the thread's device. `action` completes
  // "cannot".
  template <class F>
  Status act(std::string_view action, F call) {
    void* previous = nullptr;
    Failure failed = driver_.enter(ordinal_, &previous);
    if (failed == nullptr) failed = call(driver_);
    driver_.leave(previous);
    if (failed == nullptr) return {};
    return fail(Code::kUnavailable, "GPU {} cannot {}: {}; check it with nvidia-smi", ordinal_,
                action, failed);
  }

  Result<Held> pin(std::span<std::byte> host);
  Result<Held> allocate(std::size_t bytes);

  // It has ended on return. Chooses the method by the plan, if none is given.
  Status run(const kernels::CopyPlan& plan, std::optional<Method> method = std::nullopt);
  // What kernels::hash gives with seed 0, for values in the device's memory as Sum describes them.
  Result<std::vector<std::uint64_t>> checksums(std::span<const std::span<const std::byte>> values);

 private:
  template <class F>
  Status on_queue(std::string_view action, F call);

  Driver& driver_;
  int ordinal_;
  std::optional<Method> preferred_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Queue>> idle_;  // As many as have ever run at once.
};

// A point in a stream.
class Fence {
 public:
  Fence(Device& device, void* event) : device_(device), event_(event) {}
  Fence(const Fence&) = delete;
  Fence& operator=(const Fence&) = delete;
  ~Fence();

  Result<bool> has_passed() const;

 private:
  Device& device_;
  void* event_;
};

// Copies awkward shapes there and back in each way, and compares the bytes and their checksum.
Status check_round_trip(Device& device);

}  // namespace tiffin::gpu
