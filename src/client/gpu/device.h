// Device holds one GPU's queues and events for all of a process's sessions. It is thread-safe.
#pragma once

#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "client/gpu/copy_queue.h"

namespace tiffin::gpu {

class Device {
 public:
  static Result<std::unique_ptr<Device>> create(const Context& context);

  const Context& context() const { return context_; }
  int ordinal() const { return context_.ordinal(); }
  // The NUMA node closest to the GPU, if the kernel reports one.
  std::optional<unsigned> numa_node() const { return numa_node_; }
  // PCIe is full duplex, so saves have their own queue and do not wait behind loads.
  CopyQueue& queue(Direction direction) {
    return direction == Direction::kToHost ? *to_host_ : *to_device_;
  }

  // Computes kernels::hash with seed 0 for values in device memory. Xxh3State has the requirements.
  Result<std::vector<std::uint64_t>> checksums(std::span<const std::span<const std::byte>> values);

  // Events are reused, since every call that is ordered after a stream needs one.
  Result<Handle> acquire_event();
  void release_event(Handle event);

 private:
  static constexpr std::size_t kMaxChecksumsPerLaunch = 1024;
  static constexpr std::size_t kMaxIdleEvents = 256;

  explicit Device(const Context& context) : context_(context) {}

  Context context_;
  std::optional<unsigned> numa_node_;
  std::unique_ptr<CopyQueue> to_device_;
  std::unique_ptr<CopyQueue> to_host_;

  std::mutex checksum_mutex_;  // Guards the next two.
  Handle checksum_stream_;
  Memory checksum_states_;

  std::mutex events_mutex_;
  std::vector<Handle> idle_events_;
};

// A point in a stream.
class Fence {
 public:
  Fence(Device& device, Handle event) : device_(device), event_(std::move(event)) {}
  Fence(const Fence&) = delete;
  Fence& operator=(const Fence&) = delete;
  ~Fence() { device_.release_event(std::move(event_)); }

  Result<bool> has_passed() const;

 private:
  Device& device_;
  Handle event_;
};

// Reads sysfs. `pci_address` is in CUDA's form.
std::optional<unsigned> numa_node_of(std::string pci_address,
                                     const std::filesystem::path& devices = "/sys/bus/pci/devices");

// Copies unaligned and strided shapes in both directions with each method, rotates keys, and
// compares all results with the CPU's.
Status run_self_check(Device& device);

}  // namespace tiffin::gpu
