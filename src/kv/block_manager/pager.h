// Moves pages between the pools and sequences' tables, with all that this sets off: eviction,
// offload, copies and events.
#pragma once

#include <deque>
#include <optional>

#include "kv/block_manager/reuse.h"

namespace tiffin::paging {

class Pager {
 public:
  Pager(kv::Pools shape, kv::ManagerOptions options);
  Pager(const Pager&) = delete;
  Pager& operator=(const Pager&) = delete;

  void attach(kv::BlockManager::CopyPage copy) { copy_ = std::move(copy); }
  void attach(const kv::Pages& pages, const std::optional<Client>& store);

  const kv::Pools& shape() const { return shape_; }
  const kv::ManagerOptions& options() const { return options_; }
  const std::deque<PagePool>& pools() const { return pools_; }
  bool can_copy() const { return static_cast<bool>(copy_); }
  Backing* backing() { return backing_ ? &*backing_ : nullptr; }
  kv::ManagerStats& stats() { return stats_; }
  std::vector<kv::BlockEvent> take_events();

  // Gives a sequence that has no pages these, which hold its first `reuse.tokens`.
  void resume(Sequence& sequence, Reuse reuse);
  // Pages that no job reads any more. The pool must have as many free.
  std::vector<PageId> take(std::size_t pool, std::uint64_t count);
  // Replaces a page that is shared or reusable by one with the same bytes that is neither. Needs a
  // free page only if it is shared.
  Status make_writable(std::size_t pool, PageId& page);

  // Offers a block of the sequence for reuse, as far as it is computed.
  void publish(const Sequence& sequence, std::size_t pool, std::uint64_t block);
  // Lets go of the blocks before `first`, or from `end` on.
  void release_before(Sequence& sequence, std::size_t pool, std::uint64_t first);
  void release_from(Sequence& sequence, std::size_t pool, std::uint64_t end);
  // Lets go of all. With `publishing`, what was computed stays reusable.
  void release_all(Sequence& sequence, bool publishing);

 private:
  std::optional<Worth> worth_of(const Sequence& sequence, std::size_t pool,
                                std::uint64_t block) const;
  void retire(std::size_t pool, std::span<const Evicted> evicted);
  kv::BlockEvent* record(kv::BlockEvent::Kind kind, std::size_t pool, const Block& block,
                         unsigned priority);

  kv::Pools shape_;
  kv::ManagerOptions options_;
  kv::ManagerStats stats_;
  std::deque<PagePool> pools_;
  std::vector<kv::KeyMaker> event_key_of_;
  std::deque<kv::BlockEvent> events_;
  std::uint64_t events_recorded_ = 0;
  kv::BlockManager::CopyPage copy_;
  std::optional<Backing> backing_;
};

}  // namespace tiffin::paging
