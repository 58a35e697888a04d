#include "store/loader.h"

namespace tiffin::store {
namespace {

constexpr std::size_t kMaxAheadObjects = 65536;
// For each drive: read-ahead stops here, so that a read which a client waits for is not far back.
constexpr std::uint64_t kMaxAheadReadingBytes = 32 * kMiB;

}  // namespace

Presence Loader::fetch(Slot slot, bool start, NumaNodeId preferred) {
  if (!catalog_.has_value(slot)) return Presence::kLost;
  const Object& object = catalog_[slot];
  if (object.loading) return Presence::kComing;
  if (object.in_memory()) return Presence::kInMemory;
  const std::uint64_t size = catalog_.size_of(slot);
  if (object.copy != DiskCopy::kWritten || footprint(size) > memory_bytes_) return Presence::kLost;
  if (!start) return Presence::kNoRoom;

  if (preferred == kAnyNumaNode) preferred = object.preferred_numa_node;
  catalog_.set_preferred_numa_node(slot, preferred);
  const std::uint64_t version = ledger_[slot].version;
  const memory::ExtentId hole = evictor_.make_room(footprint(size), preferred, [] { return true; });
  // Making room frees invalidated objects, and this may be one.
  if (ledger_[slot].version != version) return Presence::kLost;
  if (hole == memory::kNoExtent) return Presence::kNoRoom;
  catalog_.begin_load(slot, placement_.take(hole, footprint(size), preferred));
  drives_[ledger_[slot].drive]->add(disk::Direction::kRead,
                                    ledger_.move_of(slot, catalog_.bytes_of(slot)));
  reading_bytes_ += size;
  return Presence::kComing;
}

void Loader::read_ahead(Slot slot) {
  if (fetch(slot, false) != Presence::kNoRoom || ahead_.size() >= kMaxAheadObjects) return;
  const std::uint64_t size = catalog_.size_of(slot);
  if (!ahead_.empty() && ahead_bytes_ + reading_bytes_ + size > memory_bytes_ / 2) return;
  ahead_.push_back({slot, ledger_[slot].version, size});
  ahead_bytes_ += size;
}

void Loader::on_read(const disk::Moved& moved) {
  reading_bytes_ -= catalog_.size_of(moved.tag);
  ++(moved.ok ? promotions_ : errors_);
  catalog_.end_load(moved.tag, moved.ok);
}

void Loader::advance() {
  while (!ahead_.empty() && reading_bytes_ < kMaxAheadReadingBytes * drives_.size()) {
    const Ahead next = ahead_.front();
    ahead_.pop_front();
    ahead_bytes_ -= next.size;
    if (ledger_[next.slot].version == next.version && fetch(next.slot, true) == Presence::kNoRoom) {
      ahead_.clear();
      ahead_bytes_ = 0;
    }
  }
}

}  // namespace tiffin::store
