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
  TIFFIN_LET(sums_stream, context.create_stream());
  TIFFIN_LET(sums, context.allocate_pinned(kMaxSumsAtOnce * sizeof(Xxh3State)));
  std::unique_ptr<Device> device(new Device(context));
  device->numa_node_ = numa_node_of(address.data());
  device->to_device_ = std::move(to_device);
  device->to_host_ = std::move(to_host);
  device->sums_stream_ = sums_stream;
  device->sums_ = sums;
  return device;
}

Result<std::vector<std::uint64_t>> Device::checksums(
    std::span<const std::span<const std::byte>> values) {
  static_assert(sizeof XXH3_kSecret == Xxh3State::kSecretBytes);
  const std::scoped_lock lock(sums_mutex_);
  std::vector<std::uint64_t> merged;
  while (merged.size() < values.size()) {
    const std::span sums(reinterpret_cast<Xxh3State*>(sums_.get()),
                         std::min(kMaxSumsAtOnce, values.size() - merged.size()));
    for (std::size_t i = merged.size(); Xxh3State& sum : sums) {
      sum = {values[i].data(), values[i].size(), XXH3_INIT_ACC};
      ++i;
    }
    TIFFIN_TRY(context_.run("compute checksums", [&](Driver& driver) {
      TIFFIN_GPU_TRY(driver.accumulate(sums_stream_.get(), sums.data(), sums.size(), XXH3_kSecret));
      return driver.synchronize_stream(sums_stream_.get());
    }));
    for (const Xxh3State& sum : sums) {
      merged.push_back(XXH3_mergeAccs(sum.lanes, XXH3_kSecret + XXH_SECRET_MERGEACCS_START,
                                      sum.bytes * XXH_PRIME64_1));
    }
  }
  return merged;
}

Result<Handle> Device::take_event() {
  std::unique_lock lock(events_mutex_);
  if (idle_events_.empty()) {
    lock.unlock();
    return context_.create_event();
  }
  Handle event = std::move(idle_events_.back());
  idle_events_.pop_back();
  return event;
}

void Device::give_back(Handle event) {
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
