// The store and its mutex. The event loop holds the mutex except in epoll_wait, and other threads
// take a StoreLock. Clang's thread-safety analysis checks that the store is used only with it held.
#pragma once

#include <cassert>
#include <map>
#include <mutex>

#include "protocol/shm/reader_table.h"
#include "protocol/wire/messages.h"
#include "server/inflight_reads.h"
#include "storage/store/store.h"
#include "util/blocking.h"
#include "util/thread_annotations.h"

namespace tiffin {

inline constexpr std::chrono::seconds kDiskTimeout{30};

store::PinRequest pin_request(const wire::PinSetting& setting);
Error stopping_error();

// Stands for the LockedStore's mutex in annotations. The analysis cannot see that two references
// lead to one LockedStore, and a thread never locks more than one, so all share this one name.
class TIFFIN_CAPABILITY("mutex") StoreMutex {
 public:
  // For callbacks and destructors, which the analysis cannot follow. Debug builds check it.
  void assert_held() const TIFFIN_ASSERT_CAPABILITY(this) { assert(is_held_by_this_thread_); }

 private:
  friend class LockedStore;
  static inline thread_local bool is_held_by_this_thread_ = false;
};
inline constexpr StoreMutex store_mutex;  // NOLINT(readability-identifier-naming)

class LockedStore {
 public:
  // The store's disk tier must have been opened.
  static Result<std::unique_ptr<LockedStore>> create(std::unique_ptr<store::Store> store,
                                                     bool clustered);
  LockedStore(std::unique_ptr<store::Store> store, shm::ReaderTable reader, bool clustered);

  // These are immutable or lock-free.
  std::uint64_t capacity() const { return capacity_; }
  bool has_disk() const { return has_disk_; }
  // Valid once the disk tier has been prepared.
  const store::DiskIdentity& disk_identity() const { return disk_identity_; }
  // Empty if the node has no object store. Set it before any other thread runs.
  const std::string& object_store_url() const { return object_store_url_; }
  void set_object_store_url(std::string url) { object_store_url_ = std::move(url); }
  shm::Header& index_header() const { return header_; }
  // Wakes the event loop. Another thread notifies it after each change to the store.
  const EventFd& wakeup() const { return reader_.event_fd(); }
  // The references that the node's own threads hold on values while they send them.
  shm::ReaderTable& reader() { return reader_; }
  // Whether the named keys here are certain to be current. Local clients check the same deadline.
  bool serves_named_keys() const;
  void serve_named_keys_until(Time deadline);
  // Publishes whether this is the only member, in which case a local miss is final for clients.
  // Only one thread may call it.
  void set_sole_member(bool is_sole_member) {
    header_.sole_member_epoch.set(is_sole_member ? ++sole_member_epoch_ : 0);
  }
  // True on a starting member until it has dropped what was invalidated while it was offline. It
  // changes only under the mutex. Local clients check it too.
  bool may_have_invalid_blocks() const { return header_.may_have_invalid_blocks.get() != 0; }
  void mark_blocks_valid() TIFFIN_REQUIRES(store_mutex) { header_.may_have_invalid_blocks.set(0); }
  bool is_stopping() const { return stopping_; }

  store::Store& store() TIFFIN_REQUIRES(store_mutex) {
    store_mutex.assert_held();
    return *store_;
  }
  const store::ObjectTable& objects() TIFFIN_REQUIRES(store_mutex) { return store().objects(); }
  store::DiskTier& disk() TIFFIN_REQUIRES(store_mutex) { return store().disk(); }
  InflightReads& inflight_reads() TIFFIN_REQUIRES(store_mutex) { return inflight_reads_; }
  // Whether a value of this size can be reserved without eviction.
  bool has_free_space(std::uint64_t bytes) TIFFIN_REQUIRES(store_mutex);
  // Fails if the disk tier has too many waiting calls to accept another.
  Status check_disk_backpressure() TIFFIN_REQUIRES(store_mutex);

  // Wakes the threads in wait_for_change(). The event loop calls it after each round of events.
  void notify_all() TIFFIN_REQUIRES(store_mutex) { changed_.notify_all(); }
  // Makes all present and future waits return early.
  void stop() TIFFIN_REQUIRES(store_mutex);

  // For the disk tier's start-up, which must run under the mutex.
  store::LockSharing lock_sharing();

