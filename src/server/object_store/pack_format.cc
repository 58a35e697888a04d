#include "server/object_store/pack_format.h"

#include <fmt/format.h>
#include <openssl/sha.h>

#include <algorithm>
#include <charconv>
#include <cstring>

#include "tiffin/types.h"
#include "util/kernels/compression.h"
#include "util/kernels/hash.h"

namespace tiffin::object_store {
namespace {

constexpr std::uint64_t kLastUnixMs = (std::uint64_t{1} << 48U) - 1;
constexpr std::array<char, 8> kMagic{'T', 'I', 'F', 'F', 'I', 'N', 'P', 'K'};
constexpr std::uint32_t kVersion = 1;

struct PackHeader {
  std::array<char, 8> magic = kMagic;
  std::uint64_t checksum = 0;  // Of the rest of the header, and of the table.
  std::uint32_t version = kVersion;
  std::uint32_t blocks = 0;
  std::uint64_t epoch = 0;
  std::uint8_t namespace_bytes = 0;
  std::array<char, kMaxNamespaceBytes> namespace_name{};
};
constexpr std::size_t kChecksummedFrom = offsetof(PackHeader, version);

struct RecordHeader {
  std::uint64_t checksum = 0;  // Of the rest of the header, and of the uncompressed value.
  BlockKey key{};
  BlockKey parent{};
  std::uint32_t size = 0;
  std::uint8_t element_bytes = 1;
  std::uint8_t has_parent = 0;
  std::uint8_t is_compressed = 0;
  std::uint8_t unused = 0;
};
static_assert(sizeof(PackHeader) == 288 && sizeof(TableEntry) == 24 && sizeof(RecordHeader) == 48);

std::span<const std::byte> bytes_of(std::string_view text) {
  return std::as_bytes(std::span(text));
}

template <class Header>
Header read_header(std::string_view bytes) {
  Header header;
  std::memcpy(&header, bytes_of(bytes).data(), sizeof header);
  return header;
}

std::uint64_t checksum_of(const RecordHeader& header, std::uint64_t fingerprint,
                          std::span<const std::byte> value) {
  const auto rest = std::as_bytes(std::span(&header, 1)).subspan(sizeof header.checksum);
  return kernels::hash(value, kernels::hash(rest, fingerprint));
}

std::uint64_t hex_at(std::string_view text, std::size_t first, std::size_t digits) {
  std::uint64_t value = 0;
  std::from_chars(&text[first], &text[first] + digits, value, 16);
  return value;
}

}  // namespace

NamespaceDigest digest_of(std::string_view namespace_name) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  ::SHA256(reinterpret_cast<const unsigned char*>(namespace_name.data()), namespace_name.size(),
           digest.data());
  return fmt::format("{:02x}", fmt::join(std::span(digest).first(16), ""));
}

NamespaceDigest marker_of(const NamespaceSet& namespaces) {
  const std::string suffix = namespaces.suffix();
  if (suffix.empty()) return digest_of(namespaces.name);
  return "set-" + digest_of(suffix + '\n' + namespaces.name);
}

std::string namespace_in(std::string_view head) {
  const auto header = read_header<PackHeader>(head);
  return {header.namespace_name.data(), header.namespace_bytes};
}

Fingerprinter::Fingerprinter(const NamespaceEpoch& scope)
    : seed_(kernels::hash(bytes_of(scope.digest), scope.epoch)) {}

std::uint64_t Fingerprinter::operator()(const BlockKey& key) const {
  return kernels::hash(bytes_of(view_of(key)), seed_);
}

std::optional<PackName> PackName::parse(std::string_view text) {
  constexpr std::size_t kLength = 12 + 1 + 32 + 1 + 16 + 1 + 4 + 1 + 16;
  if (text.size() != kLength) return std::nullopt;
  PackName name{kLastUnixMs - hex_at(text, 0, 12),
                {fmt::format("{:016x}{:016x}", hex_at(text, 13, 16), hex_at(text, 29, 16)),
                 hex_at(text, 46, 16)},
                static_cast<std::uint32_t>(hex_at(text, 63, 4)),
                hex_at(text, 68, 16)};
  if (name.format() != text || name.blocks == 0 || name.blocks > kMaxPackBlocks)
    return std::nullopt;
  return name;
}

std::string PackName::format() const {
  return fmt::format("{:012x}-{}-{:016x}-{:04x}-{:016x}", kLastUnixMs - unix_ms, scope.digest,
                     scope.epoch, blocks, random);
}

std::uint64_t PackName::head_bytes() const {
  return sizeof(PackHeader) + (blocks * sizeof(TableEntry));
}

