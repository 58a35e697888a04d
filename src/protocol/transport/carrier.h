// The ways that payloads cross a link. Frames always use its socket.
#pragma once

#include <sys/uio.h>

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "tiffin/result.h"
#include "tiffin/types.h"
#include "util/kernels/hash.h"
#include "util/sizes.h"

namespace tiffin::net {

class Link;

// No message of a carrier crosses a multiple of this within a value, so a payload may be cut there.
inline constexpr std::uint64_t kMaxMessageBytes = 4 * kMiB;

// The first `length` bytes of some regions.
template <class Byte>
struct ValueBuffer {
  std::span<const BasicRegion<Byte>> regions;
  std::uint64_t length;
};

// Some values, each in one or more stretches of memory. The two ends of a transfer have values of
// the same sizes, in whatever stretches.
class Payload {
 public:
  template <class Byte>
  void add(std::span<Byte> value) {
    const BasicRegion<Byte> region{value.data(), value.size()};
    add(std::span(&region, 1), value.size());
  }

  // The first `length` bytes of `regions`, which have at least so many.
  template <class Byte>
  void add(std::span<const BasicRegion<Byte>> regions, std::uint64_t length) {
    if (length == 0) return;
    bytes_ += length;
    for (const BasicRegion<Byte>& region : regions) {
      for (std::size_t run = 0; run < region.runs && region.run_bytes > 0 && length > 0; ++run) {
        const std::size_t taken = std::min(region.run_bytes, length);
        const Byte* const start = region.data + (static_cast<std::ptrdiff_t>(run) * region.stride);
        stretches_.push_back({const_cast<std::byte*>(start), taken});
        length -= taken;
      }
    }
    ends_.push_back(stretches_.size());
  }

  // The file that all of the memory maps, from `start` on. A carrier may then send it with no copy,
  // so it must not change until the other end has it. Only for a thread that blocks SIGPIPE.
  struct Backing {
    int file = -1;
    const std::byte* start = nullptr;
  };
  Backing backing;

  std::uint64_t bytes() const { return bytes_; }
  std::size_t count() const { return ends_.size(); }
  std::span<const iovec> stretches() const { return stretches_; }
  std::span<const iovec> value(std::size_t number) const {
    const std::size_t first = number > 0 ? ends_[number - 1] : 0;
    return stretches().subspan(first, ends_[number] - first);
  }

 private:
  std::vector<iovec> stretches_;
  std::vector<std::size_t> ends_;
  std::uint64_t bytes_ = 0;
};

inline std::span<const std::byte> bytes_of(const iovec& stretch) {
  return {static_cast<const std::byte*>(stretch.iov_base), stretch.iov_len};
}

// After a failure a carrier never touches the payload's memory again, and is of no further use.
class Carrier {
 public:
  virtual ~Carrier() = default;

  // Both add the bytes to `sum`, as they are at this end.
  virtual Status send(Link& link, const Payload& payload, kernels::RunningHash& sum) = 0;
  virtual Status receive(Link& link, const Payload& payload, kernels::RunningHash& sum) = 0;

  // Does what is due before the link sleeps. Returns a descriptor that should wake it, or -1.
  virtual int prepare_to_sleep() { return -1; }
};

// Through the link's own socket, straight from and to the payload's memory.
std::unique_ptr<Carrier> make_tcp_carrier();

}  // namespace tiffin::net
