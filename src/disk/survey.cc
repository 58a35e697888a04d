#include "disk/survey.h"

#include <algorithm>

#include "base/errors.h"
#include "base/sizes.h"

namespace tiffin::disk {
namespace {

Result<std::optional<Header>> read_header(const std::string& folder, File* file) {
  const PageBuffer page(kPageBytes);
  iovec memory{page.bytes().data(), kPageBytes};
  const std::int64_t read = file != nullptr ? file->transfer(Direction::kRead, {&memory, 1}, 0) : 0;
  const auto header =
      decode_header(page.bytes().first(static_cast<std::size_t>(std::max<std::int64_t>(read, 0))));
  if (header && header->format != kFormatVersion) {
    return invalid(
        "'{}' has disk format {}, and this release reads format {}; upgrade Tiffin or "
        "choose another folder. Nothing in it was changed",
        printable(folder), header->format, kFormatVersion);
  }
  return header;
}

// A part that cannot be read counts as empty, and must be erased lest it be readable next time.
void read_records(File& file, Survey& survey) {
  constexpr std::size_t kChunkBytes = 4 * kMiB;
  const std::span<std::byte> all = survey.buffer.bytes();
  for (std::size_t chunk = 0; chunk < all.size(); chunk += kChunkBytes) {
    const std::size_t end = std::min(chunk + kChunkBytes, all.size());
    if (file.read(all.subspan(chunk, end - chunk), chunk)) continue;
    for (std::size_t at = std::max<std::size_t>(chunk, kPageBytes); at < end; at += kPageBytes) {
      const std::span<std::byte> page =
          all.subspan(at, std::min<std::size_t>(kPageBytes, end - at));
      if (file.read(page, at)) continue;
      std::ranges::fill(page, std::byte{0});
      survey.dropped.push_back({at, page.size()});
      ++survey.damaged;
    }
  }
}

void parse_records(Survey& survey) {
  const std::span<std::byte> all = survey.buffer.bytes();
  for (std::size_t at = kPageBytes; at < all.size();) {
    const auto marker = static_cast<char>(all[at]);
    if (const auto record = marker == 'R' ? Record::parse(all.subspan(at)) : std::nullopt) {
      survey.records.push_back(*record);
      at += record->stored_bytes();
      continue;
    }
    if (marker != '\0' && marker != '+') {
      survey.dropped.push_back({at, kCellBytes});
      ++survey.damaged;
    }
    at += kCellBytes;
  }
}

// After a loss of power, an evicted object's record may stand beside that of the unflushed object
// which took its pages. Either may go; the checksum keeps the other honest.
void drop_clashes(Survey& survey) {
  struct Claim {
    std::uint64_t start;
    std::uint64_t end;
    const RecordHead* head;
  };
  std::vector<Claim> claims;
  claims.reserve(survey.records.size());
  for (const Record& record : survey.records) {
    for (const Piece& piece : record.pieces()) {
      claims.push_back({piece.offset, piece.offset + piece.bytes, &record.head()});
    }
  }
  if (!std::ranges::is_sorted(claims, {}, &Claim::start))
    std::ranges::sort(claims, {}, &Claim::start);
  std::vector<const RecordHead*> losers;
  std::uint64_t taken_to = 0;
  for (const Claim& claim : claims) {
    if (claim.start < taken_to) {
      losers.push_back(claim.head);
    } else {
      taken_to = claim.head->size <= kMaxPackedBytes ? claim.end : round_up(claim.end, kPageBytes);
    }
  }
  std::ranges::sort(losers);
  survey.drop_if(
      [&](const Record& record) { return std::ranges::binary_search(losers, &record.head()); });
}

}  // namespace

Result<Survey> Survey::take(const std::string& folder, File* records, File* payloads) {
  TIFFIN_LET(header, read_header(folder, records));
  TIFFIN_TRY(read_header(folder, payloads));
  Survey survey;
  survey.header = header.value_or(Header{});
  const std::uint64_t payload_bytes = payloads != nullptr ? payloads->size() : 0;
  const std::uint64_t record_bytes = records != nullptr ? records->size() : 0;
  if (!header && (record_bytes > 0 || payload_bytes > 0)) ++survey.damaged;
  if (record_bytes <= kPageBytes) return survey;

  survey.buffer = PageBuffer(record_bytes / kCellBytes * kCellBytes);
  read_records(*records, survey);
  parse_records(survey);
  survey.drop_if([&](const Record& record) {
    const bool cut_off = std::ranges::any_of(record.pieces(), [&](const Piece& piece) {
      return round_up(piece.offset + piece.bytes, kPageBytes) > payload_bytes;
    });
    survey.damaged += cut_off ? 1 : 0;
    return cut_off;
  });
  drop_clashes(survey);
  survey.has_lost_header = !header && !survey.records.empty();
  return survey;
}

}  // namespace tiffin::disk
