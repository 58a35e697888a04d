#include "store/ledger.h"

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

bool Ledger::place(Slot slot, std::size_t drive) {
  if (!record_space(catalog_[slot].space, drive)) return false;
  const auto place = drives_[drive]->space().allocate(
      catalog_.size_of(slot), catalog_.key_size_of(slot), tail_of(slot).size());
  if (!place) return false;
  (*this)[slot].place = *place;
  (*this)[slot].drive = static_cast<std::uint8_t>(drive);
  return true;
}

disk::Move Ledger::move_of(Slot slot, std::span<std::byte> memory) {
  const Copy& copy = (*this)[slot];
  return {slot, memory, drives_[copy.drive]->space().pieces(copy.place, memory.size()), copy.sum};
}

void Ledger::record(Slot slot) {
  Copy& copy = (*this)[slot];
  disk::Drive& drive = *drives_[copy.drive];
  const disk::RecordHead head{.kind = catalog_[slot].kind,
                              .state = state_of(slot),
                              .version = copy.version,
                              .epoch = records_of(catalog_[slot].space).epoch,
                              .group = copy.group,
                              .size = catalog_.size_of(slot),
                              .payload_sum = copy.sum};
  // A parent can be forgotten after place(), but never gained, so the record still fits.
  drive.scribe().write(drive.space().record_of(copy.place).offset,
                       disk::encode(head, drive.space().pieces(copy.place, head.size),
                                    catalog_.key_of(slot), tail_of(slot)));
  copy.recorded = true;
  ++recorded_objects_;
  count_in_group(copy.group);
}

void Ledger::record_pin(Slot slot) {
  if (!copies_.covers(slot) || !copies_[slot].recorded) return;
  const Copy& copy = copies_[slot];
  disk::Drive& drive = *drives_[copy.drive];
  drive.scribe().write(drive.space().record_of(copy.place).offset + disk::kStateOffset,
                       disk::encode(state_of(slot), copy.version));
}

void Ledger::erase_record(Slot slot) {
  if (!copies_.covers(slot)) return;
  Copy& copy = copies_[slot];
  if (copy.recorded) {
    erase(copy.drive, copy.place.record);
    durability_.note_erasure(catalog_.key_of(slot));
    --recorded_objects_;
  } else {
    if (copy.place.record != kNoExtent) drives_[copy.drive]->space().release_record(copy.place);
    count_in_group(copy.group);
  }
  copy.place.record = kNoExtent;
  copy.recorded = false;
  copy.group = 0;
}

void Ledger::release_payload(Slot slot) {
  if (!copies_.covers(slot)) return;
  const Copy copy = std::exchange(copies_[slot], {});
  if (copy.place.payload != kNoExtent) {
    drives_[copy.drive]->space().release_payload(copy.place, catalog_.size_of(slot));
  }
}

void Ledger::unplace(Slot slot) {
  Copy& copy = copies_[slot];
  disk::Space& space = drives_[copy.drive]->space();
  if (copy.place.record != kNoExtent) space.release_record(copy.place);
  space.release_payload(std::exchange(copy.place, {}), catalog_.size_of(slot));
}

void Ledger::end_space(SpaceId space) {
  const auto ended = spaces_.extract(space);
  for (std::size_t drive = 0; ended && drive < drives_.size(); ++drive) {
    const memory::ExtentId record = ended.mapped().by_drive[drive];
    if (record != kNoExtent) erase(drive, record);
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
  const memory::ExtentId duplicate = std::exchange(records.by_drive[drive], record);
  if (duplicate != kNoExtent) erase(drive, duplicate);
}

bool Ledger::record_space(SpaceId space, std::size_t drive) {
  SpaceRecords& records = records_of(space);
  if (records.by_drive[drive] != kNoExtent) return true;
  const std::string name = catalog_.spaces().name_of(space);
  const auto place = drives_[drive]->space().allocate(0, name.size(), 0);
  if (!place) return false;
  records.by_drive[drive] = place->record;
  drives_[drive]->scribe().write(
      drives_[drive]->space().record_of(*place).offset,
      disk::encode({.type = disk::RecordType::kNamespace, .state = {}, .version = records.epoch},
                   {}, name, {}));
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
  if (is_new) records->second = {next_version(), std::vector<memory::ExtentId>(drives_.size())};
  return records->second;
}

std::string Ledger::tail_of(Slot slot) const {
  const Object& object = catalog_[slot];
  if (object.kind == KeyKind::kBlock || object.version == 0) return catalog_.parent_key_of(slot);
  return {reinterpret_cast<const char*>(&object.version), sizeof object.version};
}

disk::RecordState Ledger::state_of(Slot slot) {
  disk::RecordState state{.pin = catalog_[slot].pin,
                          .sealed = !unsealed_.contains(copies_[slot].group),
                          .extra_copies = static_cast<std::uint8_t>(catalog_[slot].replicas - 1)};
  if (state.pin == Pin::kSoft) {
    const auto left = std::chrono::ceil<milliseconds>(catalog_.soft_until(slot) - Clock::now());
    state.soft_until_ms = static_cast<std::uint64_t>((since_1970() + left).count());
  }
  return state;
}

// A member has been written, or never will be.
void Ledger::count_in_group(std::uint64_t id) {
  const auto group = unsealed_.find(id);
  if (group == unsealed_.end() || --group->second.unwritten > 0) return;
  if (std::ranges::any_of(group->second.members,
                          [&](Slot slot) { return copies_[slot].recorded; })) {
    durability_.after_sync([this, id] { seal(id); });
  } else {
    unsealed_.erase(group);
  }
}

void Ledger::seal(std::uint64_t id) {
  const auto group = unsealed_.extract(id);
  for (const Slot slot : group.mapped().members) {
    if (copies_[slot].group == id) record_pin(slot);
  }
}

}  // namespace tiffin::store
