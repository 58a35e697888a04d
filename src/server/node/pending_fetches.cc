#include "server/node/pending_fetches.h"

namespace tiffin::node {

Status PendingFetches::add(RequestId request, const wire::Fetch& fetch) {
  if (count() >= kMaxFetches) {
    return fail(Code::kUnavailable, "{} reads wait for the disk already; try again later",
                kMaxFetches);
  }
  waiting_.push_back({request, fetch.slots, fetch.preferred_numa_node, Clock::now()});
  return {};
}

void PendingFetches::cancel(RequestId request) {
  waiting_.remove_if([&](const Waiting& waiting) { return waiting.request == request; });
}

void PendingFetches::end_session(SessionId session) {
  waiting_.remove_if([&](const Waiting& waiting) { return waiting.request.first == session; });
}

void PendingFetches::advance() {
  if (waiting_.empty()) return;
  locked_store_.store().drain_access_log();
  waiting_.remove_if([&](const Waiting& waiting)
                         TIFFIN_REQUIRES(store_mutex) { return try_respond(waiting); });
}

bool PendingFetches::try_respond(const Waiting& waiting) {
  using store::FetchStatus;
  wire::Outcomes reply;
  bool has_space = true;
  bool has_result = waiting.slots.empty();
  for (const store::Slot slot : waiting.slots) {
    if (locked_store_.disk().promoter().has_failed_since(slot, waiting.arrived_at)) {
      responder_.respond_with_error(waiting.request, store::read_failure());
      return true;
    }
    const FetchStatus status =
        locked_store_.disk().promoter().fetch(slot, has_space, waiting.preferred_numa_node);
    has_space = has_space && status != FetchStatus::kNotStarted;
    const bool is_final = status == FetchStatus::kInMemory || status == FetchStatus::kLost;
    has_result = has_result || is_final;
    const auto found = status == FetchStatus::kInMemory ? wire::Outcome::kYes : wire::Outcome::kNo;
    reply.outcomes.push_back(is_final ? found : wire::Outcome::kNoSpace);
  }
  if (has_result) responder_.respond(waiting.request, reply);
  return has_result;
}

}  // namespace tiffin::node