std::optional<std::vector<TableEntry>> parse_table(std::string_view head, const PackName& name,
                                                   std::uint64_t pack_bytes) {
  if (head.size() != name.head_bytes() || pack_bytes > UINT32_MAX) return std::nullopt;
  const auto header = read_header<PackHeader>(head);
  if (header.magic != kMagic || header.version != kVersion || header.blocks != name.blocks ||
      header.checksum != kernels::hash(bytes_of(head.substr(kChecksummedFrom)), 0) ||
      header.epoch != name.scope.epoch ||
      digest_of({header.namespace_name.data(), header.namespace_bytes}) != name.scope.digest) {
    return std::nullopt;
  }
  std::vector<TableEntry> table(name.blocks);
  std::memcpy(table.data(), &head[sizeof header], table.size() * sizeof(TableEntry));
  std::uint64_t end = head.size();
  for (const TableEntry& entry : table) {
    if (entry.size > kMaxBlockBytes || entry.record_bytes <= sizeof(RecordHeader) ||
        entry.record_bytes > sizeof(RecordHeader) + entry.size) {
      return std::nullopt;
    }
    end += entry.record_bytes;
  }
  if (end != pack_bytes) return std::nullopt;
  return table;
}

std::optional<Block> describe_record(std::string_view record) {
  if (record.size() <= sizeof(RecordHeader)) return std::nullopt;
  const auto header = read_header<RecordHeader>(record);
  return Block{header.key, header.has_parent != 0 ? std::optional(header.parent) : std::nullopt,
               header.size, header.element_bytes};
}

bool decode_record(std::string_view record, std::uint64_t fingerprint, std::span<std::byte> value) {
  const auto header = read_header<RecordHeader>(record);
  const std::span<const std::byte> stored = bytes_of(record.substr(sizeof header));
  if (header.is_compressed != 0) {
    if (!kernels::decompress(stored, value)) return false;
  } else {
    if (stored.size() != value.size()) return false;
    std::memcpy(value.data(), stored.data(), value.size());
  }
  return header.checksum == checksum_of(header, fingerprint, value);
}

PackBuilder::PackBuilder(std::string_view namespace_name, NamespaceEpoch scope,
                         std::size_t max_blocks, std::uint64_t max_bytes)
    : namespace_name_(namespace_name),
      scope_(std::move(scope)),
      fingerprint_(scope_),
      records_start_(sizeof(PackHeader) + (max_blocks * sizeof(TableEntry))),
      buffer_(std::make_unique_for_overwrite<std::byte[]>(
          records_start_ + (max_blocks * sizeof(RecordHeader)) + max_bytes)) {}

void PackBuilder::add(const Block& block, std::span<const std::byte> value) {
  const std::span stored(&buffer_[end_ + sizeof(RecordHeader)], value.size());
  const std::optional<std::size_t> compressed =
      kernels::compress(value, block.element_bytes, stored);
  if (!compressed) std::memcpy(stored.data(), value.data(), value.size());
  RecordHeader header{.key = block.key,
                      .parent = block.parent.value_or(BlockKey{}),
                      .size = static_cast<std::uint32_t>(value.size()),
                      .element_bytes = static_cast<std::uint8_t>(block.element_bytes),
                      .has_parent = static_cast<std::uint8_t>(block.parent.has_value()),
                      .is_compressed = static_cast<std::uint8_t>(compressed.has_value())};
  header.checksum = checksum_of(header, fingerprint_(block.key), value);
  std::memcpy(&buffer_[end_], &header, sizeof header);
  const std::size_t record_bytes = sizeof header + compressed.value_or(value.size());
  table_.push_back({block.key, header.size, static_cast<std::uint32_t>(record_bytes)});
  end_ += record_bytes;
}

std::string_view PackBuilder::finish() {
  PackHeader header{.blocks = static_cast<std::uint32_t>(table_.size()),
                    .epoch = scope_.epoch,
                    .namespace_bytes = static_cast<std::uint8_t>(namespace_name_.size())};
  std::ranges::copy(namespace_name_, header.namespace_name.begin());
  const auto table = std::as_bytes(std::span(table_));
  const std::size_t start = records_start_ - table.size() - sizeof header;
  const std::span head(&buffer_[start], records_start_ - start);
  std::memcpy(head.data(), &header, sizeof header);
  std::ranges::copy(table, &head[sizeof header]);
  header.checksum = kernels::hash(head.subspan(kChecksummedFrom), 0);
  std::memcpy(head.data(), &header, sizeof header);
  return {reinterpret_cast<const char*>(head.data()), end_ - start};
}

}  // namespace tiffin::object_store
