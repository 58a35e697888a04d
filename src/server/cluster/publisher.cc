#include "server/cluster/publisher.h"

#include <algorithm>

namespace tiffin::cluster {
namespace {

using std::chrono::milliseconds;

// Batches are small because a directory node serves no lookups while it applies one.
constexpr std::size_t kBatch = 512;
constexpr milliseconds kGather{50};
constexpr milliseconds kLongestRetry{500};

}  // namespace

void Publisher::announce(const std::vector<Entry>& entries, Time until) {
  const ViewPtr view = peers_.view();
  const Shares shares = by_home(*view, entries);
  static_cast<void>(fan_out(*view, shares, Limit::brief(until),
                            [&](Seat home, const Rows& rows, const Limit& limit) -> Status {
                              Publish request;
                              for (const std::size_t row : rows)
                                request.entries.push_back(entries[row]);
                              if (peers_.health(*view, home) != net::Health::kSilent &&
                                  peers_.ask(*view, home, request, limit).ok()) {
                                return {};
                              }
                              const StoreLock lock(desk_);
                              for (const Entry& entry : request.entries) holdings_.queue(entry);
                              return {};
                            }));
}

Time Publisher::run() {
  const ViewPtr view = peers_.view();
  if (view != view_) {
    switch_to(view);
  } else if (is_settled() && Clock::now() < last_run_ + kGather) {
    return last_run_ + kGather;
  }
  last_run_ = Clock::now();
  for (Seat seat = 0; seat < view_->size(); ++seat) outboxes_[seat].failed = false;
  if (!membership_.probation()) {
    begin_with_homes();
    scan();
  }
  // This follows the scan, so that a value that the scan missed is durably erased before the sync
  // ends.
  if (route_changes().ok()) send(0);

  const auto is_done = [](const Outbox& outbox) {
    return outbox.stage == Stage::kSettled && outbox.backlog.empty();
  };
  if (std::ranges::all_of(outboxes_, is_done)) {
    settled_in_ = view_->fingerprint;
    retry_after_ = {};
    const StoreLock lock(desk_);
    return holdings_.has_changes() ? Clock::now() + kGather : Time::max();
  }
  retry_after_ = std::clamp<Clock::duration>(2 * retry_after_, milliseconds(5), kLongestRetry);
  return Clock::now() + retry_after_;
}

void Publisher::switch_to(ViewPtr view) {
  std::vector<Outbox> outboxes(view->size());
  for (Seat seat = 0; view_ && seat < view_->size(); ++seat) {
    if (const auto stays = view->seat_of(view_->members[seat].incarnation)) {
      outboxes[*stays] = {.backlog = std::move(outboxes_[seat].backlog),
                          .has_gaps = outboxes_[seat].has_gaps};
    }
  }
  outboxes_ = std::move(outboxes);
  previous_ = std::exchange(view_, std::move(view));
  retry_after_ = {};
}

// A named key's record must remain for as long as a crash could bring its value back.
Status Publisher::route_changes() {
  StoreLock lock(desk_);
  const std::vector<Entry> changes = holdings_.take_changes();
  const auto ends_a_name = [](const Entry& entry) { return entry.named && entry.facts.size == 0; };
  const auto is_settling = [](const Outbox& outbox) { return outbox.stage == Stage::kScanned; };
  if (std::ranges::any_of(changes, ends_a_name) || std::ranges::any_of(outboxes_, is_settling)) {
    const Status durable = desk_.await_erasures(Clock::now() + kBrief);
    if (!durable.ok()) {
      for (const Entry& entry : changes) holdings_.queue(entry);
      return durable;
    }
  }
  lock.unlock();
  for (const Entry& entry : changes) {
    for (const Seat home : view_->homes(entry.digest)) {
      Outbox& outbox = outboxes_[home];
      if (outbox.backlog.size() >= kMaxBacklog) outbox = {.has_gaps = true};
      outbox.backlog.push_back(entry);
    }
  }
  return {};
}

void Publisher::begin_with_homes() {
  Shares homes = everyone(*view_);
  std::erase_if(homes,
                [&](const auto& home) { return outboxes_[home.first].stage != Stage::kNew; });
  static_cast<void>(fan_out(homes, [&](Seat home, const Rows& /*rows*/) -> Status {
    Outbox& outbox = outboxes_[home];
    const Begin request{.previous = previous_ && !outbox.has_gaps ? previous_->fingerprint : 0};
    const Result<wire::Number> kept = peers_.ask(*view_, home, request, {Clock::now() + kBrief});
    outbox.failed = !kept.ok();
    if (!kept.ok()) return {};
    const bool was_there = previous_ && previous_->contains(view_->members[home].incarnation);
    outbox.stage = kept->value == 1 && was_there ? Stage::kNeedsNew : Stage::kNeedsAll;
    outbox.has_gaps = false;
    return {};
  }));
}

void Publisher::scan() {
  const auto is_waiting = [](const Outbox& outbox) {
    return !outbox.failed && (outbox.stage == Stage::kNeedsAll || outbox.stage == Stage::kNeedsNew);
  };
  const auto needs = [&](Seat home, const Digest& digest) {
    if (!is_waiting(outboxes_[home])) return false;
    return outboxes_[home].stage == Stage::kNeedsAll ||
           !previous_->is_home(previous_->seats.at(view_->members[home].incarnation), digest);
  };
  std::vector<Entry> entries;
  Slot cursor = 0;
  for (bool more = true; more; entries.clear()) {
    if (std::ranges::none_of(outboxes_, is_waiting) || !peers_.is_current(*view_) ||
        desk_.is_stopping())
      return;
    more = holdings_.scan(cursor, [&](Slot slot) TIFFIN_REQUIRES(store_mutex) {
      entries.push_back(holdings_.entry_of(slot));
    });
    for (const Entry& entry : entries) {
      const auto [first, second] = view_->placement.homes(entry.digest);
      if (needs(first, entry.digest)) outboxes_[first].backlog.push_back(entry);
      if (second != first && needs(second, entry.digest))
        outboxes_[second].backlog.push_back(entry);
    }
    send(kBatch);
  }
  for (Outbox& outbox : outboxes_) {
    if (is_waiting(outbox)) outbox.stage = Stage::kScanned;
  }
}

// Sends the backlogs that have `min_entries` or more. With 0, it also completes the pending syncs.
void Publisher::send(std::size_t at_least) {
  const auto has_news = [&](const Outbox& outbox) {
    return !outbox.failed && (outbox.backlog.size() >= std::max<std::size_t>(at_least, 1) ||
                              (at_least == 0 && outbox.stage == Stage::kScanned));
  };
  Shares homes;
  for (Seat seat = 0; seat < view_->size(); ++seat) {
    if (has_news(outboxes_[seat])) homes[seat];
  }
  static_cast<void>(fan_out(homes, [&](Seat home, const Rows& /*rows*/) -> Status {
    for (Outbox& outbox = outboxes_[home]; has_news(outbox);) {
      const auto end =
          outbox.backlog.begin() + std::min<std::ptrdiff_t>(kBatch, std::ssize(outbox.backlog));
      const bool settles =
          at_least == 0 && outbox.stage == Stage::kScanned && end == outbox.backlog.end();
      const Publish request{.entries = {outbox.backlog.begin(), end}, .settled = settles};
      outbox.failed = !peers_.ask(*view_, home, request, {Clock::now() + kBrief}).ok();
      if (outbox.failed) {
        if (outbox.backlog.size() >= kMaxBacklog) outbox = {.has_gaps = true, .failed = true};
        break;
      }
      outbox.backlog.erase(outbox.backlog.begin(), end);
      if (settles) outbox.stage = Stage::kSettled;
    }
    return {};
  }));
}

}  // namespace tiffin::cluster
