// Encodes and decodes packs, the S3 objects that hold blocks. docs/reference/formats.md specifies
// them. A pack is immutable, and has blocks of one epoch of one namespace.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "util/namespaces.h"
#include "util/sizes.h"

namespace tiffin::object_store {

inline constexpr std::string_view kPacksFolder = "v1/packs/";
inline constexpr std::uint32_t kMaxPackBlocks = 8192;
inline constexpr std::uint64_t kMaxPackBytes = 64 * kMiB;  // Its last block may go beyond this.
inline constexpr std::uint64_t kMaxBlockBytes = 256 * kMiB;

using BlockKey = std::array<char, 16>;
inline std::string_view view_of(const BlockKey& key) { return {key.data(), key.size()}; }

// A cryptographic digest of a namespace's name, in hexadecimal.
using NamespaceDigest = std::string;
NamespaceDigest digest_of(std::string_view namespace_name);
// The name of the set's marker. For a single namespace it is that namespace's digest.
NamespaceDigest marker_of(const NamespaceSet& namespaces);

// A namespace between two invalidations.
struct NamespaceEpoch {
  NamespaceDigest digest;
  std::uint64_t epoch = 0;  // 0 until the first invalidation.

  auto operator<=>(const NamespaceEpoch&) const = default;
};

// Hashes the keys of one epoch of a namespace, for the index and as the seeds of checksums.
class Fingerprinter {
 public:
  explicit Fingerprinter(const NamespaceEpoch& scope);
  std::uint64_t operator()(const BlockKey& key) const;

 private:
  std::uint64_t seed_;
};

// Newer packs sort first, so that a listing starts with them.
struct PackName {
  // Returns nothing for a name that format() would not make.
  static std::optional<PackName> parse(std::string_view text);
  std::string format() const;
  // The size of the header and the table, with which the pack starts.
  std::uint64_t head_bytes() const;

  std::uint64_t unix_ms = 0;
  NamespaceEpoch scope;
  std::uint32_t blocks = 0;
  std::uint64_t random = 0;
};

// The records follow the table without gaps, in its order.
struct TableEntry {
  BlockKey key;
  std::uint32_t size;
  std::uint32_t record_bytes;
};

// Returns nothing unless `head` is intact, and belongs to a pack of this name and size.
std::optional<std::vector<TableEntry>> parse_table(std::string_view head, const PackName& name,
                                                   std::uint64_t pack_bytes);
// Returns the name of the namespace, for a head that parse_table() has accepted.
std::string namespace_in(std::string_view head);

struct Block {
  BlockKey key{};
  std::optional<BlockKey> parent;
  std::uint64_t size = 0;
  unsigned element_bytes = 1;
};

// Reads a record's unverified description. Returns nothing if it is too short to have one.
std::optional<Block> describe_record(std::string_view record);
// Returns whether `value` now holds the verified bytes of the block with this fingerprint, which
// also verifies the description. describe_record() must have accepted the record.
bool decode_record(std::string_view record, std::uint64_t fingerprint, std::span<std::byte> value);

class PackBuilder {
 public:
  // At most `max_blocks` may be added, whose sizes add up to at most `max_bytes`.
  PackBuilder(std::string_view namespace_name, NamespaceEpoch scope, std::size_t max_blocks,
              std::uint64_t max_bytes);

  void add(const Block& block, std::span<const std::byte> value);
  const std::vector<TableEntry>& table() const { return table_; }
  // Returns the whole pack, which stays valid as long as the builder.
  std::string_view finish();

 private:
  std::string namespace_name_;
  NamespaceEpoch scope_;
  Fingerprinter fingerprint_;
  std::vector<TableEntry> table_;
  std::size_t records_start_;  // Leaves space for the largest table.
  std::size_t end_ = records_start_;
  std::unique_ptr<std::byte[]> buffer_;
};

}  // namespace tiffin::object_store
