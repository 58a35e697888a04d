#include "server/cluster/putting.h"

#include <algorithm>

#include "server/cluster/shipping.h"
#include "server/cluster/survey.h"

namespace tiffin::cluster {
namespace {

class Putting {
 public:
  Putting(const Site& site, const Put& put, Budget& budget)
      : site_(site),
        put_(put),
        budget_(budget),
        keys_{{put.space, put.kind}, {}},
        outcomes_(put.slots.size(), Outcome::kNo),
        replaces_(put.slots.size()),
        replaces_kept_(put.slots.size()) {
    StoreLock lock(site.desk);
    for (const Slot slot : put.slots) names_.push_back(site.desk.objects().key_of(slot));
    lock.unlock();
    keys_.keys.assign(names_.begin(), names_.end());
    digests_ = digests_of(keys_.scope, keys_.keys);
  }

  Result<wire::Outcomes> run(const PutHooks& hooks) {
    TIFFIN_TRY(put_.kind == KeyKind::kNamed ? store_names() : store_blocks());
    hooks.on_stored(digests_);
    const Status copied = replicate();
    const Status replaced = drop_older();
    if (!copied.ok() && !put_.overwrite) take_back();
    if (!copied.ok() || !replaced.ok()) hooks.on_unfinished();
    TIFFIN_TRY(copied);
    TIFFIN_TRY(replaced);
    TIFFIN_TRY(erased_);
    return wire::Outcomes{outcomes_};
  }

 private:
  Status store_blocks() {
    StoreLock lock(site_.desk);
    for (std::size_t row = 0; row < digests_.size(); ++row) {
      site_.desk.store().set_stamp(put_.slots[row], {0, put_.replicas}, put_.atomic);
      site_.holdings.enter(put_.slots[row], digests_[row]);
    }
    store(all_rows(digests_.size()));
    std::vector<Entry> entries;
    for (const std::size_t row : stored_)
      entries.push_back(site_.holdings.entry_of(put_.slots[row]));
    lock.unlock();
    site_.publisher.announce(entries, budget_.until());
    return {};
  }

  Status store_names() {
    Status stored = site_.peers.persist(budget_.until(),
                                        [&](const View& view) { return claim_and_store(view); });
    if (stored.ok()) return stored;
    const StoreLock lock(site_.desk);
    for (const Slot slot : put_.slots) site_.desk.store().abort(slot);
    return stored;
  }

  Status claim_and_store(const View& view) {
    TIFFIN_TRY(site_.prepare_to_write(view, keys_.scope));
    StoreLock lock(site_.desk);
    TIFFIN_TRY(site_.holdings.await_turn(digests_, budget_.until()));
    Holdings::Turn turn(site_.holdings, keys_.scope);
    const std::vector<Entry> claims = make_claims(turn);
    lock.unlock();
    Survey survey(site_.peers, view, keys_, digests_,
                  {.depth = Survey::Depth::kAll, .writing = true, .claims = claims},
                  budget_.until());
    const Status surveyed = survey.run();
    lock.lock();
    TIFFIN_TRY(surveyed);

    Rows free;
    bool contested = false;
    for (std::size_t row = 0; row < digests_.size(); ++row) {
      const Survey::Row& found = survey[row];
      if (!put_.overwrite && !found.holders.empty()) continue;
      free.push_back(row);
      replaces_[row] =
          replaces_[row] || (put_.overwrite && (!found.holders.empty() || found.pending));
      replaces_kept_[row] = std::ranges::any_of(found.holders, [&](const Survey::Holder& holder) {
        return holder.pin == Pin::kHard && view.members[holder.seat].has_disk();
      });
      highest_seen_ = std::max(highest_seen_, found.highest_version);
      contested = contested || (!put_.overwrite && found.pending) || turn.is_doomed(digests_[row]);
    }
    if (contested || highest_seen_ >= version_) {
      return fail(Code::kUnavailable, "others keep writing the same key; try again");
    }
    TIFFIN_TRY(budget_.check());
    TIFFIN_TRY(site_.membership.check_fence());
    TIFFIN_TRY(site_.absentees.log(view, writes_of(free, put_.overwrite)));
    store(free);
    erased_ = site_.desk.await_erasures(budget_.until(), keys_.keys);
    return {};
  }

  std::vector<LoggedWrite> writes_of(const Rows& rows, bool replaces) const {
    std::vector<LoggedWrite> writes;
    writes.reserve(rows.size());
    for (const std::size_t row : rows) writes.push_back({digests_[row].low, version_, replaces});
    return writes;
  }

