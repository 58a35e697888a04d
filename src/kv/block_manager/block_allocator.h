// Moves pages between the pools and the sequences' block tables, and performs the evictions,
// offloads, copies and events that this causes.
#pragma once

#include <deque>
#include <optional>

#include "kv/block_manager/reuse.h"
#include "kv/stored_objects.h"

namespace tiffin::block_manager {

class BlockAllocator {
 public:
  BlockAllocator(kv::Pools sizes, kv::ManagerOptions options);
  BlockAllocator(const BlockAllocator&) = delete;
  BlockAllocator& operator=(const BlockAllocator&) = delete;

  void attach(kv::BlockManager::CopyPage copy) { copy_ = std::move(copy); }
  void attach(const kv::Pages& pages, const std::optional<Client>& store);

  const kv::Pools& sizes() const { return sizes_; }
  const kv::ManagerOptions& options() const { return options_; }
  const std::deque<PagePool>& pools() const { return pools_; }
  bool can_copy() const { return static_cast<bool>(copy_); }
  Offloader* offloader() { return offloader_ ? &*offloader_ : nullptr; }
  kv::ManagerStats& stats() { return stats_; }
  std::vector<kv::BlockEvent> take_events();

  // Assigns the pages of `reuse` to a sequence that has none. They hold its first `reuse.tokens`.
  void resume(Sequence& sequence, Reuse reuse);
  // The pool must have `count` free pages. Waits for any save that still reads them.
  std::vector<PageId> allocate(std::size_t pool, std::uint64_t count);
  // Copy-on-write: makes `page` an unshared, unindexed page with the same bytes. A free page is
  // required only if `page` is shared.
  Status make_writable(std::size_t pool, PageId& page);

  // Makes the computed part of one of the sequence's blocks available for reuse.
  void publish(const Sequence& sequence, std::size_t pool, std::uint64_t block);
  // These release the blocks before `first`, and the blocks from `end` on.
  void release_before(Sequence& sequence, std::size_t pool, std::uint64_t first);
  void release_from(Sequence& sequence, std::size_t pool, std::uint64_t end);
  // Releases all of the sequence's blocks. With `publishing`, the computed ones stay reusable.
  void release_all(Sequence& sequence, bool publishing);

 private:
  std::optional<Priority> priority_of(const Sequence& sequence, std::size_t pool,
                                      std::uint64_t block) const;
  void handle_evictions(std::size_t pool, std::span<const Evicted> evicted);
  kv::BlockEvent* record_event(kv::BlockEvent::Kind kind, std::size_t pool, const Block& block,
                               unsigned priority);

  kv::Pools sizes_;
  kv::ManagerOptions options_;
  kv::ManagerStats stats_;
  std::deque<PagePool> pools_;
  std::vector<kv::KeyMaker> event_key_makers_;
  std::deque<kv::BlockEvent> events_;
  std::uint64_t events_recorded_ = 0;
  kv::BlockManager::CopyPage copy_;
  std::optional<Offloader> offloader_;
};

}  // namespace tiffin::block_manager
