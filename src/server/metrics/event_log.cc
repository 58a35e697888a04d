#include "server/metrics/event_log.h"

#include "server/metrics/names.h"
#include "util/random.h"

namespace tiffin::metrics {
namespace {

using store::Slot;
using store::Tier;

// These limits keep a read to about a millisecond of the event loop's time.
constexpr std::size_t kMaxPageEvents = 2048;
constexpr std::size_t kMaxPageBytes = 256 * kKiB;
constexpr std::uint32_t kSlotsPerPage = 16384;

constexpr Slot kFirstSlot = 1;

std::uint64_t cost_of(const std::string& encoded) {
  constexpr std::uint64_t kAllocatorBytes = 24;
  return sizeof(std::string) + encoded.size() + kAllocatorBytes;
}

void encode(Event event, std::string& out) {
  out.clear();
  wire::Encoder encoder(out);
  encoder(wire::EventRecord{std::move(event)});
}

}  // namespace

class EventLog::Page {
 public:
  bool is_full() const { return items.size() >= kMaxPageEvents || bytes_ >= kMaxPageBytes; }
  void add(std::string encoded) {
    bytes_ += encoded.size();
    items.push_back(std::move(encoded));
  }
  void add(Event event) {
    std::string encoded;
    encode(std::move(event), encoded);
    add(std::move(encoded));
  }

  std::vector<std::string> items;

 private:
  std::size_t bytes_ = 0;
};

EventLog::EventLog(const store::ObjectTable& objects)
    : objects_(objects), epoch_(random_uint64() | 1U) {}

wire::Events EventLog::read(const EventCursor& cursor, bool resync) {
  has_subscribers_ = true;
  Page page;
  EventCursor next = resume(cursor, resync, page);
  for (; next.sequence < last_sequence_ && !page.is_full(); ++next.sequence)
    page.add(ring_[ring_.size() - (last_sequence_ - next.sequence)]);
  if (next.listing != 0 && next.sequence == last_sequence_) next.listing = list(next.listing, page);
  return {{next}, std::move(page.items)};
}

// Returns a cursor that lies within the ring. Adds a gap event if that is not the given cursor.
EventCursor EventLog::resume(const EventCursor& cursor, bool resync, Page& page) {
  const EventCursor present{epoch_, last_sequence_, resync ? kFirstSlot : 0};
  if (cursor.epoch == 0) return present;
  const std::uint64_t earliest = last_sequence_ - ring_.size();
  const bool is_same_epoch = cursor.epoch == epoch_ && cursor.sequence <= last_sequence_;
  if (is_same_epoch && cursor.sequence >= earliest) return cursor;

  ++gaps_;
  const EventCursor next = is_same_epoch && !resync ? EventCursor{epoch_, earliest} : present;
  page.add(Event{.type = EventType::kGap,
                 .sequence = next.sequence,
                 .reason = is_same_epoch ? "overrun" : "restart",
                 .missed = is_same_epoch ? next.sequence - cursor.sequence : 0});
  return next;
}

// Returns the slot to continue from, or 0 at the end.
std::uint32_t EventLog::list(Slot first, Page& page) const {
  Slot slot = first;
  for (; slot <= objects_.highest_slot(); ++slot) {
    if (page.is_full() || slot - first == kSlotsPerPage) return slot;
    if (!objects_.is_live(slot)) continue;
    if (objects_[slot].in_memory())
      page.add(make_event(EventType::kStored, slot, Tier::kMemory, "listed"));
    if (objects_[slot].copy == store::DiskCopy::kWritten)
      page.add(make_event(EventType::kStored, slot, Tier::kDisk, "listed"));
  }
  page.add(Event{.type = EventType::kSynced, .sequence = last_sequence_});
  return 0;
}

void EventLog::on_insert(Slot slot, Tier tier, store::InsertReason reason) {
  record_change(EventType::kStored, slot, tier, kInsertReasonNames[index_of(reason)]);
}

void EventLog::on_remove(Slot slot, Tier tier, store::RemovalReason reason, bool /*is_last_copy*/) {
  record_change(EventType::kRemoved, slot, tier, kRemovalReasonNames[index_of(reason)]);
}

void EventLog::on_invalidate(std::string_view ns) {
  ++last_sequence_;
  if (!has_subscribers_) return;
  append({.type = EventType::kCleared,
          .sequence = last_sequence_,
          .reason = "invalidated",
          .space = std::string(ns)});
}

void EventLog::add_stats(Stats& stats) const {
  stats["events"] = last_sequence_;
  stats["event_gaps"] = gaps_;
  stats["event_ring_bytes"] = ring_bytes_;
}

Event EventLog::make_event(EventType type, Slot slot, Tier tier, std::string_view reason) const {
  return {.type = type,
          .sequence = last_sequence_,
          .reason = std::string(reason),
          .space = objects_.namespace_of(slot),
          .tier = std::string(kTierNames[index_of(tier)]),
          .kind = objects_[slot].kind,
          .key = objects_.key_of(slot),
          .parent = objects_.parent_key_of(slot),
          .size = objects_.size_of(slot)};
}

void EventLog::record_change(EventType type, Slot slot, Tier tier, std::string_view reason) {
  // Subscribers have already been told that hidden and invalidated objects are gone.
  if (objects_[slot].hidden || objects_.is_invalidated(slot)) return;
  ++last_sequence_;
  if (has_subscribers_) append(make_event(type, slot, tier, reason));
}

void EventLog::append(Event event) {
  encode(std::move(event), scratch_);
  ring_bytes_ += cost_of(ring_.emplace_back(scratch_));
  for (; ring_bytes_ > kMaxBytes; ring_.pop_front()) ring_bytes_ -= cost_of(ring_.front());
}

}  // namespace tiffin::metrics
