// Defragments the arena by moving objects that are not being read or written. This lets a large
// value fit whenever enough bytes are free, without evicting out of the policy's order.
#pragma once

#include <cstddef>
#include <cstdint>

#include "storage/store/catalog.h"

namespace tiffin::store {

class Compactor {
 public:
  struct SweepResult {
    memory::ExtentId hole = memory::kNoExtent;
    bool eviction_could_help = false;
  };

  Compactor(Catalog& catalog, shm::Writer& index, memory::Allocator& allocator, std::byte* arena)
      : catalog_(catalog), index_(index), allocator_(allocator), arena_(arena) {}

  // Moves a large hole's neighbours into other holes until it reaches `size`, or returns kNoExtent.
  // The work is proportional to `size`.
  memory::ExtentId grow_hole(std::uint64_t size);

  // Slides objects towards the arena's start until a hole reaches `size`. This may visit every
  // object, so it is the last resort.
  SweepResult sweep(std::uint64_t size);

  std::uint64_t moved_bytes() const { return moved_bytes_; }

 private:
  bool evacuate(memory::ExtentId extent, memory::ExtentId& hole);
  bool slide(memory::ExtentId extent, memory::ExtentId& hole);
  bool lock_for_move(Slot slot);
  void move_bytes(Slot slot, memory::ExtentId to);

  Catalog& catalog_;
  const ObjectTable& objects_ = catalog_.objects();
  shm::Writer& index_;
  memory::Allocator& allocator_;
  std::byte* arena_;
  std::uint64_t moved_bytes_ = 0;
};

}  // namespace tiffin::store
