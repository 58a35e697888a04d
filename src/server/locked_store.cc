#include "server/locked_store.h"

#include <algorithm>

namespace tiffin {

using std::chrono::milliseconds;

namespace {

Error disk_is_behind() { return {Code::kUnavailable, "the disk is behind; check the drive"}; }

}  // namespace

store::PinRequest pin_request(const wire::PinSetting& setting) {
  const auto max_ttl_ms = static_cast<std::uint64_t>(milliseconds(kMaxSoftPinTtl).count());
  return {setting.pin, Clock::now() + milliseconds(std::min(setting.ttl_ms, max_ttl_ms)),
          setting.keeps_stronger};
}

Error stopping_error() { return {Code::kUnavailable, "the node is stopping; try again later"}; }

Result<std::unique_ptr<LockedStore>> LockedStore::create(std::unique_ptr<store::Store> store,
                                                         bool clustered) {
  const std::size_t size = shm::ReaderTable::file_size(store->index().table().header().max_slots);
  TIFFIN_LET(table, SharedMemory::create("tiffin-reader", size, Access::kRead));
  TIFFIN_LET(event_fd, EventFd::create());
  return std::make_unique<LockedStore>(
      std::move(store), shm::ReaderTable(std::move(table.mapping), std::move(event_fd)), clustered);
}

LockedStore::LockedStore(std::unique_ptr<store::Store> store, shm::ReaderTable reader,
                         bool clustered)
    : store_(std::move(store)),
      capacity_(store_->capacity()),
      has_disk_(store_->disk().exists()),
      disk_identity_(store_->disk().disk_identity()),
      header_(store_->index().table().header()),
      reader_(std::move(reader)) {
  store_->attach(reader_);
  header_.may_have_invalid_blocks.set(clustered ? 1 : 0);
  serve_named_keys_until(clustered || store_->disk().is_starting() ? Time() : Time::max());
}

bool LockedStore::serves_named_keys() const {
  return Clock::now().time_since_epoch().count() < header_.named_keys_valid_until.get();
}

void LockedStore::serve_named_keys_until(Time deadline) {
  header_.named_keys_valid_until.set(deadline.time_since_epoch().count());
}

// With less than this margin free, the store evicts rather than compacts.
bool LockedStore::has_free_space(std::uint64_t bytes) {
  return store_->has_free_bytes(footprint(bytes) + std::min(footprint(bytes), capacity_ / 64));
}

Status LockedStore::check_disk_backpressure() {
  if (store_->disk().can_add_waiter()) return {};
  return fail(Code::kUnavailable, "{} calls wait for the disk already; check the drive",
              store::DiskTier::kMaxWaiters);
}

store::LockSharing LockedStore::lock_sharing() {
  const auto unlock = [this](const std::function<void()>& work) TIFFIN_REQUIRES(store_mutex) {
    wakeup().notify();
    const StoreUnlock unlocked(*this);
    work();
  };
  // The mutex is not fair, so this waits until the event loop has had its turn.
  const auto yield = [this] {
    store_mutex.assert_held();
    if (contenders_ == 0) return;
    wakeup().notify();
    wait_for_change(Clock::now() + milliseconds(10));
  };
  return {unlock, yield};
}

bool LockedStore::wait_for_change(Time deadline) {
  if (stopping_ || Clock::now() >= deadline) return false;
  changed_.wait_until(*this, deadline);
  return true;
}

void LockedStore::wait_for_inflight_reads(Time arrived_at) {
  while (inflight_reads_.should_wait(arrived_at) &&
         wait_for_change(arrived_at + InflightReads::kMaxWait)) {
  }
}

void LockedStore::stop() {
  stopping_ = true;
  notify_all();
}

Status LockedStore::wait_for_disk(const Time& deadline,
                                  const std::function<void(store::DiskTier::Callback)>& begin,
                                  const std::function<void()>& while_waiting) {
  const auto result = std::make_shared<std::optional<Status>>();
  if (store_->disk().can_add_waiter()) {
    begin([result](const Status& status) { *result = status; });
    wakeup().notify();
    while (!stopping_ && Clock::now() < deadline) {
      const Time next_tick = std::min(deadline, Clock::now() + milliseconds(200));
      while (!*result && wait_for_change(next_tick)) {
      }
      if (*result) return result->value();
      const StoreUnlock unlock(*this);
      if (while_waiting) while_waiting();
    }
  }
  return stopping_ ? stopping_error() : disk_is_behind();
}

Status LockedStore::verify_restored(std::span<const store::Slot> slots, const Time& deadline,
                                    const std::function<void()>& while_waiting) {
  constexpr std::uint64_t kWindowBytes = 64 * kMiB;
  constexpr milliseconds kTick{200};
  store::Promoter& promoter = store_->disk().promoter();
  const Time start = Clock::now();
  for (Time next_tick = start + kTick;;) {
    while (!slots.empty() && !promoter.is_unverified(slots[0])) slots = slots.subspan(1);
    if (slots.empty()) return {};
    std::uint64_t loading_bytes = 0;
    for (const store::Slot slot : slots) {
      if (!promoter.is_unverified(slot)) continue;
      if (promoter.has_failed_since(slot, start)) return store::read_failure();
      const bool was_loading = objects()[slot].loading;
      if (promoter.fetch(slot, true) != store::FetchStatus::kLoading) break;
      if (!was_loading) wakeup().notify();
      loading_bytes += objects().size_of(slot);
      if (loading_bytes >= kWindowBytes) break;
    }
    if (promoter.is_making_space()) wakeup().notify();
    if (wait_for_change(std::min(deadline, next_tick))) continue;
    if (stopping_) return stopping_error();
    if (Clock::now() >= deadline) return disk_is_behind();
    next_tick = Clock::now() + kTick;
    const StoreUnlock unlock(*this);
    if (while_waiting) while_waiting();
  }
}

Status LockedStore::wait_until_durable(std::span<const store::Slot> slots, const Time& deadline,
                                       const std::function<void()>& while_waiting) {
  if (slots.empty()) return {};
  TIFFIN_TRY(verify_restored(slots, deadline, while_waiting));
  store::DiskTier& disk = store_->disk();
  return wait_for_disk(
      deadline, [&](const auto& callback) { disk.make_durable(slots, callback); }, while_waiting);
}

Status LockedStore::wait_for_erasures(Time deadline) {
  store::DiskTier& disk = store_->disk();
  if (!disk.durability().any_at_risk()) return {};
  return wait_for_disk(deadline, [&](auto callback) { disk.after_erasures(std::move(callback)); });
}

Status LockedStore::wait_for_erasures(Time deadline, std::span<const std::string_view> keys) {
  store::DiskTier& disk = store_->disk();
  const store::Durability& durability = disk.durability();
  const auto at_risk = [&](std::string_view key) { return durability.at_risk(key); };
  if (!durability.any_at_risk() || std::ranges::none_of(keys, at_risk)) return {};
  return wait_for_disk(deadline,
                       [&](auto callback) { disk.after_erasures(keys, std::move(callback)); });
}

void LockedStore::freeze(std::uint64_t id, const NamespaceSet& namespaces, Time deadline) {
  std::erase_if(frozen_, [](const auto& entry) { return entry.second.second < Clock::now(); });
  frozen_[id] = {namespaces, deadline};
}

bool LockedStore::is_frozen(std::string_view namespace_name) const {
  return std::ranges::any_of(frozen_, [&](const auto& entry) {
    return entry.second.first.contains(namespace_name) && Clock::now() < entry.second.second;
  });
}

}  // namespace tiffin
