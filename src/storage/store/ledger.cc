#include "storage/store/ledger.h"

#include <algorithm>

namespace tiffin::store {
namespace {

using memory::kNoExtent;
using std::chrono::milliseconds;

milliseconds since_1970() {
  return std::chrono::floor<milliseconds>(std::chrono::system_clock::now().time_since_epoch());
}

}  // namespace

PinRequest pin_of(const disk::RecordState& state) {
  if (state.pin != Pin::kSoft) return {state.pin};
  const auto now = static_cast<std::uint64_t>(since_1970().count());
  if (state.soft_until_ms <= now) return {};
  const auto longest = static_cast<std::uint64_t>(milliseconds(kMaxSoftPinTtl).count());
  return {Pin::kSoft, Clock::now() + milliseconds(std::min(state.soft_until_ms - now, longest))};
}

void Ledger::begin_group(std::span<const Slot> slots) {
  const std::uint64_t id = next_version();
  unsealed_[id] = {{slots.begin(), slots.end()}, slots.size()};
  for (const Slot slot : slots) (*this)[slot].group = id;
}

bool Ledger::allocate(Slot slot, std::size_t drive) {
  if (!record_space(objects_[slot].space, drive)) return false;
  const auto place = drives_[drive]->space().allocate(
      objects_.size_of(slot), objects_.key_size_of(slot), tail_of(slot).size());
  if (!place) return false;
  (*this)[slot].place = *place;
  (*this)[slot].drive = static_cast<std::uint8_t>(drive);
  return true;
}

disk::Move Ledger::move_of(Slot slot, std::span<std::byte> memory) {
  const Copy& copy = (*this)[slot];
  return {slot, memory, drives_[copy.drive]->space().pieces(copy.place, memory.size())};
}

void Ledger::write_record(Slot slot) {
  Copy& copy = (*this)[slot];
  disk::Drive& drive = *drives_[copy.drive];
  const disk::RecordHead head{.kind = objects_[slot].kind,
                              .state = state_of(slot),
                              .version = copy.version,
                              .epoch = records_of(objects_[slot].space).epoch,
                              .group = copy.group,
                              .size = objects_.size_of(slot),
                              .payload_sum = copy.sum};
  // An object can lose its parent after allocate() but never gain one, so the record still fits.
  drive.scribe().write(drive.space().record_of(copy.place).offset,
                       disk::encode(head, drive.space().pieces(copy.place, head.size),
                                    objects_.key_of(slot), tail_of(slot)));
  copy.recorded = true;
  ++recorded_objects_;
}

void Ledger::record_pin(Slot slot) {
  if (copies_.covers(slot) && copies_[slot].recorded) write_state(copies_[slot], state_of(slot));
}

void Ledger::write_state(const Copy& copy, const disk::RecordState& state) {
  disk::Drive& drive = *drives_[copy.drive];
  drive.scribe().write(drive.space().record_of(copy.place).offset + disk::kStateOffset,
                       disk::encode(state, copy.version));
}

void Ledger::erase_record(Slot slot) {
  if (!copies_.covers(slot)) return;
  Copy& copy = copies_[slot];
  if (copy.recorded) {
    erase(copy.drive, copy.place.record);
    durability_.note_erasure(hash_key(objects_.key_of(slot)), copy.drive);
    --recorded_objects_;
  } else if (copy.place.record != kNoExtent) {
    drives_[copy.drive]->space().release_record(copy.place);
  }
  copy.place.record = kNoExtent;
  copy.recorded = false;
  const std::uint64_t group = std::exchange(copy.group, 0);
  if (!copy.synced) count_in_group(group);
}

void Ledger::release_payload(Slot slot) {
  if (copies_.covers(slot))
    release_payload(std::exchange(copies_[slot], {}), objects_.size_of(slot));
}

void Ledger::release_payload(const Copy& copy, std::uint64_t size) {
  if (copy.place.payload == kNoExtent || shared_payloads_.erase(copy.version) > 0) return;
  drives_[copy.drive]->space().release_payload(copy.place, size);
}

void Ledger::unplace(Slot slot) {
  Copy& copy = copies_[slot];
  // The object stays in its commit group, which must wait for the next attempt.
  const std::uint64_t group = std::exchange(copy.group, 0);
  erase_record(slot);
  copy.group = group;
  release_payload(copy, objects_.size_of(slot));
  copy.place = {};
}

void Ledger::mark_synced(Slot slot) {
  copies_[slot].synced = true;
  count_in_group(copies_[slot].group);
}

void Ledger::on_sync_end(std::uint64_t ticket) {
  std::erase_if(sealing_, [&](const auto& entry) {
    const auto is_pending = [&](Slot slot) {
      return copies_[slot].group == entry.first && !drives_[copies_[slot].drive]->is_sound();
    };
    return entry.second.seal_ticket <= ticket &&
           std::ranges::none_of(entry.second.members, is_pending);
  });
}

bool Ledger::is_durable(Slot slot) const {
  if (!copies_.covers(slot)) return false;
  const Copy& copy = copies_[slot];
  return copy.recorded && copy.synced && !unsealed_.contains(copy.group) &&
         !sealing_.contains(copy.group) && !drives_[copy.drive]->scribe().has_lost_files();
}

bool Ledger::has_skipped_member(std::uint64_t group) const {
  const auto found = unsealed_.find(group);
  return found != unsealed_.end() && std::ranges::any_of(found->second.members, [&](Slot slot) {
           return copies_[slot].group == group && objects_[slot].copy == DiskCopy::kNone;
         });
}

Ledger::Detached Ledger::detach(Slot slot) {
  Copy& copy = copies_[slot];
  const Detached detached{copy, objects_.size_of(slot), state_of(slot)};
  shared_payloads_.insert(copy.version);
  copy.place.record = kNoExtent;
  copy.recorded = false;
  --recorded_objects_;
  return detached;
}

void Ledger::hide(const Detached& detached) {
  disk::RecordState state = detached.state;
  state.hidden = 1;
  write_state(detached.copy, state);
}

void Ledger::discard(const Detached& detached, KeyHash key) {
  erase(detached.copy.drive, detached.copy.place.record);
  durability_.note_erasure(key, detached.copy.drive);
  release_payload(detached.copy, detached.size);
}

void Ledger::end_space(SpaceId space) {
  const auto ended = spaces_.extract(space);
  for (std::size_t drive = 0; ended && drive < drives_.size(); ++drive) {
    for (const memory::ExtentId record : ended.mapped().by_drive[drive]) {
      if (record != kNoExtent) erase(drive, record);
    }
  }
}

void Ledger::adopt(Slot slot, const Copy& copy) {
  (*this)[slot] = copy;
  recorded_objects_ += copy.recorded ? 1 : 0;
}

void Ledger::adopt_space(SpaceId space, std::uint64_t epoch, std::size_t drive,
                         memory::ExtentId record) {
  SpaceRecords& records = records_of(space);
  records.epoch = epoch;
  if (record == kNoExtent) return;
  auto& [first, second] = records.by_drive[drive];
  const memory::ExtentId surplus = std::exchange(first == kNoExtent ? first : second, record);
  if (surplus != kNoExtent) erase(drive, surplus);
}

bool Ledger::record_space(SpaceId space, std::size_t drive) {
  SpaceRecords& records = records_of(space);
  std::array<memory::ExtentId, 2>& pair = records.by_drive[drive];
  if (pair[1] != kNoExtent) return true;
  const std::string name = objects_.spaces().name_of(space);
  disk::Space& room = drives_[drive]->space();
  for (memory::ExtentId& record : pair) {
    if (record != kNoExtent) continue;
    record = room.allocate_record_apart(name.size(), pair[0]);
    if (record == kNoExtent) return false;
    drives_[drive]->scribe().write(
        room.record_of({.record = record}).offset,
        disk::encode({.type = disk::RecordType::kNamespace, .state = {}, .version = records.epoch},
                     {}, name, {}));
  }
  return true;
}

void Ledger::erase(std::size_t drive, memory::ExtentId record) {
  const disk::Place place{.record = record};
  const disk::Piece cells = drives_[drive]->space().record_of(place);
  drives_[drive]->scribe().erase(cells.offset, cells.bytes);
  drives_[drive]->space().release_record(place);
}

Ledger::SpaceRecords& Ledger::records_of(SpaceId space) {
  const auto [records, is_new] = spaces_.try_emplace(space);
  if (is_new) {
    records->second.epoch = next_version();
    records->second.by_drive.resize(drives_.size());
  }
  return records->second;
}

std::string Ledger::tail_of(Slot slot) const {
  const Object& object = objects_[slot];
  if (object.kind == KeyKind::kBlock || object.version == 0) return objects_.parent_key_of(slot);
  return {reinterpret_cast<const char*>(&object.version), sizeof object.version};
}

disk::RecordState Ledger::state_of(Slot slot) {
  disk::RecordState state{.pin = objects_[slot].pin,
                          .sealed = !unsealed_.contains(copies_[slot].group),
                          .extra_copies = static_cast<std::uint8_t>(objects_[slot].replicas - 1),
                          .hidden = objects_[slot].hidden};
  if (state.pin == Pin::kSoft) {
    const auto left =
        std::chrono::ceil<milliseconds>(catalog_.soft_pins().expiry_of(slot) - Clock::now());
    state.soft_until_ms = static_cast<std::uint64_t>((since_1970() + left).count());
  }
  return state;
}

// Counts a member that was synced or removed. After the last one, writes the group's seals.
void Ledger::count_in_group(std::uint64_t id) {
  const auto found = unsealed_.find(id);
  if (found == unsealed_.end() || --found->second.unsynced > 0) return;
  auto group = unsealed_.extract(found);
  std::vector<Slot>& members = group.mapped().members;
  std::erase_if(members, [&](Slot slot) { return copies_[slot].group != id; });
  if (members.empty()) return;
  for (const Slot slot : members) record_pin(slot);
  group.mapped().seal_ticket = durability_.next_ticket();
  sealing_.insert(std::move(group));
  durability_.sync_by(Clock::now());
}

}  // namespace tiffin::store
