#include "server/cluster/intake.h"

#include <algorithm>

#include "protocol/transport/reading.h"
#include "server/cluster/survey.h"

namespace tiffin::cluster {
namespace {

using std::chrono::milliseconds;

// These timeouts are short, because the sender gives up on a receiver that sends nothing.
constexpr milliseconds kTurnPatience{200};
constexpr milliseconds kClaimPatience{700};
constexpr milliseconds kReportEvery{100};
constexpr std::chrono::seconds kSenderSilence{3};

Status check(const Pull& request, std::span<const Digest> digests) {
  TIFFIN_TRY(check_namespace(request.scope.space));
  const bool named = request.scope.kind == KeyKind::kNamed;
  for (const Cargo& cargo : request.cargo) {
    TIFFIN_TRY(check_key(cargo.key));
    if (cargo.parent.size() > (named ? 0 : kMaxKeyBytes) || cargo.facts.size == 0 ||
        cargo.facts.replicas < 1 || cargo.facts.replicas > kMaxReplicas ||
        (cargo.facts.version != 0) != named) {
      return invalid("the request to replicate '{}' has invalid metadata", printable(cargo.key));
    }
  }
  const std::unordered_set<Digest, Digest::Hash> distinct(digests.begin(), digests.end());
  return distinct.size() == digests.size() ? Status() : invalid("a key is given twice");
}

// Must be created and destroyed under the store's lock.
class Intake {
 public:
  Intake(const Site& site, const View& view, const Pull& request, std::span<const Digest> digests)
      : site_(site),
        view_(view),
        request_(request),
        digests_(digests),
        named_(request.scope.kind == KeyKind::kNamed),
        turn_(site.holdings, request.scope),
        outcomes_(digests.size(), Outcome::kNoRoom) {}
  Intake(const Intake&) = delete;
  Intake& operator=(const Intake&) = delete;
  ~Intake() TIFFIN_REQUIRES(store_mutex) {
    for (const Arrival& arrival : arrivals_) {
      if (arrival.slot != store::kNoSlot) site_.desk.store().abort(arrival.slot);
    }
    site_.desk.bell().ring();
  }

  Result<wire::Outcomes> run(const Report& report) TIFFIN_REQUIRES(store_mutex) {
    reserve();
    const auto refused = std::ranges::count(outcomes_, Outcome::kNoRoom) - std::ssize(arrivals_);
    if (arrivals_.empty() || (request_.whole && refused > 0)) return wire::Outcomes{outcomes_};
    {
      const StoreUnlock unlock(site_.desk);
      if (named_) TIFFIN_TRY(claim());
      TIFFIN_TRY(read(report));
    }
    TIFFIN_TRY(site_.check_fence(request_.scope));
    if (!site_.peers.is_current(view_)) return other_view();
    commit();
    if (named_) {
      TIFFIN_TRY(site_.desk.await_erasures(Clock::now() + kDiskPatience, keys_.keys));
    } else {
      const StoreUnlock unlock(site_.desk);
      site_.publisher.announce(stored_, Clock::now() + kBrief);
    }
    return wire::Outcomes{outcomes_};
  }

 private:
  struct Arrival {
    std::size_t row;
    Slot slot;
    Target buffer;
    net::Want want;
  };

  void reserve() TIFFIN_REQUIRES(store_mutex) {
    store::Store& store = site_.desk.store();
    store::Store::Spared parents(store);
    for (const Cargo& cargo : request_.cargo) {
      if (!cargo.parent.empty()) parents.add(request_.scope, cargo.parent);
    }
    store.hear_readers();
    for (std::size_t row = 0; row < digests_.size(); ++row) {
      const Cargo& cargo = request_.cargo[row];
      const Slot had = store.objects().find(request_.scope, cargo.key);
      if (had != store::kNoSlot && store.objects()[had].version >= cargo.facts.version) {
        outcomes_[row] = keep(had, row) ? Outcome::kYes : Outcome::kNo;
        continue;
      }
      const std::uint64_t size = cargo.facts.size;
      if (size > store.capacity() || !(request_.evict || has_room_to_spare(site_.desk, size)))
        continue;
      const Slot slot = store.reserve(request_.scope, cargo.key, cargo.parent, size);
      if (slot == store::kNoSlot) continue;
      store.set_stamp(slot, {cargo.facts.version, cargo.facts.replicas}, cargo.facts.grouped);
      claims_.push_back(turn_.add(slot, digests_[row], cargo.key));
      keys_.keys.emplace_back(cargo.key);
      arrivals_.push_back({row, slot, {store.objects().bytes_of(slot).data(), size}, {}});
    }
  }

  // Raises the pin and replication factor of a value that is already here to those requested.
  // Returns false if the value is being moved away, and so cannot count as a replica.
  bool keep(Slot slot, std::size_t row) const TIFFIN_REQUIRES(store_mutex) {
    const Cargo& cargo = request_.cargo[row];
    const store::Object& object = site_.desk.objects()[slot];
    if (object.version > cargo.facts.version) return true;
    if (site_.holdings.leaving.contains(digests_[row])) return false;
    if (cargo.facts.replicas > object.replicas)
      site_.desk.store().set_replicas(slot, cargo.facts.replicas);
    if (cargo.pin.pin > object.pin) {
      site_.desk.store().set_pin(request_.scope, cargo.key, pin_request(cargo.pin));
    }
    return true;
  }

  // Claims the keys before their bytes are read, so that a concurrent removal finds these replicas.
  Status claim() {
    std::vector<Digest> digests;
    for (const Entry& claim : claims_) digests.push_back(claim.digest);
    const Time until = Clock::now() + kClaimPatience;
    Survey survey(site_.peers, view_, keys_, digests,
                  {.depth = Survey::Depth::kAll, .claims = claims_}, until);
    return survey.look(all_rows(digests.size()));
  }

