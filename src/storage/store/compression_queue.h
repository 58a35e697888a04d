// The objects that have left the WriteBacklog's queue to be compressed, and have no disk space yet.
// They leave in the order of their versions, so a parent still gets its space before its child.
// Objects that are not to be compressed pass through too, to keep their place.
#pragma once

#include <map>

#include "storage/disk/buffer_pool.h"
#include "storage/disk/codec_threads.h"
#include "storage/store/disk_index.h"

namespace tiffin::store {

class CompressionQueue {
 public:
  struct Item {
    Slot slot;
    disk::BufferPool::Buffer buffer;  // Once it is ready, empty unless the value has shrunk.
    disk::CodecResult result{};
    bool is_ready = false;
  };

  CompressionQueue(const ObjectTable& objects, const DiskIndex& disk_index, const Drives& drives,
                   disk::CodecThreads& threads)
      : objects_(objects), disk_index_(disk_index), drives_(drives), threads_(threads) {}

  void enable(disk::BufferPool& buffers) { buffers_ = &buffers; }
  bool is_enabled() const { return buffers_ != nullptr; }

  // Returns false if there is no buffer for it now. Its memory must stay in place until pop().
  bool add(Slot slot);
  void on_compressed(const disk::CodecResult& result);
  // Returns the oldest object if it is ready to be written, and otherwise null.
  const Item* ready() const;
  Item pop();
  // Whether the oldest object is being compressed, so that a completion will follow soon.
  bool is_busy() const { return !items_.empty() && ready() == nullptr; }

  std::size_t size() const { return items_.size(); }
  std::uint64_t bytes() const { return bytes_; }
  // UINT64_MAX if it is empty.
  std::uint64_t oldest_version() const {
    return items_.empty() ? UINT64_MAX : items_.begin()->first;
  }

 private:
  bool is_worth_compressing(std::uint64_t size) const;

  const ObjectTable& objects_;
  const DiskIndex& disk_index_;
  const Drives& drives_;
  disk::CodecThreads& threads_;
  disk::BufferPool* buffers_ = nullptr;
  std::map<std::uint64_t, Item> items_;  // By DiskIndex::Copy::version.
  std::uint64_t bytes_ = 0;
};

}  // namespace tiffin::store
