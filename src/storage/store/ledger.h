// Where each object lies on the drives, and the records that say so.
//
// - A record is written after its payload, and erased as soon as its object stops being stored.
//   Only that of a replaced value stays for a while; see Overwrites.
// - An object counts only if its drive also has a record of its namespace. A drive has two of them,
//   on different pages, and erasing both is an invalidation.
// - The objects of an atomic put count only if one of them is sealed, which happens once all are
//   synced.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <unordered_set>
#include <vector>

#include "storage/store/catalog.h"
#include "storage/store/durability.h"

namespace tiffin::store {

class Ledger {
 public:
  struct Copy {
    std::uint64_t version = 0;
    std::uint64_t sum = 0;
    std::uint64_t group = 0;
    disk::Place place;
    std::uint8_t drive = 0;
    std::uint8_t failed_writes = 0;  // Since it was last skipped.
    bool recorded : 1 = false;
    bool synced : 1 = false;  // Its payload and its record.
  };
  // A copy whose slot has gone on without it.
  struct Detached {
    Copy copy;
    std::uint64_t size;
    disk::RecordState state;
  };

  Ledger(Catalog& catalog, const Drives& drives, Durability& durability)
      : catalog_(catalog), drives_(drives), durability_(durability) {}

  Copy& operator[](Slot slot) { return copies_.extend_to(slot); }
  std::uint64_t last_version() const { return last_version_; }
  std::uint64_t next_version() { return ++last_version_; }
  void skip_versions_to(std::uint64_t version) { last_version_ = std::max(last_version_, version); }
  std::uint64_t recorded_objects() const { return recorded_objects_; }

  void begin_group(std::span<const Slot> slots);
  // Takes room for the object, and for its namespace's record if the drive lacks that.
  bool place(Slot slot, std::size_t drive);
  disk::Move move_of(Slot slot, std::span<std::byte> memory);
  // The payload is written.
  void record(Slot slot);
  void record_pin(Slot slot);
  void erase_record(Slot slot);
  void release_payload(Slot slot);
  // Takes back what place() and record() did, after a write or a sync that failed.
  void unplace(Slot slot);
  void mark_synced(Slot slot);
  // A sync has ended, with or without success.
  void on_sync_end(std::uint64_t ticket);
  bool has_unsynced_seals() const { return !sealing_.empty(); }
  // Whether the next start would find the object, after any crash.
  bool is_durable(Slot slot) const;
  bool is_on_failed_drive(Slot slot) const {
    return copies_[slot].recorded && !drives_[copies_[slot].drive]->is_sound();
  }
  // Whether a member of the group lives in memory only, so that the group cannot be sealed.
  bool has_skipped_member(std::uint64_t group) const;

  // For a synced copy. Its record and its payload stay until discard(), whatever its slot does.
  Detached detach(Slot slot);
  void hide(const Detached& detached);
  void discard(const Detached& detached, KeyHash key);

  void end_space(SpaceId space);

  // For a start: records that are there already, and ones that must be written again.
  void adopt(Slot slot, const Copy& copy);
  void adopt_space(SpaceId space, std::uint64_t epoch, std::size_t drive, memory::ExtentId record);
  bool record_space(SpaceId space, std::size_t drive);
  void erase(std::size_t drive, memory::ExtentId record);

 private:
  struct SpaceRecords {
    std::uint64_t epoch = 0;
    std::vector<std::array<memory::ExtentId, 2>> by_drive;
  };
  struct Group {
    std::vector<Slot> members;
    std::size_t unsynced = 0;
    std::uint64_t seal_ticket = 0;  // Of the sync that follows the writing of its seals.
  };

  SpaceRecords& records_of(SpaceId space);
  std::string tail_of(Slot slot) const;
  disk::RecordState state_of(Slot slot);
  void count_in_group(std::uint64_t id);
  void write_state(const Copy& copy, const disk::RecordState& state);
  void release_payload(const Copy& copy, std::uint64_t size);

  Catalog& catalog_;
  const ObjectTable& objects_ = catalog_.objects();
  const Drives& drives_;
  Durability& durability_;
  ChunkedArray<Copy> copies_;
  std::map<SpaceId, SpaceRecords> spaces_;
  std::map<std::uint64_t, Group> unsealed_;
  std::map<std::uint64_t, Group> sealing_;
  // The versions of payloads that both a slot and a Detached still need.
  std::unordered_set<std::uint64_t> shared_payloads_;
  std::uint64_t last_version_ = 0;
  std::uint64_t recorded_objects_ = 0;
};

PinRequest pin_of(const disk::RecordState& state);

}  // namespace tiffin::store
