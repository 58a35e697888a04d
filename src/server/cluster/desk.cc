#include "server/cluster/desk.h"

#include <algorithm>

namespace tiffin::cluster {

using std::chrono::milliseconds;

store::PinRequest pin_request(const wire::PinSetting& setting) {
  const auto longest = static_cast<std::uint64_t>(milliseconds(kMaxSoftPinTtl).count());
  return {setting.pin, Clock::now() + milliseconds(std::min(setting.ttl_ms, longest))};
}

Error stopping_error() { return {Code::kUnavailable, "the node is stopping; try again later"}; }

Result<std::unique_ptr<Desk>> Desk::create(store::Store& store, bool pooled) {
  const std::size_t size = index::ReaderTable::file_size(store.index().table().header().max_slots);
  TIFFIN_LET(table, SharedMemory::create("tiffin-reader", size, Access::kRead));
  TIFFIN_LET(bell, Bell::create());
  auto desk =
      std::make_unique<Desk>(store, index::ReaderTable(std::move(table.mapping), std::move(bell)));
  store.attach(desk->reader_);
  desk->serves_blocks = !pooled;
  desk->set_names_until(pooled ? Time() : Time::max());
  return desk;
}

bool Desk::names_are_valid() const {
  return Clock::now().time_since_epoch().count() <
         store_.index().table().header().names_until.get();
}

void Desk::set_names_until(Time until) {
  store_.index().table().header().names_until.set(until.time_since_epoch().count());
}

// With less than this to spare, the store evicts rather than compact.
bool Desk::has_room(std::uint64_t bytes) {
  return store_.has_free(footprint(bytes) + std::min(footprint(bytes), store_.capacity() / 64));
}

bool Desk::await_change(Lock& lock, Time until) {
  if (stopping_ || Clock::now() >= until) return false;
  changed_.wait_until(lock, until);
  return true;
}

void Desk::await_sends(Lock& lock, Time came) {
  while (sends_.hold_up(came) && await_change(lock, came + Sends::kPatience)) {
  }
}

void Desk::stop() {
  stopping_ = true;
  announce_change();
}

Status Desk::await_disk(Lock& lock, const Time& until,
                        const std::function<void(store::DiskTier::Then)>& begin,
                        const std::function<void()>& meanwhile) {
  const auto outcome = std::make_shared<std::optional<Status>>();
  if (store_.disk().can_take_waiter()) {
    begin([outcome](const Status& status) { *outcome = status; });
    bell().ring();
    while (!stopping_ && Clock::now() < until) {
      const Time pause = std::min(until, Clock::now() + milliseconds(200));
      while (!*outcome && await_change(lock, pause)) {
      }
      if (*outcome) return outcome->value();
      lock.unlock();
      if (meanwhile) meanwhile();
      lock.lock();
    }
  }
  return stopping_ ? stopping_error()
                   : fail(Code::kUnavailable, "the disk is behind; check the drive");
}

Status Desk::await_durable(Lock& lock, std::span<const store::Slot> slots, const Time& until,
                           const std::function<void()>& meanwhile) {
  if (slots.empty()) return {};
  return await_disk(
      lock, until, [&](const auto& then) { store_.disk().make_durable(slots, then); }, meanwhile);
}

Status Desk::await_erasures(Lock& lock, Time until) {
  if (!store_.disk().durability().any_at_risk()) return {};
  return await_disk(lock, until, [&](auto then) { store_.disk().after_erasures(std::move(then)); });
}

Status Desk::await_erasures(Lock& lock, Time until, std::span<const std::string_view> keys) {
  const store::Durability& durability = store_.disk().durability();
  const auto at_risk = [&](std::string_view key) { return durability.at_risk(key); };
  if (!durability.any_at_risk() || std::ranges::none_of(keys, at_risk)) return {};
  return await_disk(lock, until,
                    [&](auto then) { store_.disk().after_erasures(keys, std::move(then)); });
}

void Desk::freeze(std::uint64_t id, std::string_view space, Time until) {
  std::erase_if(frozen_, [](const auto& entry) { return entry.second.second < Clock::now(); });
  frozen_[id] = {std::string(space), until};
}

bool Desk::is_frozen(std::string_view space) const {
  return std::ranges::any_of(frozen_, [&](const auto& entry) {
    return entry.second.first == space && Clock::now() < entry.second.second;
  });
}

}  // namespace tiffin::cluster
