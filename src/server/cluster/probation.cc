#include "server/cluster/probation.h"

#include <unordered_map>

#include "util/log.h"

namespace tiffin::cluster {
namespace {

enum class Verdict : std::uint8_t { kCurrent, kInDoubt, kReplaced };

// The writes that this node missed, collected from its node record and the writers' logs.
class History {
 public:
  static Result<History> gather(const Site& site, const View& view, const roster::Note& note) {
    History history;
    history.is_complete_ = !note.stale_names && !note.void_names;
    if (!note.missed) return history;
    for (const std::uint64_t digest : note.missed->written) history.add({digest});
    for (const std::uint64_t digest : note.missed->replaced) history.add({digest, 0, true});
    for (const auto& [writer, position] : note.missed->writers)
      TIFFIN_TRY(history.read_log(site, view, writer, position));
    return history;
  }

  Verdict judge(const Entry& entry, const Digest& space_digest) const {
    if (writes_.contains(space_digest.low)) return Verdict::kReplaced;
    if (!entry.named) return Verdict::kCurrent;
    const auto found = writes_.find(entry.digest.low);
    if (found != writes_.end() && found->second.replaces) return Verdict::kReplaced;
    const bool is_untouched =
        found == writes_.end() || found->second.version == entry.facts.version;
    return is_untouched && is_complete_ ? Verdict::kCurrent : Verdict::kInDoubt;
  }

 private:
  Status read_log(const Site& site, const View& view, std::uint64_t writer,
                  std::uint64_t position) {
    for (const std::optional<Seat> seat = view.seat_of(writer); seat;) {
      TIFFIN_LET(page, site.peers.ask(view, *seat, ReadLog{.position = position},
                                      {Clock::now() + kBrief}));
      if (!page.is_kept) break;
      for (const LoggedWrite& write : page.writes) add(write);
      if (page.writes.size() < wire::kMaxListItems) return {};
      position += page.writes.size();
    }
    is_complete_ = false;
    return {};
  }

  void add(const LoggedWrite& write) {
    LoggedWrite& all = writes_.try_emplace(write.digest, write).first->second;
    all.replaces = all.replaces || write.replaces;
    if (all.version != write.version) all.version = 0;
  }

