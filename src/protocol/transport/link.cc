#include "protocol/transport/link.h"

#include <poll.h>
#include <sys/sendfile.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>

#include "util/sizes.h"

namespace tiffin::net {
namespace {

constexpr std::chrono::milliseconds kAskInterval{50};

msghdr message_of(std::span<iovec> stretches) {
  msghdr message{};
  message.msg_iov = stretches.data();
  message.msg_iovlen = stretches.size();
  return message;
}

void consume(std::span<iovec>& stretches, std::size_t bytes) {
  while (!stretches.empty() && bytes >= stretches[0].iov_len) {
    bytes -= stretches[0].iov_len;
    stretches = stretches.subspan(1);
  }
  if (stretches.empty()) return;
  stretches[0] = {static_cast<std::byte*>(stretches[0].iov_base) + bytes,
                  stretches[0].iov_len - bytes};
}

}  // namespace

Error malformed(std::string_view peer) {
  return fail(Code::kUnavailable, "what {} sent is not Tiffin's protocol; check the address", peer);
}

Link::Link(Fd socket, std::string peer)
    : socket_(std::move(socket)), peer_(std::move(peer)), carrier_(make_tcp_carrier()) {}

Error Link::fail_for_good(Error error) {
  broken_ = true;
  return error;
}

void Link::be_patient(Patience patience) {
  patience_ = std::move(patience);
  began_ = last_progress_ = last_asked_ = Clock::now();
  moved_bytes_ = 0;
}

Status Link::send_frame(std::string frame) {
  iovec all{frame.data(), frame.size()};
  return write_all({&all, 1});
}

Result<Letter> Link::receive(std::size_t max_body_bytes) {
  wire::FrameHeader header{};
  iovec space{&header, sizeof header};
  TIFFIN_TRY(read_all({&space, 1}));
  if (header.body_bytes > max_body_bytes) return fail_for_good(malformed(peer_));
  Letter letter{header.type, std::string(header.body_bytes, '\0')};
  space = {letter.body.data(), letter.body.size()};
  TIFFIN_TRY(read_all({&space, 1}));
  return letter;
}

Status Link::send_payload(const Payload& payload) {
  if (payload.bytes() == 0) return {};
  kernels::RunningHash sum;
  TIFFIN_TRY(send_part(payload, sum));
  return send_checksum(sum);
}

Status Link::receive_payload(const Payload& payload) {
  if (payload.bytes() == 0) return {};
  kernels::RunningHash sum;
  TIFFIN_TRY(receive_part(payload, sum));
  return verify_checksum(sum);
}

Status Link::send_part(const Payload& part, kernels::RunningHash& sum) {
  const Status sent = carrier_->send(*this, part, sum);
  return sent.ok() ? sent : fail_for_good(sent.error());
}

Status Link::receive_part(const Payload& part, kernels::RunningHash& sum) {
  const Status received = carrier_->receive(*this, part, sum);
  return received.ok() ? received : fail_for_good(received.error());
}

Status Link::verify_checksum(const kernels::RunningHash& sum) {
  const Result<Checksum> sent = await<Checksum>();
  if (!sent.ok()) return fail_for_good(sent.error());
  if (sent->sum == sum.value()) return {};
  return fail_for_good(fail(Code::kUnavailable,
                            "corrupt bytes arrived from {} and were dropped; check the network",
                            peer_));
}

template <class Move>
Status Link::move_all(std::span<iovec> stretches, short events, Move move) {
  for (consume(stretches, 0); !stretches.empty();) {
    const ssize_t count = move(stretches);
    if (count > 0) {
      consume(stretches, static_cast<std::size_t>(count));
      TIFFIN_TRY(note_progress(static_cast<std::uint64_t>(count)));
    } else if (count < 0 && (errno == EAGAIN || errno == EINTR)) {
      TIFFIN_TRY(sleep(events));
    } else {
      return fail_for_good(
          fail(Code::kUnavailable, "the connection to {} was closed; check that node", peer_));
    }
  }
  return {};
}

Status Link::write_all(std::span<iovec> stretches) {
  return move_all(stretches, POLLOUT, [&](std::span<iovec> left) {
    if (cipher_) return cipher_->send_all(left);
    const msghdr message = message_of(left);
    return ::sendmsg(socket_.get(), &message, MSG_NOSIGNAL);
  });
}

Status Link::lend(iovec stretch, const Payload::Backing& backing) {
  return move_all({&stretch, 1}, POLLOUT, [&](std::span<iovec> left) {
    off_t offset = bytes_of(left[0]).data() - backing.start;
    return ::sendfile(socket_.get(), backing.file, &offset, left[0].iov_len);
  });
}

Status Link::read_all(std::span<iovec> stretches) {
  return move_all(stretches, POLLIN, [&](std::span<iovec> left) {
    if (cipher_) return cipher_->receive(left[0].iov_base, left[0].iov_len);
    msghdr message = message_of(left);
    return ::recvmsg(socket_.get(), &message, 0);
  });
}

Result<short> Link::sleep(short events, Time wake_by) {
  const Time now = Clock::now();
  TIFFIN_TRY(check_patience(now));
  std::array<pollfd, 2> watched{
      {{socket_.get(), events, 0}, {carrier_->prepare_to_sleep(), POLLIN, 0}}};
  const Time wake = patience_.given_up ? std::min(limit(), now + kAskInterval) : limit();
  ::poll(watched.data(), watched.size(), poll_timeout(std::min(wake, wake_by)));
  return watched[0].revents;
}

Status Link::note_progress(std::uint64_t bytes) {
  moved_bytes_ += bytes;
  last_progress_ = Clock::now();
  // A short reply that has already arrived is accepted even after the deadline.
  return moved_bytes_ < kMiB ? Status() : check_patience(last_progress_);
}

Time Link::limit() const {
  const Time silent_until = last_progress_ + patience_.silence;
  if (patience_.until >= silent_until) return silent_until;
  const Clock::duration credit = std::min(last_progress_ - began_, allowance_for(moved_bytes_));
  return std::min(patience_.until + credit, silent_until);
}

Status Link::check_patience(Time now) {
  if (patience_.given_up && now - last_asked_ >= kAskInterval) {
    last_asked_ = now;
    if (patience_.given_up()) return fail_for_good({Code::kCancelled, "the call was cancelled"});
  }
  if (now < limit()) return {};
  return fail_for_good(fail(
      Code::kTimeout, "the node at {} did not answer in time; check it and the network", peer_));
}

}  // namespace tiffin::net
