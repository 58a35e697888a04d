#include "protocol/transport/connection.h"

#include <poll.h>
#include <sys/sendfile.h>

#include <cerrno>

#include "util/blocking.h"
#include "util/sizes.h"

namespace tiffin::transport {
namespace {

constexpr std::chrono::milliseconds kCancelCheckInterval{50};

void consume(std::span<iovec>& iovecs, std::size_t bytes) {
  while (!iovecs.empty() && bytes >= iovecs[0].iov_len) {
    bytes -= iovecs[0].iov_len;
    iovecs = iovecs.subspan(1);
  }
  if (iovecs.empty()) return;
  iovecs[0] = {static_cast<std::byte*>(iovecs[0].iov_base) + bytes, iovecs[0].iov_len - bytes};
}

}  // namespace

Error protocol_error(std::string_view peer) {
  return fail(Code::kUnavailable, "what {} sent is not Tiffin's protocol; check the address", peer);
}

Connection::Connection(std::unique_ptr<Socket> socket, std::string peer)
    : socket_(std::move(socket)), peer_(std::move(peer)), transport_(make_tcp_transport()) {}

Error Connection::mark_broken(Error error) {
  broken_ = true;
  return error;
}

void Connection::set_timeouts(Timeouts timeouts) {
  timeouts_ = std::move(timeouts);
  started_ = last_progress_ = last_cancel_check_ = Clock::now();
  transferred_bytes_ = 0;
}

Status Connection::send_frame(std::string frame) {
  iovec all{frame.data(), frame.size()};
  return write_all({&all, 1});
}

Result<Message> Connection::receive(std::size_t max_body_bytes) {
  wire::FrameHeader header{};
  iovec buffer{&header, sizeof header};
  TIFFIN_TRY(read_all({&buffer, 1}));
  if (header.body_bytes > max_body_bytes) return mark_broken(protocol_error(peer_));
  Message message{header.type, std::string(header.body_bytes, '\0')};
  buffer = {message.body.data(), message.body.size()};
  TIFFIN_TRY(read_all({&buffer, 1}));
  return message;
}

Status Connection::send_payload(const Payload& payload) {
  if (payload.bytes() == 0) return {};
  kernels::RunningHash checksum;
  TIFFIN_TRY(send_part(payload, checksum));
  return send_checksum(checksum);
}

Status Connection::receive_payload(const Payload& payload) {
  if (payload.bytes() == 0) return {};
  kernels::RunningHash checksum;
  TIFFIN_TRY(receive_part(payload, checksum));
  return verify_checksum(checksum);
}

Status Connection::send_part(const Payload& part, kernels::RunningHash& checksum) {
  const Status sent = transport_->send(*this, part, checksum);
  return sent.ok() ? sent : mark_broken(sent.error());
}

Status Connection::receive_part(const Payload& part, kernels::RunningHash& checksum) {
  const Status received = transport_->receive(*this, part, checksum);
  return received.ok() ? received : mark_broken(received.error());
}

Status Connection::verify_checksum(const kernels::RunningHash& checksum) {
  const Result<Checksum> sent = receive_reply<Checksum>();
  if (!sent.ok()) return mark_broken(sent.error());
  if (sent->checksum == checksum.value()) return {};
  return mark_broken(fail(Code::kUnavailable,
                          "corrupt bytes arrived from {} and were dropped; check the network",
                          peer_));
}

template <class SystemCall>
Status Connection::transfer_all(std::span<iovec> iovecs, short events, SystemCall system_call) {
  for (consume(iovecs, 0); !iovecs.empty();) {
    const ssize_t count = system_call(iovecs);
    if (count > 0) {
      consume(iovecs, static_cast<std::size_t>(count));
      TIFFIN_TRY(record_progress(static_cast<std::uint64_t>(count)));
    } else if (count < 0 && (errno == EAGAIN || errno == EINTR)) {
      TIFFIN_TRY(wait_for_events(events));
    } else {
      return mark_broken(
          fail(Code::kUnavailable, "the connection to {} was closed; check that node", peer_));
    }
  }
  return {};
}

Status Connection::write_all(std::span<iovec> iovecs) {
  return transfer_all(iovecs, POLLOUT, [&](std::span<iovec> left) {
    return cipher_ ? cipher_->send_all(left) : socket_->send(left);
  });
}

Status Connection::send_from_file(iovec iov, const Payload::BackingFile& backing) {
  if (!socket_->descriptor.valid()) return write_all({&iov, 1});
  return transfer_all({&iov, 1}, POLLOUT, [&](std::span<iovec> left) {
    off_t offset = bytes_of(left[0]).data() - backing.start;
    return ::sendfile(socket_->descriptor.get(), backing.file, &offset, left[0].iov_len);
  });
}

Status Connection::read_all(std::span<iovec> iovecs) {
  return transfer_all(iovecs, POLLIN, [&](std::span<iovec> left) {
    return cipher_ ? cipher_->receive(left[0].iov_base, left[0].iov_len) : socket_->receive(left);
  });
}

Result<short> Connection::wait_for_events(short events, Time wake_by) {
  const Time now = Clock::now();
  TIFFIN_TRY(check_timeouts(now));
  bytes_since_wait_ = 0;
  const Time wake = timeouts_.is_cancelled
                        ? std::min(effective_deadline(), now + kCancelCheckInterval)
                        : effective_deadline();
  return socket_->wait(events, transport_->prepare_to_sleep(), std::min(wake, wake_by));
}

Status Connection::record_progress(std::uint64_t bytes) {
  transferred_bytes_ += bytes;
  // A transfer that never has to wait must still let the thread's other fibers run.
  bytes_since_wait_ += bytes;
  if (bytes_since_wait_ >= kMiB && Fiber::current() != nullptr) {
    bytes_since_wait_ = 0;
    yield();
  }
  last_progress_ = Clock::now();
  // A short reply that has already arrived is accepted even after the deadline.
  return transferred_bytes_ < kMiB ? Status() : check_timeouts(last_progress_);
}

Time Connection::effective_deadline() const {
  const Time idle_deadline = last_progress_ + timeouts_.idle_timeout;
  if (timeouts_.deadline >= idle_deadline) return idle_deadline;
  const Clock::duration credit =
      std::min(last_progress_ - started_, transfer_allowance(transferred_bytes_));
  return std::min(timeouts_.deadline + credit, idle_deadline);
}

Status Connection::check_timeouts(Time now) {
  if (timeouts_.is_cancelled && now - last_cancel_check_ >= kCancelCheckInterval) {
    last_cancel_check_ = now;
    if (timeouts_.is_cancelled()) return mark_broken({Code::kCancelled, "the call was cancelled"});
  }
  if (now < effective_deadline()) return {};
  return mark_broken(fail(
      Code::kTimeout, "the node at {} did not answer in time; check it and the network", peer_));
}

}  // namespace tiffin::transport
