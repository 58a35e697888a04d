#include "protocol/transport/ucx_messages.h"

#include <algorithm>

#include "util/errors.h"

namespace tiffin::transport {

std::vector<std::uint32_t> choose_message_sizes(const Payload& payload) {
  std::vector<std::uint32_t> sizes;
  std::vector<iovec> joined;
  for (std::size_t value = 0; value < payload.count(); ++value) {
    joined.clear();
    for (const iovec& iov : payload.value(value)) append_or_join(joined, iov);
    std::size_t offset = 0;
    bool follows_short = false;
    for (const iovec& iov : joined) {
      const bool is_short = iov.iov_len < kMinDirectBytes;
      for (const std::size_t end = offset + iov.iov_len; offset < end;) {
        const std::size_t filled = offset % kMaxUcxMessageBytes;
        const std::size_t taken = std::min(end - offset, kMaxUcxMessageBytes - filled);
        if (!is_short || !follows_short || filled == 0) sizes.push_back(0);
        sizes.back() += static_cast<std::uint32_t>(taken);
        offset += taken;
      }
      follows_short = is_short;
    }
  }
  return sizes;
}

Result<std::vector<iovec>> MessageCursor::next(std::size_t bytes) {
  std::vector<iovec> message;
  while (bytes > 0 && bytes <= kMaxUcxMessageBytes && !at_end()) {
    const std::size_t taken = std::min(bytes, remaining_[0].iov_len - offset_);
    append_or_join(message, {static_cast<std::byte*>(remaining_[0].iov_base) + offset_, taken});
    bytes -= taken;
    offset_ += taken;
    if (offset_ < remaining_[0].iov_len) break;
    remaining_ = remaining_.subspan(1);
    offset_ = 0;
  }
  if (bytes == 0 && !message.empty()) return message;
  return fail(
      Code::kUnavailable,
      "the other end asked for a UCX message that is not in the payload; check its release");
}

}  // namespace tiffin::transport
