#include "client/channel.h"

#include <poll.h>

#include <array>

#include "util/sizes.h"
#include "util/thread.h"

namespace tiffin::client {
namespace {

constexpr std::size_t kMaxUnsentBytes = 64 * kMiB;
// Most replies arrive sooner than a sleeping thread could be woken.
constexpr std::chrono::microseconds kSpinTime{60};

}  // namespace

Channel::~Channel() {
  {
    const Lock lock(mutex_);
    write_frame({});
    mark_disconnected(disconnected_error());
  }
  if (flusher_.joinable()) flusher_.join();
}

Error Channel::disconnected_error() {
  return {Code::kUnavailable, "the node went away during the call; the next call connects again"};
}

Error Channel::malformed_reply() {
  return {Code::kUnavailable, "the node's answer is malformed; install the same release on both"};
}

void Channel::fail_requests(const Error& reason) {
  const Lock lock(mutex_);
  set_failure(reason);
}

std::optional<Error> Channel::failure() {
  Lock lock(mutex_);
  // A node that ends a session sends its reason first, which an idle client has not read yet.
  PendingRequest no_request;
  wait_until(lock, no_request, Clock::now(), [&] { return failure_.has_value(); });
  return failure_;
}

bool Channel::peer_hung_up() const {
  pollfd socket{stream_.socket().get(), POLLRDHUP, 0};
  return ::poll(&socket, 1, 0) > 0;
}

Channel::PendingRequest::~PendingRequest() {
  if (channel_ == nullptr) return;
  const Lock lock(channel_->mutex_);
  channel_->pending_.erase(id_);
}

Status Channel::queue_frame(PendingRequest& pending, std::uint64_t id, std::string_view frame) {
  const Lock lock(mutex_);
  if (failure_) return *failure_;
  if (stream_.queued_bytes() > kMaxUnsentBytes) {
    return fail(Code::kUnavailable, "the node has left {} unread; check that it is not stopped",
                format_size(kMaxUnsentBytes));
  }
  pending.channel_ = this;
  pending.id_ = id;
  pending_[id] = &pending;
  stream_.queue_encoded(frame);
  return {};
}

void Channel::flush() {
  const Lock lock(mutex_);
  write_frame({});
}

Result<std::string> Channel::await_body(PendingRequest& pending, wire::Type expected,
                                        const Deadline& deadline, std::string_view awaited) {
  const std::stop_callback on_stop(deadline.stop(), [&] {
    const Lock lock(mutex_);
    pending.changed_.notify_one();
    wake_.notify();
  });
  Lock lock(mutex_);
  write_frame({});

  Status status;
  const auto has_ended = [&] {
    return pending.reply_ || failure_ || (pending.is_blocked_ && pending.fails_if_blocked);
  };
  const auto is_done = [&] { return has_ended() || deadline.stop().stop_requested(); };
  for (Deadline credited = deadline; status.ok();) {
    wait_until(lock, pending, credited.next_check(), is_done);
    if (has_ended()) break;
    credited.extend(std::exchange(pending.credit_, {}));
    lock.unlock();
    status = credited.check(awaited);
    lock.lock();
  }
  pending_.erase(pending.id_);
  pending.channel_ = nullptr;

  if (!status.ok()) {
    if (!pending.is_blocked_ || status.error().code != Code::kTimeout) return status.error();
    return Error{Code::kStoreFull, {}};
  }
  if (!pending.reply_) return failure_.value_or(Error{Code::kStoreFull, {}});
  if (pending.reply_ == expected) return std::move(pending.body_);
  const auto error_reply = wire::decode<wire::ErrorReply>(pending.body_);
  if (pending.reply_ != wire::Type::kErrorReply || !error_reply) return malformed_reply();
  return Error{error_reply->code, error_reply->message};
}

void Channel::send_one_way(std::string_view frame) {
  const Lock lock(mutex_);
  write_frame(frame);
  if (disconnected_ || flushing_ || stream_.queued_bytes() == 0) return;
  if (flusher_.joinable()) flusher_.join();
  // If the thread cannot start, the bytes go out with the next call.
  Result<Thread> thread = start_thread("tiffin-flush", [this] { flush_in_background(); });
  flushing_ = thread.ok();
  if (flushing_) flusher_ = std::move(*thread);
}

void Channel::queue_one_way(std::string_view frame) {
  constexpr std::size_t kFlushThresholdBytes = 4 * kKiB;
  const Lock lock(mutex_);
  if (disconnected_ || stream_.queued_bytes() > kMaxUnsentBytes / 2) return;
  stream_.queue_encoded(frame);
  if (stream_.queued_bytes() >= kFlushThresholdBytes) write_frame({});
}

void Channel::flush_in_background() {
  constexpr std::chrono::milliseconds kRecheckInterval{100};
  PendingRequest no_request;
  Lock lock(mutex_);
  const auto is_done = [&] { return disconnected_ || stream_.queued_bytes() == 0; };
  while (!is_done()) wait_until(lock, no_request, Clock::now() + kRecheckInterval, is_done);
  flushing_ = false;
}

void Channel::write_frame(std::string_view frame) {
  if (disconnected_) return;
  stream_.queue_encoded(frame);
  if (!stream_.flush()) mark_disconnected(disconnected_error());
  // The reading thread must now also poll for the socket to become writable.
  if (stream_.queued_bytes() > 0 && has_reader_) wake_.notify();
}

void Channel::wait_until(Lock& lock, PendingRequest& pending, Time until,
                         const std::function<bool()>& is_done) {
  // Polls once even after the deadline, because the reply may have arrived already.
  for (bool first = true; !is_done() && (first || Clock::now() < until); first = false) {
    if (has_reader_) {
      const auto place = waiters_.insert(waiters_.end(), &pending);
      pending.changed_.wait_until(lock, until);
      waiters_.erase(place);
    } else {
      has_reader_ = true;
      poll_socket(lock, until);
      has_reader_ = false;
    }
  }
  if (!has_reader_ && !waiters_.empty()) waiters_.front()->changed_.notify_one();
}

void Channel::poll_socket(Lock& lock, Time until) {
  const auto events = static_cast<short>(POLLIN | (stream_.queued_bytes() > 0 ? POLLOUT : 0));
  std::array<pollfd, 2> watched{
      {{stream_.socket().get(), events, 0}, {wake_.fd().get(), POLLIN, 0}}};
  lock.unlock();
  if (!spin_until_ready(watched)) poll_until(watched, until);
  lock.lock();

  if (watched[1].revents != 0) wake_.clear();
  if (watched[0].revents == 0) return;
  const bool open = stream_.receive();
  while (const std::optional<wire::Frame> frame = stream_.next_frame()) dispatch_frame(*frame);
  if (!open || !stream_.flush()) mark_disconnected(disconnected_error());
  if (stream_.oversized()) mark_disconnected(malformed_reply());
}

// Yielding lets the node run if it shares this core. But a busy thread that shares it keeps it for
// a whole time slice, whereas a sleeping thread would preempt that thread when the reply arrives.
bool Channel::spin_until_ready(std::span<pollfd> watched) {
  constexpr std::chrono::microseconds kLostCoreTime{500};
  constexpr std::chrono::milliseconds kPauseAfterLostCore{250};
  const Time start = Clock::now();
  for (Time now = start; ::poll(watched.data(), watched.size(), 0) == 0;) {
    if (now < next_spin_ || now - start >= kSpinTime) return false;
    yield();
    now = Clock::now();
    if (now - start > kLostCoreTime) next_spin_ = now + kPauseAfterLostCore;
  }
  return true;
}

void Channel::dispatch_frame(const wire::Frame& frame) {
  if (frame.id == 0) {
    const auto reason = wire::decode<wire::ErrorReply>(frame.body);
    mark_disconnected(reason ? Error{Code::kUnavailable, reason->message} : malformed_reply());
    return;
  }
  const auto found = pending_.find(frame.id);
  if (found == pending_.end()) return;  // The call has already ended.
  PendingRequest& pending = *found->second;
  if (frame.type == wire::Type::kBlocked) {
    pending.is_blocked_ = true;
    pending.changed_.notify_one();
    return;
  }
  if (frame.type == wire::Type::kProgress) {
    const auto progress = wire::decode<wire::Progress>(frame.body).value_or(wire::Progress{});
    pending.credit_ += std::chrono::milliseconds(progress.credit_ms);
    return;
  }
  pending.reply_ = frame.type;
  pending.body_ = frame.body;
  pending.changed_.notify_one();
}

// The socket stays open, because on a close the node would reuse memory that is still referenced.
void Channel::mark_disconnected(const Error& reason) {
  disconnected_ = true;
  set_failure(reason);
}

void Channel::set_failure(const Error& reason) {
  if (!failure_) failure_ = reason;
  has_failed_ = true;
  for (PendingRequest* waiter : waiters_) waiter->changed_.notify_one();
  wake_.notify();
}

}  // namespace tiffin::client
