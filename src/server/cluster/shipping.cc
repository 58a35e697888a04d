#include "server/cluster/shipping.h"

#include <algorithm>
#include <set>

#include "server/cluster/survey.h"
#include "util/random.h"

namespace tiffin::cluster {
namespace {

// Limits the space that a receiver reserves for one request.
constexpr std::uint64_t kRequestBytes = 64 * kMiB;
// How many nodes are tried when looking for spare capacity.
constexpr std::size_t kMaxSpareReceivers = 8;

// Asks `replica` to make durable those of `indices` that need a disk, and removes from `indices`
// the ones for which that fails. Returns whether the node's disk lacked space.
Result<bool> keep_persisted(const Site& site, const View& view, const Scope& scope, Seat holder,
                            std::span<const Shipment> shipments, Rows& rows, const Limit& limit) {
  Persist request{.keys = {scope, {}}};
  Rows asked;
  std::erase_if(rows, [&](std::size_t row) {
    if (!shipments[row].needs_disk) return false;
    asked.push_back(row);
    request.keys.keys.push_back(shipments[row].key);
    request.versions.push_back(shipments[row].version);
    return true;
  });
  if (asked.empty()) return false;
  TIFFIN_LET(outcomes, site.peers.ask_each(view, holder, std::move(request), asked.size(), limit));
  for (std::size_t at = 0; at < asked.size(); ++at) {
    if (outcomes[at] == Outcome::kYes) rows.push_back(asked[at]);
  }
  return std::ranges::count(outcomes, Outcome::kNoRoom) > 0;
}

class Shipper {
 public:
  Shipper(const Site& site, const View& view, const Scope& scope, std::span<Shipment> shipments,
          const Manner& manner)
      : site_(site),
        view_(view),
        scope_(scope),
        shipments_(shipments),
        manner_(manner),
        cargo_(shipments.size()),
        next_receiver_(shipments.size()) {}

  Status run(Budget& budget) {
    load();
    choose_receivers();
    for (Shares shares = plan(); !shares.empty(); shares = plan()) {
      if (Status in_time = budget.check(); !in_time.ok()) return failure_.ok() ? in_time : failure_;
      // Leave time to try another receiver.
      const auto silence =
          std::clamp<Clock::duration>((budget.until() - Clock::now()) / 2, kBrief / 4, 2 * kBrief);
      static_cast<void>(fan_out(shares, [&](Seat receiver, const Rows& rows) {
        const Status sent = send(receiver, rows, budget, silence);
        const std::scoped_lock lock(mutex_);
        if (!sent.ok()) failed_.insert(receiver), failure_ = sent;
        return sent;
      }));
    }
    load();
    const auto undone = std::ranges::find_if_not(shipments_, &Shipment::is_done);
    if (undone == shipments_.end()) return {};
    TIFFIN_TRY(failure_);
    return fail(lacked_room_ ? Code::kStoreFull : Code::kUnavailable,
                "no other node {}{} a copy of '{}'; {}add a node",
                undone->needs_disk ? "with a disk " : "",
                lacked_room_ ? "has room for" : "can take", printable(undone->key),
                lacked_room_ ? "remove or unpin some, or " : "");
  }

 private:
  void load() {
    const StoreLock lock(site_.desk);
    for (std::size_t row = 0; row < shipments_.size(); ++row) {
      Shipment& shipment = shipments_[row];
      std::erase_if(shipment.holders,
                    [&](std::uint64_t holder) { return !view_.contains(holder); });
      if (shipment.is_done()) continue;
      const Slot slot = site_.desk.objects().find(scope_, shipment.key);
      shipment.gone =
          slot == store::kNoSlot || site_.desk.objects()[slot].version != shipment.version;
      if (shipment.gone) continue;
      cargo_[row] = site_.holdings.cargo_of(slot);
      if (manner_.borrower) cargo_[row].pin = {}, cargo_[row].facts.replicas = 1;
    }
  }

  // The whole batch uses one order of receivers, so that its values stay together.
  void choose_receivers() {
    std::set<std::string_view> hosts;
    std::set<std::string_view> disk_hosts;
    for (Seat seat = 0; seat < view_.size(); ++seat) {
      if (seat != view_.self && seat == manner_.borrower.value_or(seat)) receivers_.push_back(seat);
      if (seat == view_.self && manner_.moving) continue;
      hosts.insert(view_.members[seat].host);
      if (view_.members[seat].has_disk()) disk_hosts.insert(view_.members[seat].host);
    }
    hosts_ = hosts.size();
    disk_hosts_ = disk_hosts.size();
    if (std::ranges::all_of(shipments_, &Shipment::needs_disk))
      std::erase_if(receivers_, [&](Seat seat) { return !view_.members[seat].has_disk(); });
    std::ranges::shuffle(receivers_, std::mt19937_64(random_word()));
    const auto unwell = std::ranges::partition(receivers_, [&](Seat seat) {
      return site_.peers.health(view_, seat) == net::Health::kWell;
    });
    if (manner_.evict) return;
    receivers_.resize(std::min(receivers_.size() - unwell.size(), kMaxSpareReceivers));
  }

