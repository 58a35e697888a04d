#include "server/cluster/directory.h"

#include <algorithm>
#include <thread>

namespace tiffin::cluster {

void Directory::set_view(ViewPtr view) {
  // A node that was removed from the membership has missed writes, so it discards all records.
  const bool continues = view_ && view_->me().incarnation == view->me().incarnation;
  RecordTable forgotten;  // Freed outside the lock.
  const std::scoped_lock lock(mutex_);
  std::vector<Standing> standings(view->size());
  for (Seat seat = 0; continues && seat < view_->size(); ++seat) {
    const roster::Member& member = view_->members[seat];
    if (const auto stays = view->seat_of(member.incarnation)) {
      standings[*stays].was_settled = standings_[seat].settled;
    } else {
      away_[member.incarnation] = {member.name, Clock::now() + kAwayLife};
    }
  }
  if (!continues) {
    std::swap(records_, forgotten);
    away_.clear();
  }
  previous_fingerprint_ = continues ? view_->fingerprint : 0;
  standings_ = std::move(standings);
  view_ = std::move(view);
}

void Directory::sweep() {
  std::unique_lock lock(mutex_);
  const bool is_crowded = records_.size() > max_records_ / 4 * 3;
  const bool is_large = records_.size() > 16 * RecordTable::kShards;
  std::erase_if(away_,
                [&](const auto& gone) { return is_crowded || gone.second.second < Clock::now(); });
  for (std::size_t shard = 0; shard < RecordTable::kShards; ++shard) {
    records_.filter_shard(shard, [&](const Record& record) { return is_obsolete(record); });
    lock.unlock();
    if (is_large) std::this_thread::yield();
    lock.lock();
  }
}

bool Directory::is_obsolete(const Record& record) const {
  if (!view_->is_home(view_->self, record.digest)) return true;
  return !view_->contains(record.holder) && !(record.named && away_.contains(record.holder));
}

Result<Seat> Directory::sender_of(const Envelope& envelope) const {
  const std::optional<Seat> seat = view_ ? view_->seat_of(envelope.from) : std::nullopt;
  if (!seat || envelope.view != view_->fingerprint) return other_view();
  return *seat;
}

Result<Sightings> Directory::look(const Look& request) {
  const Time now = Clock::now();
  const std::scoped_lock lock(mutex_);
  const Result<Seat> sender = sender_of(request.envelope);
  if (!sender.ok() && (request.strict || !view_ || !request.claims.empty())) return sender.error();
  if (!request.claims.empty()) apply(*sender, request.claims);
  // A removal must see every replica that is being created, so an unrecorded claim must fail.
  if (!request.claims.empty() && !request.writing && standings_[*sender].overflowed) {
    return fail(Code::kStoreFull, "its directory is full at {} records; raise --max-objects",
                max_records_);
  }
  Sightings reply{.same_view = sender.ok()};
  for (Seat seat = 0; seat < view_->size(); ++seat) {
    if (!standings_[seat].settled) reply.unsettled.push_back(view_->members[seat].incarnation);
  }
  for (const Digest& digest : request.digests) records_.prefetch(digest);
  reply.records.reserve(request.digests.size());
  for (const Digest& digest : request.digests) {
    std::vector<Sightings::Record>& records = reply.records.emplace_back();
    records_.filter(digest, [&](const Record& record) {
      if (!request.claims.empty() && record.holder == request.envelope.from) return false;
      const bool is_here = view_->contains(record.holder);
      if (is_here) records.push_back(record);
      return !is_here && request.writing;
    });
    if (request.watch) watch(request.envelope.from, digest, now);
  }
  return reply;
}

Result<wire::Number> Directory::begin(const Begin& request) {
  const std::scoped_lock lock(mutex_);
  TIFFIN_LET(sender, sender_of(request.envelope));
  Standing& standing = standings_[sender];
  const bool kept =
      standing.was_settled && !standing.overflowed && request.previous == previous_fingerprint_;
  standing = {.was_settled = kept};
  return wire::Number{kept ? 1U : 0U};
}

Result<wire::Number> Directory::publish(const Publish& request) {
  const std::scoped_lock lock(mutex_);
  TIFFIN_LET(sender, sender_of(request.envelope));
  apply(sender, request.entries);
  if (request.settled) {
    standings_[sender].settled = !standings_[sender].overflowed;
    std::erase_if(
        away_, [&](const auto& gone) { return gone.second.first == view_->members[sender].name; });
  }
  return wire::Number{};
}

Result<wire::Outcomes> Directory::confirm(const Confirm& request) {
  const std::scoped_lock lock(mutex_);
  TIFFIN_TRY(sender_of(request.envelope));
  wire::Outcomes reply;
  for (const Entry& entry : request.entries) {
    bool stands = false;
    records_.filter(entry.digest, [&](const Record& record) {
      stands =
          stands || (away_.contains(record.holder) && record.facts.version == entry.facts.version);
      return false;
    });
    reply.outcomes.push_back(stands ? Outcome::kYes : Outcome::kNo);
  }
  return reply;
}

std::size_t Directory::unsettled_count() {
  const std::scoped_lock lock(mutex_);
  return static_cast<std::size_t>(std::ranges::count(standings_, false, &Standing::settled));
}

std::size_t Directory::record_count() {
  const std::scoped_lock lock(mutex_);
  return records_.size();
}

void Directory::apply(Seat holder, std::span<const Entry> entries) {
  for (const Entry& entry : entries) {
    records_.prefetch(entry.digest);
    view_->placement.prefetch(entry.digest);
  }
  for (const Entry& entry : entries) apply(holder, entry);
}

void Directory::apply(Seat holder, const Entry& entry) {
  const std::uint64_t incarnation = view_->members[holder].incarnation;
  bool is_late = false;
  records_.filter(entry.digest, [&](const Record& known) {
    if (known.holder != incarnation) return false;
    is_late = known.ticket > entry.ticket;
    return !is_late;
  });
  if (is_late || entry.facts.size == 0 || !view_->is_home(view_->self, entry.digest)) return;
  if (records_.size() < max_records_) {
    records_.insert({{incarnation, entry.ticket, entry.facts}, entry.digest, entry.named});
  } else {
    standings_[holder] = {.overflowed = true};
  }
  if (watches_.empty()) return;
  for (auto [next, last] = watches_.equal_range(entry.digest); next != last;
       next = watches_.erase(next)) {
    on_watched_(next->second.watcher, entry.digest);
  }
}

void Directory::watch(std::uint64_t watcher, const Digest& digest, Time now) {
  if (now - watches_tidied_ > kWatchLife) {
    std::erase_if(watches_, [&](const auto& pair) { return pair.second.until < now; });
    watches_tidied_ = now;
  }
  const auto [first, end] = watches_.equal_range(digest);
  const auto known =
      std::find_if(first, end, [&](const auto& pair) { return pair.second.watcher == watcher; });
  if (known != end) {
    known->second.until = now + kWatchLife;
  } else if (watches_.size() < kMaxWatches) {
    watches_.emplace(digest, Watch{watcher, now + kWatchLife});
  }
}

}  // namespace tiffin::cluster
