#include "storage/store/compression_queue.h"

#include <algorithm>

namespace tiffin::store {

bool CompressionQueue::add(Slot slot) {
  const std::uint64_t size = objects_.size_of(slot);
  Item item{.slot = slot, .buffer = {}, .is_ready = !is_worth_compressing(size)};
  if (!item.is_ready) {
    item.buffer = buffers_->acquire(size);
    if (!item.buffer) return false;
    threads_.add({slot, disk::Direction::kWrite, objects_.bytes_of(slot), item.buffer.bytes(),
                  objects_[slot].element_bytes()});
  }
  items_.emplace(disk_index_[slot].version, std::move(item));
  bytes_ += size;
  return true;
}

// While no drive takes writes, as when the day's budget is spent, the CPU's work would be wasted.
bool CompressionQueue::is_worth_compressing(std::uint64_t size) const {
  return size > disk::kPageBytes && size <= disk::kMaxCompressedValueBytes &&
         std::ranges::any_of(drives_, [&](const auto& drive) {
           return drive->is_healthy() && drive->budget_allows(size);
         });
}

void CompressionQueue::on_compressed(const disk::CodecResult& result) {
  Item& item = items_.at(disk_index_[result.tag].version);
  item.result = result;
  item.is_ready = true;
  if (result.compressed_bytes == 0) item.buffer = {};
}

const CompressionQueue::Item* CompressionQueue::ready() const {
  return !items_.empty() && items_.begin()->second.is_ready ? &items_.begin()->second : nullptr;
}

CompressionQueue::Item CompressionQueue::pop() {
  Item item = std::move(items_.extract(items_.begin()).mapped());
  bytes_ -= objects_.size_of(item.slot);
  return item;
}

}  // namespace tiffin::store
