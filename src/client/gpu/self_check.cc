// The test that a GPU must pass before use. It also loads every kernel ahead of the transfers.
#include <algorithm>

#include "client/gpu/transfer.h"
#include "util/kernels/copy.h"
#include "util/kernels/hash.h"
#include "util/kernels/rotate.h"

namespace tiffin::gpu {
namespace {

constexpr std::size_t kTestBytes = 64 * kKiB;

struct TestMemory {
  std::span<std::byte> sent;
  std::span<std::byte> returned;
  std::byte* on_device;
};

// Copies the start of `sent` into `shape` on the device, rotates it there, and copies it back.
Status round_trip(Device& device, const TestMemory& memory, const Target& shape, Method method,
                  std::span<const kernels::Rotation> rotations = {}) {
  const Source back{shape.data, shape.run_bytes, shape.runs, shape.stride};
  kernels::CopyPlan to_device_plan;
  kernels::CopyPlan to_host_plan;
  to_device_plan.scatter(memory.sent, {&shape, 1});
  to_host_plan.gather(memory.returned.data(), {&back, 1});
  const HostMemory host{memory.sent.data()};
  Transfer to_device(device, Direction::kToDevice, {.method = method});
  TIFFIN_TRY(to_device.start(to_device_plan.copies(), host));
  TIFFIN_TRY(to_device.start(rotations));
  TIFFIN_TRY(to_device.finish());
  Transfer to_host(device, Direction::kToHost, {.method = method});
  TIFFIN_TRY(to_host.start(to_host_plan.copies(), host));
  return to_host.finish();
}

Status check_copies(Device& device, const TestMemory& memory) {
  // The kernel copies the first three in words of 16, 4 and 1 bytes. The last suits the engines.
  const Target shapes[] = {{memory.on_device + 16, 1024, 32, 2048},
                           {memory.on_device + 4, 132, 100, 256},
                           {memory.on_device + 1, 33, 100, 67},
                           {memory.on_device, kTestBytes}};
  unsigned next = 0;
  for (const Method method : {Method::kEngines, Method::kBuffered, Method::kKernel}) {
    for (const Target& shape : shapes) {
      std::ranges::generate(memory.sent, [&] { return static_cast<std::byte>(++next % 251); });
      TIFFIN_TRY(round_trip(device, memory, shape, method));
      if (std::ranges::equal(memory.sent.first(shape.size()), memory.returned.first(shape.size())))
        continue;
      return fail(Code::kUnavailable,
                  "GPU {} changed bytes in a test of runs of {}, so it is not used; check its "
                  "driver, and the host's IOMMU settings",
                  device.ordinal(), shape.run_bytes);
    }
  }
  return {};
}

Error wrong_result(const Device& device, std::string_view what) {
  return fail(Code::kUnavailable,
              "GPU {} computed a wrong {} in its self-test, so it is not used; check its driver",
              device.ordinal(), what);
}

// The device's memory must hold a copy of `sent`.
Status check_checksum(Device& device, const TestMemory& memory) {
  const std::span<const std::byte> value(memory.on_device, kTestBytes - 3);
  TIFFIN_LET(checksums, device.checksums({&value, 1}));
  if (checksums[0] == kernels::hash(memory.sent.first(value.size()), 0)) return {};
  return wrong_result(device, "checksum");
}

Status check_rotation(Device& device, const TestMemory& memory) {
  constexpr std::uint32_t kSize = 8;
  constexpr std::size_t kRows = 4;
  constexpr std::size_t kRowBytes = kSize * sizeof(float);
  constexpr kernels::DType kDType = kernels::DType::kFloat32;
  for (std::size_t i = 0; i < kRows * kSize; ++i)
    kernels::store_element(memory.sent.data(), i, kDType, static_cast<float>(i) / 7);
  const std::vector<float> frequencies{1, 0.3F, 0.02F, 0.001F};
  const std::vector<float> cos_sin_cache =
      kernels::make_cos_sin_cache(frequencies, false, 0, 100, kRows);
  const auto in_place = [&](std::byte* rows) {
    return kernels::Rotation{{rows, rows, kRowBytes, kRows, kRowBytes, kRowBytes},
                             cos_sin_cache.data(),
                             0,
                             kSize,
                             kDType,
                             false};
  };
  const kernels::Rotation on_device = in_place(memory.on_device);
  TIFFIN_TRY(round_trip(device, memory, {memory.on_device, kRows * kRowBytes}, Method::kEngines,
                        {&on_device, 1}));
  std::array<float, kRows * kSize> expected{};
  kernels::Rotation on_host = in_place(memory.sent.data());
  on_host.rows.target = reinterpret_cast<std::byte*>(expected.data());
  kernels::rotate(on_host, false);
  if (std::ranges::equal(std::as_bytes(std::span(expected)),
                         memory.returned.first(sizeof expected)))
    return {};
  return wrong_result(device, "rotation");
}

}  // namespace

Status run_self_check(Device& device) {
  TIFFIN_LET(pinned, device.context().allocate_pinned(2 * kTestBytes));
  TIFFIN_LET(on_device, device.context().allocate(2 * kTestBytes));
  const TestMemory memory{
      {pinned.get(), kTestBytes}, {pinned.get() + kTestBytes, kTestBytes}, on_device.get()};
  TIFFIN_TRY(check_copies(device, memory));
  TIFFIN_TRY(check_checksum(device, memory));
  return check_rotation(device, memory);
}

}  // namespace tiffin::gpu
