// The store, for threads other than the node's own. That one has the lock whenever it is awake.
#pragma once

#include <condition_variable>
#include <map>
#include <mutex>

#include "protocol/shm/reader_table.h"
#include "protocol/wire/messages.h"
#include "server/cluster/sends.h"
#include "storage/store/store.h"

namespace tiffin::cluster {

inline constexpr std::chrono::seconds kDiskPatience{30};

store::PinRequest pin_request(const wire::PinSetting& setting);

class Desk {
 public:
  using Lock = std::unique_lock<std::mutex>;

  static Result<std::unique_ptr<Desk>> create(store::Store& store, bool pooled);
  Desk(store::Store& store, index::ReaderTable reader)
      : store_(store), reader_(std::move(reader)) {}

  Lock lock() { return Lock(mutex_); }
  // The node's thread must look after each change that another makes.
  const Bell& bell() const { return reader_.bell(); }
  index::ReaderTable& reader() { return reader_; }
  // Whether named keys here are sure to be current. Local clients read the same time.
  bool names_are_valid() const;
  void set_names_until(Time until);
  // Tells local clients whether a key that is not here is anywhere. For one thread.
  void set_alone(bool alone) {
    store_.index().table().header().alone_in.set(alone ? ++times_alone_ : 0);
  }

  // The rest needs the lock.
  store::Store& store() { return store_; }
  store::Catalog& catalog() { return store_.catalog(); }
  Sends& sends() { return sends_; }
  // Stored, and neither hidden nor invalidated. `slot` may be any number.
  bool is_live(store::Slot slot) {
    return catalog().is_stored(slot) && !catalog()[slot].hidden &&
           catalog().spaces().is_valid(catalog()[slot].space);
  }
  // Whether so much can be reserved with no eviction.
  bool has_room(std::uint64_t bytes);

  void announce_change() { changed_.notify_all(); }
  // Waits for one. False if the time is up or the node is stopping.
  bool await_change(Lock& lock, Time until);
  // Waits for as long as sends() hold up a request that `came` then.
  void await_sends(Lock& lock, Time came);
  void stop();
  bool is_stopping() const { return stopping_; }

  // Starts something on the disk tier, and waits for it. `meanwhile` runs five times a second,
  // without the lock, and may move `until`.
  Status await_disk(Lock& lock, const Time& until,
                    const std::function<void(store::DiskTier::Then)>& begin,
                    const std::function<void()>& meanwhile = {});
  // Waits until no crash can lose these objects.
  Status await_durable(Lock& lock, std::span<const store::Slot> slots, const Time& until,
                       const std::function<void()>& meanwhile = {});
  // Waits until no crash can bring back a value that has gone: of any key, or of these.
  Status await_erasures(Lock& lock, Time until);
  Status await_erasures(Lock& lock, Time until, std::span<const std::string_view> keys);

  // Nothing is copied out of a namespace while it is frozen.
  void freeze(std::uint64_t id, std::string_view space, Time until);
  void thaw(std::uint64_t id) { frozen_.erase(id); }
  bool is_frozen(std::string_view space) const;

  // Off from a node's start until it has dropped what was invalidated without it.
  bool serves_blocks = true;
  std::uint64_t sent_bytes = 0;

 private:
  store::Store& store_;
  index::ReaderTable reader_;
  Sends sends_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<bool> stopping_ = false;
  std::uint64_t times_alone_ = 0;
  std::map<std::uint64_t, std::pair<std::string, Time>> frozen_;
};

Error stopping_error();

}  // namespace tiffin::cluster