  Status read(const Report& report) {
    std::vector<net::Want*> wants;
    Clock::duration allowance{};
    for (Arrival& arrival : arrivals_) {
      const Cargo& cargo = request_.cargo[arrival.row];
      arrival.want = {{.key = cargo.key, .room = cargo.facts.size, .version = cargo.facts.version},
                      {&arrival.buffer, 1}};
      wants.push_back(&arrival.want);
      allowance += allowance_for(cargo.facts.size);
    }
    Time reported = Clock::now();
    const auto given_up = [&] {
      if (const Time now = Clock::now(); now - reported >= kReportEvery) {
        const Clock::duration credit = std::min(now - std::exchange(reported, now), allowance);
        allowance -= credit;
        report(credit);
      }
      return site_.desk.is_stopping() || !site_.peers.is_current(view_);
    };
    const Status status = site_.peers.links().with(
        view_.members[view_.seats.at(request_.envelope.from)].address,
        {Clock::now() + kDiskPatience, kSenderSilence, given_up},
        [&](net::Link& link) { return net::read_values(link, request_.scope, wants, true); });
    return status.ok() ? status : Error{Code::kUnavailable, status.error().message};
  }

  void commit() TIFFIN_REQUIRES(store_mutex) {
    const auto is_sound = [&](const Arrival& arrival) TIFFIN_REQUIRES(store_mutex) {
      return arrival.want.size == arrival.buffer.size() && !turn_.is_doomed(digests_[arrival.row]);
    };
    const bool is_whole = std::ranges::all_of(arrivals_, is_sound);
    std::vector<Slot> slots;
    for (std::size_t at = 0; at < arrivals_.size(); ++at) {
      Arrival& arrival = arrivals_[at];
      const bool stores = request_.whole ? is_whole : is_sound(arrival);
      outcomes_[arrival.row] = stores ? Outcome::kYes : Outcome::kNo;
      if (!stores) continue;
      slots.push_back(std::exchange(arrival.slot, store::kNoSlot));
      if (request_.whole && at + 1 < arrivals_.size()) continue;
      site_.desk.store().commit(
          slots, {named_, request_.whole, pin_request(request_.cargo[arrival.row].pin)});
      for (const Slot slot : std::exchange(slots, {})) {
        if (site_.desk.objects().is_live(slot)) stored_.push_back(site_.holdings.entry_of(slot));
      }
    }
    // A local put of the same block may have come first, with a weaker pin.
    for (const Arrival& arrival : arrivals_) {
      if (named_ || outcomes_[arrival.row] != Outcome::kYes) continue;
      const Slot slot = site_.desk.objects().find(request_.scope, request_.cargo[arrival.row].key);
      if (slot != store::kNoSlot && !keep(slot, arrival.row)) outcomes_[arrival.row] = Outcome::kNo;
    }
  }

  const Site& site_;
  const View& view_;
  const Pull& request_;
  std::span<const Digest> digests_;
  const bool named_;
  Holdings::Turn turn_;
  std::vector<Outcome> outcomes_;
  // These three have one element for each value that space was reserved for.
  std::vector<Arrival> arrivals_;
  std::vector<Entry> claims_;
  wire::Keys keys_{request_.scope, {}};
  std::vector<Entry> stored_;
};

Status await_readiness(const Site& site, std::span<const Digest> digests, Time until)
    TIFFIN_REQUIRES(store_mutex) {
  while (site.desk.store().disk().writes().is_backlog_full()) {
    if (!site.desk.await_change(until))
      return fail(Code::kUnavailable, "its disk is behind; check the drive");
  }
  return site.holdings.await_turn(digests, until);
}

}  // namespace

Result<wire::Outcomes> take_in(const Site& site, const Pull& request, const Report& report) {
  std::vector<Digest> digests;
  for (const Cargo& cargo : request.cargo) digests.push_back(digest_of(request.scope, cargo.key));
  TIFFIN_TRY(check(request, digests));
  StoreLock lock(site.desk);
  const Time came = Clock::now();
  const auto attempt = [&]() TIFFIN_REQUIRES(store_mutex) -> Result<wire::Outcomes> {
    TIFFIN_TRY(await_readiness(site, digests, came + kTurnPatience));
    TIFFIN_LET(view, site.peers.shared_view(request.envelope));
    TIFFIN_TRY(site.check_fence(request.scope));
    if (site.holdings.draining) return fail(Code::kUnavailable, "it is being drained; add a node");
    return Intake(site, *view, request, digests).run(report);
  };
  const bool sends_may_take_room = request.evict && site.desk.sends().any();
  TIFFIN_LET(first, attempt());
  if (!sends_may_take_room || std::ranges::count(first.outcomes, Outcome::kNoRoom) == 0)
    return first;
  site.desk.await_sends(came);
  // Values that the first attempt stored are not read again.
  if (Result<wire::Outcomes> second = attempt(); second.ok()) return second;
  return first;
}

// These margins are wider than those that a spill leaves, so values never bounce between two nodes.
bool has_room_to_spare(LockedStore& desk, std::uint64_t bytes) {
  const store::DiskTier& disk = desk.store().disk();
  if (!disk.exists()) return desk.has_room(bytes + (desk.capacity() / 16));
  const std::uint64_t coming =
      disk.writes().backlog_bytes() + desk.objects().occupancy().reserved_bytes;
  return disk.used_bytes() + coming + bytes <= disk.capacity_bytes() / 4 * 3;
}

}  // namespace tiffin::cluster
