#include "client/channel.h"

#include <poll.h>

#include <array>

#include "util/sizes.h"
#include "util/thread.h"

namespace tiffin::client {
namespace {

constexpr std::size_t kMaxUnsentBytes = 64 * kMiB;
// Most replies arrive sooner than a sleeping thread could be woken.
constexpr std::chrono::microseconds kSpin{60};

}  // namespace

Channel::~Channel() {
  {
    const Lock lock(mutex_);
    send({});
    lose_node(node_went_away());
  }
  if (flusher_.joinable()) flusher_.join();
}

Error Channel::node_went_away() {
  return {Code::kUnavailable, "the node went away during the call; the next call connects again"};
}

Error Channel::malformed_answer() {
  return {Code::kUnavailable, "the node's answer is malformed; install the same release on both"};
}

void Channel::refuse(const Error& reason) {
  const Lock lock(mutex_);
  set_refusal(reason);
}

std::optional<Error> Channel::refusal() {
  Lock lock(mutex_);
  // A node that ends a session sends its reason first, which an idle client has not read yet.
  Pending nothing;
  await(lock, nothing, Clock::now(), [&] { return refusal_.has_value(); });
  return refusal_;
}

bool Channel::peer_hung_up() const {
  pollfd socket{stream_.socket().get(), POLLRDHUP, 0};
  return ::poll(&socket, 1, 0) > 0;
}

Result<std::string> Channel::exchange(std::uint64_t id, std::string_view frame, wire::Type expected,
                                      const Deadline& deadline, std::string_view awaited) {
  Pending pending;
  const std::stop_callback on_stop(deadline.stop(), [&] {
    const Lock lock(mutex_);
    pending.changed.notify_one();
    wake_.ring();
  });
  Lock lock(mutex_);
  if (refusal_) return *refusal_;
  if (stream_.queued_bytes() > kMaxUnsentBytes) {
    return fail(Code::kUnavailable, "the node has left {} unread; check that it is not stopped",
                format_size(kMaxUnsentBytes));
  }
  pending_[id] = &pending;
  send(frame);

  Status going_on;
  const auto over = [&] { return pending.answer || refusal_ || deadline.stop().stop_requested(); };
  for (Deadline credited = deadline; going_on.ok();) {
    await(lock, pending, credited.next_check(), over);
    if (pending.answer || refusal_) break;
    credited.extend(std::exchange(pending.credit, {}));
    lock.unlock();
    going_on = credited.check(awaited);
    lock.lock();
  }
  pending_.erase(id);

  if (!going_on.ok()) {
    if (!pending.parked || going_on.error().code != Code::kTimeout) return going_on.error();
    return Error{Code::kStoreFull, {}};
  }
  if (!pending.answer) return refusal_.value_or(node_went_away());
  if (pending.answer == expected) return std::move(pending.body);
  const auto refused = wire::decode<wire::Refusal>(pending.body);
  if (pending.answer != wire::Type::kRefusal || !refused) return malformed_answer();
  return Error{refused->code, refused->message};
}

void Channel::send_unanswered(std::string_view frame) {
  const Lock lock(mutex_);
  send(frame);
  if (lost_ || flushing_ || stream_.queued_bytes() == 0) return;
  if (flusher_.joinable()) flusher_.join();
  // If the thread cannot start, the bytes go out with the next call.
  Result<std::thread> thread = start_thread("tiffin-flush", [this] { flush_in_background(); });
  flushing_ = thread.ok();
  if (flushing_) flusher_ = std::move(*thread);
}

void Channel::queue_unanswered(std::string_view frame) {
  constexpr std::size_t kSendFromBytes = 4 * kKiB;
  const Lock lock(mutex_);
  if (lost_ || stream_.queued_bytes() > kMaxUnsentBytes / 2) return;
  stream_.queue_encoded(frame);
  if (stream_.queued_bytes() >= kSendFromBytes) send({});
}

void Channel::flush_in_background() {
  constexpr std::chrono::milliseconds kRecheck{100};
  Pending nothing;
  Lock lock(mutex_);
  const auto over = [&] { return lost_ || stream_.queued_bytes() == 0; };
  while (!over()) await(lock, nothing, Clock::now() + kRecheck, over);
  flushing_ = false;
}

void Channel::send(std::string_view frame) {
  if (lost_) return;
  stream_.queue_encoded(frame);
  if (!stream_.flush()) lose_node(node_went_away());
  // The reading thread must now also poll for the socket to become writable.
  if (stream_.queued_bytes() > 0 && has_reader_) wake_.ring();
}

void Channel::await(Lock& lock, Pending& pending, Time until, const std::function<bool()>& over) {
  // Polls once even after the deadline, because the reply may have arrived already.
  for (bool first = true; !over() && (first || Clock::now() < until); first = false) {
    if (has_reader_) {
      const auto place = sleepers_.insert(sleepers_.end(), &pending);
      pending.changed.wait_until(lock, until);
      sleepers_.erase(place);
    } else {
      has_reader_ = true;
      pump(lock, until);
      has_reader_ = false;
    }
  }
  if (!has_reader_ && !sleepers_.empty()) sleepers_.front()->changed.notify_one();
}

void Channel::pump(Lock& lock, Time until) {
  const auto events = static_cast<short>(POLLIN | (stream_.queued_bytes() > 0 ? POLLOUT : 0));
  std::array<pollfd, 2> watched{
      {{stream_.socket().get(), events, 0}, {wake_.fd().get(), POLLIN, 0}}};
  lock.unlock();
  const Time spin_until = Clock::now() + kSpin;
  while (::poll(watched.data(), watched.size(), 0) == 0) {
    if (Clock::now() >= spin_until) {
      ::poll(watched.data(), watched.size(), poll_timeout(until));
      break;
    }
    std::this_thread::yield();
  }
  lock.lock();

  if (watched[1].revents != 0) wake_.clear();
  if (watched[0].revents == 0) return;
  const bool open = stream_.receive();
  while (const std::optional<wire::Frame> frame = stream_.next_frame()) route(*frame);
  if (!open || !stream_.flush()) lose_node(node_went_away());
  if (stream_.oversized()) lose_node(malformed_answer());
}

void Channel::route(const wire::Frame& frame) {
  if (frame.id == 0) {
    const auto reason = wire::decode<wire::Refusal>(frame.body);
    lose_node(reason ? Error{Code::kUnavailable, reason->message} : malformed_answer());
    return;
  }
  const auto found = pending_.find(frame.id);
  if (found == pending_.end()) return;  // The call has already ended.
  Pending& pending = *found->second;
  if (frame.type == wire::Type::kParked) {
    pending.parked = true;
    return;
  }
  if (frame.type == wire::Type::kProgress) {
    const auto progress = wire::decode<wire::Progress>(frame.body).value_or(wire::Progress{});
    pending.credit += std::chrono::milliseconds(progress.credit_ms);
    return;
  }
  pending.answer = frame.type;
  pending.body = frame.body;
  pending.changed.notify_one();
}

// The socket stays open, because on a close the node would reuse memory that is still referenced.
void Channel::lose_node(const Error& reason) {
  lost_ = true;
  set_refusal(reason);
}

void Channel::set_refusal(const Error& reason) {
  if (!refusal_) refusal_ = reason;
  refusing_ = true;
  for (Pending* sleeper : sleepers_) sleeper->changed.notify_one();
  wake_.ring();
}

}  // namespace tiffin::client
