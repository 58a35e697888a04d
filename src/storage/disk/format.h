// Encodes and decodes the disk format, which docs/reference/formats.md specifies.
//
// A record is deleted by zeroing it in place, not by a tombstone. So corruption can lose an object
// but can never resurrect one.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tiffin/node.h"
#include "tiffin/types.h"

namespace tiffin::disk {

inline constexpr std::uint32_t kFormatVersion = 3;
inline constexpr std::string_view kRecordsName = "tiffin.records";
inline constexpr std::string_view kPayloadsName = "tiffin.payloads";

// The unit of payload I/O and allocation. Each file's first page is its header.
inline constexpr std::uint64_t kPageBytes = 4096;
// Values up to this size share pages.
inline constexpr std::uint64_t kMaxPackedBytes = kPageBytes / 2;
// The largest write that a drive is assumed to perform atomically.
inline constexpr std::uint64_t kSectorBytes = 512;
inline constexpr std::size_t kCellBytes = 128;  // The unit of allocation in the records file.
inline constexpr std::size_t kMaxPieces = 64;
// A larger value is never compressed, which bounds the buffers that reads and writes need.
inline constexpr std::uint64_t kMaxCompressedValueBytes = std::uint64_t{64} << 20U;

constexpr std::uint64_t page_start(std::uint64_t offset) { return offset - (offset % kPageBytes); }
std::uint64_t checksum(std::span<const std::byte> bytes);

// The header at the start of both files of a drive. It fits in one sector, so it is never torn.
// `magic`, `format` and `prefix_checksum` have the same offsets in every format.
struct Header {
  std::string_view cluster_name() const;
  bool has_member(std::uint32_t id) const;

  std::array<char, 8> magic{'T', 'I', 'F', 'F', 'I', 'N', 'K', 'V'};
  std::uint32_t format = kFormatVersion;
  std::uint32_t identity = 0;  // The node's id in a cluster, assigned when it first joins one.
  // Each start of the node writes a new run id to all drives, which exposes a stale copy of one.
  std::uint64_t run_count = 0;
  std::uint64_t run_id = 0;
  std::uint64_t next_run_id = 0;   // Written to all drives before it becomes `run_id` on any.
  std::uint64_t budget_day = 0;    // The day of the write budget, counted from 1970.
  std::uint64_t budget_spent = 0;  // The bytes written on that day.
  std::uint64_t prefix_checksum = 0;

  // Format 1 ends here.
  std::uint64_t set_id = 0;    // Random, and the same on all drives of a node.
  std::uint32_t drive_id = 0;  // Random, and never 0.
  std::uint8_t joining = 0;    // The drive is new, and the start-up that adds it has not finished.
  std::uint8_t detached = 0;   // An operator has released the set from its cluster.
  // A standalone node has served from it since it was last in a cluster.
  std::uint8_t ran_standalone = 0;
  // No record on this drive is a hard-pinned block's. Only the records file's copy is kept current.
  std::uint8_t has_no_pinned_blocks = 0;
  std::array<char, 128> cluster{};                 // The cluster's name, padded with zeros.
  std::array<std::uint32_t, kMaxDisks> members{};  // The set's drive ids, padded with zeros.
  std::uint64_t full_checksum = 0;
};
static_assert(sizeof(Header) == 472 && sizeof(Header) <= kSectorBytes);

// For a format that this release does not know, these two handle only the fields of format 1.
std::string encode(Header header);
std::optional<Header> decode_header(std::span<const std::byte> bytes);

// A byte range of a file. A large value is stored in several.
struct Piece {
  std::uint64_t offset;
  std::uint64_t bytes;
};

std::uint64_t total_bytes(std::span<const Piece> pieces);
// Whether the last page of any piece lies beyond the end of a file of this size.
bool extends_beyond(std::span<const Piece> pieces, std::uint64_t file_size);

enum class RecordType : std::uint8_t { kObject = 1, kNamespace = 2 };

// The part of a record that is rewritten in place. It has a checksum of its own.
struct RecordState {
  // These are Unix times. The put time, in seconds, is 0 if it is unknown.
  std::uint32_t put_time() const;
  std::uint64_t soft_until_ms() const;
  void set_times(std::uint32_t put_time, std::uint64_t soft_until_ms);

