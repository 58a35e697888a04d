// The memory that holds all payloads, and nothing else.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <thread>

#include "base/shared_memory.h"

namespace tiffin::memory {

class Arena {
 public:
  // Usable at once. A background thread faults it in, on huge pages where the host allows.
  static Result<std::unique_ptr<Arena>> create(std::uint64_t size,
                                               std::optional<unsigned> numa_node = {});
  explicit Arena(SharedMemory memory) : memory_(std::move(memory)) {}
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  const Fd& file() const { return memory_.file; }
  std::byte* data() const { return memory_.mapping.data(); }
  std::uint64_t size() const { return memory_.mapping.size(); }
  std::uint64_t prefaulted_bytes() const { return prefaulted_bytes_; }
  std::uint64_t huge_page_bytes() const { return huge_page_bytes_; }

 private:
  void prefault();

  SharedMemory memory_;
  std::atomic<std::uint64_t> prefaulted_bytes_ = 0;
  std::atomic<std::uint64_t> huge_page_bytes_ = 0;
  std::atomic<bool> stopping_ = false;
  std::thread prefaulter_;
};

}  // namespace tiffin::memory
