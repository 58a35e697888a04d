#include "gpu/device.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <cstdlib>

#include "base/sizes.h"

namespace tiffin::gpu {
Device::Device(Driver& driver, int ordinal) : driver_(driver), ordinal_(ordinal) {
  const char* const setting = ::secure_getenv("TIFFIN_GPU_COPY");
  const std::string_view name = setting != nullptr ? setting : "";
  if (name == "kernel") preferred_ = Method::kKernel;
  if (name == "engines") preferred_ = Method::kEngines;
}

Result<Held> Device::pin(std::span<std::byte> host) {
  TIFFIN_TRY(act(fmt::format("pin {} of shared memory", format_size(host.size())),
                 [&](Driver& driver) { return driver.pin(host.data(), host.size()); }));
  return Held(host.data(), [this](std::byte* data) {
    static_cast<void>(act("unpin", [&](Driver& driver) { return driver.unpin(data), Failure(); }));
  });
}

Result<Held> Device::allocate(std::size_t bytes) {
  void* memory = nullptr;
  TIFFIN_TRY(act(fmt::format("allocate {}", format_size(bytes)),
                 [&](Driver& driver) { return driver.allocate(bytes, &memory); }));
  return Held(static_cast<std::byte*>(memory), [this](std::byte* data) {
    static_cast<void>(act("free", [&](Driver& driver) { return driver.release(data), Failure(); }));
  });
}

template <class F>
Status Device::on_queue(std::string_view action, F call) {
  return act(action, [&](Driver& driver) -> Failure {
    std::unique_lock lock(mutex_);
    Queue* taken = nullptr;
    if (!idle_.empty()) {
      taken = idle_.back().release();
      idle_.pop_back();
    }
    lock.unlock();
    if (const Failure failed = taken == nullptr ? driver.make_queue(&taken) : nullptr)
      return failed;
    std::unique_ptr<Queue> queue(taken);
    const Failure failed = call(*queue);
    lock.lock();
    idle_.push_back(std::move(queue));
    return failed;
  });
}

Status Device::run(const kernels::CopyPlan& plan, std::optional<Method> method) {
  // Below this, a copy engine spends longer on each copy's set-up than on its bytes.
  constexpr std::uint64_t kEnginesFromBytes = 64 * kKiB;
  const std::span<const kernels::Copy> copies = plan.copies();
  if (const std::span<const kernels::Rotation> rotations = plan.rotations(); !rotations.empty()) {
    TIFFIN_TRY(on_queue("rotate keys", [&](Queue& queue) {
      return queue.rotate(rotations.data(), rotations.size());
    }));
  }
  if (copies.empty()) return {};
  if (!method) method = preferred_;
  const bool strided = std::ranges::any_of(copies, [](const auto& copy) { return copy.runs != 1; });
  const bool large = plan.bytes() / copies.size() >= kEnginesFromBytes;
  const bool engines = !strided && (method ? method == Method::kEngines : large);
  return on_queue("copy", [&](Queue& queue) {
    return queue.copy(copies.data(), copies.size(), engines ? Method::kEngines : Method::kKernel);
  });
}

Result<std::vector<std::uint64_t>> Device::checksums(
    std::span<const std::span<const std::byte>> values) {
  static_assert(sizeof XXH3_kSecret == Sum::kSecretBytes);
  std::vector<Sum> sums;
  for (const std::span<const std::byte> value : values) {
    const std::uint64_t initial[] = XXH3_INIT_ACC;
    std::ranges::copy(initial, sums.emplace_back(Sum{value.data(), value.size(), {}}).lanes);
  }
  TIFFIN_TRY(on_queue("verify what it read", [&](Queue& queue) {
    return queue.accumulate(sums.data(), sums.size(), XXH3_kSecret);
  }));
  std::vector<std::uint64_t> merged;
  for (const Sum& sum : sums) {
    merged.push_back(XXH3_mergeAccs(sum.lanes, XXH3_kSecret + XXH_SECRET_MERGEACCS_START,
                                    sum.bytes * XXH_PRIME64_1));
  }
  return merged;
}

Fence::~Fence() {
  static_cast<void>(device_.act("end an event",
                                [&](Driver& driver) { return driver.destroy(event_), Failure(); }));
}

Result<bool> Fence::has_passed() const {
  bool passed = false;
  TIFFIN_TRY(device_.act("finish earlier work",
                         [&](Driver& driver) { return driver.query(event_, &passed); }));
  return passed;
}

}  // namespace tiffin::gpu
