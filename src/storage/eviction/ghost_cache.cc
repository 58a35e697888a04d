#include "storage/eviction/ghost_cache.h"

#include <algorithm>
#include <utility>

namespace tiffin::eviction {
namespace {

constexpr std::uint32_t kEpochMask = 2047;
constexpr std::uint32_t kClassMask = 127;
constexpr std::uint32_t kTagMask = 16383;
// A small cache can afford more ghosts per object.
constexpr std::uint32_t kMinBuckets = 4096;
static_assert(2 * kHorizon <= kEpochMask + 1 && kReuseClasses <= kClassMask + 1);

std::uint16_t tag_of(std::uint64_t fingerprint) {
  return std::max<std::uint16_t>(1, fingerprint & kTagMask);
}

}  // namespace

std::optional<Cohort> GhostCache::add(std::uint64_t fingerprint, Cohort ghost, Epoch now,
                                      std::uint32_t residents) {
  grow_if_needed(residents, now);
  if (current_.size == 0) return ghost;
  // Each call sweeps one bucket, so that expired ghosts go before their stored epochs wrap around.
  sweep_cursor_ = sweep_cursor_ + 1 < current_.size ? sweep_cursor_ + 1 : 0;
  for (Entry& entry : current_[sweep_cursor_]) {
    if (age_of(entry, now) >= kHorizon) entry.tag = 0;
  }
  const auto age = [now](Entry entry) { return entry.tag != 0 ? age_of(entry, now) : kHorizon; };
  Entry& oldest = *std::ranges::max_element(current_.bucket_of(fingerprint), {}, age);
  if (age(oldest) < now - ghost.epoch) return ghost;
  const std::optional<Cohort> displaced =
      age(oldest) < kHorizon ? std::optional(ghost_of(oldest, now)) : std::nullopt;
  oldest = {tag_of(fingerprint) & kTagMask, ghost.epoch & kEpochMask,
            ghost.reuse_class & kClassMask};
  return displaced;
}

std::optional<Cohort> GhostCache::extract(std::uint64_t fingerprint, Epoch now) {
  if (previous_.size > 0 && now - grown_at_ >= kHorizon) discard(previous_);
  const std::uint16_t tag = tag_of(fingerprint);
  for (const Table* table : {&current_, &previous_}) {
    if (table->size == 0) continue;
    for (Entry& entry : table->bucket_of(fingerprint)) {
      if (entry.tag != tag) continue;
      entry.tag = 0;
      if (age_of(entry, now) < kHorizon) return ghost_of(entry, now);
    }
  }
  return std::nullopt;
}

std::uint32_t GhostCache::age_of(Entry entry, Epoch now) {
  return (now - entry.epoch) & kEpochMask;
}

Cohort GhostCache::ghost_of(Entry entry, Epoch now) {
  return {static_cast<ReuseClass>(entry.reuse_class), now - age_of(entry, now)};
}

void GhostCache::grow_if_needed(std::uint32_t residents, Epoch now) {
  if (residents / 2 < current_.size) return;
  const std::uint32_t size = std::max(residents, kMinBuckets);
  discard(previous_);
  previous_ = std::exchange(current_, {PrivatePages(size * sizeof(Bucket)), size});
  grown_at_ = now;
}

void GhostCache::shrink_for(std::uint32_t residents) {
  constexpr std::uint32_t kShrinkFactor = 16;
  // The residents that are left when a table is discarded are enough calls to free all of it.
  constexpr std::size_t kBytesFreedPerCall = 1024 * sizeof(Bucket);
  if (current_.size > kShrinkFactor * kMinBuckets && residents < current_.size / kShrinkFactor) {
    discard(current_);
    discard(previous_);
  }
  if (discarded_.empty()) return;
  discarded_.back().shrink_by(kBytesFreedPerCall);
  if (discarded_.back().size() == 0) discarded_.pop_back();
}

void GhostCache::discard(Table& table) {
  if (std::exchange(table.size, 0) > 0) discarded_.push_back(std::move(table.pages));
}

}  // namespace tiffin::eviction
