#include "protocol/wire/stream.h"

#include <sys/socket.h>

#include <array>
#include <cerrno>

#include "util/sizes.h"

namespace tiffin::wire {
namespace {

constexpr std::size_t kReadBytes = 64 * kKiB;
// A larger buffer is freed once it is empty.
constexpr std::size_t kMaxIdleBufferBytes = kMiB;
constexpr std::size_t kMaxDescriptors = 8;

struct alignas(cmsghdr) ControlBuffer {
  std::array<char, CMSG_SPACE(kMaxDescriptors * sizeof(int))> bytes{};
};

bool would_block() { return errno == EAGAIN || errno == EINTR; }

ssize_t receive_with_descriptors(int socket, iovec buffer, std::vector<Fd>& descriptors) {
  ControlBuffer control;
  msghdr message{};
  message.msg_iov = &buffer;
  message.msg_iovlen = 1;
  message.msg_control = &control;
  message.msg_controllen = sizeof control;
  ForkLock lock;
  const ssize_t count = ::recvmsg(socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  const cmsghdr* header = count > 0 ? CMSG_FIRSTHDR(&message) : nullptr;
  if (header == nullptr || header->cmsg_type != SCM_RIGHTS) return count;
  for (std::size_t offset = 0; CMSG_LEN(offset) < header->cmsg_len; offset += sizeof(int)) {
    int descriptor = -1;
    std::memcpy(&descriptor, CMSG_DATA(header) + offset, sizeof descriptor);
    descriptors.emplace_back(descriptor, lock);
  }
  return count;
}

}  // namespace

bool Stream::flush(std::span<const int> descriptors) {
  if (queued_bytes() == 0) return true;
  iovec unsent{&outgoing_[sent_], queued_bytes()};
  msghdr message{};
  message.msg_iov = &unsent;
  message.msg_iovlen = 1;
  ControlBuffer control;
  if (!descriptors.empty()) {
    message.msg_control = &control;
    message.msg_controllen = CMSG_SPACE(descriptors.size_bytes());
    auto* const header = reinterpret_cast<cmsghdr*>(&control);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(descriptors.size_bytes());
    std::memcpy(CMSG_DATA(header), descriptors.data(), descriptors.size_bytes());
  }
  const ssize_t count = cipher_ ? cipher_->send(unsent.iov_base, unsent.iov_len)
                                : ::sendmsg(socket_.get(), &message, MSG_DONTWAIT | MSG_NOSIGNAL);
  if (count < 0) return would_block();

  sent_ += static_cast<std::size_t>(count);
  if (sent_ >= queued_bytes()) {
    outgoing_.erase(0, std::exchange(sent_, 0));
    if (outgoing_.empty() && outgoing_.capacity() > kMaxIdleBufferBytes) outgoing_.shrink_to_fit();
  }
  return true;
}

bool Stream::receive(std::vector<Fd>* descriptors) {
  reserve_receive_buffer();
  const iovec buffer{&incoming_[received_], incoming_.size() - received_};
  ssize_t count = 0;
  if (cipher_) {
    count = cipher_->receive(buffer.iov_base, buffer.iov_len);
  } else if (descriptors != nullptr) {
    count = receive_with_descriptors(socket_.get(), buffer, *descriptors);
  } else {
    count = ::recv(socket_.get(), buffer.iov_base, buffer.iov_len, MSG_DONTWAIT);
  }
  if (count <= 0) return count < 0 && would_block();
  if (!oversized_) received_ += static_cast<std::size_t>(count);
  return true;
}

std::optional<Frame> Stream::next_frame() {
  FrameHeader header{};
  if (received_ - parsed_ < sizeof header) return std::nullopt;
  std::memcpy(&header, &incoming_[parsed_], sizeof header);
  oversized_ = header.body_bytes > kMaxBodyBytes;
  if (oversized_ || received_ - parsed_ - sizeof header < header.body_bytes) return std::nullopt;
  const std::string_view body(incoming_.data() + parsed_ + sizeof header, header.body_bytes);
  parsed_ += sizeof header + body.size();
  return Frame{header.type, header.id, body};
}

void Stream::reserve_receive_buffer() {
  if (parsed_ > 0) {
    received_ -= parsed_;
    std::memmove(incoming_.data(), incoming_.data() + std::exchange(parsed_, 0), received_);
  }
  if (received_ == 0 && incoming_.size() > kMaxIdleBufferBytes) incoming_ = std::vector<char>();
  if (incoming_.size() < received_ + kReadBytes) incoming_.resize(received_ + kReadBytes);
}

}  // namespace tiffin::wire
