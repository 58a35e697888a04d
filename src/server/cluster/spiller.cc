#include "server/cluster/spiller.h"

#include <algorithm>

namespace tiffin::cluster {
namespace {

// Waiting puts resume after each step.
constexpr std::uint64_t kSpillStepBytes = 16 * kMiB;
constexpr std::size_t kStepObjects = 1024;
constexpr std::chrono::seconds kSpillStepPatience{3};
constexpr std::chrono::seconds kSpareRest{1};
constexpr std::chrono::milliseconds kPinnedRest{100};

bool is_enough(const Lots& lots, std::uint64_t bytes) {
  return lots.bytes() >= std::min(bytes, kSpillStepBytes) || lots.count() >= kStepObjects;
}

}  // namespace

// With a disk, demotion frees memory, so puts never wait and the disk spills in the background.
bool Spiller::holds_back(std::uint64_t size, std::uint64_t ahead) {
  if (!site_.desk.has_disk()) return !site_.desk.has_room(size) && ask(spare_, size, ahead);
  if (spare_.bytes == 0 && disk_excess() > 0) ask(spare_, size, 0);
  return false;
}

bool Spiller::ask(Demand& demand, std::uint64_t size, std::uint64_t ahead, Time came) {
  const Time now = Clock::now();
  const bool is_resting = now < demand.resting_until && came <= demand.tried_at;
  if (is_resting || site_.peers.view()->size() == 1) return false;
  if (demand.bytes == 0) {
    demand.patient_until = now + kPatience;
    chore_.wake();
  }
  demand.bytes =
      std::max(demand.bytes, footprint(size) + std::min(ahead, site_.desk.capacity() / 8));
  return now < demand.patient_until;
}

std::uint64_t Spiller::disk_excess() const {
  const store::DiskTier& disk = site_.desk.store().disk();
  const std::uint64_t used = disk.used_bytes() + disk.writes().backlog_bytes();
  return used - std::min(used, disk.capacity_bytes() / 5 * 4);
}

Time Spiller::run() {
  spill_pinned();
  return spill_coldest() ? Clock::now() : Time::max();
}

// Frees a little more than was requested, so the next put need not wait. Returns true to run again.
bool Spiller::spill_coldest() {
  StoreLock lock(site_.desk);
  if (spare_.bytes == 0) return false;
  store::Store& store = site_.desk.store();
  const std::uint64_t goal = spare_.bytes + (store.capacity() / 32);
  const std::uint64_t excess =
      store.disk().exists() ? disk_excess() : goal - std::min(goal, store.free_bytes());
  if (excess == 0) {
    spare_.bytes = 0;
    site_.desk.bell().ring();
    return false;
  }
  const Lots lots = coldest(excess);
  lock.unlock();
  return spill(lots, false);
}

Lots Spiller::coldest(std::uint64_t bytes) const {
  store::Store& store = site_.desk.store();
  store.hear_readers();
  Lots lots;
  for (const Slot slot : store.coldest(std::min(bytes, kSpillStepBytes), kStepObjects))
    lots.add(store.objects(), slot);
  return lots;
}

void Spiller::spill_pinned() {
  StoreLock lock(site_.desk);
  const std::uint64_t bytes = pinned_.bytes;
  const bool has_any = site_.desk.objects().occupancy().hard_pinned_objects > 0;
  const bool is_sending = site_.desk.sends().any();
  const Time came = Clock::now();
  lock.unlock();
  if (bytes == 0) return;
  Lots lots = has_any ? next_pinned(bytes) : Lots();
  if (has_any && is_sending && lots.count() == 0) {
    lock.lock();
    site_.desk.await_sends(came);
    lock.unlock();
    lots = next_pinned(bytes);
  }
  spill(lots, true);
}

// Must be called without the store's lock.
Lots Spiller::next_pinned(std::uint64_t bytes) {
  Lots lots;
  Slot last = cursor_;
  const auto consider = [&](Slot slot) TIFFIN_REQUIRES(store_mutex) {
    const store::ObjectTable& objects = site_.desk.objects();
    const store::Object& object = objects[slot];
    if (object.pin != Pin::kHard || object.copy != store::DiskCopy::kNone ||
        is_enough(lots, bytes) || objects.is_leased(slot) || site_.desk.store().is_held(slot)) {
      return;
    }
    lots.add(objects, slot);
    last = slot;
  };
  // Resume after the last pick, so that a value that fits nowhere does not block the others.
  for (int lap = 0; lap < 2 && lots.count() == 0; ++lap) {
    for (Slot cursor = lap == 0 ? cursor_ : 0;
         site_.holdings.scan(cursor, consider) && !is_enough(lots, bytes);) {
    }
  }
  cursor_ = last + 1;
  return lots;
}

bool Spiller::spill(const Lots& lots, bool evict) {
  Budget budget(kSpillStepPatience, [&](Clock::duration /*credit*/) {
    const StoreLock lock(site_.desk);
    (evict ? pinned_ : spare_).patient_until = Clock::now() + kPatience;
  });
  const Time began = Clock::now();
  Moved step;
  for (const wire::Keys& keys : lots.batches())
    move_out(site_, keys, evict ? Urgency::kEvict : Urgency::kIfRoom, budget, step);
  const StoreLock lock(site_.desk);
  Demand& demand = evict ? pinned_ : spare_;
  moved_.objects += step.objects;
  moved_.bytes += step.bytes;
  demand.patient_until = Clock::now() + kPatience;
  if (step.objects == 0 || evict) demand.bytes = 0;
  if (step.objects == 0) {
    demand.resting_until = Clock::now() + (evict ? kPinnedRest : kSpareRest);
    demand.tried_at = began;
  }
  site_.desk.bell().ring();
  return step.objects > 0;
}

}  // namespace tiffin::cluster
