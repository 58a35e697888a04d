#include "storage/disk/format.h"

#include <algorithm>
#include <cstring>

#include "util/kernels/hash.h"
#include "util/sizes.h"

namespace tiffin::disk {
namespace {

constexpr std::uint64_t kHasPutTime = std::uint64_t{1} << 63U;
constexpr std::uint32_t kYear2020 = 1'577'836'800;  // In Unix time.

// Every cell of a record but the first starts with this, so a key is never mistaken for a record.
constexpr char kContinuation = '+';
constexpr std::size_t kContinuationBytes = kCellBytes - 1;
constexpr std::uint64_t kMaxOffset = std::uint64_t{1} << 60U;

template <class T>
std::string_view bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

constexpr std::size_t kCommonHeaderBytes = offsetof(Header, set_id);

bool has_full_header(std::uint32_t format) { return format >= 2 && format <= kFormatVersion; }

std::uint64_t checksum_before(const Header& header, std::size_t offset) {
  return checksum(std::as_bytes(std::span(&header, 1)).first(offset));
}

std::uint32_t state_checksum(const RecordState& state, std::uint64_t version) {
  const auto covered = std::as_bytes(std::span(&state, 1)).first(offsetof(RecordState, checksum));
  return static_cast<std::uint32_t>(kernels::hash(covered, version));
}

// Covers everything except the checksum and the state. The first 8 bytes enter as the seed.
std::uint64_t record_checksum(std::span<const std::byte> joined) {
  std::uint64_t first_word = 0;
  std::memcpy(&first_word, joined.data(), sizeof first_word);
  return kernels::hash(joined.subspan(offsetof(RecordHead, version)), first_word);
}

std::size_t joined_bytes(const RecordHead& head) {
  return sizeof head + (head.piece_count * sizeof(Piece)) + head.key_bytes + head.parent_bytes;
}

bool pieces_are_valid(const Record& record) {
  const std::uint64_t size = record.payload_bytes();
  std::uint64_t total = 0;
  for (const Piece& piece : record.pieces()) {
    if (piece.offset < kPageBytes || piece.offset > kMaxOffset || piece.bytes == 0 ||
        piece.bytes > size || total % kPageBytes != 0) {
      return false;
    }
    const std::uint64_t within = piece.offset % kPageBytes;
    if (size <= kMaxPackedBytes ? within + size > kPageBytes : within != 0) return false;
    total += piece.bytes;
  }
  return total == size;
}

bool compression_is_valid(const Record& record) {
  const RecordHead& head = record.head();
  if (head.element_bytes_log2 > 3 || head.is_compressed > 1) return false;
  return head.is_compressed == 0 || (head.size <= kMaxCompressedValueBytes &&
                                     head.piece_count > 0 && record.payload_bytes() < head.size);
}

bool is_valid(const Record& record) {
  const RecordHead& head = record.head();
  if (head.version == 0 || head.version > kMaxOffset || head.group > kMaxOffset) return false;
  if (head.type == RecordType::kNamespace) {
    return head.piece_count == 0 && head.key_bytes <= kMaxNamespaceBytes;
  }
  const bool tail_fits = head.kind == KeyKind::kBlock
                             ? head.parent_bytes <= kMaxKeyBytes
                             : head.parent_bytes == 0 || head.parent_bytes == sizeof(std::uint64_t);
  return head.type == RecordType::kObject && head.kind <= KeyKind::kBlock &&
         head.state.pin <= Pin::kHard && head.key_bytes > 0 && head.key_bytes <= kMaxKeyBytes &&
         tail_fits && head.state.extra_replicas < kMaxReplicas && head.size > 0 &&
         head.epoch <= kMaxOffset && compression_is_valid(record) && pieces_are_valid(record);
}

}  // namespace

std::uint64_t checksum(std::span<const std::byte> bytes) { return kernels::hash(bytes, 0); }

std::uint32_t RecordState::put_time() const {
  if ((times & kHasPutTime) == 0) return 0;
  return static_cast<std::uint32_t>((times & ~kHasPutTime) >> 32U) + kYear2020;
}

std::uint64_t RecordState::soft_until_ms() const {
  return (times & kHasPutTime) != 0 ? (times & UINT32_MAX) * 1000 : times;
}

void RecordState::set_times(std::uint32_t put_time, std::uint64_t soft_until_ms) {
  times = put_time < kYear2020
              ? soft_until_ms
              : kHasPutTime | std::uint64_t{put_time - kYear2020} << 32U |
                    std::min<std::uint64_t>(divide_up(soft_until_ms, 1000), UINT32_MAX);
}

std::uint64_t total_bytes(std::span<const Piece> pieces) {
  std::uint64_t total = 0;
  for (const Piece& piece : pieces) total += piece.bytes;
  return total;
}

bool extends_beyond(std::span<const Piece> pieces, std::uint64_t file_size) {
  return std::ranges::any_of(pieces, [&](const Piece& piece) {
    return round_up(piece.offset + piece.bytes, kPageBytes) > file_size;
  });
}

std::string_view Header::cluster_name() const {
  return {cluster.begin(), std::ranges::find(cluster, '\0')};
}

bool Header::has_member(std::uint32_t id) const {
  return id != 0 && std::ranges::find(members, id) != members.end();
}

std::string encode(Header header) {
  header.prefix_checksum = checksum_before(header, offsetof(Header, prefix_checksum));
  header.full_checksum = checksum_before(header, offsetof(Header, full_checksum));
  const std::size_t size = has_full_header(header.format) ? sizeof header : kCommonHeaderBytes;
  return std::string(bytes_of(header).substr(0, size));
}

std::optional<Header> decode_header(std::span<const std::byte> bytes) {
  Header header;
  if (bytes.size() < kCommonHeaderBytes) return std::nullopt;
  std::memcpy(static_cast<void*>(&header), bytes.data(), kCommonHeaderBytes);
  if (header.magic != Header().magic ||
      header.prefix_checksum != checksum_before(header, offsetof(Header, prefix_checksum)))
    return std::nullopt;
  if (!has_full_header(header.format)) return header;
  if (bytes.size() < sizeof header) return std::nullopt;
  std::memcpy(static_cast<void*>(&header), bytes.data(), sizeof header);
  if (header.full_checksum != checksum_before(header, offsetof(Header, full_checksum)))
    return std::nullopt;
  return header;
}

std::size_t record_bytes(std::size_t pieces, std::size_t key_bytes, std::size_t parent_bytes) {
  const std::size_t joined =
      sizeof(RecordHead) + (pieces * sizeof(Piece)) + key_bytes + parent_bytes;
  return kCellBytes * (1 + divide_up(joined - std::min(joined, kCellBytes), kContinuationBytes));
}

std::string encode(RecordHead head, std::span<const Piece> pieces, std::string_view key,
                   std::string_view parent) {
  head.piece_count = static_cast<std::uint8_t>(pieces.size());
  head.key_bytes = static_cast<std::uint16_t>(key.size());
  head.parent_bytes = static_cast<std::uint16_t>(parent.size());
  head.state.checksum = state_checksum(head.state, head.version);
  std::string cells;
  cells.reserve(record_bytes(pieces.size(), key.size(), parent.size()));
  cells += bytes_of(head);
  for (const Piece& piece : pieces) cells += bytes_of(piece);
  cells.append(key).append(parent);
  head.checksum = record_checksum(std::as_bytes(std::span(cells)));
  cells.replace(0, sizeof head, bytes_of(head));
  for (std::size_t at = kCellBytes; at < cells.size(); at += kCellBytes) {
    cells.insert(at, 1, kContinuation);
  }
  cells.resize(round_up(cells.size(), kCellBytes));
  return cells;
}

std::string encode(RecordState state, std::uint64_t version) {
  state.checksum = state_checksum(state, version);
  return std::string(bytes_of(state));
}

bool may_be_corrupt_namespace(std::span<const std::byte> cells, std::uint64_t offset) {
  const auto& head = *reinterpret_cast<const RecordHead*>(cells.data());
  if (head.type == RecordType::kObject && head.piece_count > 0) return false;
  if (head.marker != 'R' || head.key_bytes > kMaxNamespaceBytes) return true;
  const std::size_t in_first_sector = kSectorBytes - (offset % kSectorBytes);
  if (record_bytes(0, head.key_bytes, 0) <= in_first_sector) return true;
  return in_first_sector < cells.size() && cells[in_first_sector] == std::byte{kContinuation};
}

std::optional<Record> Record::parse(std::span<std::byte> cells) {
  const Record record(reinterpret_cast<const RecordHead*>(cells.data()));
  const RecordHead& head = record.head();
  const std::size_t stored = record.stored_bytes();
  if (head.marker != 'R' || stored > cells.size() ||
      head.state.checksum != state_checksum(head.state, head.version)) {
    return std::nullopt;
  }
  // Join the cells in a copy, because after a bad checksum the scan must find them unchanged.
  std::vector<std::byte> joined;
  for (std::size_t at = 0; stored > kCellBytes && at < stored; at += kCellBytes) {
    if (at > 0 && cells[at] != std::byte{kContinuation}) return std::nullopt;
    const std::span<const std::byte> cell = cells.subspan(at, kCellBytes).subspan(at > 0 ? 1 : 0);
    joined.insert(joined.end(), cell.begin(), cell.end());
  }
  const std::span<const std::byte> whole = joined.empty() ? cells : std::span(joined);
  if (head.checksum != record_checksum(whole.first(joined_bytes(head)))) return std::nullopt;
  std::ranges::copy(joined, cells.begin());
  if (is_valid(record)) return record;
  std::ranges::fill(cells.first(stored), std::byte{0});
  return std::nullopt;
}

}  // namespace tiffin::disk