  Shares plan() {
    Shares shares;
    for (std::size_t row = 0; row < shipments_.size(); ++row) {
      const Shipment& shipment = shipments_[row];
      if (shipment.is_done()) continue;
      std::set<std::string_view> hosts;
      for (const std::uint64_t holder : shipment.holders)
        hosts.insert(view_.members[view_.seats.at(holder)].host);
      for (std::size_t planned = shipment.holders.size();
           planned < shipment.wanted && next_receiver_[row] < receivers_.size();) {
        const Seat seat = receivers_[next_receiver_[row]++];
        const roster::Member& member = view_.members[seat];
        if (failed_.contains(seat) || std::ranges::count(shipment.holders, member.incarnation) > 0)
          continue;
        if (shipment.needs_disk && !member.has_disk()) continue;
        if (hosts.size() < (shipment.needs_disk ? disk_hosts_ : hosts_) &&
            !hosts.insert(member.host).second)
          continue;
        shares[seat].push_back(row);
        ++planned;
      }
    }
    return shares;
  }

  Status send(Seat receiver, std::span<const std::size_t> rows, Budget& budget,
              Clock::duration silence) {
    while (!rows.empty()) {
      Pull request{.scope = scope_, .evict = manner_.evict, .whole = manner_.whole};
      for (std::uint64_t bytes = 0;
           request.cargo.size() < rows.size() && (manner_.whole || bytes < kRequestBytes);) {
        bytes += request.cargo.emplace_back(cargo_[rows[request.cargo.size()]]).facts.size;
      }
      const std::size_t count = request.cargo.size();
      TIFFIN_LET(outcomes, site_.peers.ask_each(view_, receiver, std::move(request), count,
                                                budget.limit(silence)));
      Rows taken;
      for (std::size_t at = 0; at < count; ++at) {
        if (outcomes[at] == Outcome::kYes) taken.push_back(rows[at]);
      }
      TIFFIN_LET(disk_is_full, keep_persisted(site_, view_, scope_, receiver, shipments_, taken,
                                              budget.limit(silence)));
      const std::scoped_lock lock(mutex_);
      for (const std::size_t row : taken)
        shipments_[row].holders.push_back(view_.members[receiver].incarnation);
      lacked_room_ =
          lacked_room_ || disk_is_full || std::ranges::count(outcomes, Outcome::kNoRoom) > 0;
      rows = rows.subspan(count);
    }
    return {};
  }

  const Site& site_;
  const View& view_;
  Scope scope_;
  std::span<Shipment> shipments_;
  const Manner& manner_;
  std::vector<Cargo> cargo_;
  std::vector<std::size_t> next_receiver_;
  std::vector<Seat> receivers_;
  std::size_t hosts_ = 0;
  std::size_t disk_hosts_ = 0;
  std::mutex mutex_;  // Guards the state below, and the tasks' `replicas`, during parallel calls.
  std::set<Seat> failed_;
  Status failure_;
  bool lacked_room_ = false;
};

// Values are marked `moving_out` before the other replicas are counted. So if two nodes each rely
// on the other's replica, at least one of them sees the other's mark.
class Mover {
 public:
  Mover(const Site& site, const wire::Keys& keys, Urgency urgency)
      : site_(site), urgency_(urgency), keys_{keys.scope, {}} {
    const std::vector<Digest> digests = digests_of(keys.scope, keys.keys);
    const StoreLock lock(site.desk);
    const store::ObjectTable& objects = site.desk.objects();
    for (std::size_t row = 0; row < digests.size(); ++row) {
      const Slot slot = objects.find(keys.scope, keys.keys[row]);
      if (slot == store::kNoSlot) continue;
      if (is_kept_by_lease(slot)) {
        leased_ = fail(Code::kLeased, "'{}' is leased; it moves when the lease ends",
                       printable(keys.keys[row]));
      } else if (site.holdings.leaving.insert(digests[row]).second) {
        keys_.keys.push_back(keys.keys[row]);
        digests_.push_back(digests[row]);
        ours_.push_back({.facts = site.holdings.facts_of(slot), .pin = objects[slot].pin});
        on_disk_.push_back(objects[slot].copy != store::DiskCopy::kNone);
      }
    }
  }
  Mover(const Mover&) = delete;
  Mover& operator=(const Mover&) = delete;
  ~Mover() {
    const StoreLock lock(site_.desk);
    for (const Digest& digest : digests_) site_.holdings.leaving.erase(digest);
  }

