#include "cluster/probation.h"

#include <set>

namespace tiffin::cluster {
namespace {

// One home's word is enough, since a write needs both.
Result<std::vector<bool>> confirm(const Site& site, const View& view,
                                  const std::vector<Entry>& entries) {
  std::mutex mutex;
  std::vector<bool> confirmed(entries.size());
  TIFFIN_TRY(fan_out(by_home(view, entries), [&](Seat home, const Rows& rows) -> Status {
    Confirm request;
    for (const std::size_t row : rows) request.entries.push_back(entries[row]);
    TIFFIN_LET(outcomes, site.peers.ask_each(view, home, std::move(request), rows.size(),
                                             {Clock::now() + kBrief}));
    const std::scoped_lock lock(mutex);
    for (std::size_t at = 0; at < rows.size(); ++at) {
      if (outcomes[at] == Outcome::kYes) confirmed[rows[at]] = true;
    }
    return {};
  }));
  return confirmed;
}

}  // namespace

void drop_voided(const Site& site, const roster::Note& note) {
  std::set<std::string> spaces(note.void_spaces.begin(), note.void_spaces.end());
  const store::Catalog& catalog = site.desk.catalog();
  store::SpaceId last = store::kNoSpace;
  const auto note_space = [&](Slot slot) {
    if (std::exchange(last, catalog[slot].space) != catalog[slot].space)
      spaces.insert(catalog.spaces().name_of(last));
  };
  for (Slot cursor = 0; note.void_all && site.holdings.scan(cursor, note_space);)
    last = store::kNoSpace;
  const Desk::Lock lock = site.desk.lock();
  for (const std::string& space : spaces) site.desk.store().invalidate(space);
  site.desk.serves_blocks = true;
  site.desk.bell().ring();
}

Status serve_probation(const Site& site, const Membership::Probation& probation,
                       std::uint64_t& dropped) {
  const ViewPtr view = site.peers.view();
  if (view->me().incarnation != probation.incarnation) return other_view();
  Slot cursor = 0;
  for (bool more = probation.note.stale_names || probation.note.void_names; more;) {
    if (site.desk.is_stopping()) return stopping_error();
    std::vector<Slot> slots;
    std::vector<Entry> entries;
    more = site.holdings.scan(cursor, [&](Slot slot) {
      if (site.desk.catalog()[slot].kind != KeyKind::kNamed) return;
      slots.push_back(slot);
      entries.push_back(site.holdings.entry_of(slot));
    });
    TIFFIN_LET(confirmed, probation.note.void_names ? std::vector<bool>(slots.size())
                                                    : confirm(site, *view, entries));
    const Desk::Lock lock = site.desk.lock();
    for (std::size_t at = 0; at < slots.size(); ++at) {
      // No named key is stored meanwhile, so a slot that has one has the same.
      if (confirmed[at] || !site.desk.is_live(slots[at]) ||
          site.desk.catalog()[slots[at]].kind != KeyKind::kNamed)
        continue;
      site.desk.catalog().unlink(slots[at], store::Exit::kStale);
      ++dropped;
    }
  }
  Desk::Lock lock = site.desk.lock();
  site.desk.bell().ring();
  TIFFIN_TRY(site.desk.await_erasures(lock, Clock::now() + kDiskPatience));
  lock.unlock();
  return site.membership.end_probation(probation);
}

}  // namespace tiffin::cluster
