// What a connection keeps for its calls with buffers on a GPU.
#pragma once

#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "gpu/direct_reader.h"

namespace tiffin::client {

class GpuLink {
 public:
  // Lets every GPU reach the arena. The first call takes time in proportion to its size.
  Status pin(gpu::Device& device, std::span<std::byte> arena) {
    const std::scoped_lock lock(mutex_);
    if (arena_) return {};
    TIFFIN_LET(pinned, device.pin(arena));
    arena_ = std::move(pinned);
    return {};
  }

  // Null while kMaxReaders are in use, and for good once direct reads have failed.
  std::unique_ptr<gpu::DirectReader> take_reader(gpu::Device& device);
  // `outcome` is that of its use.
  void put_back(std::unique_ptr<gpu::DirectReader> reader, const Status& outcome);
  // Why direct reads were given up, if they were.
  Status direct_status();

 private:
  static constexpr std::size_t kMaxReaders = 2;

  std::mutex mutex_;
  gpu::Held arena_;
  std::vector<std::unique_ptr<gpu::DirectReader>> idle_readers_;
  std::size_t busy_readers_ = 0;
  Status direct_status_;
};

}  // namespace tiffin::client
