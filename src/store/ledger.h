// Where each object lies on the drives, and the records that say so.
//
// - A record is written after its payload, and erased as soon as its object stops being stored.
// - An object counts only if its drive also has the record of its namespace. Erasing that one
//   record is an invalidation.
// - The objects of an atomic put count only if one of them is sealed, which happens once all are
//   durable.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "store/catalog.h"
#include "store/durability.h"

namespace tiffin::store {

class Ledger {
 public:
  struct Copy {
    std::uint64_t version = 0;
    std::uint64_t sum = 0;
    std::uint64_t group = 0;
    disk::Place place;
    std::uint8_t drive = 0;
    bool recorded = false;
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
  // Gives back what place() took, after a write that failed.
  void unplace(Slot slot);

  void end_space(SpaceId space);

  // For a start: records that are there already, and ones that must be written again.
  void adopt(Slot slot, const Copy& copy);
  void adopt_space(SpaceId space, std::uint64_t epoch, std::size_t drive, memory::ExtentId record);
  bool record_space(SpaceId space, std::size_t drive);
  void erase(std::size_t drive, memory::ExtentId record);

 private:
  struct SpaceRecords {
    std::uint64_t epoch = 0;
    std::vector<memory::ExtentId> by_drive;
  };
  struct Group {
    std::vector<Slot> members;
    std::size_t unwritten = 0;
  };

  SpaceRecords& records_of(SpaceId space);
  std::string tail_of(Slot slot) const;
  disk::RecordState state_of(Slot slot);
  void count_in_group(std::uint64_t id);
  void seal(std::uint64_t id);

  Catalog& catalog_;
  const Drives& drives_;
  Durability& durability_;
  ChunkedArray<Copy> copies_;
  std::map<SpaceId, SpaceRecords> spaces_;
  std::map<std::uint64_t, Group> unsealed_;
  std::uint64_t last_version_ = 0;
  std::uint64_t recorded_objects_ = 0;
};

PinRequest pin_of(const disk::RecordState& state);

}  // namespace tiffin::store
