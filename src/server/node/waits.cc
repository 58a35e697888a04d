#include "server/node/waits.h"

namespace tiffin::node {

Status Waits::add(RequestId request, const wire::Wait& wait) {
  TIFFIN_TRY(check_namespace(wait.scope.space));
  TIFFIN_TRY(check_key(wait.key));
  if (desk_.store().contains(wait.scope, wait.key)) {
    mailbox_.answer(request, wire::Number{});
    return {};
  }
  if (count() >= kMaxWaits) {
    return fail(Code::kUnavailable, "{} calls wait for keys already; try again later", kMaxWaits);
  }
  cancel(request);
  by_request_[request] =
      by_key_.emplace(wait.key, Waiter{request, std::string(wait.scope.space), wait.scope.kind});
  return {};
}

void Waits::cancel(RequestId request) {
  if (const auto known = by_request_.extract(request)) by_key_.erase(known.mapped());
}

void Waits::end_session(SessionId session) {
  for (auto [next, end] = requests_of(by_request_, session); next != end;) cancel((next++)->first);
}

void Waits::on_commit(std::span<const store::Slot> slots) {
  for (const store::Slot slot : slots) {
    if (by_key_.empty()) return;
    if (!desk_.objects().is_stored(slot)) continue;
    const std::string key = desk_.objects().key_of(slot);
    for (auto [next, end] = by_key_.equal_range(key); next != end;) {
      const Waiter& waiter = (next++)->second;
      if (!desk_.store().contains({waiter.space, waiter.kind}, key)) continue;
      mailbox_.answer(waiter.request, wire::Number{});
      cancel(waiter.request);
    }
  }
}

}  // namespace tiffin::node