  // With the top bit set, the next 31 bits have the put time in seconds since 2020, and the low 32
  // the Unix time in seconds at which a soft pin expires. Otherwise it has only that expiry, in ms.
  std::uint64_t times = 0;
  Pin pin = Pin::kNone;
  std::uint8_t sealed = 0;          // Set once all of its commit group is durable.
  std::uint8_t extra_replicas = 0;  // The replicas that a cluster keeps in addition to the first.
  std::uint8_t hidden = 0;          // The object is stored but not served.
  std::uint32_t checksum = 0;
};

// The fixed-size start of a disk record, followed by its pieces, its key and its parent's key. A
// named object has no parent; in a cluster, that field holds its 8-byte cluster version instead.
struct RecordHead {
  std::uint8_t marker = 'R';
  RecordType type = RecordType::kObject;
  KeyKind kind = KeyKind::kNamed;
  std::uint8_t piece_count = 0;
  std::uint16_t key_bytes = 0;
  std::uint16_t parent_bytes = 0;
  std::uint64_t checksum = 0;
  RecordState state;
  std::uint64_t version = 0;    // Orders all writes of a node. Never 0.
  std::uint64_t epoch = 0;      // The version of its namespace's record.
  std::uint64_t group = 0;      // Its commit group, or 0.
  std::uint64_t size : 48 = 0;  // Of the value, before any compression.
  // These two are 0 in formats 1 and 2.
  std::uint64_t element_bytes_log2 : 8 = 0;
  std::uint64_t is_compressed : 8 = 0;
  std::uint64_t payload_checksum = 0;  // Of the value, before any compression.
};
static_assert(sizeof(RecordHead) == 72);
inline constexpr std::uint64_t kSizeMask = (std::uint64_t{1} << 48U) - 1;
inline constexpr std::size_t kStateOffset = offsetof(RecordHead, state);

// Returns the size of a record on disk, which is a whole number of cells.
std::size_t record_bytes(std::size_t pieces, std::size_t key_bytes, std::size_t parent_bytes);

// Encodes a record, computing the lengths and checksums in `head`.
std::string encode(RecordHead head, std::span<const Piece> pieces, std::string_view key,
                   std::string_view parent);
std::string encode(RecordState state, std::uint64_t version);

// Given cells at file offset `offset` that do not parse, returns whether they may be a corrupt
// namespace record, as opposed to an object's record or a write that a power loss tore.
bool may_be_corrupt_namespace(std::span<const std::byte> cells, std::uint64_t offset);

// A view of a valid record in the buffer that was scanned.
class Record {
 public:
  // Validates the record at the start of `cells`, and removes its continuation markers in place.
  static std::optional<Record> parse(std::span<std::byte> cells);

  const RecordHead& head() const { return *head_; }
  bool is_hard_pinned() const { return head_->state.pin == Pin::kHard; }
  std::span<const Piece> pieces() const {
    return {reinterpret_cast<const Piece*>(head_ + 1), head_->piece_count};
  }
  // The bytes in the payload file, which are fewer than the value's size if it is compressed.
  std::uint64_t payload_bytes() const {
    return head_->is_compressed != 0 ? total_bytes(pieces()) : head_->size;
  }
  std::string_view key() const { return {text(), head_->key_bytes}; }
  std::string_view parent() const { return {text() + head_->key_bytes, head_->parent_bytes}; }
  std::size_t stored_bytes() const {
    return record_bytes(head_->piece_count, head_->key_bytes, head_->parent_bytes);
  }

 private:
  explicit Record(const RecordHead* head) : head_(head) {}
  const char* text() const {
    return reinterpret_cast<const char*>(head_ + 1) + pieces().size_bytes();
  }

  const RecordHead* head_;
};

}  // namespace tiffin::disk
