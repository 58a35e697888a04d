#include "storage/disk/recovery_scan.h"

#include <algorithm>

#include "storage/disk/sort_by_number.h"
#include "util/errors.h"
#include "util/kernels/compression.h"
#include "util/sizes.h"

namespace tiffin::disk {
namespace {

struct HeaderPage {
  bool is_readable = true;
  std::optional<Header> header;
};

Result<HeaderPage> read_header(const std::string& folder, File* file) {
  if (file == nullptr) return HeaderPage{};
  const PageBuffer page(kPageBytes);
  const std::span<std::byte> bytes = page.bytes().first(std::min(file->size(), kPageBytes));
  if (!with_retries([&] { return file->read(bytes, 0); })) return HeaderPage{false, {}};
  const std::optional<Header> header = decode_header(bytes);
  if (header && (header->format == 0 || header->format > kFormatVersion)) {
    return invalid(
        "'{}' has disk format {}, and this release reads formats 1 to {}; upgrade Tiffin or "
        "choose another folder. Nothing in it was changed",
        printable(folder), header->format, kFormatVersion);
  }
  return HeaderPage{true, header};
}

Status choose_header(const std::string& folder, File* records, File* payloads, RecoveryScan& scan) {
  TIFFIN_LET(first, read_header(folder, records));
  TIFFIN_LET(second, read_header(folder, payloads));
  // In format 1 the payload file's header holds only the format number.
  const std::optional<Header> copy =
      second.header && second.header->format > 1 ? second.header : std::nullopt;
  scan.header = first.header ? first.header : copy;
  if (!scan.header && !(first.is_readable && second.is_readable)) {
    return fail(Code::kUnavailable,
                "cannot read the header in '{0}'; check the drive, or give up what it holds with "
                "`tiffin disk reset {0}`. Nothing was changed",
                printable(folder));
  }
  if (first.header && copy && first.header->format > 1 && first.header->joining == 0 &&
      copy->joining == 0 && first.header->drive_id != copy->drive_id) {
    return fail(Code::kUnavailable,
                "the two files in '{0}' are from different drives; put the right ones back, or "
                "give them up with `tiffin disk reset {0}`. Nothing was changed",
                printable(folder));
  }
  const auto has_bytes = [](File* file) { return file != nullptr && file->size() > 0; };
  const bool is_in_use = scan.header ? scan.header->joining == 0 : has_bytes(payloads);
  if (!first.header && (is_in_use || has_bytes(records))) ++scan.corrupt_count;
  if (!second.header && is_in_use && has_bytes(payloads)) ++scan.corrupt_count;
  return {};
}

void read_records(File& file, RecoveryScan& scan) {
  constexpr std::size_t kChunkBytes = 4 * kMiB;
  const std::span<std::byte> all = scan.buffer.bytes();
  for (std::size_t chunk = kPageBytes; chunk < all.size(); chunk += kChunkBytes) {
    const std::size_t end = std::min(chunk + kChunkBytes, all.size());
    if (with_retries([&] { return file.read(all.subspan(chunk, end - chunk), chunk); })) continue;
    for (std::size_t at = chunk; at < end; at += kPageBytes) {
      const std::span<std::byte> page =
          all.subspan(at, std::min<std::size_t>(kPageBytes, end - at));
      if (file.read(page, at)) continue;
      std::ranges::fill(page, std::byte{0});
      scan.dropped.push_back({at, page.size()});
      scan.refusal_reason = "a part of its records cannot be read";
      ++scan.corrupt_count;
    }
  }
}

// A missing namespace record normally means an invalidation, but it may also have been corrupted.
bool has_hard_pin_without_namespace(const RecoveryScan& scan) {
  const std::unordered_set<std::uint64_t> epochs = scan.namespace_epochs();
  return std::ranges::any_of(scan.records, [&](const Record& record) {
    return record.is_hard_pinned() && !epochs.contains(record.head().epoch);
  });
}

void parse_records(RecoveryScan& scan) {
  const std::span<std::byte> all = scan.buffer.bytes();
  bool may_lack_namespace = false;
  scan.records.reserve(all.size() / kCellBytes);
  for (std::size_t at = kPageBytes; at < all.size();) {
    const auto marker = static_cast<char>(all[at]);
    if (const auto record = marker == 'R' ? Record::parse(all.subspan(at)) : std::nullopt) {
      scan.records.push_back(*record);
      at += record->stored_bytes();
      continue;
    }
    const auto is_set = [](std::byte byte) { return byte != std::byte{0}; };
    if (marker != '+' && std::ranges::any_of(all.subspan(at, kStateOffset), is_set)) {
      may_lack_namespace = may_lack_namespace || may_be_corrupt_namespace(all.subspan(at), at);
      scan.dropped.push_back({at, kCellBytes});
      ++scan.corrupt_count;
    }
    at += kCellBytes;
  }
  if (scan.refusal_reason.empty() && may_lack_namespace && has_hard_pin_without_namespace(scan))
    scan.refusal_reason = "the record of a namespace that has hard pins is damaged";
}

// After a power loss, the record of an evicted object may survive beside that of an unflushed
// object that reused its pages. Dropping either is safe, since reads verify the other's checksum.
void drop_overlaps(RecoveryScan& scan) {
  struct PayloadRange {
    std::uint64_t start;
    std::uint64_t end;
    const RecordHead* head;
  };
  std::vector<PayloadRange> ranges;
  ranges.reserve(scan.records.size());
  for (const Record& record : scan.records) {
    for (const Piece& piece : record.pieces()) {
      const std::uint64_t end = piece.offset + piece.bytes;
      const bool is_packed = record.payload_bytes() <= kMaxPackedBytes;
      ranges.push_back({piece.offset, is_packed ? end : round_up(end, kPageBytes), &record.head()});
    }
  }
  sort_by_number(ranges, &PayloadRange::start);
  std::vector<const RecordHead*> overlapping;
  std::uint64_t covered_to = 0;
  for (const PayloadRange& range : ranges) {
    if (range.start < covered_to) {
      overlapping.push_back(range.head);
    } else {
      covered_to = range.end;
    }
  }
  if (overlapping.empty()) return;
  std::ranges::sort(overlapping);
  scan.drop_if([&](const Record& record) {
    return std::ranges::binary_search(overlapping, &record.head());
  });
}

}  // namespace

Result<RecoveryScan> RecoveryScan::run(const std::string& folder, File* records, File* payloads) {
  RecoveryScan scan;
  TIFFIN_TRY(choose_header(folder, records, payloads, scan));
  const std::uint64_t payload_bytes = payloads != nullptr ? payloads->size() : 0;
  const std::uint64_t record_bytes = records != nullptr ? records->size() : 0;
  if (records == nullptr && scan.header && scan.header->joining == 0)
    scan.refusal_reason = fmt::format("{} is missing", kRecordsName);
  if (record_bytes <= kPageBytes) return scan;

  scan.buffer = PageBuffer(record_bytes / kCellBytes * kCellBytes);
  read_records(*records, scan);
  parse_records(scan);
  scan.drop_if([&](const Record& record) {
    const bool truncated = extends_beyond(record.pieces(), payload_bytes);
    scan.corrupt_count += truncated ? 1 : 0;
    if (truncated && record.is_hard_pinned())
      scan.refusal_reason =
          fmt::format("{} is missing or too short for its hard pins", kPayloadsName);
    return truncated;
  });
  drop_overlaps(scan);
  return scan;
}

std::unordered_set<std::uint64_t> RecoveryScan::namespace_epochs() const {
  std::unordered_set<std::uint64_t> epochs;
  for (const Record& record : records) {
    if (record.head().type == RecordType::kNamespace) epochs.insert(record.head().version);
  }
  return epochs;
}

Error no_store_error(std::string_view folder) {
  return invalid("'{}' holds no store; give a folder that was passed to --disk", printable(folder));
}

// Reads whole pages, as O_DIRECT requires.
ValueState verify_value(File& payloads, const Record& record, PageBuffer& buffer) {
  const RecordHead& head = record.head();
  const std::uint64_t needed =
      round_up(record.payload_bytes(), kPageBytes) + (head.is_compressed != 0 ? head.size : 0);
  if (buffer.bytes().size() < needed) buffer = PageBuffer(needed);
  const std::uint64_t offset_in_page = record.pieces()[0].offset % kPageBytes;
  std::size_t filled = 0;
  for (const Piece& piece : record.pieces()) {
    const auto pages = buffer.bytes().subspan(filled, round_up(piece.bytes, kPageBytes));
    if (!with_retries([&] { return payloads.read(pages, piece.offset - offset_in_page); }))
      return ValueState::kUnreadable;
    filled += pages.size();
  }
  const auto payload = buffer.bytes().subspan(offset_in_page, record.payload_bytes());
  const auto value = head.is_compressed != 0 ? buffer.bytes().subspan(filled, head.size) : payload;
  if (head.is_compressed != 0 && !kernels::decompress(payload, value)) return ValueState::kCorrupt;
  return checksum(value) == head.payload_checksum ? ValueState::kValid : ValueState::kCorrupt;
}

}  // namespace tiffin::disk
