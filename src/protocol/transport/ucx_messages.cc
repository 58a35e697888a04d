#include "protocol/transport/ucx_messages.h"

#include <algorithm>

#include "util/errors.h"

namespace tiffin::net {
namespace {

void append_or_join(std::vector<iovec>& stretches, const iovec& next) {
  if (!stretches.empty() && std::to_address(bytes_of(stretches.back()).end()) == next.iov_base) {
    stretches.back().iov_len += next.iov_len;
  } else {
    stretches.push_back(next);
  }
}

}  // namespace

std::vector<std::uint32_t> choose_message_sizes(const Payload& payload) {
  std::vector<std::uint32_t> sizes;
  std::vector<iovec> joined;
  for (std::size_t value = 0; value < payload.count(); ++value) {
    joined.clear();
    for (const iovec& stretch : payload.value(value)) append_or_join(joined, stretch);
    std::size_t offset = 0;
    bool follows_short = false;
    for (const iovec& stretch : joined) {
      const bool is_short = stretch.iov_len < kMinDirectBytes;
      for (const std::size_t end = offset + stretch.iov_len; offset < end;) {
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

Result<std::vector<iovec>> MessageCursor::take(std::size_t bytes) {
  std::vector<iovec> message;
  while (bytes > 0 && bytes <= kMaxUcxMessageBytes && !at_end()) {
    const std::size_t taken = std::min(bytes, left_[0].iov_len - offset_);
    append_or_join(message, {static_cast<std::byte*>(left_[0].iov_base) + offset_, taken});
    bytes -= taken;
    offset_ += taken;
    if (offset_ < left_[0].iov_len) break;
    left_ = left_.subspan(1);
    offset_ = 0;
  }
  if (bytes == 0 && !message.empty()) return message;
  return fail(
      Code::kUnavailable,
      "the other end asked for a UCX message that is not in the payload; check its release");
}

}  // namespace tiffin::net