  Status run(Budget& budget, Moved& moved) {
    const ViewPtr view = site_.peers.view();
    TIFFIN_TRY(site_.check_fence(keys_.scope));
    TIFFIN_LET(shipments, count_copies(*view, budget));
    Status shipped =
        ship(site_, *view, keys_.scope, shipments, {.evict = false, .moving = true}, budget);
    if (!shipped.ok() && urgency_ != Urgency::kIfRoom)
      shipped = ship(site_, *view, keys_.scope, shipments, {.moving = true}, budget);

    StoreLock lock(site_.desk);
    await_release(shipments);
    if (!site_.peers.is_current(*view)) return other_view();
    const store::ObjectTable& objects = site_.desk.objects();
    for (std::size_t row = 0; row < shipments.size(); ++row) {
      const Slot slot = objects.find(keys_.scope, keys_.keys[row]);
      const std::size_t enough = urgency_ == Urgency::kStopping ? 1 : shipments[row].wanted;
      if (slot == store::kNoSlot || shipments[row].holders.size() < enough) continue;
      const store::Object& object = objects[slot];
      if (object.version != ours_[row].facts.version || object.pin > ours_[row].pin ||
          is_kept_by_lease(slot) || (object.copy != store::DiskCopy::kNone && !on_disk_[row]))
        continue;
      ++moved.objects;
      moved.bytes += objects.size_of(slot);
      site_.desk.store().unlink(slot, store::Exit::kMoved);
    }
    site_.desk.bell().ring();
    return shipped.ok() ? leased_ : shipped;
  }

 private:
  bool is_kept_by_lease(Slot slot) const TIFFIN_REQUIRES(store_mutex) {
    return urgency_ != Urgency::kStopping && site_.desk.objects().is_leased(slot);
  }

  // The receiver may reply before the sending thread releases its reference. The move would then
  // seem to have freed nothing, and a put that waits for space would cause another move, or fail.
  void await_release(std::span<const Shipment> shipments) TIFFIN_REQUIRES(store_mutex) {
    const auto is_being_sent = [&](std::string_view key) TIFFIN_REQUIRES(store_mutex) {
      const Slot slot = site_.desk.objects().find(keys_.scope, key);
      return slot != store::kNoSlot && site_.desk.reader().is_held(slot);
    };
    const Time until = Clock::now() + InflightReads::kPatience;
    for (const Shipment& shipment : shipments) {
      while (shipment.is_done() && is_being_sent(shipment.key)) {
        if (!site_.desk.await_change(until)) return;
      }
    }
  }

  Result<std::vector<Shipment>> count_copies(const View& view, Budget& budget) {
    Survey survey(site_.peers, view, keys_, digests_, {}, budget.until());
    TIFFIN_TRY(survey.run());
    const auto disks =
        static_cast<std::size_t>(std::ranges::count_if(view.members, &roster::Member::has_disk));
    std::vector<Shipment> shipments;
    Shares holders;
    for (std::size_t row = 0; row < digests_.size(); ++row) {
      const Facts& facts = ours_[row].facts;
      const std::size_t others = std::max<std::size_t>(on_disk_[row] ? disks : view.size(), 2) - 1;
      shipments.push_back({keys_.keys[row],
                           facts.version,
                           std::min<std::size_t>(facts.replicas, others),
                           {},
                           on_disk_[row]});
      for (const Survey::Holder& holder : survey[row].holders) {
        if (holder.stands_in_for(ours_[row])) holders[holder.seat].push_back(row);
      }
    }
    // If the call fails, the node counts only for the keys that need no disk.
    static_cast<void>(fan_out(holders, [&](Seat holder, const Rows& /*rows*/) -> Status {
      TIFFIN_TRY(keep_persisted(site_, view, keys_.scope, holder, shipments, holders.at(holder),
                                budget.limit(2 * kBrief)));
      return {};
    }));
    for (const auto& [holder, rows] : holders) {
      for (const std::size_t row : rows)
        shipments[row].holders.push_back(view.members[holder].incarnation);
    }
    return shipments;
  }

  const Site& site_;
  Urgency urgency_;
  wire::Keys keys_;
  std::vector<Digest> digests_;
  std::vector<Findings::Item> ours_;
  std::vector<bool> on_disk_;
  Status leased_;
};

}  // namespace

Status ship(const Site& site, const View& view, const Scope& scope, std::span<Shipment> shipments,
            const Manner& manner, Budget& budget) {
  return Shipper(site, view, scope, shipments, manner).run(budget);
}

void move_out(const Site& site, const wire::Keys& keys, Urgency urgency, Budget& budget,
              Moved& moved) {
  const Status status = Mover(site, keys, urgency).run(budget, moved);
  if (!status.ok()) moved.obstacle = status;
}

}  // namespace tiffin::cluster
