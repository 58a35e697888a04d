// Which bytes of a drive's two files are taken. For one thread.
//
// The files share the drive's size. The records start with a sixty-fourth of it, and borrow from
// the payloads when values are small.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "storage/disk/file.h"
#include "storage/disk/format.h"
#include "storage/disk/range_set.h"
#include "storage/memory/allocator.h"

namespace tiffin::disk {

// In an extent's `owner`, a shared page has its number of values, and any other piece has the next.
struct Place {
  memory::ExtentId payload = memory::kNoExtent;
  memory::ExtentId record = memory::kNoExtent;
  std::uint16_t within_page = 0;
};

class Space {
 public:
  static std::uint64_t own_record_bytes(std::uint64_t size);
  static std::uint64_t payloads_end(std::uint64_t size);
  static std::uint64_t records_end(std::uint64_t size);

  Space(std::uint64_t size, File& payloads);

  // Marks what a drive has when it is opened, and returns each record's place. The records are in
  // the file's order, at `offsets`, and their pieces do not clash. What lies beyond the ends is
  // left out of a place.
  std::vector<Place> adopt(std::span<const Record> records, std::span<const std::uint64_t> offsets);

  // After the payloads' file has been reserved as a whole. Until then this class changes no file.
  void return_borrowed_to_file_system();

  std::uint64_t payload_capacity() const { return payloads_.capacity() - borrowed_; }
  std::uint64_t used_bytes() const;

  std::optional<Place> allocate(std::uint64_t size, std::size_t key_bytes,
                                std::size_t parent_bytes);
  // Cells for a namespace's record, on no page that `other` touches, or kNoExtent.
  memory::ExtentId allocate_record_apart(std::size_t name_bytes, memory::ExtentId other);
  // The shared page that is being filled is about to be written, and takes no more.
  void close_page();
  void release_payload(const Place& place, std::uint64_t size);
  void release_record(const Place& place) { records_.release(place.record); }

  // The bytes of the payloads' file that belong to no value and may not be zero.
  RangeSet& remnants() { return remnants_; }

  std::vector<Piece> pieces(const Place& place, std::uint64_t size) const;
  Piece record_of(const Place& place) const {
    return {kPageBytes + records_[place.record].offset, records_[place.record].size};
  }

 private:
  void adopt_payloads(std::span<const Record> records, std::span<Place> places);
  bool allocate_packed(std::uint64_t size, Place& place);
  std::size_t allocate_pieces(std::uint64_t size, Place& place);
  memory::ExtentId allocate_record(std::size_t bytes);
  bool cover_records_to(std::uint64_t end);
  void release_page(memory::ExtentId page);
  void take_pages(memory::ExtentId hole, std::uint64_t bytes);
  void release_pages(memory::ExtentId extent);

  File& payload_file_;
  memory::Allocator payloads_;
  memory::Allocator records_;
  std::uint64_t own_record_bytes_;
  std::uint64_t borrowed_ = 0;
  std::vector<Piece> loans_;
  bool punches_loans_ = false;
  RangeSet remnants_;
  memory::ExtentId open_page_ = memory::kNoExtent;
  std::uint64_t open_page_fill_ = 0;
};

}  // namespace tiffin::disk
