#include "server/cluster/directory/directory.h"

#include <algorithm>

#include "util/blocking.h"

namespace tiffin::cluster {

void Directory::set_view(ViewPtr view) {
  // A node that was removed from the membership has missed writes, so it discards all records.
  const bool same_incarnation =
      view_ && view_->self_member().incarnation == view->self_member().incarnation;
  RecordTable discarded;  // Freed outside the lock.
  const std::scoped_lock lock(mutex_);
  std::vector<SyncState> sync_states(view->size());
  for (NodeIndex node_index = 0; same_incarnation && node_index < view_->size(); ++node_index) {
    const membership::Member& member = view_->members[node_index];
    if (const auto new_index = view->index_of(member.incarnation)) {
      sync_states[*new_index].was_synced = sync_states_[node_index].synced;
    } else {
      offline_[member.incarnation] = {member.name, Clock::now() + kOfflineRecordTtl};
    }
  }
  if (!same_incarnation) {
    std::swap(records_, discarded);
    offline_.clear();
  }
  previous_fingerprint_ = same_incarnation ? view_->fingerprint : 0;
  sync_states_ = std::move(sync_states);
  view_ = std::move(view);
}

void Directory::sweep() {
  std::unique_lock lock(mutex_);
  const bool is_crowded = records_.size() > max_records_ / 4 * 3;
  const bool is_large = records_.size() > 16 * RecordTable::kShards;
  std::erase_if(offline_,
                [&](const auto& node) { return is_crowded || node.second.second < Clock::now(); });
  for (std::size_t shard = 0; shard < RecordTable::kShards; ++shard) {
    records_.filter_shard(shard, [&](const Record& record) { return is_obsolete(record); });
    lock.unlock();
    if (is_large) yield();
    lock.lock();
  }
}

bool Directory::is_obsolete(const Record& record) const {
  if (!view_->is_directory_node(view_->self, record.digest)) return true;
  return !view_->contains(record.replica_node) &&
         !(record.named && offline_.contains(record.replica_node));
}

Result<NodeIndex> Directory::sender_of(const Envelope& envelope) const {
  const std::optional<NodeIndex> node_index = view_ ? view_->index_of(envelope.from) : std::nullopt;
  if (!node_index || envelope.view_fingerprint != view_->fingerprint) return view_mismatch();
  return *node_index;
}

Result<DirectoryLookupReply> Directory::lookup(const DirectoryLookup& request) {
  const Time now = Clock::now();
  const std::scoped_lock lock(mutex_);
  const Result<NodeIndex> sender = sender_of(request.envelope);
  if (!sender.ok() && (request.require_same_view || !view_ || !request.claims.empty()))
    return sender.error();
  if (!request.claims.empty()) apply(*sender, request.claims);
  // A removal must see every replica that is being created, so an unrecorded claim must fail.
  if (!request.claims.empty() && !request.writing && sync_states_[*sender].overflowed) {
    return fail(Code::kStoreFull, "its directory is full at {} records; raise --max-objects",
                max_records_);
  }
  DirectoryLookupReply reply{.same_view = sender.ok()};
  for (NodeIndex node_index = 0; node_index < view_->size(); ++node_index) {
    if (!sync_states_[node_index].synced)
      reply.unsynced.push_back(view_->members[node_index].incarnation);
  }
  for (const Digest& digest : request.digests) records_.prefetch(digest);
  reply.records.reserve(request.digests.size());
  for (const Digest& digest : request.digests) {
    std::vector<DirectoryLookupReply::Record>& records = reply.records.emplace_back();
    records_.filter(digest, [&](const Record& record) {
      if (!request.claims.empty() && record.replica_node == request.envelope.from) return false;
      const bool is_member = view_->contains(record.replica_node);
      if (is_member) records.push_back(record);
      return !is_member && request.writing;
    });
    if (request.watch) watch(request.envelope.from, digest, now);
  }
  return reply;
}

Result<wire::NumberReply> Directory::begin_sync(const BeginSync& request) {
  const std::scoped_lock lock(mutex_);
  TIFFIN_LET(sender, sender_of(request.envelope));
  SyncState& state = sync_states_[sender];
  const bool has_records =
      state.was_synced && !state.overflowed && request.previous == previous_fingerprint_;
  state = {.was_synced = has_records};
  return wire::NumberReply{has_records ? 1U : 0U};
}

Result<wire::NumberReply> Directory::publish(const PublishEntries& request) {
  const std::scoped_lock lock(mutex_);
  TIFFIN_LET(sender, sender_of(request.envelope));
  apply(sender, request.entries);
  if (request.synced) {
    sync_states_[sender].synced = !sync_states_[sender].overflowed;
    std::erase_if(offline_, [&](const auto& node) {
      return node.second.first == view_->members[sender].name;
    });
  }
  return wire::NumberReply{};
}

Result<wire::Outcomes> Directory::confirm(const ConfirmUnchanged& request) {
  const std::scoped_lock lock(mutex_);
  TIFFIN_LET(sender, sender_of(request.envelope));
  // Another node's record proves nothing: that node may have died before it could withdraw it.
  const auto is_senders = [&](const Record& record) {
    const auto offline = offline_.find(record.replica_node);
    return offline != offline_.end() && offline->second.first == view_->members[sender].name;
  };
  wire::Outcomes reply;
  for (const DirectoryEntry& entry : request.entries) {
    bool is_unchanged = false;
    records_.filter(entry.digest, [&](const Record& record) {
      is_unchanged =
          is_unchanged || (is_senders(record) && record.meta.version == entry.meta.version);
      return false;
    });
    reply.outcomes.push_back(is_unchanged ? Outcome::kYes : Outcome::kNo);
  }
  return reply;
}

std::size_t Directory::unsynced_count() {
  const std::scoped_lock lock(mutex_);
  return static_cast<std::size_t>(std::ranges::count(sync_states_, false, &SyncState::synced));
}

std::size_t Directory::record_count() {
  const std::scoped_lock lock(mutex_);
  return records_.size();
}

void Directory::apply(NodeIndex replica, std::span<const DirectoryEntry> entries) {
  for (const DirectoryEntry& entry : entries) {
    records_.prefetch(entry.digest);
    view_->placement.prefetch(entry.digest);
  }
  for (const DirectoryEntry& entry : entries) apply(replica, entry);
}

void Directory::apply(NodeIndex replica, const DirectoryEntry& entry) {
  const std::uint64_t incarnation = view_->members[replica].incarnation;
  bool is_outdated = false;
  records_.filter(entry.digest, [&](const Record& known) {
    if (known.replica_node != incarnation) return false;
    is_outdated = known.sequence > entry.sequence;
    return !is_outdated;
  });
  if (is_outdated || entry.meta.size == 0 || !view_->is_directory_node(view_->self, entry.digest))
    return;
  if (records_.size() < max_records_) {
    records_.insert({{incarnation, entry.sequence, entry.meta}, entry.digest, entry.named});
  } else {
    sync_states_[replica] = {.overflowed = true};
  }
  if (watches_.empty()) return;
  for (auto [next, last] = watches_.equal_range(entry.digest); next != last;
       next = watches_.erase(next)) {
    on_watched_(next->second.watcher, entry.digest);
  }
}

void Directory::watch(std::uint64_t watcher, const Digest& digest, Time now) {
  if (now - watches_pruned_at_ > kWatchTtl) {
    std::erase_if(watches_, [&](const auto& pair) { return pair.second.expiry < now; });
    watches_pruned_at_ = now;
  }
  const auto [first, end] = watches_.equal_range(digest);
  const auto known =
      std::find_if(first, end, [&](const auto& pair) { return pair.second.watcher == watcher; });
  if (known != end) {
    known->second.expiry = now + kWatchTtl;
  } else if (watches_.size() < kMaxWatches) {
    watches_.emplace(digest, Watch{watcher, now + kWatchTtl});
  }
}

}  // namespace tiffin::cluster
