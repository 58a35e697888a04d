#include "server/node/subscribers.h"

namespace tiffin::node {

Status Subscribers::add(RequestId request, const wire::ReadEvents& read) {
  const wire::Events batch = log_.read(read.cursor, read.resync);
  if (read.wait_ms == 0 || !batch.items.empty() || batch.next.listing != 0) {
    responder_.respond(request, batch);
    return {};
  }
  if (count() >= kMaxWaiting) {
    return fail(Code::kUnavailable, "{} calls wait for events already; ask without waiting",
                kMaxWaiting);
  }
  const std::chrono::milliseconds wait =
      std::min<std::chrono::milliseconds>(std::chrono::milliseconds(read.wait_ms), kMaxEventWait);
  waiting_[request] = {batch.next, read.resync, Clock::now() + wait};
  return {};
}

void Subscribers::end_session(SessionId session) {
  const auto [first, end] = requests_of(waiting_, session);
  waiting_.erase(first, end);
}

Time Subscribers::advance(Time now) {
  Time due = Time::max();
  std::erase_if(waiting_, [&](const auto& entry) TIFFIN_REQUIRES(store_mutex) {
    const auto& [request, waiting] = entry;
    if (waiting.cursor.sequence == log_.last_sequence() && waiting.deadline > now) {
      due = std::min(due, waiting.deadline);
      return false;
    }
    responder_.respond(request, log_.read(waiting.cursor, waiting.resync));
    return true;
  });
  return due;
}

}  // namespace tiffin::node
