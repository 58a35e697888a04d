// Tracks where each object is on the drives, and writes and erases the disk records.
//
// - A record is written after its payload, and erased as soon as its object is no longer stored.
//   Only the record of a replaced value is kept longer; see Overwrites.
// - An object is restored only if its drive also has a record of its namespace. Each drive has two
//   of those, on different pages; erasing both invalidates the namespace.
// - The objects of an atomic put form a commit group. They are restored only if one of them is
//   marked as sealed, which happens once all are synced.
#pragma once

#include <array>
#include <map>
#include <unordered_set>
#include <vector>

#include "storage/store/catalog.h"
#include "storage/store/durability.h"

namespace tiffin::store {

class DiskIndex {
 public:
  struct Copy {
    // The bytes on the drive, for a value of this size.
    std::uint64_t payload_bytes(std::uint64_t size) const {
      return compressed_bytes > 0 ? compressed_bytes : size;
    }

    // Numbers this node's objects in the order in which they were first queued, and is 0 until
    // then. It is not the key's cluster version.
    std::uint64_t version = 0;
    std::uint64_t checksum = 0;  // Of the value, before any compression.
    std::uint64_t group = 0;
    disk::DiskLocation location;
    std::uint32_t compressed_bytes = 0;  // 0 if the value is stored as it is.
    std::uint8_t drive = 0;
    std::uint8_t failed_writes = 0;  // Since it was last skipped.
    bool recorded : 1 = false;
    bool synced : 1 = false;  // Both the payload and the record are synced.
    // It was restored and has not been read since, so a crash may have torn its payload.
    bool unverified : 1 = false;
  };
  // The disk copy of a replaced value, which no longer belongs to a slot.
  struct DetachedCopy {
    Copy copy;
    std::uint64_t size;
    disk::RecordState state;
  };

  DiskIndex(Catalog& catalog, const Drives& drives, Durability& durability)
      : catalog_(catalog), drives_(drives), durability_(durability) {}

  // `slot` may be any number.
  const Copy& operator[](Slot slot) const {
    return copies_.covers(slot) ? copies_[slot] : no_copy_;
  }
  Copy& edit(Slot slot) { return copies_.extend_to(slot); }
  std::uint64_t last_version() const { return last_version_; }
  std::uint64_t next_version() { return ++last_version_; }
  void skip_versions_to(std::uint64_t version) { last_version_ = std::max(last_version_, version); }
  std::uint64_t payload_bytes_of(Slot slot) const {
    return (*this)[slot].payload_bytes(objects_.size_of(slot));
  }
  // The object must have its disk space.
  std::vector<disk::Piece> pieces_of(Slot slot) const;
  void add_stats(Stats& stats) const;

  void begin_group(std::span<const Slot> slots);
  // Returns nothing once the group is sealed.
  std::vector<Slot> members_of(std::uint64_t group) const;
  // Allocates disk space for the object, and writes its namespace's records if they are missing.
  bool allocate(Slot slot, std::size_t drive);
  // `memory` is for the payload: the value, or its compressed form.
  disk::IoRequest request_for(Slot slot, std::span<std::byte> memory);
  // Call it once the payload is written.
  void write_record(Slot slot);
  void write_record_state(Slot slot);
  void erase_record(Slot slot);
  void release_payload(Slot slot);
  // Undoes allocate() and write_record() after a failed write or sync.
  void deallocate(Slot slot);
  void mark_synced(Slot slot);
  void mark_verified(Slot slot) { copies_[slot].unverified = false; }
  // Called after every sync, whether or not it succeeded.
  void on_sync_end(std::uint64_t sequence);
  bool has_unsynced_seals() const { return !sealing_.empty(); }
  // Whether the object would be restored after any crash.
  bool is_durable(Slot slot) const;
  bool is_on_failed_drive(Slot slot) const {
    return copies_[slot].recorded && !drives_[copies_[slot].drive]->is_healthy();
  }
  // Whether the write of a member was skipped, so that the group cannot be sealed.
  bool has_skipped_member(std::uint64_t group) const;

  // The copy must be synced. Its record and payload outlive the slot, until discard().
  DetachedCopy detach(Slot slot);
  void hide(const DetachedCopy& detached);
  void discard(const DetachedCopy& detached, KeyHash key);

  void erase_namespace(NamespaceId ns);

  // For start-up: these register the records that were found, and rewrite or erase others.
  void restore(Slot slot, const Copy& copy);
  void restore_namespace(NamespaceId ns, std::uint64_t epoch, std::size_t drive,
                         memory::ExtentId record);
  bool write_namespace_records(NamespaceId ns, std::size_t drive);
  void erase(std::size_t drive, memory::ExtentId record);

 private:
  struct NamespaceRecords {
    std::uint64_t epoch = 0;
    std::vector<std::array<memory::ExtentId, 2>> by_drive;
  };
  struct Group {
    std::vector<Slot> members;
    std::size_t unsynced = 0;
    std::uint64_t seal_sequence = 0;  // The sync that makes its seals durable.
  };

  NamespaceRecords& records_of(NamespaceId ns);
  std::string parent_field_of(Slot slot) const;
  disk::RecordState state_of(Slot slot);
  void set_recorded(Slot slot, bool recorded);
  void finish_group_member(std::uint64_t id);
  void note_pin(Slot slot);
  void write_state(const Copy& copy, const disk::RecordState& state);
  void release_payload(const Copy& copy, std::uint64_t size);

  Catalog& catalog_;
  const ObjectTable& objects_ = catalog_.objects();
  const Drives& drives_;
  Durability& durability_;
  ChunkedArray<Copy> copies_;
  const Copy no_copy_{};
  std::map<NamespaceId, NamespaceRecords> namespaces_;
  std::map<std::uint64_t, Group> unsealed_;
  std::map<std::uint64_t, Group> sealing_;
  // The versions of the payloads that both a slot and a DetachedCopy still use.
  std::unordered_set<std::uint64_t> shared_payloads_;
  std::uint64_t last_version_ = 0;
  std::uint64_t recorded_objects_ = 0;
  // The sizes of the recorded objects that are compressed, before and after.
  std::uint64_t uncompressed_bytes_ = 0;
  std::uint64_t compressed_bytes_ = 0;
};

PinRequest pin_of(const disk::RecordState& state);

}  // namespace tiffin::store
