// Reads a drive's headers and records, without its payloads, to find out what it holds.
#pragma once

#include <cstdint>
#include <string>
#include <unordered_set>
#include <vector>

#include "storage/disk/file.h"
#include "storage/disk/format.h"

namespace tiffin::disk {

struct RecoveryScan {
  // Changes nothing on disk. Fails if the drive has a newer format or no header can be read. Either
  // file may be null.
  static Result<RecoveryScan> run(const std::string& folder, File* records, File* payloads);

  std::uint64_t offset_of(const Record& record) const {
    return static_cast<std::uint64_t>(reinterpret_cast<const std::byte*>(&record.head()) -
                                      buffer.bytes().data());
  }

  // The versions of the namespace records. Objects refer to them in `epoch`.
  std::unordered_set<std::uint64_t> namespace_epochs() const;

  template <class Condition>
  void drop_if(Condition condition) {
    std::erase_if(records, [&](const Record& record) {
      if (!condition(record)) return false;
      dropped.push_back({offset_of(record), record.stored_bytes()});
      return true;
    });
  }

  std::optional<Header> header;  // From whichever file has a valid one.
  // If set, starting could lose a recoverable hard pin, so `dropped` must not be erased.
  std::string refusal_reason;
  std::vector<Record> records;      // In file order. Their payloads do not overlap.
  std::vector<Piece> dropped;       // The ranges of the records file that must be erased.
  std::uint64_t corrupt_count = 0;  // Headers and records that are invalid or lack a payload.
  PageBuffer buffer;
};

Error no_store_error(std::string_view folder);

enum class ValueState : std::uint8_t { kValid, kCorrupt, kUnreadable };

// Reads a record's value, decompresses it if need be, and verifies it. `buffer` grows as needed.
ValueState verify_value(File& payloads, const Record& record, PageBuffer& buffer);

}  // namespace tiffin::disk
