#include "server/cluster/keeper.h"

#include <algorithm>

#include "server/cluster/lots.h"

namespace tiffin::cluster {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;

constexpr milliseconds kSoon{50};
// A scan is cheaper once all members are synced with the directory, so it waits this long for that.
constexpr seconds kSettlePatience{3};
constexpr seconds kLongestRepairPause{16};
constexpr seconds kRoutineInterval{60};
constexpr seconds kBatchPatience{5};

// Sorts replica nodes by which should keep the value, with the same result on every node: first one
// node of each host, and nodes with disks before the others.
std::vector<Seat> in_order_of_keeping(const View& view, std::vector<Seat> holders) {
  std::ranges::sort(holders, {},
                    [&](Seat seat) { return std::pair(!view.members[seat].has_disk(), seat); });
  std::set<std::string_view> hosts;
  std::vector<Seat> firsts;
  std::erase_if(holders, [&](Seat seat) {
    const bool is_first = hosts.insert(view.members[seat].host).second;
    if (is_first) firsts.push_back(seat);
    return is_first;
  });
  firsts.insert(firsts.end(), holders.begin(), holders.end());
  return firsts;
}

}  // namespace

void Keeper::ask_for_audit() {
  asked_ = true;
  chore_.wake();
}

Time Keeper::run() {
  if (const auto probation = site_.membership.probation()) return probate(*probation);
  const Time now = Clock::now();
  if (ViewPtr view = site_.peers.view(); view != view_) {
    view_ = std::move(view);
    view_since_ = due_ = now;
    retry_after_ = {};
    cursor_ = 0;
    is_thorough_ = true;
    is_unfinished_ = false;
  }
  if (cursor_ == 0 && asked_.exchange(false)) {
    is_thorough_ = true;
    due_ = std::min(due_, now + kBrief);
  }
  if (now < due_) return due_;
  if (now < view_since_ + kSettlePatience && directory_.unsettled_count() > 0) return now + kSoon;
  return due_ = audit_some();
}

Time Keeper::probate(const Membership::Probation& probation) {
  if (!serve_probation(site_, probation, withdrawn_).ok()) return Clock::now() + kSoon;
  std::exchange(withdrawn_, {}).report();
  site_.publisher.wake();
  return Clock::now();
}

Time Keeper::audit_some() {
  const Time start = Clock::now();
  Lots lots;
  const bool more = site_.holdings.scan(cursor_, [&](Slot slot) TIFFIN_REQUIRES(store_mutex) {
    const store::ObjectTable& objects = site_.desk.objects();
    const store::Object& object = objects[slot];
    if (is_thorough_ ? object.replicas > 1 || object.kind == KeyKind::kNamed
                     : object.replicas > 1 && object.pin == Pin::kHard) {
      lots.add(objects, slot);
    }
  });
  for (const wire::Keys& keys : lots.batches())
    is_unfinished_ = !audit(keys).ok() || is_unfinished_;
  const Time now = Clock::now();
  // Pause for as long as the step took, so that clients get the lock.
  if (more) return now + std::min<Clock::duration>(now - start, kSoon);
  cursor_ = 0;
  if (std::exchange(is_unfinished_, false) || asked_) {
    retry_after_ = std::clamp<Clock::duration>(2 * retry_after_, kBrief, kLongestRepairPause);
    return now + retry_after_;
  }
  is_thorough_ = false;
  retry_after_ = {};
  return now + kRoutineInterval;
}

Status Keeper::audit(const wire::Keys& keys) {
  TIFFIN_TRY(site_.check_fence(keys.scope));
  const std::vector<Digest> digests = digests_of(keys.scope, keys.keys);
  Budget budget(kBatchPatience);
  Survey survey(site_.peers, *view_, keys, digests, {}, budget.until());
  TIFFIN_TRY(survey.run());
  Orders orders{.ceilings = std::vector<std::uint64_t>(digests.size())};
  for (std::size_t row = 0; row < digests.size(); ++row) {
    TIFFIN_TRY(survey[row].doubt);
    judge(survey[row], row, keys.keys[row], orders);
  }

  // This comes first, or a new replica could overwrite a hard pin that should be hidden.
  const Status superseded = orders.superseding.empty()
                                ? Status()
                                : drop_superseded(keys, digests, orders, budget.until());
  Status repaired;
  if (!orders.repairs.empty()) {
    repaired = ship(site_, *view_, keys.scope, orders.repairs, {.evict = false}, budget);
    if (!repaired.ok()) repaired = ship(site_, *view_, keys.scope, orders.repairs, {}, budget);
    for (const Shipment& repair : orders.repairs)
      repaired_ += repair.holders.size() >= repair.wanted ? 1 : 0;
  }
  TIFFIN_TRY(superseded);
  Moved trimmed;
  if (!orders.surplus.empty())
    move_out(site_, keys_at(keys, orders.surplus), Urgency::kIfRoom, budget, trimmed);
  return repaired.ok() ? trimmed.obstacle : repaired;
}

// An older version may be on a disk, so the newer one is made durable first.
Status Keeper::drop_superseded(const wire::Keys& keys, std::span<const Digest> digests,
                               const Orders& orders, const Time& until) {
  std::vector<LoggedWrite> writes;
  {
    StoreLock lock(site_.desk);
    std::vector<Slot> slots;
    for (const std::size_t row : orders.superseding) {
      writes.push_back({digests[row].low, orders.ceilings[row]});
      const Slot slot = site_.desk.objects().find(keys.scope, keys.keys[row]);
      if (slot != store::kNoSlot && site_.desk.objects()[slot].copy != store::DiskCopy::kNone)
        slots.push_back(slot);
    }
    TIFFIN_TRY(site_.desk.await_durable(slots, until));
  }
  TIFFIN_TRY(site_.prepare_to_write(*view_, keys.scope));
  TIFFIN_TRY(site_.absentees.log(*view_, writes));
  Survey all(site_.peers, *view_, keys, digests,
             {.depth = Survey::Depth::kAll, .writing = true, .unasked = true}, until);
  std::vector<Outcome> dropped(digests.size());
  return all.chase(orders.superseding, orders.ceilings, true, dropped);
}

void Keeper::judge(const Survey::Row& found, std::size_t row, std::string_view key,
                   Orders& orders) const {
  const auto own = std::ranges::find(found.holders, view_->self, &Survey::Holder::seat);
  // Only the nodes with the newest version repair a key.
  if (own == found.holders.end() || own->leaving ||
      own->facts.version < found.holders.front().facts.version)
    return;
  if (found.holders.back().facts.version < own->facts.version) {
    orders.superseding.push_back(row);
    orders.ceilings[row] = own->facts.version;
  }
  std::vector<Seat> equals;
  for (const Survey::Holder& holder : found.holders) {
    if (holder.stands_in_for(*own)) equals.push_back(holder.seat);
  }
  equals = in_order_of_keeping(*view_, std::move(equals));
  const std::size_t wanted = std::min<std::size_t>(own->facts.replicas, view_->size());
  const auto place =
      static_cast<std::size_t>(std::ranges::find(equals, view_->self) - equals.begin());
  if (place >= wanted) orders.surplus.push_back(row);
  if (place > 0 || equals.size() >= wanted) return;
  Shipment& repair = orders.repairs.emplace_back(Shipment{key, own->facts.version, wanted, {}});
  for (const Seat seat : equals) repair.holders.push_back(view_->members[seat].incarnation);
}

}  // namespace tiffin::cluster
