#include "server/cluster/membership/invalidation_check.h"

#include <algorithm>

#include "server/cluster/membership/node_records.h"

namespace tiffin::cluster {
namespace {

// These bound the load on etcd when all nodes of a cluster start at once.
constexpr std::chrono::milliseconds kMinReadInterval{5};
constexpr std::chrono::milliseconds kRetryInterval{100};

}  // namespace

InvalidationCheck::InvalidationCheck(LockedStore& locked_store,
                                     std::shared_ptr<membership::MembershipStore> membership_store,
                                     NetworkOptions options)
    : locked_store_(locked_store),
      membership_store_(std::move(membership_store)),
      options_(std::move(options)) {}

Status InvalidationCheck::start(store::DiskIdentity disk_identity) {
  disk_identity_ = std::move(disk_identity);
  return thread_.start("tiffin-check", [this] { return run(); });
}

Status InvalidationCheck::await_valid(std::string_view namespace_name, Time deadline) {
  const StoreLock lock(locked_store_);
  const std::uint64_t read = wanted_read_ = started_read_ + 1;
  thread_.wake();
  const auto may_be_invalid = [&]() TIFFIN_REQUIRES(store_mutex) {
    return finished_read_ < read || seen_.all_suspect ||
           any_contains(seen_.invalidated_namespaces, namespace_name);
  };
  while (locked_store_.may_have_invalid_blocks() && may_be_invalid()) {
    if (locked_store_.wait_for_change(deadline)) continue;
    if (locked_store_.is_stopping()) return stopping_error();
    return fail(Code::kTimeout, "the node is scanning its drives, and {}; try again later",
                finished_read_ < read ? "etcd has not answered"
                                      : "the namespace may have been invalidated");
  }
  return {};
}

Time InvalidationCheck::run() {
  if (Clock::now() < next_read_) return next_read_;
  StoreLock lock(locked_store_);
  if (wanted_read_ <= finished_read_ || !locked_store_.may_have_invalid_blocks())
    return Time::max();
  const std::uint64_t read = ++started_read_;
  lock.unlock();
  const Result<membership::NodeRecord> record = read_record();
  next_read_ = Clock::now() + (record.ok() ? kMinReadInterval : kRetryInterval);
  if (!record.ok()) return next_read_;
  lock.lock();
  for (const NamespaceSet& set : record->invalidated_namespaces) {
    if (!seen_.all_suspect) seen_.add_invalidation(set);
  }
  seen_.all_suspect = seen_.all_suspect || record->all_suspect;
  finished_read_ = read;
  locked_store_.notify_all();
  return next_read_;
}

Result<membership::NodeRecord> InvalidationCheck::read_record() {
  TIFFIN_LET(summary, membership_store_->read_summary());
  if (!snapshot_ || snapshot_->is_outdated_by(summary)) {
    TIFFIN_LET(snapshot, membership_store_->read());
    snapshot_ = std::move(snapshot);
  }
  return tracked_record(*snapshot_, disk_identity_, options_);
}

}  // namespace tiffin::cluster
