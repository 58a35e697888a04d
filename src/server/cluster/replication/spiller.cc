#include "server/cluster/replication/spiller.h"

#include <algorithm>

namespace tiffin::cluster {
namespace {

// Waiting puts resume after each step.
constexpr std::uint64_t kSpillStepBytes = 16 * kMiB;
constexpr std::size_t kStepObjects = 1024;
constexpr std::chrono::seconds kSpillStepTimeout{3};
constexpr std::chrono::milliseconds kColdSpillBackoff{1000};
constexpr std::chrono::milliseconds kPinnedSpillBackoff{100};
// No node refused the chosen values. They were evicted meanwhile, or were in use.
constexpr std::chrono::milliseconds kUnrefusedSpillBackoff{1};

bool is_enough(const KeyBatches& batches, std::uint64_t bytes) {
  return batches.bytes() >= std::min(bytes, kSpillStepBytes) || batches.count() >= kStepObjects;
}

}  // namespace

// With a disk, demotion frees memory, so puts never wait and the disk spills in the background.
bool Spiller::should_wait(std::uint64_t size, std::uint64_t upcoming) {
  if (!context_.locked_store.has_disk())
    return !context_.locked_store.has_free_space(size + context_.store().slack_for_moves()) &&
           request_spill(cold_demand_, size, upcoming);
  if (cold_demand_.bytes == 0 && disk_excess() > 0) request_spill(cold_demand_, size, 0);
  return false;
}

bool Spiller::request_spill(Demand& demand, std::uint64_t size, std::uint64_t upcoming,
                            Time arrived_at) {
  const Time now = Clock::now();
  const bool is_backing_off = now < demand.backoff_until && arrived_at <= demand.tried_at;
  if (is_backing_off) return false;
  if (const ViewPtr view = context_.peers.view(); !view || view->size() == 1) return false;
  if (demand.bytes == 0) {
    demand.wait_deadline = now + kStallTimeout;
    thread_.wake();
  }
  demand.bytes = std::max(
      demand.bytes, footprint(size) + std::min(upcoming, context_.locked_store.capacity() / 8));
  return now < demand.wait_deadline;
}

std::uint64_t Spiller::disk_excess() const {
  const store::DiskTier& disk = context_.store().disk();
  const std::uint64_t used = disk.used_bytes() + disk.writes().backlog_bytes();
  return used - std::min(used, disk.capacity_bytes() / 5 * 4);
}

Time Spiller::run() {
  spill_pinned();
  return spill_coldest() ? Clock::now() : Time::max();
}

// Frees a little more than was requested, so the next put need not wait. Returns true to run again.
bool Spiller::spill_coldest() {
  StoreLock lock(context_.locked_store);
  if (cold_demand_.bytes == 0) return false;
  store::Store& store = context_.store();
  const std::uint64_t goal = cold_demand_.bytes + store.slack_for_moves() + (store.capacity() / 32);
  const std::uint64_t excess =
      store.disk().exists() ? disk_excess() : goal - std::min(goal, store.free_bytes());
  if (excess == 0) {
    cold_demand_.bytes = 0;
    context_.locked_store.wakeup().notify();
    return false;
  }
  const KeyBatches batches = coldest(excess);
  lock.unlock();
  return spill(batches, false);
}

KeyBatches Spiller::coldest(std::uint64_t bytes) const {
  store::Store& store = context_.store();
  store.drain_some_hits();
  KeyBatches batches;
  for (const Slot slot : store.coldest(std::min(bytes, kSpillStepBytes), kStepObjects))
    batches.add(store.objects(), slot);
  return batches;
}

void Spiller::spill_pinned() {
  StoreLock lock(context_.locked_store);
  const std::uint64_t bytes = pinned_demand_.bytes;
  const bool has_any = context_.objects().occupancy().hard_pinned_objects > 0;
  const bool is_sending = context_.locked_store.inflight_reads().any();
  const Time arrived_at = Clock::now();
  lock.unlock();
  if (bytes == 0) return;
  KeyBatches batches = has_any ? next_pinned(bytes) : KeyBatches();
  if (has_any && is_sending && batches.count() == 0) {
    lock.lock();
    context_.locked_store.wait_for_inflight_reads(arrived_at);
    lock.unlock();
    batches = next_pinned(bytes);
  }
  spill(batches, true);
}

// Must be called without the store's lock.
KeyBatches Spiller::next_pinned(std::uint64_t bytes) {
  KeyBatches batches;
  Slot last = cursor_;
  const auto consider = [&](Slot slot) TIFFIN_REQUIRES(store_mutex) {
    const store::ObjectTable& objects = context_.objects();
    const store::Object& object = objects[slot];
    if (object.pin != Pin::kHard || object.copy != store::DiskCopy::kNone ||
        is_enough(batches, bytes) || objects.is_leased(slot) ||
        context_.store().is_referenced(slot)) {
      return;
    }
    batches.add(objects, slot);
    last = slot;
  };
  // Resume after the last pick, so that a value that fits nowhere does not block the others.
  for (int pass = 0; pass < 2 && batches.count() == 0; ++pass) {
    for (Slot cursor = pass == 0 ? cursor_ : 0;
         context_.local_replicas.scan(cursor, consider) && !is_enough(batches, bytes);) {
    }
  }
  cursor_ = last + 1;
  return batches;
}

bool Spiller::spill(const KeyBatches& batches, bool evict) {
  TimeBudget budget(kSpillStepTimeout, [&](Clock::duration /*extension*/) {
    const StoreLock lock(context_.locked_store);
    (evict ? pinned_demand_ : cold_demand_).wait_deadline = Clock::now() + kStallTimeout;
  });
  const Time started_at = Clock::now();
  MoveResult step;
  for (const wire::Keys& keys : batches.to_requests())
    move_out(context_, keys, evict ? MoveMode::kEvict : MoveMode::kIfSpareCapacity, budget, step);
  const StoreLock lock(context_.locked_store);
  Demand& demand = evict ? pinned_demand_ : cold_demand_;
  moved_.objects += step.objects;
  moved_.bytes += step.bytes;
  demand.wait_deadline = Clock::now() + kStallTimeout;
  if (step.objects == 0 || evict) demand.bytes = 0;
  if (step.objects == 0) {
    const bool was_refused = batches.count() == 0 || !step.failure.ok();
    const auto cold_backoff = was_refused ? kColdSpillBackoff : kUnrefusedSpillBackoff;
    demand.backoff_until = Clock::now() + (evict ? kPinnedSpillBackoff : cold_backoff);
    demand.tried_at = started_at;
  }
  context_.locked_store.wakeup().notify();
  return step.objects > 0;
}

}  // namespace tiffin::cluster
