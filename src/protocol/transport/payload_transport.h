// Describes payloads, and the interface of the transports (TCP or UCX) that carry them. Frames
// always use the connection's socket.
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

namespace tiffin::transport {

class Connection;

// No UCX message crosses a multiple of this offset in a value, so a payload may be split there.
inline constexpr std::uint64_t kMaxMessageBytes = 4 * kMiB;

// The first `length` bytes of some regions.
template <class Byte>
struct ValueBuffer {
  std::span<const BasicRegion<Byte>> regions;
  std::uint64_t length;
};

// A list of values, each in one or more ranges of memory. Both ends of a transfer must have values
// of the same sizes, but their ranges may differ.
class Payload {
 public:
  template <class Byte>
  void add(std::span<Byte> value) {
    const BasicRegion<Byte> region{value.data(), value.size()};
    add(std::span(&region, 1), value.size());
  }

  // Adds the first `length` bytes of `regions`, which must have at least that many, as one value.
  template <class Byte>
  void add(std::span<const BasicRegion<Byte>> regions, std::uint64_t length) {
    if (length == 0) return;
    bytes_ += length;
    for (const BasicRegion<Byte>& region : regions) {
      for (std::size_t run = 0; run < region.runs && region.run_bytes > 0 && length > 0; ++run) {
        const std::size_t taken = std::min(region.run_bytes, length);
        const Byte* const start = region.data + (static_cast<std::ptrdiff_t>(run) * region.stride);
        iovecs_.push_back({const_cast<std::byte*>(start), taken});
        length -= taken;
      }
    }
    ends_.push_back(iovecs_.size());
  }

  // The file that all of the payload's memory maps, from `start` on. A transport may then use
  // sendfile, so the memory must not change until the peer has received it. The sending thread must
  // block SIGPIPE.
  struct BackingFile {
    int file = -1;
    const std::byte* start = nullptr;
  };
  BackingFile backing;

  std::uint64_t bytes() const { return bytes_; }
  std::size_t count() const { return ends_.size(); }
  std::span<const iovec> iovecs() const { return iovecs_; }
  std::span<const iovec> value(std::size_t number) const {
    const std::size_t first = number > 0 ? ends_[number - 1] : 0;
    return iovecs().subspan(first, ends_[number] - first);
  }

 private:
  std::vector<iovec> iovecs_;
  std::vector<std::size_t> ends_;
  std::uint64_t bytes_ = 0;
};

inline std::span<const std::byte> bytes_of(const iovec& iov) {
  return {static_cast<const std::byte*>(iov.iov_base), iov.iov_len};
}

inline void append_or_join(std::vector<iovec>& iovecs, const iovec& next) {
  if (!iovecs.empty() && std::to_address(bytes_of(iovecs.back()).end()) == next.iov_base) {
    iovecs.back().iov_len += next.iov_len;
  } else {
    iovecs.push_back(next);
  }
}

// After a failure, a transport never touches the payload's memory again, and cannot be reused.
class PayloadTransport {
 public:
  virtual ~PayloadTransport() = default;

  // Both add the bytes, as they are at this end, to `checksum`.
  virtual Status send(Connection& connection, const Payload& payload,
                      kernels::RunningHash& checksum) = 0;
  virtual Status receive(Connection& connection, const Payload& payload,
                         kernels::RunningHash& checksum) = 0;

  // Makes progress before the connection blocks. Returns a descriptor to poll as well, or -1.
  virtual int prepare_to_sleep() { return -1; }
};

// The TCP transport uses the connection's own socket, with no intermediate buffer.
std::unique_ptr<PayloadTransport> make_tcp_transport();

}  // namespace tiffin::transport
