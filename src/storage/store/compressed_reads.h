// Reads compressed values into their drive's buffers, and has them decompressed into the arena. A
// read waits for a buffer, in order of arrival, so a hung drive delays no other drive's reads.
#pragma once

#include <deque>
#include <unordered_map>

#include "storage/disk/codec_threads.h"
#include "storage/store/disk_index.h"

namespace tiffin::store {

class CompressedReads {
 public:
  CompressedReads(const ObjectTable& objects, DiskIndex& disk_index, const Drives& drives,
                  disk::CodecThreads& threads)
      : objects_(objects), disk_index_(disk_index), drives_(drives), threads_(threads) {}

  // The object must be loading. These are the three steps of one attempt.
  void start(Slot slot, bool no_merge);
  // Call it if the drive has read the bytes. A disk::CodecResult follows.
  void decompress(Slot slot);
  void end(Slot slot);

 private:
  struct Waiting {
    Slot slot;
    bool no_merge;
  };

  void start_waiting(std::size_t drive);

  const ObjectTable& objects_;
  DiskIndex& disk_index_;
  const Drives& drives_;
  disk::CodecThreads& threads_;
  std::unordered_map<std::size_t, std::deque<Waiting>> waiting_;  // By drive.
  std::unordered_map<Slot, disk::BufferPool::Buffer> buffers_;
};

}  // namespace tiffin::store
