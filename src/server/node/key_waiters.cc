#include "server/node/key_waiters.h"

namespace tiffin::node {

Status KeyWaiters::add(RequestId request, const wire::Wait& wait) {
  TIFFIN_TRY(check_namespace(wait.scope.namespace_name));
  TIFFIN_TRY(check_key(wait.key));
  if (locked_store_.store().contains(wait.scope, wait.key)) {
    responder_.respond(request, wire::NumberReply{});
    return {};
  }
  if (count() >= kMaxWaits) {
    return fail(Code::kUnavailable, "{} calls wait for keys already; try again later", kMaxWaits);
  }
  cancel(request);
  by_request_[request] = by_key_.emplace(
      wait.key, Waiter{request, std::string(wait.scope.namespace_name), wait.scope.kind});
  return {};
}

void KeyWaiters::cancel(RequestId request) {
  if (const auto known = by_request_.extract(request)) by_key_.erase(known.mapped());
}

void KeyWaiters::end_session(SessionId session) {
  for (auto [next, end] = requests_of(by_request_, session); next != end;) cancel((next++)->first);
}

void KeyWaiters::on_commit(std::span<const store::Slot> slots) {
  for (const store::Slot slot : slots) {
    if (by_key_.empty()) return;
    if (!locked_store_.objects().is_stored(slot)) continue;
    const std::string key = locked_store_.objects().key_of(slot);
    for (auto [next, end] = by_key_.equal_range(key); next != end;) {
      const Waiter& waiter = (next++)->second;
      if (!locked_store_.store().contains({waiter.ns, waiter.kind}, key)) continue;
      responder_.respond(waiter.request, wire::NumberReply{});
      cancel(waiter.request);
    }
  }
}

}  // namespace tiffin::node
