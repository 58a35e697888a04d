// The bytes on a drive. docs/formats.md has the specification.
//
// A record is erased in place, so there are no tombstones: damage to a file can lose an object, but
// can never bring one back.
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

inline constexpr std::uint32_t kFormatVersion = 2;
inline constexpr std::string_view kRecordsName = "tiffin.records";
inline constexpr std::string_view kPayloadsName = "tiffin.payloads";

// The unit of payload I/O and allocation. Each file's first page is its header.
inline constexpr std::uint64_t kPageBytes = 4096;
// Values up to this size share pages.
inline constexpr std::uint64_t kMaxPackedBytes = kPageBytes / 2;
// The most that a drive writes whole or not at all.
inline constexpr std::uint64_t kSectorBytes = 512;
inline constexpr std::size_t kCellBytes = 128;
inline constexpr std::size_t kMaxPieces = 64;

std::uint64_t checksum(std::span<const std::byte> bytes);

// Both files of a drive start with it. It lies within one sector, so it is never torn. `magic`,
// `format` and `sum` keep their places in every format.
struct Header {
  std::string_view cluster_name() const;
  bool has_member(std::uint32_t id) const;

  std::array<char, 8> magic{'T', 'I', 'F', 'F', 'I', 'N', 'K', 'V'};
  std::uint32_t format = kFormatVersion;
  std::uint32_t identity = 0;  // The node's in a cluster, from when it first joined one.
  // A node stamps all its drives when it starts, so that an older copy of one is known by its
  // stamp.
  std::uint64_t run_count = 0;
  std::uint64_t run = 0;
  std::uint64_t next_run = 0;  // Announced on all drives before any of them has it as `run`.
  std::uint64_t budget_day = 0;
  std::uint64_t budget_spent = 0;
  std::uint64_t sum = 0;

  // Format 1 ends here.
  std::uint64_t set = 0;       // Random, and the same on all drives of a node.
  std::uint32_t drive = 0;     // Random, and never 0.
  std::uint8_t joining = 0;    // It was empty, and the start that adds it has not finished.
  std::uint8_t detached = 0;   // An operator has released the set from its cluster.
  std::uint8_t ran_alone = 0;  // A lone node has served from it since it was last a member.
  std::uint8_t unused = 0;
  std::array<char, 128> cluster{};                 // Its name, and then zeros.
  std::array<std::uint32_t, kMaxDisks> members{};  // The set's drives, and then zeros.
  std::uint64_t whole_sum = 0;
};
static_assert(sizeof(Header) == 472 && sizeof(Header) <= kSectorBytes);

// Of a header of any other format, these two handle only the fields of format 1.
std::string encode(Header header);
std::optional<Header> decode_header(std::span<const std::byte> bytes);

struct Piece {
  std::uint64_t offset;
  std::uint64_t bytes;
};

enum class RecordType : std::uint8_t { kObject = 1, kNamespace = 2 };

// The part of a record that is rewritten in place. It has a checksum of its own.
struct RecordState {
  std::uint64_t soft_until_ms = 0;  // Since 1970.
  Pin pin = Pin::kNone;
  std::uint8_t sealed = 0;        // Its whole commit group had been durable.
  std::uint8_t extra_copies = 0;  // Those that a cluster keeps beside the first.
  std::uint8_t hidden = 0;        // It is kept, but not served.
  std::uint32_t sum = 0;
};

// The start of a record. Its pieces, its key and its parent's key follow. A named object has no
// parent; in a cluster, its 8-byte version there stands in that place.
struct RecordHead {
  std::uint8_t marker = 'R';
  RecordType type = RecordType::kObject;
  KeyKind kind = KeyKind::kNamed;
  std::uint8_t piece_count = 0;
  std::uint16_t key_bytes = 0;
  std::uint16_t parent_bytes = 0;
  std::uint64_t sum = 0;
  RecordState state;
  std::uint64_t version = 0;  // Orders all writes of a node. Never 0.
  std::uint64_t epoch = 0;    // The version of its namespace's record.
  std::uint64_t group = 0;    // Its commit group, or 0.
  std::uint64_t size = 0;
  std::uint64_t payload_sum = 0;
};
static_assert(sizeof(RecordHead) == 72);
inline constexpr std::size_t kStateOffset = offsetof(RecordHead, state);

// In whole cells.
std::size_t record_bytes(std::size_t pieces, std::size_t key_bytes, std::size_t parent_bytes);

// Fills in the head's lengths and checksums.
std::string encode(RecordHead head, std::span<const Piece> pieces, std::string_view key,
                   std::string_view parent);
std::string encode(RecordState state, std::uint64_t version);

// For cells that start no valid record. False if they are what is left of an object's record, or of
// a write that a loss of power cut between two sectors. `offset` is their place in the file.
bool may_be_damaged_namespace(std::span<const std::byte> cells, std::uint64_t offset);

// A valid record, inside the buffer that was scanned.
class Record {
 public:
  // Checks the record that starts `cells`, and joins its cells in place.
  static std::optional<Record> parse(std::span<std::byte> cells);

  const RecordHead& head() const { return *head_; }
  std::span<const Piece> pieces() const {
    return {reinterpret_cast<const Piece*>(head_ + 1), head_->piece_count};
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
