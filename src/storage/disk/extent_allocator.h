// Allocates space in a drive's payload file and records file. It is not thread-safe.
//
// The two files share the drive's size. The records start with 1/64 of it, and borrow from the
// payloads when values are small. Space passes between the files through the file system, where
// another program may take it. So records are placed only where space has been reserved for them.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "storage/disk/file.h"
#include "storage/disk/format.h"
#include "storage/disk/range_set.h"
#include "storage/memory/allocator.h"
#include "util/clock.h"

namespace tiffin::disk {

// Where an object is on a drive. The `owner` field of a payload extent holds a reference count if
// the extent is a page of packed values, and otherwise the id of the value's next extent.
struct DiskLocation {
  memory::ExtentId payload = memory::kNoExtent;
  memory::ExtentId record = memory::kNoExtent;
  std::uint16_t offset_in_page = 0;
};

// A step by which the records file grows at the expense of the payload file.
struct RecordsGrowth {
  Piece lent;   // The range of the payload file to give up. It may be empty.
  Piece added;  // The range of the records file to reserve.
};

class ExtentAllocator {
 public:
  static std::uint64_t initial_record_bytes(std::uint64_t size);
  static std::uint64_t payloads_end(std::uint64_t size);
  static std::uint64_t records_end(std::uint64_t size);

  ExtentAllocator(std::uint64_t size, File& payloads);

  // Marks the records found at start-up and their payloads as allocated, and returns each one's
  // location. The records are in file order, at `offsets`, and their pieces do not overlap. A
  // location omits any extent that lies beyond the end of a drive that has shrunk.
  std::vector<DiskLocation> restore(std::span<const Record> records,
                                    std::span<const std::uint64_t> offsets);

  // These two describe the space that the files need. The ranges are in no order.
  const std::vector<Piece>& lent_ranges() const { return lent_ranges_; }
  std::uint64_t usable_records_end() const { return kPageBytes + usable_record_bytes_; }
  // Until this call, the records grow at once, and the caller reserves their space later. After it,
  // an allocation that needs them to grow fails, and begins a growth that the caller must perform.
  void grow_in_steps() { grows_in_steps_ = true; }
  const std::optional<RecordsGrowth>& growth() const { return growth_; }
  void end_growth(bool is_reserved);

  std::uint64_t payload_capacity() const { return payloads_.capacity() - borrowed_; }
  std::uint64_t used_bytes() const;

  std::optional<DiskLocation> allocate(std::uint64_t size, std::size_t key_bytes,
                                       std::size_t parent_bytes);
  // Allocates a namespace record that shares no page with `other`. Returns kNoExtent if full.
  memory::ExtentId allocate_namespace_record(std::size_t name_bytes, memory::ExtentId other);
  // Stops packing values into the current shared page, which is about to be written.
  void close_page();
  void release_payload(const DiskLocation& location, std::uint64_t size);
  void release_record(const DiskLocation& location) { records_.release(location.record); }

  // The bytes of the payload file that belong to no value and may still hold old data.
  RangeSet& stale_ranges() { return stale_ranges_; }

  std::vector<Piece> pieces(const DiskLocation& location, std::uint64_t size) const;
  Piece record_of(const DiskLocation& location) const {
    return {kPageBytes + records_[location.record].offset, records_[location.record].size};
  }

 private:
  void restore_payloads(std::span<const Record> records, std::span<DiskLocation> locations);
  bool allocate_packed(std::uint64_t size, DiskLocation& location);
  std::size_t allocate_pieces(std::uint64_t size, DiskLocation& location);
  memory::ExtentId allocate_record(std::size_t bytes);
  bool grow_records_to(std::uint64_t end);
  void begin_growth();
  Piece lend_step();
  std::uint64_t step_bytes() const { return round_up(initial_record_bytes_ / 8, kPageBytes); }
  void release_page(memory::ExtentId page);
  void allocate_pages(memory::ExtentId hole, std::uint64_t bytes);
  void release_pages(memory::ExtentId extent);

  File& payload_file_;
  memory::Allocator payloads_;
  memory::Allocator records_;
  std::uint64_t initial_record_bytes_;
  std::uint64_t borrowed_ = 0;
  std::vector<Piece> lent_ranges_;
  std::uint64_t usable_record_bytes_;
  bool grows_in_steps_ = false;
  std::optional<RecordsGrowth> growth_;
  Time next_growth_;  // No growth begins before this, after too many have failed.
  RangeSet stale_ranges_;
  memory::ExtentId open_page_ = memory::kNoExtent;
  std::uint64_t open_page_fill_ = 0;
};

}  // namespace tiffin::disk
