// Turns requests to read or write values into I/O operations. Values that are adjacent on the drive
// are merged into one operation, and large values are split.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "storage/disk/file.h"
#include "storage/disk/format.h"

namespace tiffin::disk {

struct IoRequest {
  std::uint32_t tag = 0;  // Chosen by the caller, and returned in the completion.
  std::span<std::byte> memory;
  std::vector<Piece> pieces;
  bool no_merge = false;  // Keeps a bad sector under an adjacent value from failing this one.
  bool needs_checksum = true;
};

struct IoCompletion {
  std::uint32_t tag;
  Direction direction;
  bool ok;  // The I/O succeeded. The caller must still compare a read's checksum.
  std::uint64_t checksum;
};

// One vectored read or write of whole pages. Aligned pages are transferred directly from or to the
// value's memory; the rest goes through a bounce buffer.
class Operation {
 public:
  // Values that share a page must be passed in the same call.
  static std::vector<std::unique_ptr<Operation>> plan(Direction direction,
                                                      std::vector<IoRequest> requests);

  Operation(Direction direction, std::uint64_t offset)
      : direction_(direction), start_(offset), end_(offset) {}

  Direction direction() const { return direction_; }
  std::uint64_t bytes() const { return end_ - start_; }

  // The remaining functions are for the thread that does the I/O.
  void prepare();
  std::span<iovec> memory_left() { return std::span(memory_).subspan(first_left_); }
  std::uint64_t offset_left() const { return start_ + transferred_; }
  // Accounts for transferred bytes, and returns true if the operation is complete.
  bool advance(std::size_t transferred);
  // Appends a completion for each value that has no other part outstanding.
  void finish(bool ok, std::vector<IoCompletion>& completions);

 private:
  struct Value {
    IoRequest request;
    std::atomic<std::size_t> parts_left = 0;
    std::atomic<bool> failed = false;
  };
  struct Part {
    std::shared_ptr<Value> value;
    std::span<std::byte> memory;
    std::uint64_t offset;
    std::byte* buffered = nullptr;  // Where its unaligned remainder is in the bounce buffer.

    std::size_t direct_bytes() const;
  };

  bool can_append(const Part& part) const;

  Direction direction_;
  std::uint64_t start_;
  std::uint64_t end_;
  std::vector<Part> parts_;
  PageBuffer buffer_;
  std::vector<iovec> memory_;
  std::size_t first_left_ = 0;
  std::uint64_t transferred_ = 0;
};

}  // namespace tiffin::disk