  std::unordered_map<std::uint64_t, LoggedWrite> writes_;
  bool is_complete_ = true;
};

// Clears the suspects that a directory node confirms as unchanged. One confirmation is enough,
// because every write needs both directory nodes.
Status ask_homes(const Site& site, const View& view, std::span<const Entry> entries,
                 std::span<Verdict> verdicts) {
  Shares shares;
  for (std::size_t row = 0; row < entries.size(); ++row) {
    if (verdicts[row] != Verdict::kInDoubt) continue;
    for (const Seat home : view.homes(entries[row].digest)) shares[home].push_back(row);
  }
  std::mutex mutex;
  return fan_out(shares, [&](Seat home, const Rows& rows) -> Status {
    Confirm request;
    for (const std::size_t row : rows) request.entries.push_back(entries[row]);
    TIFFIN_LET(outcomes, site.peers.ask_each(view, home, std::move(request), rows.size(),
                                             {Clock::now() + kBrief}));
    const std::scoped_lock lock(mutex);
    for (std::size_t at = 0; at < rows.size(); ++at) {
      if (outcomes[at] == Outcome::kYes) verdicts[rows[at]] = Verdict::kCurrent;
    }
    return {};
  });
}

void withdraw(const Site& site, Slot slot, Verdict verdict, Withdrawn& withdrawn)
    TIFFIN_REQUIRES(store_mutex) {
  if (verdict == Verdict::kInDoubt && site.desk.objects()[slot].pin == Pin::kHard) {
    site.desk.store().hide(slot);
    ++withdrawn.hidden;
  } else {
    site.desk.store().unlink(slot, store::Exit::kStale);
    ++(verdict == Verdict::kReplaced ? withdrawn.replaced : withdrawn.dropped);
  }
}

Status withdraw_changed(const Site& site, const View& view, const roster::Note& note,
                        Withdrawn& withdrawn) {
  TIFFIN_LET(history, History::gather(site, view, note));
  Slot cursor = 0;
  for (bool more = true; more;) {
    if (site.desk.is_stopping()) return stopping_error();
    std::vector<Slot> slots;
    std::vector<Entry> entries;
    std::vector<Verdict> verdicts;
    store::SpaceId space = store::kNoSpace;
    Digest space_digest;
    more = site.holdings.scan(cursor, [&](Slot slot) TIFFIN_REQUIRES(store_mutex) {
      const store::ObjectTable& objects = site.desk.objects();
      if (std::exchange(space, objects[slot].space) != objects[slot].space)
        space_digest = digest_of({objects.namespace_of(slot)}, {});
      slots.push_back(slot);
      entries.push_back(site.holdings.entry_of(slot));
      verdicts.push_back(history.judge(entries.back(), space_digest));
    });
    // If the disks ran outside the cluster, a value may have changed since its location record was
    // made.
    if (!note.void_names) TIFFIN_TRY(ask_homes(site, view, entries, verdicts));
    const StoreLock lock(site.desk);
    for (std::size_t at = 0; at < slots.size(); ++at) {
      if (verdicts[at] != Verdict::kCurrent && site.desk.objects().is_live(slots[at]) &&
          site.holdings.entry_of(slots[at]).ticket == entries[at].ticket) {
        withdraw(site, slots[at], verdicts[at], withdrawn);
      }
    }
  }
  return {};
}

// Checks that all responsive members share this view. A member that has detected a rollback of etcd
// marks this node's record `all_suspect` before it adds the node to its view.
Status await_shared_view(const Site& site, const View& view) {
  return fan_out(everyone(view), [&](Seat seat, const Rows& /*rows*/) -> Status {
    const auto answer = site.peers.ask(view, seat, Confirm{}, {Clock::now() + kBrief});
    return answer.ok() || site.peers.health(view, seat) != net::Health::kWell ? Status()
                                                                              : answer.error();
  });
}

}  // namespace

void Withdrawn::report() const {
  if (replaced > 0) {
    log_warning("{} objects are dropped: they were removed or replaced while this node was offline",
                replaced);
  }
  if (dropped > 0) {
    log_warning("{} objects are dropped: they may have changed while this node was offline",
                dropped);
  }
  if (hidden > 0) {
    log_warning(
        "{} hard pins are hidden: they may have changed while this node was offline. "
        "Restore or discard them with `tiffin hidden`",
        hidden);
  }
}

Withdrawn withdraw_voided(const Site& site, const roster::Note& note) {
  Withdrawn withdrawn;
  {
    const StoreLock lock(site.desk);
    for (const std::string& space : note.void_spaces)
      withdrawn.replaced += site.desk.store().invalidate(space);
  }
  const auto doubt = [&](Slot slot) TIFFIN_REQUIRES(store_mutex) {
    withdraw(site, slot, Verdict::kInDoubt, withdrawn);
  };
  for (Slot cursor = 0; note.void_all && site.holdings.scan(cursor, doubt);) {
  }
  const StoreLock lock(site.desk);
  site.desk.serves_blocks = true;
  site.desk.bell().ring();
  return withdrawn;
}

Status serve_probation(const Site& site, const Membership::Probation& probation,
                       Withdrawn& withdrawn) {
  const ViewPtr view = site.peers.view();
  if (view->me().incarnation != probation.incarnation) return other_view();
  if (Clock::now() < probation.began + (2 * kBrief)) TIFFIN_TRY(await_shared_view(site, *view));
  if (probation.note.has_missed_names() && !probation.note.void_all)
    TIFFIN_TRY(withdraw_changed(site, *view, probation.note, withdrawn));
  StoreLock lock(site.desk);
  site.desk.bell().ring();
  TIFFIN_TRY(site.desk.await_erasures(Clock::now() + kDiskPatience));
  lock.unlock();
  return site.membership.end_probation(probation);
}

}  // namespace tiffin::cluster