  std::vector<Entry> make_claims(Holdings::Turn& turn) TIFFIN_REQUIRES(store_mutex) {
    const store::ObjectTable& objects = site_.desk.objects();
    for (std::size_t row = 0; row < digests_.size(); ++row) {
      const Slot older = objects.find(keys_.scope, keys_.keys[row]);
      // A local value may be in transit to another node, so it counts as replaced.
      replaces_[row] = older != store::kNoSlot && put_.overwrite;
      if (older != store::kNoSlot) highest_seen_ = std::max(highest_seen_, objects[older].version);
    }
    version_ = site_.holdings.next_version(highest_seen_);
    std::vector<Entry> claims;
    for (std::size_t row = 0; row < digests_.size(); ++row) {
      site_.desk.store().set_stamp(put_.slots[row], {version_, put_.replicas}, put_.atomic);
      claims.push_back(turn.add(put_.slots[row], digests_[row], keys_.keys[row]));
    }
    return claims;
  }

  // Commits `indices`, which must be sorted, and aborts the other keys.
  void store(const Rows& rows) TIFFIN_REQUIRES(store_mutex) {
    store::Store& store = site_.desk.store();
    std::vector<Slot> slots;
    for (std::size_t row = 0; row < digests_.size(); ++row) {
      if (std::ranges::binary_search(rows, row)) {
        slots.push_back(put_.slots[row]);
      } else {
        store.abort(put_.slots[row]);
      }
    }
    const std::vector<bool> stored =
        store.commit(slots, {put_.overwrite, put_.atomic, pin_request(put_.pin)});
    for (std::size_t at = 0; at < rows.size(); ++at) {
      if (stored[at]) outcomes_[rows[at]] = Outcome::kYes;
      if (stored[at] && site_.desk.objects().is_live(slots[at])) stored_.push_back(rows[at]);
    }
  }

  Status replicate() {
    if (put_.replicas == 1) return {};
    site_.desk.bell().ring();  // Start the disk writes now.
    std::vector<Shipment> shipments;
    const std::uint64_t self = site_.peers.view()->me().incarnation;
    for (const std::size_t row : stored_)
      shipments.push_back({keys_.keys[row], version_, put_.replicas, {self}});
    Status shipped;
    static_cast<void>(site_.peers.persist(budget_.until(), [&](const View& view) -> Status {
      const Status attempt =
          ship(site_, view, keys_.scope, shipments, {.whole = put_.atomic}, budget_);
      // An earlier error is more informative than the final timeout.
      if (attempt.ok() || shipped.ok() || budget_.check().ok()) shipped = attempt;
      return !attempt.ok() && attempt.error().code == Code::kStoreFull && !put_.wait_for_room
                 ? Status()
                 : attempt;
    }));
    return shipped;
  }

  Status drop_older() {
    Rows rows = stored_;
    std::erase_if(rows, [&](std::size_t row) { return !replaces_[row]; });
    if (rows.empty()) return {};
    const std::vector<std::uint64_t> ceilings(digests_.size(), version_);
    std::vector<Outcome> dropped(digests_.size());
    TIFFIN_TRY(persist_replacements());
    return site_.peers.persist(budget_.until(), [&](const View& view) -> Status {
      TIFFIN_TRY(site_.prepare_to_write(view, keys_.scope));
      // Log again, for a replica node that has gone offline since the commit.
      TIFFIN_TRY(site_.absentees.log(view, writes_of(rows, false)));
      Survey survey(site_.peers, view, keys_, digests_,
                    {.depth = Survey::Depth::kAll, .writing = true}, budget_.until());
      return survey.chase(rows, ceilings, true, dropped);
    });
  }

  // A hard pin on another node's disk is deleted only after its replacement is durable here.
  Status persist_replacements() {
    StoreLock lock(site_.desk);
    if (!site_.desk.has_disk()) return {};
    std::vector<Slot> slots;
    for (const std::size_t row : stored_) {
      const Slot slot = site_.desk.objects().find(keys_.scope, keys_.keys[row]);
      if (replaces_kept_[row] && slot != store::kNoSlot) slots.push_back(slot);
    }
    return site_.desk.await_durable(slots, budget_.until());
  }

  // Without a rollback, a retry would find the key taken by a value that lacks its replicas.
  void take_back() {
    const StoreLock lock(site_.desk);
    const store::ObjectTable& objects = site_.desk.objects();
    for (const std::size_t row : stored_) {
      const Slot slot = objects.find(keys_.scope, keys_.keys[row]);
      if (slot != store::kNoSlot && objects[slot].version == version_)
        site_.desk.store().unlink(slot, store::Exit::kStale);
    }
  }

  const Site& site_;
  const Put& put_;
  Budget& budget_;
  std::vector<std::string> names_;
  wire::Keys keys_;
  std::vector<Digest> digests_;
  std::vector<Outcome> outcomes_;
  std::vector<bool> replaces_;
  std::vector<bool> replaces_kept_;  // The old value is a hard pin on another node's disk.
  Rows stored_;
  std::uint64_t highest_seen_ = 0;
  std::uint64_t version_ = 0;
  Status erased_;
};

}  // namespace

Result<wire::Outcomes> commit(const Site& site, const Put& put, const PutHooks& hooks,
                              Budget& budget) {
  return Putting(site, put, budget).run(hooks);
}

}  // namespace tiffin::cluster
