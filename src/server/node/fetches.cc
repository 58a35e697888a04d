#include "server/node/fetches.h"

namespace tiffin::node {

Status Fetches::add(RequestId request, const wire::Fetch& fetch) {
  if (count() >= kMaxFetches) {
    return fail(Code::kUnavailable, "{} reads wait for the disk already; try again later",
                kMaxFetches);
  }
  waiting_.push_back({request, fetch.slots, fetch.preferred_numa_node, Clock::now()});
  return {};
}

void Fetches::cancel(RequestId request) {
  waiting_.remove_if([&](const Waiting& waiting) { return waiting.request == request; });
}

void Fetches::end_session(SessionId session) {
  waiting_.remove_if([&](const Waiting& waiting) { return waiting.request.first == session; });
}

void Fetches::advance() {
  if (waiting_.empty()) return;
  desk_.store().hear_readers();
  waiting_.remove_if([&](const Waiting& waiting)
                         TIFFIN_REQUIRES(store_mutex) { return try_answer(waiting); });
}

bool Fetches::try_answer(const Waiting& waiting) {
  using store::Presence;
  wire::Outcomes reply;
  bool has_room = true;
  bool has_news = waiting.slots.empty();
  for (const store::Slot slot : waiting.slots) {
    if (desk_.store().disk().loader().has_failed_since(slot, waiting.came)) {
      mailbox_.refuse(waiting.request, store::read_failure());
      return true;
    }
    const Presence presence =
        desk_.store().disk().loader().fetch(slot, has_room, waiting.preferred_numa_node);
    has_room = has_room && presence != Presence::kNoRoom;
    const bool settled = presence == Presence::kInMemory || presence == Presence::kLost;
    has_news = has_news || settled;
    const auto found = presence == Presence::kInMemory ? wire::Outcome::kYes : wire::Outcome::kNo;
    reply.outcomes.push_back(settled ? found : wire::Outcome::kNoRoom);
  }
  if (has_news) mailbox_.answer(waiting.request, reply);
  return has_news;
}

}  // namespace tiffin::node
