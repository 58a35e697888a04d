// The copy of one value to another place in the arena, which compaction makes in several steps.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "protocol/shm/layout.h"

namespace tiffin::store {

struct ValueMove {
  // Returns the bytes that it copied.
  std::uint64_t advance(std::uint64_t max_bytes) {
    const std::uint64_t bytes = std::min(max_bytes, left);
    std::memmove(to, from, bytes);
    to += bytes;
    from += bytes;
    left -= bytes;
    return bytes;
  }

  shm::Slot slot = shm::kNoSlot;
  // A slide goes to lower addresses, and may overwrite its own source. So the value cannot be read
  // until it ends. After any other step, the source is still whole.
  bool is_slide = false;
  std::byte* to = nullptr;
  const std::byte* from = nullptr;
  std::uint64_t left = 0;
};

}  // namespace tiffin::store
