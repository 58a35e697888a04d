#include "server/cluster/replication/publisher.h"

#include <algorithm>

namespace tiffin::cluster {
namespace {

using std::chrono::milliseconds;

// Batches are small because a directory node serves no lookups while it applies one.
constexpr std::size_t kBatchEntries = 512;
constexpr milliseconds kBatchingDelay{50};
constexpr milliseconds kMaxRetryDelay{500};

}  // namespace

void Publisher::publish_now(const std::vector<DirectoryEntry>& entries, Time deadline) {
  const ViewPtr view = peers_.view();
  if (!view) return;  // The first sync publishes all values.
  const KeysByNode by_node = by_directory_node(*view, entries);
  static_cast<void>(fan_out(
      *view, by_node, RpcOptions::with_short_timeout(deadline),
      [&](NodeIndex directory_node, const KeyIndices& indices, const RpcOptions& rpc) -> Status {
        PublishEntries request;
        for (const std::size_t index : indices) request.entries.push_back(entries[index]);
        if (peers_.health(*view, directory_node) != transport::Health::kUnresponsive &&
            peers_.call(*view, directory_node, request, rpc).ok()) {
          return {};
        }
        const StoreLock lock(locked_store_);
        for (const DirectoryEntry& entry : request.entries) local_replicas_.queue(entry);
        return {};
      }));
}

Time Publisher::run() {
  const ViewPtr view = peers_.view();
  if (view != view_) {
    switch_to(view);
  } else if (is_synced() && Clock::now() < last_run_ + kBatchingDelay) {
    return last_run_ + kBatchingDelay;
  }
  last_run_ = Clock::now();
  for (Outbox& outbox : outboxes_) outbox.failed = false;
  if (!membership_.recovery()) {
    begin_syncs();
    scan();
  }
  // This follows the scan, so a value that the scan missed is durably erased before the sync ends.
  if (route_changes().ok()) send(0);

  const auto is_done = [](const Outbox& outbox) {
    return outbox.stage == Stage::kSynced && outbox.backlog.empty();
  };
  if (unrouted_.empty() && std::ranges::all_of(outboxes_, is_done)) {
    synced_view_ = view_->fingerprint;
    retry_after_ = {};
    const StoreLock lock(locked_store_);
    return local_replicas_.has_changes() ? Clock::now() + kBatchingDelay : Time::max();
  }
  retry_after_ = std::clamp<Clock::duration>(2 * retry_after_, milliseconds(5), kMaxRetryDelay);
  return Clock::now() + retry_after_;
}

void Publisher::switch_to(ViewPtr view) {
  std::vector<Outbox> outboxes(view->size());
  for (NodeIndex node_index = 0; view_ && node_index < view_->size(); ++node_index) {
    if (const auto new_index = view->index_of(view_->members[node_index].incarnation)) {
      outboxes[*new_index] = {.backlog = std::move(outboxes_[node_index].backlog),
                              .has_gaps = outboxes_[node_index].has_gaps};
    }
  }
  outboxes_ = std::move(outboxes);
  previous_ = std::exchange(view_, std::move(view));
  retry_after_ = {};
}

// A named key's record must remain for as long as a crash could bring its value back.
Status Publisher::route_changes() {
  StoreLock lock(locked_store_);
  if (unrouted_.empty()) unrouted_ = local_replicas_.take_changes();
  lock.unlock();
  const auto deletes_named_key = [](const DirectoryEntry& entry) {
    return entry.named && entry.meta.size == 0;
  };
  const auto is_about_to_sync = [](const Outbox& outbox) {
    return outbox.stage == Stage::kScanned;
  };
  if (std::ranges::any_of(unrouted_, deletes_named_key) ||
      std::ranges::any_of(outboxes_, is_about_to_sync)) {
    const StoreLock wait_lock(locked_store_);
    TIFFIN_TRY(locked_store_.wait_for_erasures(Clock::now() + kShortTimeout));
  }
  for (const DirectoryEntry& entry : std::exchange(unrouted_, {})) {
    for (const NodeIndex directory_node : view_->directory_nodes(entry.digest)) {
      Outbox& outbox = outboxes_[directory_node];
      if (outbox.backlog.size() >= kMaxBacklog) outbox = {.has_gaps = true};
      outbox.backlog.push_back(entry);
    }
  }
  return {};
}

void Publisher::begin_syncs() {
  KeysByNode nodes = all_members(*view_);
  std::erase_if(nodes,
                [&](const auto& entry) { return outboxes_[entry.first].stage != Stage::kNew; });
  static_cast<void>(fan_out(nodes, [&](NodeIndex directory_node) -> Status {
    Outbox& outbox = outboxes_[directory_node];
    const BeginSync request{.previous = previous_ && !outbox.has_gaps ? previous_->fingerprint : 0};
    const Result<wire::NumberReply> has_records =
        peers_.call(*view_, directory_node, request, {Clock::now() + kShortTimeout});
    outbox.failed = !has_records.ok();
    if (!has_records.ok()) return {};
    const bool was_member =
        previous_ && previous_->contains(view_->members[directory_node].incarnation);
    outbox.stage = has_records->value == 1 && was_member ? Stage::kNeedsNew : Stage::kNeedsAll;
    outbox.has_gaps = false;
    return {};
  }));
}

void Publisher::scan() {
  const auto is_waiting = [](const Outbox& outbox) {
    return !outbox.failed && (outbox.stage == Stage::kNeedsAll || outbox.stage == Stage::kNeedsNew);
  };
  const auto needs = [&](NodeIndex directory_node, const Digest& digest) {
    if (!is_waiting(outboxes_[directory_node])) return false;
    return outboxes_[directory_node].stage == Stage::kNeedsAll ||
           !previous_->is_directory_node(
               previous_->node_indices.at(view_->members[directory_node].incarnation), digest);
  };
  std::vector<DirectoryEntry> entries;
  Slot cursor = 0;
  for (bool more = true; more; entries.clear()) {
    if (std::ranges::none_of(outboxes_, is_waiting) || !peers_.is_current(*view_) ||
        locked_store_.is_stopping())
      return;
    more = local_replicas_.scan(cursor, [&](Slot slot) TIFFIN_REQUIRES(store_mutex) {
      entries.push_back(local_replicas_.entry_of(slot));
    });
    for (const DirectoryEntry& entry : entries) {
      const auto [first, second] = view_->placement.directory_nodes(entry.digest);
      if (needs(first, entry.digest)) outboxes_[first].backlog.push_back(entry);
      if (second != first && needs(second, entry.digest))
        outboxes_[second].backlog.push_back(entry);
    }
    send(kBatchEntries);
  }
  for (Outbox& outbox : outboxes_) {
    if (is_waiting(outbox)) outbox.stage = Stage::kScanned;
  }
}

// Sends the backlogs that have `min_entries` or more. With 0, it also completes the pending syncs.
void Publisher::send(std::size_t min_entries) {
  const auto should_send = [&](const Outbox& outbox) {
    return !outbox.failed && (outbox.backlog.size() >= std::max<std::size_t>(min_entries, 1) ||
                              (min_entries == 0 && outbox.stage == Stage::kScanned));
  };
  KeysByNode nodes;
  for (NodeIndex node_index = 0; node_index < view_->size(); ++node_index) {
    if (should_send(outboxes_[node_index])) nodes[node_index];
  }
  static_cast<void>(fan_out(nodes, [&](NodeIndex directory_node) -> Status {
    for (Outbox& outbox = outboxes_[directory_node]; should_send(outbox);) {
      const auto end = outbox.backlog.begin() +
                       std::min<std::ptrdiff_t>(kBatchEntries, std::ssize(outbox.backlog));
      const bool completes_sync =
          min_entries == 0 && outbox.stage == Stage::kScanned && end == outbox.backlog.end();
      const PublishEntries request{.entries = {outbox.backlog.begin(), end},
                                   .synced = completes_sync};
      outbox.failed =
          !peers_.call(*view_, directory_node, request, {Clock::now() + kShortTimeout}).ok();
      if (outbox.failed) {
        if (outbox.backlog.size() >= kMaxBacklog) outbox = {.has_gaps = true, .failed = true};
        break;
      }
      outbox.backlog.erase(outbox.backlog.begin(), end);
      if (completes_sync) outbox.stage = Stage::kSynced;
    }
    return {};
  }));
}

}  // namespace tiffin::cluster
