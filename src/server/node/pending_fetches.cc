#include "server/node/pending_fetches.h"

namespace tiffin::node {

Status PendingFetches::add(RequestId request, const wire::Fetch& fetch) {
  if (count() >= kMaxFetches) {
    return fail(Code::kUnavailable, "{} reads wait for the disk already; try again later",
                kMaxFetches);
  }
  waiting_.push_back({request, fetch.slots, fetch.preferred_numa_node, Clock::now(), std::nullopt});
  return {};
}

void PendingFetches::cancel(RequestId request) {
  remove_if([&](RequestId other) { return other == request; });
}

void PendingFetches::end_session(SessionId session) {
  remove_if([&](RequestId request) { return request.first == session; });
}

void PendingFetches::remove_if(const std::function<bool(RequestId)>& condition) {
  while (next_ != waiting_.end() && condition(next_->request)) ++next_;
  waiting_.remove_if([&](const Waiting& waiting) { return condition(waiting.request); });
}

Time PendingFetches::advance(Time now) {
  constexpr std::size_t kMaxSteps = 1024;
  constexpr std::chrono::milliseconds kMemoryPollInterval{5};
  if (waiting_.empty()) return Time::max();
  locked_store_.store().drain_some_hits();
  const std::uint64_t ended_loads = locked_store_.disk().promoter().ended_loads();
  const bool begins_pass = next_ == waiting_.end();
  if (begins_pass) {
    next_ = waiting_.begin();
    ended_loads_at_start_ = ended_loads;
    lacks_memory_ = false;
  }
  for (std::size_t steps = 0; next_ != waiting_.end(); ++steps) {
    if (steps >= kMaxSteps) return now;
    const bool may_have_changed = next_->loading_since != ended_loads;
    steps += may_have_changed ? next_->slots.size() : 0;
    next_ = may_have_changed && try_respond(*next_) ? waiting_.erase(next_) : std::next(next_);
  }
  // The events between the calls of one pass have not reached the requests that came before them.
  if (begins_pass) return Time::max();
  if (ended_loads != ended_loads_at_start_) return now;
  return lacks_memory_ ? now + kMemoryPollInterval : Time::max();
}

bool PendingFetches::try_respond(Waiting& waiting) {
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
  waiting.loading_since.reset();
  if (has_space) waiting.loading_since = locked_store_.disk().promoter().ended_loads();
  lacks_memory_ = lacks_memory_ || !has_space;
  return has_result;
}

}  // namespace tiffin::node
