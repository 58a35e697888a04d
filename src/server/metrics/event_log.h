// A bounded log of the latest changes to the tiers. Each subscriber keeps its own cursor in it.
//
// - Until the first subscriber arrives, changes are only counted.
// - A page of a listing goes only to a subscriber that has read every change. An object keeps its
//   slot, so each object that stays is listed and every other appears among the changes. Applying
//   the events in order thus gives the store's exact contents, with no snapshot and no pause.
#pragma once

#include <deque>

#include "protocol/wire/messages.h"
#include "storage/store/object_table.h"
#include "util/sizes.h"

namespace tiffin::metrics {

class EventLog : public store::Watcher {
 public:
  static constexpr std::uint64_t kMaxBytes = 16 * kMiB;

  explicit EventLog(const store::ObjectTable& objects);

  // Returns a bounded batch of the events after `cursor`, which may have any value.
  wire::Events read(const EventCursor& cursor, bool resync);
  std::uint64_t last_sequence() const { return last_sequence_; }

  void on_insert(store::Slot slot, store::Tier tier, store::InsertReason reason) override;
  void on_remove(store::Slot slot, store::Tier tier, store::RemovalReason reason,
                 bool gone) override;
  void on_invalidate(std::string_view ns) override;
  void add_stats(Stats& stats) const override;

 private:
  class Page;

  Event make_event(EventType type, store::Slot slot, store::Tier tier,
                   std::string_view reason) const;
  void record_change(EventType type, store::Slot slot, store::Tier tier, std::string_view reason);
  void append(Event event);
  EventCursor resume(const EventCursor& cursor, bool resync, Page& page);
  std::uint32_t list(store::Slot first, Page& page) const;

  const store::ObjectTable& objects_;
  std::uint64_t epoch_;
  std::uint64_t last_sequence_ = 0;
  bool has_subscribers_ = false;
  std::deque<std::string> ring_;  // Encoded events. The last one has `last_sequence_`.
  std::uint64_t ring_bytes_ = 0;
  std::uint64_t gaps_ = 0;
  std::string scratch_;
};

}  // namespace tiffin::metrics
