#include "server/node/subscribers.h"

namespace tiffin::node {
namespace {

wire::Events only_within(std::string_view root, wire::Events batch) {
  if (root.empty()) return batch;
  std::erase_if(batch.items, [&](const std::string& encoded) {
    const auto event = wire::decode<wire::EventRecord>(encoded).value_or(wire::EventRecord{});
    return event.type != EventType::kGap && event.type != EventType::kSynced &&
           !is_within(event.space, root);
  });
  return batch;
}

}  // namespace

Status Subscribers::add(RequestId request, const wire::ReadEvents& read) {
  const wire::Events batch = only_within(read.namespace_name, log_.read(read.cursor, read.resync));
  if (read.wait_ms == 0 || !batch.items.empty() || batch.next.sequence != log_.last_sequence() ||
      batch.next.listing != 0) {
    responder_.respond(request, batch);
    return {};
  }
  if (count() >= kMaxWaiting) {
    return fail(Code::kUnavailable, "{} calls wait for events already; ask without waiting",
                kMaxWaiting);
  }
  const std::chrono::milliseconds wait =
      std::min<std::chrono::milliseconds>(std::chrono::milliseconds(read.wait_ms), kMaxEventWait);
  waiting_[request] = {batch.next, read.resync, Clock::now() + wait,
                       std::string(read.namespace_name)};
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
    responder_.respond(request,
                       only_within(waiting.root, log_.read(waiting.cursor, waiting.resync)));
    return true;
  });
  return due;
}

}  // namespace tiffin::node
