// Turns values into I/O: neighbours on the drive are merged, and large values are cut.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "storage/disk/file.h"
#include "storage/disk/format.h"

namespace tiffin::disk {

// One value on its way to or from a drive.
struct Move {
  std::uint32_t tag = 0;  // The caller's name for it.
  std::span<std::byte> memory;
  std::vector<Piece> pieces;
  bool alone = false;  // It is not merged, so a bad sector of a neighbour cannot fail it.
};

struct Moved {
  std::uint32_t tag;
  Direction direction;
  bool ok;  // The I/O worked. A read's bytes may still be wrong.
  std::uint64_t sum;
};

// One vectored read or write of whole pages. Aligned pages of a value move straight from or to
// its memory; the rest goes through a buffer.
class Operation {
 public:
  // Values that share a page must be in one call.
  static std::vector<std::unique_ptr<Operation>> plan(Direction direction, std::vector<Move> moves);

  Operation(Direction direction, std::uint64_t offset)
      : direction_(direction), start_(offset), end_(offset) {}

  Direction direction() const { return direction_; }
  std::uint64_t bytes() const { return end_ - start_; }

  // The rest is for the thread that does the I/O.
  void prepare();
  std::span<iovec> memory_left() { return std::span(memory_).subspan(first_left_); }
  std::uint64_t offset_left() const { return start_ + moved_; }
  // True if that was all.
  bool advance(std::size_t moved);
  // Appends the values of which this was the last part.
  void finish(bool ok, std::vector<Moved>& moved);

 private:
  struct Value {
    Move move;
    std::atomic<std::size_t> parts_left = 0;
    std::atomic<bool> failed = false;
  };
  struct Part {
    std::shared_ptr<Value> value;
    std::span<std::byte> memory;
    std::uint64_t offset;
    std::byte* buffered = nullptr;  // Where what follows its direct bytes is kept.

    std::size_t direct_bytes() const;
  };

  bool takes(const Part& part) const;

  Direction direction_;
  std::uint64_t start_;
  std::uint64_t end_;
  std::vector<Part> parts_;
  PageBuffer buffer_;
  std::vector<iovec> memory_;
  std::size_t first_left_ = 0;
  std::uint64_t moved_ = 0;
};

}  // namespace tiffin::disk
