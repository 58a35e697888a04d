#include "server/cluster/holdings.h"

#include <algorithm>

namespace tiffin::cluster {
namespace {

Entry withdrawal_of(Entry entry) {
  entry.facts.size = 0;
  return entry;
}

// A value from outside the cluster has its disks' 32-bit identity as its version; see initialize().
bool is_pin_from_outside(const store::Object& object) {
  return object.pin == Pin::kHard && object.version <= UINT32_MAX;
}

}  // namespace

Entry Holdings::Turn::add(Slot slot, const Digest& digest, std::string_view key) {
  const Entry entry = holdings_.enter(slot, digest);
  holdings_.pending_[digest] = {entry.facts.version};
  claims_.emplace_back(entry, key);
  return entry;
}

// A claim that was not committed has replaced the key's location record, so restore or delete that.
Holdings::Turn::~Turn() {
  for (const auto& [claim, key] : claims_) {
    holdings_.pending_.erase(claim.digest);
    const Slot stored = holdings_.desk_.objects().find(scope_, key);
    if (stored == store::kNoSlot) {
      holdings_.queue(withdrawal_of(claim));
    } else if (holdings_.marks_[stored].ticket < claim.ticket) {
      holdings_.queue(holdings_.enter(stored, claim.digest));
    }
  }
  holdings_.desk_.announce_change();
}

Holdings::Holdings(LockedStore& desk, Peers& peers, Membership& membership,
                   std::function<void()> on_change)
    : desk_(desk), peers_(peers), membership_(membership), on_change_(std::move(on_change)) {
  peers.on<Probe>([this](const Probe& request) { return probe(request); });
  peers.on<Drop>([this](const Drop& request) { return drop(request); });
}

void Holdings::take_stock() {
  const auto add_entry = [&](Slot slot) TIFFIN_REQUIRES(store_mutex) {
    const store::ObjectTable& objects = desk_.objects();
    const store::Object& object = objects[slot];
    // A value from outside the cluster gets a lower version than any written inside it.
    if (object.kind == KeyKind::kNamed && object.version == 0) {
      desk_.store().set_stamp(slot, {desk_.lineage().identity, 1}, object.grouped);
    }
    last_version_ = std::max(last_version_, object.version);
    enter(slot, digest_of({objects.namespace_of(slot), object.kind}, objects.key_of(slot)));
  };
  for (Slot cursor = 0; scan(cursor, add_entry);) {
  }
  const StoreLock lock(desk_);
  for (const Slot slot : desk_.objects().hidden()) {
    if (!desk_.objects().is_invalidated(slot)) add_entry(slot);
  }
  desk_.store().on_departure([this](Slot slot) {
    store_mutex.assert_held();
    queue(withdrawal_of(entry_of(slot)));
  });
}

Status Holdings::await_turn(std::span<const Digest> digests, Time until) {
  while (std::ranges::any_of(digests, [&](const Digest& digest) TIFFIN_REQUIRES(store_mutex) {
    return pending_.contains(digest);
  })) {
    if (!desk_.await_change(until)) {
      return fail(Code::kUnavailable, "another write of the same key is under way; try again");
    }
  }
  return {};
}

Entry Holdings::enter(Slot slot, const Digest& digest) {
  marks_.extend_to(slot) = {digest, ++last_ticket_};
  return entry_of(slot);
}

Entry Holdings::entry_of(Slot slot) {
  const Mark& mark = marks_.extend_to(slot);
  return {
      {mark.digest}, mark.ticket, desk_.objects()[slot].kind == KeyKind::kNamed, facts_of(slot)};
}

Facts Holdings::facts_of(Slot slot) {
  const store::Object& object = desk_.objects()[slot];
  return {desk_.objects().size_of(slot), object.version, object.replicas, object.grouped};
}

Cargo Holdings::cargo_of(Slot slot) {
  const store::ObjectTable& objects = desk_.objects();
  Cargo cargo{
      objects.key_of(slot), objects.parent_key_of(slot), facts_of(slot), {objects[slot].pin}};
  if (cargo.pin.pin == Pin::kSoft)
    cargo.pin.ttl_ms = to_ms(desk_.store().soft_until(slot) - Clock::now());
  return cargo;
}

// Using the wall clock only makes a retry less likely. Correctness does not depend on it.
std::uint64_t Holdings::next_version(std::uint64_t seen) {
  const auto now = std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch());
  return last_version_ =
             std::max({last_version_ + 1, seen + 1, static_cast<std::uint64_t>(now.count())});
}

// When the queue is full, the directory is left with a stale hint or without a block's record.
void Holdings::queue(const Entry& entry) {
  if (changes_.empty()) on_change_();
  if (changes_.size() < kMaxChanges) changes_.push_back(entry);
}

Result<Findings> Holdings::probe(const Probe& request) {
  const wire::Keys& keys = request.keys;
  const bool named = keys.scope.kind == KeyKind::kNamed;
  const std::vector<Digest> digests = digests_of(keys.scope, keys.keys);
  StoreLock lock(desk_);
  if (named) TIFFIN_TRY(peers_.shared_view(request.envelope));
  if (named && membership_.probation()) return membership_.check_fence().error();
  if (request.writing) desk_.store().hear_readers();
  Findings reply{std::vector<Findings::Item>(digests.size())};
  for (std::size_t row = 0; row < digests.size() && desk_.serves_blocks; ++row) {
    Findings::Item& item = reply.items[row];
    item.pending = pending_.contains(digests[row]);
    const Slot slot = desk_.objects().find(keys.scope, keys.keys[row]);
    if (slot == store::kNoSlot) continue;
    if (request.lookup) desk_.store().on_found(slot);
    const store::Object& object = desk_.objects()[slot];
    item = {facts_of(slot),
            item.pending,
            desk_.store().resists_removal(slot),
            leaving.contains(digests[row]),
            object.pin,
            object.in_memory()};
  }
  if (named && request.writing)
    TIFFIN_TRY(desk_.await_erasures(Clock::now() + kDiskPatience, keys.keys));
  return reply;
}

Result<wire::Outcomes> Holdings::drop(const Drop& request) {
  const wire::Keys& keys = request.keys;
  if (request.ceilings.size() != keys.keys.size()) return invalid("each key needs a version limit");
  const std::vector<Digest> digests = digests_of(keys.scope, keys.keys);
  StoreLock lock(desk_);
  TIFFIN_TRY(peers_.shared_view(request.envelope));
  wire::Outcomes reply{std::vector(digests.size(), Outcome::kNo)};
  for (std::size_t row = 0; row < digests.size(); ++row) {
    const auto pending = pending_.find(digests[row]);
    if (pending != pending_.end() && pending->second.version < request.ceilings[row]) {
      pending->second.doomed = true;
    }
    const Slot slot = desk_.objects().find(keys.scope, keys.keys[row]);
    if (slot == store::kNoSlot || desk_.objects()[slot].version >= request.ceilings[row]) continue;
    if (request.unasked && is_pin_from_outside(desk_.objects()[slot])) {
      desk_.store().hide(slot);
      continue;
    }
    const store::Removal removal = desk_.store().remove(keys.scope, keys.keys[row], request.force);
    reply.outcomes[row] = removal == store::Removal::kLeased ? Outcome::kLeased : Outcome::kYes;
  }
  desk_.bell().ring();
  TIFFIN_TRY(desk_.await_erasures(Clock::now() + kDiskPatience, keys.keys));
  return reply;
}

}  // namespace tiffin::cluster