  // The waits below release the mutex while they block.
  // Returns false without waiting if the deadline has passed or the node is stopping.
  bool wait_for_change(Time deadline) TIFFIN_REQUIRES(store_mutex);
  // Waits for the network reads that delay a request which arrived at the given time.
  void wait_for_inflight_reads(Time arrived_at) TIFFIN_REQUIRES(store_mutex);
  // Starts an operation on the disk tier, and waits for its result. `while_waiting` runs five times
  // a second without the mutex, and may extend the deadline.
  Status wait_for_disk(const Time& deadline,
                       const std::function<void(store::DiskTier::Callback)>& begin,
                       const std::function<void()>& while_waiting = {})
      TIFFIN_REQUIRES(store_mutex);
  // Waits until no crash can lose these objects. Any that an earlier crash has torn are dropped, so
  // the caller must check that they still exist.
  Status wait_until_durable(std::span<const store::Slot> slots, const Time& deadline,
                            const std::function<void()>& while_waiting = {})
      TIFFIN_REQUIRES(store_mutex);
  // Waits until no crash can bring back a removed or replaced value: of any key, or of these keys.
  Status wait_for_erasures(Time deadline) TIFFIN_REQUIRES(store_mutex);
  Status wait_for_erasures(Time deadline, std::span<const std::string_view> keys)
      TIFFIN_REQUIRES(store_mutex);

  // No other node may copy values out of a namespace while it is frozen.
  void freeze(std::uint64_t id, const NamespaceSet& namespaces, Time deadline)
      TIFFIN_REQUIRES(store_mutex);
  void unfreeze(std::uint64_t id) TIFFIN_REQUIRES(store_mutex) { frozen_.erase(id); }
  bool is_frozen(std::string_view namespace_name) const TIFFIN_REQUIRES(store_mutex);

  std::uint64_t sent_bytes TIFFIN_GUARDED_BY(store_mutex) = 0;

 private:
  friend class ConditionVariable;
  friend class StoreLock;
  friend class StoreUnlock;

  Status verify_restored(std::span<const store::Slot> slots, const Time& deadline,
                         const std::function<void()>& while_waiting) TIFFIN_REQUIRES(store_mutex);

  void lock() {
    ++contenders_;
    mutex_.lock();
    --contenders_;
    StoreMutex::is_held_by_this_thread_ = true;
  }
  void unlock() {
    StoreMutex::is_held_by_this_thread_ = false;
    mutex_.unlock();
  }

  const std::unique_ptr<store::Store> store_ TIFFIN_PT_GUARDED_BY(store_mutex);
  const std::uint64_t capacity_;
  const bool has_disk_;
  const store::DiskIdentity& disk_identity_;
  std::string object_store_url_;
  shm::Header& header_;
  shm::ReaderTable reader_;
  std::atomic<bool> stopping_ = false;
  std::uint64_t sole_member_epoch_ = 0;
  std::atomic<unsigned> contenders_ = 0;  // The threads that wait for the mutex.
  Mutex mutex_;
  ConditionVariable changed_;
  InflightReads inflight_reads_ TIFFIN_GUARDED_BY(store_mutex);
  std::map<std::uint64_t, std::pair<NamespaceSet, Time>> frozen_ TIFFIN_GUARDED_BY(store_mutex);
};

// Holds the store's mutex for a scope, like std::unique_lock.
class TIFFIN_SCOPED_CAPABILITY StoreLock {
 public:
  explicit StoreLock(LockedStore& store) TIFFIN_ACQUIRE(store_mutex) : store_(store) {
    store_.lock();
  }
  StoreLock(const StoreLock&) = delete;
  StoreLock& operator=(const StoreLock&) = delete;
  ~StoreLock() TIFFIN_RELEASE() {
    if (is_locked_) store_.unlock();
  }

  void lock() TIFFIN_ACQUIRE() {
    store_.lock();
    is_locked_ = true;
  }
  void unlock() TIFFIN_RELEASE() {
    is_locked_ = false;
    store_.unlock();
  }

 private:
  LockedStore& store_;
  bool is_locked_ = true;
};

// Releases the store's mutex for a scope, in a function whose caller holds it.
class TIFFIN_SCOPED_CAPABILITY StoreUnlock {
 public:
  explicit StoreUnlock(LockedStore& store) TIFFIN_RELEASE(store_mutex) : store_(store) {
    store_.unlock();
  }
  StoreUnlock(const StoreUnlock&) = delete;
  StoreUnlock& operator=(const StoreUnlock&) = delete;
  ~StoreUnlock() TIFFIN_RELEASE() { store_.lock(); }

 private:
  LockedStore& store_;
};

}  // namespace tiffin
