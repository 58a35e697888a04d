#include "client/gpu/device.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <cctype>
#include <fstream>

namespace tiffin::gpu {

std::optional<unsigned> numa_node_of(std::string pci_address,
                                     const std::filesystem::path& devices) {
  for (char& each : pci_address) each = static_cast<char>(std::tolower(each));
  std::ifstream file(devices / pci_address / "numa_node");
  int node = -1;
  return file >> node && node >= 0 ? std::optional(static_cast<unsigned>(node)) : std::nullopt;
}

Result<std::unique_ptr<Device>> Device::create(const Context& context) {
  std::array<char, 32> address{};
  TIFFIN_TRY(context.run("start", [&](Driver& driver) {
    return driver.pci_address(context.ordinal(), address.data(), address.size());
  }));
  TIFFIN_LET(to_device, CopyQueue::create(context));
  TIFFIN_LET(to_host, CopyQueue::create(context));
  TIFFIN_LET(checksum_stream, context.create_stream());
  TIFFIN_LET(states, context.allocate_pinned(kMaxChecksumsPerLaunch * sizeof(Xxh3State)));
  std::unique_ptr<Device> device(new Device(context));
  device->numa_node_ = numa_node_of(address.data());
  device->to_device_ = std::move(to_device);
  device->to_host_ = std::move(to_host);
  device->checksum_stream_ = checksum_stream;
  device->checksum_states_ = states;
  return device;
}

Result<std::vector<std::uint64_t>> Device::checksums(
    std::span<const std::span<const std::byte>> values) {
  static_assert(sizeof XXH3_kSecret == Xxh3State::kSecretBytes);
  const std::scoped_lock lock(checksum_mutex_);
  std::vector<std::uint64_t> merged;
  while (merged.size() < values.size()) {
    const std::span states(reinterpret_cast<Xxh3State*>(checksum_states_.get()),
                           std::min(kMaxChecksumsPerLaunch, values.size() - merged.size()));
    for (std::size_t i = merged.size(); Xxh3State& state : states) {
      state = {values[i].data(), values[i].size(), XXH3_INIT_ACC};
      ++i;
    }
    TIFFIN_TRY(context_.run("compute checksums", [&](Driver& driver) {
      TIFFIN_GPU_TRY(
          driver.accumulate(checksum_stream_.get(), states.data(), states.size(), XXH3_kSecret));
      return driver.synchronize_stream(checksum_stream_.get());
    }));
    for (const Xxh3State& state : states) {
      merged.push_back(XXH3_mergeAccs(state.lanes, XXH3_kSecret + XXH_SECRET_MERGEACCS_START,
                                      state.bytes * XXH_PRIME64_1));
    }
  }
  return merged;
}

Result<Handle> Device::acquire_event() {
  std::unique_lock lock(events_mutex_);
  if (idle_events_.empty()) {
    lock.unlock();
    return context_.create_event();
  }
  Handle event = std::move(idle_events_.back());
  idle_events_.pop_back();
  return event;
}

void Device::release_event(Handle event) {
  const std::scoped_lock lock(events_mutex_);
  if (idle_events_.size() < kMaxIdleEvents) idle_events_.push_back(std::move(event));
}

Result<bool> Fence::has_passed() const {
  bool passed = false;
  TIFFIN_TRY(device_.context().run(
      "finish earlier work", [&](Driver& driver) { return driver.query(event_.get(), &passed); }));
  return passed;
}

}  // namespace tiffin::gpu
