#include "storage/store/compressed_reads.h"

namespace tiffin::store {

void CompressedReads::start(Slot slot, bool no_merge) {
  waiting_[disk_index_[slot].drive].push_back({slot, no_merge});
  start_waiting(disk_index_[slot].drive);
}

void CompressedReads::decompress(Slot slot) {
  threads_.add({slot, disk::Direction::kRead, objects_.bytes_of(slot), buffers_.at(slot).bytes()});
}

void CompressedReads::end(Slot slot) {
  buffers_.erase(slot);
  start_waiting(disk_index_[slot].drive);
}

void CompressedReads::start_waiting(std::size_t drive) {
  for (std::deque<Waiting>& waiting = waiting_[drive]; !waiting.empty(); waiting.pop_front()) {
    const auto [slot, no_merge] = waiting.front();
    disk::BufferPool::Buffer buffer =
        drives_[drive]->read_buffers().acquire(disk_index_[slot].compressed_bytes);
    if (!buffer) return;
    disk::IoRequest request = disk_index_.request_for(slot, buffer.bytes());
    request.no_merge = no_merge;
    drives_[drive]->add(disk::Direction::kRead, std::move(request));
    buffers_.emplace(slot, std::move(buffer));
  }
}

}  // namespace tiffin::store
