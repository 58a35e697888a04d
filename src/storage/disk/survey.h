// What a drive holds, from its records alone.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "storage/disk/file.h"
#include "storage/disk/format.h"

namespace tiffin::disk {

struct Survey {
  // Changes nothing. Fails if the drive has a newer format, or no header can be read. Either file
  // may be null.
  static Result<Survey> take(const std::string& folder, File* records, File* payloads);

  std::uint64_t offset_of(const Record& record) const {
    return static_cast<std::uint64_t>(reinterpret_cast<const std::byte*>(&record.head()) -
                                      buffer.bytes().data());
  }

  // Moves the records that `condition` picks to `dropped`.
  template <class Condition>
  void drop_if(Condition condition) {
    std::erase_if(records, [&](const Record& record) {
      if (!condition(record)) return false;
      dropped.push_back({offset_of(record), record.stored_bytes()});
      return true;
    });
  }

  std::optional<Header> header;  // From whichever file has it whole.
  // Why a start could lose a hard pin that may yet be saved. `dropped` must then stay as it is.
  std::string doubt;
  std::vector<Record> records;  // In the file's order. No two claim the same payload bytes.
  std::vector<Piece> dropped;   // Parts of the records' file that must be erased.
  std::uint64_t damaged = 0;    // Headers and records that are unreadable, or have no payload.
  PageBuffer buffer;
};

enum class ValueState : std::uint8_t { kExact, kDamaged, kUnreadable };

// Reads a record's value, and compares its checksum. `buffer` grows as needed.
ValueState verify_value(File& payloads, const Record& record, PageBuffer& buffer);

}  // namespace tiffin::disk
