#include "storage/disk/survey.h"

#include <algorithm>

#include "util/errors.h"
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

Status choose_header(const std::string& folder, File* records, File* payloads, Survey& survey) {
  TIFFIN_LET(first, read_header(folder, records));
  TIFFIN_LET(second, read_header(folder, payloads));
  // In format 1 the payload file's header holds only the format number.
  const std::optional<Header> copy =
      second.header && second.header->format > 1 ? second.header : std::nullopt;
  survey.header = first.header ? first.header : copy;
  if (!survey.header && !(first.is_readable && second.is_readable)) {
    return fail(Code::kUnavailable,
                "cannot read the header in '{0}'; check the drive, or give up what it holds with "
                "`tiffin disk reset {0}`. Nothing was changed",
                printable(folder));
  }
  if (first.header && copy && first.header->format > 1 && first.header->joining == 0 &&
      copy->joining == 0 && first.header->drive != copy->drive) {
    return fail(Code::kUnavailable,
                "the two files in '{0}' are from different drives; put the right ones back, or "
                "give them up with `tiffin disk reset {0}`. Nothing was changed",
                printable(folder));
  }
  const auto has_bytes = [](File* file) { return file != nullptr && file->size() > 0; };
  const bool is_in_use = survey.header ? survey.header->joining == 0 : has_bytes(payloads);
  if (!first.header && (is_in_use || has_bytes(records))) ++survey.damaged;
  if (!second.header && is_in_use && has_bytes(payloads)) ++survey.damaged;
  return {};
}

void read_records(File& file, Survey& survey) {
  constexpr std::size_t kChunkBytes = 4 * kMiB;
  const std::span<std::byte> all = survey.buffer.bytes();
  for (std::size_t chunk = kPageBytes; chunk < all.size(); chunk += kChunkBytes) {
    const std::size_t end = std::min(chunk + kChunkBytes, all.size());
    if (with_retries([&] { return file.read(all.subspan(chunk, end - chunk), chunk); })) continue;
    for (std::size_t at = chunk; at < end; at += kPageBytes) {
      const std::span<std::byte> page =
          all.subspan(at, std::min<std::size_t>(kPageBytes, end - at));
      if (file.read(page, at)) continue;
      std::ranges::fill(page, std::byte{0});
      survey.dropped.push_back({at, page.size()});
      survey.doubt = "a part of its records cannot be read";
      ++survey.damaged;
    }
  }
}

bool is_hard_pin(const Record& record) { return record.head().state.pin == Pin::kHard; }

// A missing namespace record normally means an invalidation, but it may also have been corrupted.
bool has_hard_pin_without_namespace(const Survey& survey) {
  const std::unordered_set<std::uint64_t> epochs = survey.namespace_epochs();
  return std::ranges::any_of(survey.records, [&](const Record& record) {
    return is_hard_pin(record) && !epochs.contains(record.head().epoch);
  });
}

void parse_records(Survey& survey) {
  const std::span<std::byte> all = survey.buffer.bytes();
  bool may_lack_namespace = false;
  for (std::size_t at = kPageBytes; at < all.size();) {
    const auto marker = static_cast<char>(all[at]);
    if (const auto record = marker == 'R' ? Record::parse(all.subspan(at)) : std::nullopt) {
      survey.records.push_back(*record);
      at += record->stored_bytes();
      continue;
    }
    const auto is_set = [](std::byte byte) { return byte != std::byte{0}; };
    if (marker != '+' && std::ranges::any_of(all.subspan(at, kStateOffset), is_set)) {
      may_lack_namespace = may_lack_namespace || may_be_damaged_namespace(all.subspan(at), at);
      survey.dropped.push_back({at, kCellBytes});
      ++survey.damaged;
    }
    at += kCellBytes;
  }
  if (survey.doubt.empty() && may_lack_namespace && has_hard_pin_without_namespace(survey))
    survey.doubt = "the record of a namespace that has hard pins is damaged";
}

// After a power loss, the record of an evicted object may survive beside that of an unflushed
// object that reused its pages. Dropping either is safe, since reads verify the other's checksum.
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
  Survey survey;
  TIFFIN_TRY(choose_header(folder, records, payloads, survey));
  const std::uint64_t payload_bytes = payloads != nullptr ? payloads->size() : 0;
  const std::uint64_t record_bytes = records != nullptr ? records->size() : 0;
  if (records == nullptr && survey.header && survey.header->joining == 0)
    survey.doubt = fmt::format("{} is missing", kRecordsName);
  if (record_bytes <= kPageBytes) return survey;

  survey.buffer = PageBuffer(record_bytes / kCellBytes * kCellBytes);
  read_records(*records, survey);
  parse_records(survey);
  survey.drop_if([&](const Record& record) {
    const bool cut_off = extends_beyond(record.pieces(), payload_bytes);
    survey.damaged += cut_off ? 1 : 0;
    if (cut_off && is_hard_pin(record))
      survey.doubt = fmt::format("{} is missing or too short for its hard pins", kPayloadsName);
    return cut_off;
  });
  drop_clashes(survey);
  return survey;
}

std::unordered_set<std::uint64_t> Survey::namespace_epochs() const {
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
  const std::uint64_t size = record.head().size;
  if (buffer.bytes().size() < size) buffer = PageBuffer(round_up(size, kPageBytes));
  const std::uint64_t within_page = record.pieces()[0].offset % kPageBytes;
  std::size_t filled = 0;
  for (const Piece& piece : record.pieces()) {
    const auto pages = buffer.bytes().subspan(filled, round_up(piece.bytes, kPageBytes));
    if (!with_retries([&] { return payloads.read(pages, piece.offset - within_page); }))
      return ValueState::kUnreadable;
    filled += pages.size();
  }
  const bool is_exact =
      checksum(buffer.bytes().subspan(within_page, size)) == record.head().payload_sum;
  return is_exact ? ValueState::kExact : ValueState::kDamaged;
}

}  // namespace tiffin::disk
