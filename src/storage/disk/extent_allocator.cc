#include "storage/disk/extent_allocator.h"

#include <algorithm>

#include "storage/disk/sort_by_number.h"

namespace tiffin::disk {

using memory::ExtentId;
using memory::kNoExtent;

std::uint64_t ExtentAllocator::initial_record_bytes(std::uint64_t size) {
  return round_up(size / 64, kPageBytes);
}

std::uint64_t ExtentAllocator::payloads_end(std::uint64_t size) {
  return (size - initial_record_bytes(size) - kPageBytes) / kPageBytes * kPageBytes;
}

std::uint64_t ExtentAllocator::records_end(std::uint64_t size) {
  return size / 2 / kPageBytes * kPageBytes;
}

ExtentAllocator::ExtentAllocator(std::uint64_t size, File& payloads)
    : payload_file_(payloads),
      payloads_(payloads_end(size) - kPageBytes),
      records_(records_end(size) - kPageBytes),
      initial_record_bytes_(initial_record_bytes(size)),
      usable_record_bytes_(initial_record_bytes_) {}

std::vector<DiskLocation> ExtentAllocator::restore(std::span<const Record> records,
                                                   std::span<const std::uint64_t> offsets) {
  std::vector<DiskLocation> locations(records.size());
  restore_payloads(records, locations);
  ExtentId rest = records_.lowest();
  std::uint64_t end = 0;
  for (std::size_t at = 0; at < records.size(); ++at) {
    const std::uint64_t start = offsets[at] - kPageBytes;
    if (start >= records_.capacity()) break;
    end = std::min(start + records[at].stored_bytes(), records_.capacity());
    locations[at].record = records_.allocate_at(rest, start, end - start);
    rest = records_[locations[at].record].above;
  }
  grow_records_to(end);
  usable_record_bytes_ = std::max(usable_record_bytes_, round_up(end, kPageBytes));
  return locations;
}

void ExtentAllocator::restore_payloads(std::span<const Record> records,
                                       std::span<DiskLocation> locations) {
  struct PayloadRange {
    std::uint64_t start;
    std::uint64_t end;
    Piece value;         // The value's bytes in the file, including padding unless it is packed.
    std::size_t number;  // The piece's position among the pieces of all records.
  };
  std::vector<PayloadRange> ranges;
  ranges.reserve(records.size());
  for (const Record& record : records) {
    for (const Piece& piece : record.pieces()) {
      const std::uint64_t start = ((piece.offset / kPageBytes) - 1) * kPageBytes;
      const std::uint64_t pages = round_up(piece.bytes, kPageBytes);
      const Piece value{piece.offset,
                        record.payload_bytes() <= kMaxPackedBytes ? piece.bytes : pages};
      ranges.push_back({start, start + pages, value, ranges.size()});
    }
  }
  sort_by_number(ranges, [](const PayloadRange& range) { return range.value.offset; });
  // The gaps between values may hold data from an earlier run.
  const std::uint64_t file_end =
      std::min(round_up(payload_file_.size(), kPageBytes), kPageBytes + payloads_.capacity());
  std::uint64_t covered = kPageBytes;
  for (const PayloadRange& range : ranges) {
    stale_ranges_.add(covered, std::min(range.value.offset, file_end));
    covered = range.value.offset + range.value.bytes;
  }
  stale_ranges_.add(covered, file_end);

  std::vector<ExtentId> extents(ranges.size());
  ExtentId last = kNoExtent;
  for (const PayloadRange& range : ranges) {
    if (range.start >= payloads_.capacity()) break;
    if (last == kNoExtent || payloads_[last].offset != range.start) {
      last = payloads_.allocate_at(last == kNoExtent ? payloads_.lowest() : payloads_[last].above,
                                   range.start,
                                   std::min(range.end, payloads_.capacity()) - range.start);
    }
    extents[range.number] = last;
  }

  auto next = extents.begin();
  for (std::size_t at = 0; at < records.size(); ++at) {
    ExtentId previous = kNoExtent;
    for (const Piece& piece : records[at].pieces()) {
      const ExtentId extent = *next++;
      if (extent == kNoExtent) continue;
      if (previous == kNoExtent) {
        locations[at] = {.payload = extent,
                         .offset_in_page = static_cast<std::uint16_t>(piece.offset % kPageBytes)};
      } else {
        payloads_.set_owner(previous, extent);
      }
      if (records[at].payload_bytes() <= kMaxPackedBytes)
        payloads_.set_owner(extent, payloads_[extent].owner + 1);
      previous = extent;
    }
  }
}

std::uint64_t ExtentAllocator::used_bytes() const {
  return (payload_capacity() - payloads_.free_bytes()) +
         (records_.capacity() - records_.free_bytes());
}

std::optional<DiskLocation> ExtentAllocator::allocate(std::uint64_t size, std::size_t key_bytes,
                                                      std::size_t parent_bytes) {
  DiskLocation location;
  const bool packed = size <= kMaxPackedBytes;
  const std::size_t pieces =
      packed ? std::size_t{allocate_packed(size, location)} : allocate_pieces(size, location);
  if (pieces == 0) return std::nullopt;
  location.record = allocate_record(record_bytes(pieces, key_bytes, parent_bytes));
  if (location.record != kNoExtent) return location;
  if (packed) {
    release_page(location.payload);
    open_page_fill_ -= size;
  } else {
    release_payload(location, size);
  }
  return std::nullopt;
}

ExtentId ExtentAllocator::allocate_namespace_record(std::size_t name_bytes, ExtentId other) {
  const auto shares_a_page = [&](ExtentId record) {
    const memory::Range one = records_[record].range();
    const memory::Range two = records_[other].range();
    return one.begin < round_up(two.end, kPageBytes) && two.begin < round_up(one.end, kPageBytes);
  };
  const std::size_t bytes = record_bytes(0, name_bytes, 0);
  std::vector<ExtentId> too_near;
  ExtentId record = allocate_record(bytes);
  for (; record != kNoExtent && other != kNoExtent && shares_a_page(record);
       record = allocate_record(bytes)) {
    too_near.push_back(record);
  }
  for (const ExtentId passed : too_near) records_.release(passed);
  return record;
}

// The open page holds one reference to itself, so that it is not freed while it is being filled.
bool ExtentAllocator::allocate_packed(std::uint64_t size, DiskLocation& location) {
  if (open_page_ == kNoExtent || open_page_fill_ + size > kPageBytes) {
    close_page();
    open_page_ = payloads_.find_hole(kPageBytes);
    if (open_page_ == kNoExtent) return false;
    allocate_pages(open_page_, kPageBytes);
    payloads_.set_owner(open_page_, 1);
    open_page_fill_ = 0;
  }
  payloads_.set_owner(open_page_, payloads_[open_page_].owner + 1);
  location.payload = open_page_;
  location.offset_in_page =
      static_cast<std::uint16_t>(std::exchange(open_page_fill_, open_page_fill_ + size));
  return true;
}

// Returns the number of pieces, or 0 if the value does not fit.
std::size_t ExtentAllocator::allocate_pieces(std::uint64_t size, DiskLocation& location) {
  std::uint64_t left = round_up(size, kPageBytes);
  if (left > payloads_.free_bytes()) return 0;
  std::size_t count = 0;
  for (ExtentId previous = kNoExtent; left > 0; ++count) {
    ExtentId hole = payloads_.find_hole(left);
    if (hole == kNoExtent) hole = payloads_.large_hole();
    // No later hole is larger than this one, so this bounds what the remaining pieces can hold.
    if (payloads_[hole].size * (kMaxPieces - count) < left) {
      release_payload(location, size);
      return 0;
    }
    const std::uint64_t taken = std::min<std::uint64_t>(left, payloads_[hole].size);
    allocate_pages(hole, taken);
    left -= taken;
    if (previous == kNoExtent) {
      location.payload = hole;
    } else {
      payloads_.set_owner(previous, hole);
    }
    previous = hole;
  }
  return count;
}

ExtentId ExtentAllocator::allocate_record(std::size_t bytes) {
  const ExtentId hole = records_.find_hole(bytes);
  if (hole == kNoExtent || !grow_records_to(records_[hole].offset + bytes)) return kNoExtent;
  records_.allocate(hole, bytes);
  return hole;
}

bool ExtentAllocator::grow_records_to(std::uint64_t end) {
  while (usable_record_bytes_ < end) {
    if (grows_in_steps_) {
      if (!growth_ && Clock::now() >= next_growth_) begin_growth();
      return false;
    }
    const Piece lent = lend_step();
    if (lent.bytes == 0) return false;
    lent_ranges_.push_back(lent);
    usable_record_bytes_ += lent.bytes;
  }
  return true;
}

// If the file system is full, the space of a step that was lent may not be reserved again. After a
// few such losses the payloads lend no more, and the records grow only if space becomes free.
void ExtentAllocator::begin_growth() {
  constexpr std::uint64_t kMaxLostSteps = 4;
  const std::uint64_t granted = initial_record_bytes_ + borrowed_;
  const std::uint64_t lost = granted - std::min(granted, usable_record_bytes_);
  const Piece lent = lost < kMaxLostSteps * step_bytes() ? lend_step() : Piece{0, 0};
  const std::uint64_t added = lent.bytes > 0 ? lent.bytes : std::min(lost, step_bytes());
  if (added > 0) growth_ = {lent, {usable_records_end(), added}};
}

void ExtentAllocator::end_growth(bool is_reserved) {
  const RecordsGrowth growth = std::exchange(growth_, std::nullopt).value_or(RecordsGrowth{});
  if (is_reserved) usable_record_bytes_ += growth.added.bytes;
  if (!is_reserved && growth.lent.bytes == 0) next_growth_ = Clock::now() + std::chrono::seconds(5);
}

// Takes space from the payloads, which is not returned before a restart. The result may be empty.
Piece ExtentAllocator::lend_step() {
  const ExtentId hole = payloads_.large_hole();
  if (hole == kNoExtent) return {0, 0};
  const std::uint64_t step = std::min<std::uint64_t>(payloads_[hole].size, step_bytes());
  const std::uint64_t start = payloads_[hole].offset + payloads_[hole].size - step;
  payloads_.allocate_at(hole, start, step);
  stale_ranges_.remove(kPageBytes + start, kPageBytes + start + step);
  borrowed_ += step;
  return {kPageBytes + start, step};
}

void ExtentAllocator::close_page() {
  if (open_page_ != kNoExtent) release_page(std::exchange(open_page_, kNoExtent));
}

void ExtentAllocator::release_payload(const DiskLocation& location, std::uint64_t size) {
  if (size <= kMaxPackedBytes) {
    const std::uint64_t start =
        kPageBytes + payloads_[location.payload].offset + location.offset_in_page;
    stale_ranges_.add(start, start + size);
    release_page(location.payload);
    return;
  }
  for (ExtentId piece = location.payload; piece != kNoExtent;) {
    release_pages(std::exchange(piece, payloads_[piece].owner));
  }
}

void ExtentAllocator::release_page(ExtentId page) {
  payloads_.set_owner(page, payloads_[page].owner - 1);
  if (payloads_[page].owner == 0) release_pages(page);
}

// A write covers whole pages, so allocated pages no longer need zeroing.
void ExtentAllocator::allocate_pages(ExtentId hole, std::uint64_t bytes) {
  const std::uint64_t start = kPageBytes + payloads_[hole].offset;
  stale_ranges_.remove(start, start + bytes);
  payloads_.allocate(hole, bytes);
}

void ExtentAllocator::release_pages(ExtentId extent) {
  const memory::Range range = payloads_[extent].range();
  stale_ranges_.add(kPageBytes + range.begin, kPageBytes + range.end);
  payloads_.release(extent);
}

std::vector<Piece> ExtentAllocator::pieces(const DiskLocation& location, std::uint64_t size) const {
  std::vector<Piece> pieces;
  for (ExtentId piece = location.payload; size > 0; piece = payloads_[piece].owner) {
    pieces.push_back({kPageBytes + payloads_[piece].offset + location.offset_in_page,
                      std::min<std::uint64_t>(size, payloads_[piece].size)});
    size -= pieces.back().bytes;
  }
  return pieces;
}

}  // namespace tiffin::disk
