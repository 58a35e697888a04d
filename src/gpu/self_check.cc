#include <algorithm>
#include <numeric>

#include "base/shared_memory.h"
#include "gpu/device.h"
#include "kernels/hash.h"

namespace tiffin::gpu {

Status check_round_trip(Device& device) {
  constexpr std::size_t kBytes = 64 * kKiB;
  // The same kind of memory as an arena.
  TIFFIN_LET(host, SharedMemory::create("tiffin-gpu-check", 2 * kBytes, Access::kRead));
  TIFFIN_LET(pinned, device.pin({host.mapping.data(), host.mapping.size()}));
  TIFFIN_LET(remote, device.allocate(2 * kBytes));
  const std::span sent(pinned.get(), kBytes);
  const std::span returned(pinned.get() + kBytes, kBytes);

  // Each shape takes another path: the engines, or the kernel in words of 16, 4 and 1 bytes.
  const Target shapes[] = {{remote.get() + 16, 1024, 32, 2048},
                           {remote.get() + 4, 132, 100, 256},
                           {remote.get() + 1, 33, 100, 67},
                           {remote.get(), kBytes - 3}};
  unsigned next = 0;
  for (const Target& shape : shapes) {
    std::ranges::generate(sent, [&] { return static_cast<std::byte>(++next % 251); });
    const Source back{shape.data, shape.run_bytes, shape.runs, shape.stride};
    kernels::CopyPlan there;
    kernels::CopyPlan here;
    there.scatter(sent, {&shape, 1});
    here.gather(returned.data(), {&back, 1});
    TIFFIN_TRY(device.run(there, Method::kEngines));
    TIFFIN_TRY(device.run(here, Method::kEngines));
    if (!std::ranges::equal(sent.first(shape.size()), returned.first(shape.size()))) {
      return fail(Code::kUnavailable,
                  "GPU {} changed bytes in a test of runs of {}, so it is not used; check its "
                  "driver, and the host's IOMMU settings",
                  device.ordinal(), shape.run_bytes);
    }
  }
  const std::span<const std::byte> last(remote.get(), kBytes - 3);
  TIFFIN_LET(sums, device.checksums({&last, 1}));
  if (sums[0] == kernels::hash(sent.first(last.size()), 0)) return {};
  return fail(Code::kUnavailable,
              "GPU {} got a test's checksum wrong, so it is not used; check its driver",
              device.ordinal());
}

}  // namespace tiffin::gpu
