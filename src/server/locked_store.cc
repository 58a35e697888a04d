#include "server/locked_store.h"

#include <algorithm>

namespace tiffin {

using std::chrono::milliseconds;

store::PinRequest pin_request(const wire::PinSetting& setting) {
  const auto longest = static_cast<std::uint64_t>(milliseconds(kMaxSoftPinTtl).count());
  return {setting.pin, Clock::now() + milliseconds(std::min(setting.ttl_ms, longest))};
}

Error stopping_error() { return {Code::kUnavailable, "the node is stopping; try again later"}; }

Result<std::unique_ptr<LockedStore>> LockedStore::create(std::unique_ptr<store::Store> store,
                                                         bool pooled) {
  const std::size_t size = index::ReaderTable::file_size(store->index().table().header().max_slots);
  TIFFIN_LET(table, SharedMemory::create("tiffin-reader", size, Access::kRead));
  TIFFIN_LET(bell, Bell::create());
  return std::make_unique<LockedStore>(
      std::move(store), index::ReaderTable(std::move(table.mapping), std::move(bell)), pooled);
}

LockedStore::LockedStore(std::unique_ptr<store::Store> store, index::ReaderTable reader,
                         bool pooled)
    : serves_blocks(!pooled),
      store_(std::move(store)),
      capacity_(store_->capacity()),
      has_disk_(store_->disk().exists()),
      lineage_(store_->disk().lineage()),
      header_(store_->index().table().header()),
      reader_(std::move(reader)) {
  store_->attach(reader_);
  set_names_until(pooled ? Time() : Time::max());
}

bool LockedStore::names_are_valid() const {
  return Clock::now().time_since_epoch().count() < header_.names_until.get();
}

void LockedStore::set_names_until(Time until) {
  header_.names_until.set(until.time_since_epoch().count());
}

// With less than this margin free, the store evicts rather than compacts.
bool LockedStore::has_room(std::uint64_t bytes) {
  return store_->has_free(footprint(bytes) + std::min(footprint(bytes), capacity_ / 64));
}

Status LockedStore::check_disk_keeps_up() {
  if (store_->disk().can_take_waiter()) return {};
  return fail(Code::kUnavailable, "{} calls wait for the disk already; check the drive",
              store::DiskTier::kMaxWaiters);
}

bool LockedStore::await_change(Time until) {
  if (stopping_ || Clock::now() >= until) return false;
  std::unique_lock held(mutex_, std::adopt_lock);
  changed_.wait_until(held, until);
  held.release();
  return true;
}

void LockedStore::await_sends(Time came) {
  while (sends_.hold_up(came) && await_change(came + InflightReads::kPatience)) {
  }
}

void LockedStore::stop() {
  stopping_ = true;
  announce_change();
}

Status LockedStore::await_disk(const Time& until,
                               const std::function<void(store::DiskTier::Then)>& begin,
                               const std::function<void()>& meanwhile) {
  const auto outcome = std::make_shared<std::optional<Status>>();
  if (store_->disk().can_take_waiter()) {
    begin([outcome](const Status& status) { *outcome = status; });
    bell().ring();
    while (!stopping_ && Clock::now() < until) {
      const Time pause = std::min(until, Clock::now() + milliseconds(200));
      while (!*outcome && await_change(pause)) {
      }
      if (*outcome) return outcome->value();
      const StoreUnlock unlock(*this);
      if (meanwhile) meanwhile();
    }
  }
  return stopping_ ? stopping_error()
                   : fail(Code::kUnavailable, "the disk is behind; check the drive");
}

Status LockedStore::await_durable(std::span<const store::Slot> slots, const Time& until,
                                  const std::function<void()>& meanwhile) {
  if (slots.empty()) return {};
  store::DiskTier& disk = store_->disk();
  return await_disk(until, [&](const auto& then) { disk.make_durable(slots, then); }, meanwhile);
}

Status LockedStore::await_erasures(Time until) {
  store::DiskTier& disk = store_->disk();
  if (!disk.durability().any_at_risk()) return {};
  return await_disk(until, [&](auto then) { disk.after_erasures(std::move(then)); });
}

Status LockedStore::await_erasures(Time until, std::span<const std::string_view> keys) {
  store::DiskTier& disk = store_->disk();
  const store::Durability& durability = disk.durability();
  const auto at_risk = [&](std::string_view key) { return durability.at_risk(key); };
  if (!durability.any_at_risk() || std::ranges::none_of(keys, at_risk)) return {};
  return await_disk(until, [&](auto then) { disk.after_erasures(keys, std::move(then)); });
}

void LockedStore::freeze(std::uint64_t id, std::string_view space, Time until) {
  std::erase_if(frozen_, [](const auto& entry) { return entry.second.second < Clock::now(); });
  frozen_[id] = {std::string(space), until};
}

bool LockedStore::is_frozen(std::string_view space) const {
  return std::ranges::any_of(frozen_, [&](const auto& entry) {
    return entry.second.first == space && Clock::now() < entry.second.second;
  });
}

}  // namespace tiffin
