#include "storage/store/disk_index.h"

#include <algorithm>

#include "util/clock.h"

namespace tiffin::store {
namespace {

using memory::kNoExtent;
using std::chrono::milliseconds;

milliseconds unix_time() {
  return std::chrono::floor<milliseconds>(wall_time().time_since_epoch());
}

}  // namespace

PinRequest pin_of(const disk::RecordState& state) {
  if (state.pin != Pin::kSoft) return {state.pin};
  const auto now = static_cast<std::uint64_t>(unix_time().count());
  if (state.soft_until_ms() <= now) return {};
  const auto longest = static_cast<std::uint64_t>(milliseconds(kMaxSoftPinTtl).count());
  return {Pin::kSoft, Clock::now() + milliseconds(std::min(state.soft_until_ms() - now, longest))};
}

void DiskIndex::begin_group(std::span<const Slot> slots) {
  const std::uint64_t id = next_version();
  unsealed_[id] = {{slots.begin(), slots.end()}, slots.size()};
  for (const Slot slot : slots) edit(slot).group = id;
}

std::vector<Slot> DiskIndex::members_of(std::uint64_t group) const {
  const auto found = unsealed_.find(group);
  if (found == unsealed_.end()) return {};
  std::vector<Slot> members = found->second.members;
  std::erase_if(members, [&](Slot slot) { return copies_[slot].group != group; });
  return members;
}

bool DiskIndex::allocate(Slot slot, std::size_t drive) {
  if (!write_namespace_records(objects_[slot].namespace_id, drive)) return false;
  const auto location = drives_[drive]->allocator().allocate(
      payload_bytes_of(slot), objects_.key_size_of(slot), parent_field_of(slot).size());
  if (!location) return false;
  edit(slot).location = *location;
  edit(slot).drive = static_cast<std::uint8_t>(drive);
  return true;
}

std::vector<disk::Piece> DiskIndex::pieces_of(Slot slot) const {
  const Copy& copy = (*this)[slot];
  return drives_[copy.drive]->allocator().pieces(copy.location, payload_bytes_of(slot));
}

disk::IoRequest DiskIndex::request_for(Slot slot, std::span<std::byte> memory) {
  return {.tag = slot,
          .memory = memory,
          .pieces = pieces_of(slot),
          .needs_checksum = (*this)[slot].compressed_bytes == 0};
}

void DiskIndex::write_record(Slot slot) {
  const Copy& copy = edit(slot);
  note_pin(slot);
  disk::Drive& drive = *drives_[copy.drive];
  const disk::RecordHead head{.kind = objects_[slot].kind,
                              .state = state_of(slot),
                              .version = copy.version,
                              .epoch = records_of(objects_[slot].namespace_id).epoch,
                              .group = copy.group,
                              .size = objects_.size_of(slot) & disk::kSizeMask,
                              .element_bytes_log2 = objects_[slot].element_bytes_log2,
                              .is_compressed = copy.compressed_bytes > 0,
                              .payload_checksum = copy.checksum};
  // An object can lose its parent after allocate() but never gain one, so the record still fits.
  drive.metadata_writer().write(
      drive.allocator().record_of(copy.location).offset,
      disk::encode(head, pieces_of(slot), objects_.key_of(slot), parent_field_of(slot)));
  set_recorded(slot, true);
}

void DiskIndex::set_recorded(Slot slot, bool recorded) {
  Copy& copy = copies_[slot];
  if (copy.recorded == recorded) return;
  copy.recorded = recorded;
  const auto count = [&](std::uint64_t& total, std::uint64_t amount) {
    total = recorded ? total + amount : total - amount;
  };
  count(recorded_objects_, 1);
  count(compressed_bytes_, copy.compressed_bytes);
  if (copy.compressed_bytes > 0) count(uncompressed_bytes_, objects_.size_of(slot));
}

void DiskIndex::add_stats(Stats& stats) const {
  stats["disk_objects"] = recorded_objects_;
  stats["disk_uncompressed_bytes"] = uncompressed_bytes_;
  stats["disk_compressed_bytes"] = compressed_bytes_;
}

void DiskIndex::write_record_state(Slot slot) {
  if (!(*this)[slot].recorded) return;
  note_pin(slot);
  write_state(copies_[slot], state_of(slot));
}

void DiskIndex::note_pin(Slot slot) {
  if (objects_[slot].pin == Pin::kHard && objects_[slot].kind == KeyKind::kBlock)
    drives_[copies_[slot].drive]->note_pinned_block();
}

void DiskIndex::write_state(const Copy& copy, const disk::RecordState& state) {
  disk::Drive& drive = *drives_[copy.drive];
  drive.metadata_writer().write(
      drive.allocator().record_of(copy.location).offset + disk::kStateOffset,
      disk::encode(state, copy.version));
}

void DiskIndex::erase_record(Slot slot) {
  if ((*this)[slot].version == 0 && (*this)[slot].group == 0) return;
  Copy& copy = copies_[slot];
  if (copy.recorded) {
    erase(copy.drive, copy.location.record);
    // The erasure of its namespace's records has made an invalidated object's record void.
    if (!objects_.is_invalidated(slot))
      durability_.record_erasure(hash_key(objects_.key_of(slot)), copy.drive);
  } else if (copy.location.record != kNoExtent) {
    drives_[copy.drive]->allocator().release_record(copy.location);
  }
  copy.location.record = kNoExtent;
  set_recorded(slot, false);
  const std::uint64_t group = std::exchange(copy.group, 0);
  if (!copy.synced) finish_group_member(group);
}

void DiskIndex::release_payload(Slot slot) {
  release_payload((*this)[slot], objects_.size_of(slot));
  copies_.erase(slot);
}

void DiskIndex::release_payload(const Copy& copy, std::uint64_t size) {
  if (copy.location.payload == kNoExtent || shared_payloads_.erase(copy.version) > 0) return;
  drives_[copy.drive]->allocator().release_payload(copy.location, copy.payload_bytes(size));
}

void DiskIndex::deallocate(Slot slot) {
  Copy& copy = copies_[slot];
  // The object stays in its commit group, which must wait for the next attempt.
  const std::uint64_t group = std::exchange(copy.group, 0);
  erase_record(slot);
  copy.group = group;
  release_payload(copy, objects_.size_of(slot));
  copy.location = {};
  copy.compressed_bytes = 0;
}

void DiskIndex::mark_synced(Slot slot) {
  copies_[slot].synced = true;
  finish_group_member(copies_[slot].group);
}

void DiskIndex::on_sync_end(std::uint64_t sequence) {
  std::erase_if(sealing_, [&](const auto& entry) {
    const auto is_pending = [&](Slot slot) {
      return copies_[slot].group == entry.first && !drives_[copies_[slot].drive]->is_healthy();
    };
    return entry.second.seal_sequence <= sequence &&
           std::ranges::none_of(entry.second.members, is_pending);
  });
}

bool DiskIndex::is_durable(Slot slot) const {
  if (!copies_.covers(slot)) return false;
  const Copy& copy = copies_[slot];
  return copy.recorded && copy.synced && !unsealed_.contains(copy.group) &&
         !sealing_.contains(copy.group) && !drives_[copy.drive]->metadata_writer().has_lost_files();
}

bool DiskIndex::has_skipped_member(std::uint64_t group) const {
  const auto found = unsealed_.find(group);
  return found != unsealed_.end() && std::ranges::any_of(found->second.members, [&](Slot slot) {
           return copies_[slot].group == group && objects_[slot].copy == DiskCopy::kNone;
         });
}

DiskIndex::DetachedCopy DiskIndex::detach(Slot slot) {
  Copy& copy = copies_[slot];
  const DetachedCopy detached{copy, objects_.size_of(slot), state_of(slot)};
  shared_payloads_.insert(copy.version);
  copy.location.record = kNoExtent;
  set_recorded(slot, false);
  return detached;
}

void DiskIndex::hide(const DetachedCopy& detached) {
  disk::RecordState state = detached.state;
  state.hidden = 1;
  write_state(detached.copy, state);
}

void DiskIndex::discard(const DetachedCopy& detached, KeyHash key) {
  erase(detached.copy.drive, detached.copy.location.record);
  durability_.record_erasure(key, detached.copy.drive);
  release_payload(detached.copy, detached.size);
}

void DiskIndex::erase_namespace(NamespaceId ns) {
  const auto ended = namespaces_.extract(ns);
  for (std::size_t drive = 0; ended && drive < drives_.size(); ++drive) {
    for (const memory::ExtentId record : ended.mapped().by_drive[drive]) {
      if (record != kNoExtent) erase(drive, record);
    }
  }
}

void DiskIndex::restore(Slot slot, const Copy& copy) {
  edit(slot) = copy;
  copies_[slot].recorded = false;
  set_recorded(slot, copy.recorded);
}

void DiskIndex::restore_namespace(NamespaceId ns, std::uint64_t epoch, std::size_t drive,
                                  memory::ExtentId record) {
  NamespaceRecords& records = records_of(ns);
  records.epoch = epoch;
  if (record == kNoExtent) return;
  auto& [first, second] = records.by_drive[drive];
  const memory::ExtentId surplus = std::exchange(first == kNoExtent ? first : second, record);
  if (surplus != kNoExtent) erase(drive, surplus);
}

bool DiskIndex::write_namespace_records(NamespaceId ns, std::size_t drive) {
  NamespaceRecords& records = records_of(ns);
  std::array<memory::ExtentId, 2>& pair = records.by_drive[drive];
  if (pair[1] != kNoExtent) return true;
  const std::string name = objects_.namespaces().name_of(ns);
  disk::ExtentAllocator& allocator = drives_[drive]->allocator();
  for (memory::ExtentId& record : pair) {
    if (record != kNoExtent) continue;
    record = allocator.allocate_namespace_record(name.size(), pair[0]);
    if (record == kNoExtent) return false;
    drives_[drive]->metadata_writer().write(
        allocator.record_of({.record = record}).offset,
        disk::encode({.type = disk::RecordType::kNamespace, .state = {}, .version = records.epoch},
                     {}, name, {}));
  }
  return true;
}

void DiskIndex::erase(std::size_t drive, memory::ExtentId record) {
  const disk::DiskLocation location{.record = record};
  const disk::Piece cells = drives_[drive]->allocator().record_of(location);
  drives_[drive]->metadata_writer().erase(cells.offset, cells.bytes);
  drives_[drive]->allocator().release_record(location);
}

DiskIndex::NamespaceRecords& DiskIndex::records_of(NamespaceId ns) {
  const auto [records, is_new] = namespaces_.try_emplace(ns);
  if (is_new) {
    records->second.epoch = next_version();
    records->second.by_drive.resize(drives_.size());
  }
  return records->second;
}

std::string DiskIndex::parent_field_of(Slot slot) const {
  const Object& object = objects_[slot];
  if (object.kind == KeyKind::kBlock || object.version == 0) return objects_.parent_key_of(slot);
  return {reinterpret_cast<const char*>(&object.version), sizeof object.version};
}

disk::RecordState DiskIndex::state_of(Slot slot) {
  disk::RecordState state{.pin = objects_[slot].pin,
                          .sealed = !unsealed_.contains(copies_[slot].group),
                          .extra_replicas = static_cast<std::uint8_t>(objects_[slot].replicas - 1),
                          .hidden = objects_[slot].hidden};
  std::uint64_t soft_until_ms = 0;
  if (state.pin == Pin::kSoft) {
    const auto left =
        std::chrono::ceil<milliseconds>(catalog_.soft_pins().expiry_of(slot) - Clock::now());
    soft_until_ms = static_cast<std::uint64_t>((unix_time() + left).count());
  }
  state.set_times(objects_.put_time_of(slot), soft_until_ms);
  return state;
}

// Counts a member that was synced or removed. After the last one, writes the group's seals.
void DiskIndex::finish_group_member(std::uint64_t id) {
  const auto found = unsealed_.find(id);
  if (found == unsealed_.end() || --found->second.unsynced > 0) return;
  auto group = unsealed_.extract(found);
  std::vector<Slot>& members = group.mapped().members;
  std::erase_if(members, [&](Slot slot) { return copies_[slot].group != id; });
  if (members.empty()) return;
  for (const Slot slot : members) write_record_state(slot);
  group.mapped().seal_sequence = durability_.next_sequence();
  sealing_.insert(std::move(group));
  durability_.sync_by(Clock::now());
}

}  // namespace tiffin::store
