// Splits a payload into UCX messages.
//
// UCX moves a message with an RDMA read only if it is contiguous at both ends. So the receiver
// chooses the sizes to fit its own memory, and sends them to the sender, which is usually a node
// with each value in one piece.
#pragma once

#include <vector>

#include "protocol/transport/payload_transport.h"

namespace tiffin::transport {

inline constexpr std::size_t kMaxUcxMessageBytes = 512 * kKiB;
// Shorter ranges share a message and are copied, which costs less than a message for each.
inline constexpr std::size_t kMinDirectBytes = 16 * kKiB;
static_assert(kMaxMessageBytes % kMaxUcxMessageBytes == 0);

// No message crosses the end of a value, or a multiple of kMaxUcxMessageBytes within one.
std::vector<std::uint32_t> choose_message_sizes(const Payload& payload);

// Iterates over a payload's memory, a message at a time.
class MessageCursor {
 public:
  explicit MessageCursor(const Payload& payload) : remaining_(payload.iovecs()) {}

  bool at_end() const { return remaining_.empty(); }
  // Merges adjacent ranges. Fails if the size is not one that a receiver may choose.
  Result<std::vector<iovec>> next(std::size_t bytes);

 private:
  std::span<const iovec> remaining_;
  std::size_t offset_ = 0;
};

}  // namespace tiffin::transport
