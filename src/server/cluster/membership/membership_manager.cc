#include "server/cluster/membership/membership_manager.h"

#include <algorithm>

#include "util/blocking.h"
#include "util/log.h"
#include "util/random.h"

namespace tiffin::cluster {
namespace {

using membership::Member;
using membership::NodeRecord;
using membership::Snapshot;
using std::chrono::milliseconds;

bool is_registered(const Snapshot& snapshot, const Member& member) {
  const Member* const found = find_member(snapshot, member.name);
  return found != nullptr && found->incarnation == member.incarnation &&
         snapshot.node_records.contains(member.name);
}

bool is_conflict(const Status& status) {
  return !status.ok() && status.error().message == view_mismatch().message;
}

}  // namespace

MembershipManager::MembershipManager(LockedStore& locked_store, Peers& peers,
                                     std::shared_ptr<membership::MembershipStore> membership_store,
                                     Member self, NetworkOptions options, Hooks hooks)
    : locked_store_(locked_store),
      peers_(peers),
      membership_store_(std::move(membership_store)),
      options_(std::move(options)),
      liveness_(options_.liveness),
      hooks_(std::move(hooks)),
      self_(std::move(self)) {
  peers.register_handler<PeerLeaseRenew>(
      [this](const PeerLeaseRenew& request) { return grant_peer_lease(request); });
  peers.register_handler<RemovalNotice>(
      [this](const RemovalNotice& notice) { return accept_removal(notice); });
  peers.register_handler<StopNotice>(
      [this](const StopNotice& request) -> Result<wire::NumberReply> {
        peers_.mark_stopped(request.envelope.from);
        return wire::NumberReply{};
      });
}

Status MembershipManager::join() {
  {
    const store::DiskIdentity& disk_identity = locked_store_.disk_identity();
    const std::scoped_lock lock(mutex_);
    self_.name = disk_identity.identity != 0 ? name_of(disk_identity) : self_.address;
    self_.process_id = random_uint64();
  }
  TIFFIN_TRY(heartbeat_thread_.start("tiffin-lease", [this] { return heartbeat(); }));
  const Time deadline = Clock::now() + std::chrono::seconds(10);
  for (Status joined = poll_once(); !joined.ok(); joined = poll_once()) {
    if (Clock::now() > deadline || joined.error().code == Code::kInvalidArgument) return joined;
    sleep_for(milliseconds(100));
  }
  install_view();
  if (!peers_.view()) return view_mismatch();
  TIFFIN_TRY(view_thread_.start("tiffin-view", [this] { return install_view(); }));
  return poll_thread_.start("tiffin-etcd", [this] { return poll(); });
}

void MembershipManager::announce_stop() {
  view_thread_.stop();
  const ViewPtr view = peers_.view();
  const Time deadline = Clock::now() + milliseconds(500);
  static_cast<void>(fan_out(all_members(*view), [&](NodeIndex node_index) -> Status {
    if (node_index != view->self)
      TIFFIN_TRY(peers_.call(*view, node_index, StopNotice{}, {deadline}));
    return {};
  }));
}

void MembershipManager::leave() {
  poll_thread_.stop();
  heartbeat_thread_.stop();
  view_thread_.stop();
  {
    const std::scoped_lock lock(mutex_);
    lease_expiry_ = {};
    locked_store_.serve_named_keys_until({});
  }
  if (std::exchange(registration_count_, 0) == 0 || etcd_unreachable_) return;
  // A node without a disk brings no values back, so its missed writes need not be tracked.
  if (latest_ && !locked_store_.has_disk()) {
    NodeRecord last = latest_->node_records.at(self_.name);
    last.all_suspect = true;
    last.address.clear();
    static_cast<void>(membership_store_->update_record(self_.name, last, true));
  }
  static_cast<void>(membership_store_->deregister());
}

void MembershipManager::refresh() {
  peers_disagree_ = true;
  poll_thread_.wake();
}

Time MembershipManager::heartbeat() {
  const Time start = Clock::now();
  std::unique_lock lock(mutex_);
  std::uint64_t registration = registration_;
  const std::uint64_t incarnation = self_.incarnation;
  const bool has_registered = registered_at_ != Time();
  lock.unlock();
  if (!has_registered) return start + (liveness_ / 10);

  const Result<membership::Renewal> renewal = membership_store_->renew(liveness_ / 5);
  const bool was_unreachable = etcd_unreachable_.exchange(!renewal.ok());
  if (was_unreachable == renewal.ok()) {
    write_log(renewal.ok() ? LogLevel::kInfo : LogLevel::kWarning,
              renewal.ok() ? "etcd is reachable again" : renewal.error().message);
    must_read_ = true;
  }
  if (renewal.ok() && !renewal->lease_is_alive)
    registration_.compare_exchange_strong(registration, 0);
  if (renewal.ok() && (must_read_ || registration_ == 0 || renewal->revision != revision_seen_))
    poll_thread_.wake();
  if (renewal.ok() && renewal->lease_is_alive && registration != 0 &&
      registration == registration_) {
    accept_renewal(start, incarnation);
  } else {
    renew_through_peers(Clock::now());
  }
  return start + (liveness_ / 10);
}

// Restoring etcd from a backup revives the leases that have expired since. So if this node's may
// have expired, a renewal counts only once a later read has shown that etcd has lost no data.
void MembershipManager::accept_renewal(Time start, std::uint64_t incarnation) {
  std::unique_lock lock(mutex_);
  const bool may_have_expired = relies_on_peers_ || Clock::now() >= lease_expiry_;
  lock.unlock();
  if (!may_have_expired) return extend_lease(start, incarnation);
  unverified_renewal_ = start;
  must_read_ = true;
  poll_thread_.wake();
}

void MembershipManager::renew_through_peers(Time start) {
  const ViewPtr view = peers_.view();
  if (!view) return;
  const Status granted = fan_out(all_members(*view), [&](NodeIndex node_index) -> Status {
    if (peers_.has_stopped(view->members[node_index])) return {};
    TIFFIN_TRY(peers_.call(*view, node_index, PeerLeaseRenew{.duration_ms = to_ms(liveness_)},
                           {start + (liveness_ / 5)}));
    return {};
  });
  if (!granted.ok()) return;
  relies_on_peers_ = true;
  extend_lease(start, view->self_member().incarnation);
}

Result<wire::NumberReply> MembershipManager::grant_peer_lease(const PeerLeaseRenew& request) {
  constexpr std::chrono::minutes kMaxPromise{10};
  const std::scoped_lock lock(mutex_);
  if ((!etcd_unreachable_ && registration_ != 0) || is_known_removed_ ||
      !peers_.view()->contains(request.envelope.from))
    return view_mismatch();
  if (request.envelope.from == request.envelope.to) return wire::NumberReply{};
  const Time deadline =
      Clock::now() + std::min<milliseconds>(milliseconds(request.duration_ms), kMaxPromise);
  keep_members_until_ = std::max(keep_members_until_, deadline);
  return wire::NumberReply{};
}

Result<wire::NumberReply> MembershipManager::accept_removal(const RemovalNotice& notice) {
  const std::scoped_lock lock(mutex_);
  if (notice.envelope.to != self_.incarnation) return wire::NumberReply{};
  is_known_removed_ = true;
  registration_ = 0;
  lease_expiry_ = {};
  locked_store_.serve_named_keys_until({});
  return wire::NumberReply{};
}

void MembershipManager::extend_lease(Time start, std::uint64_t incarnation) {
  const std::scoped_lock lock(mutex_);
  if (incarnation != self_.incarnation || is_known_removed_) return;
  lease_expiry_ = std::max(lease_expiry_, start + (liveness_ * 4 / 5));
  if (!recovery_) locked_store_.serve_named_keys_until(lease_expiry_);
}

Time MembershipManager::poll() {
  constexpr milliseconds kMinPollInterval{20};
  if (Clock::now() < last_poll_at_ + kMinPollInterval) return last_poll_at_ + kMinPollInterval;
  // The heartbeat thread wakes this one when etcd is reachable again.
  if (etcd_unreachable_) return Time::max();
  last_poll_at_ = Clock::now();
  const Status polled = poll_once();
  if (!polled.ok()) must_read_ = true;
  if (is_conflict(polled)) return Clock::now();
  if (!polled.ok() && last_poll_status_.ok()) log_warning("{}", polled.error().message);
  last_poll_status_ = polled;
  return Time::max();
}

Status MembershipManager::poll_once() {
  TIFFIN_LET(changed, has_changed());
  if (!changed) return {};
  const auto [before, own_updates] = remembered();
  const Time renewal_start = unverified_renewal_.exchange(Time());
  TIFFIN_LET(snapshot, membership_store_->read());
  if (!is_registration_valid(snapshot) ||
      (before && has_lost_data(snapshot, {*before, own_updates, self_.name}))) {
    if (before) {
      TIFFIN_TRY(register_again(snapshot, {*before, own_updates, self_.name}));
    } else {
      TIFFIN_LET(record,
                 record_at_start(snapshot, self_.name, locked_store_.disk_identity(), options_));
      TIFFIN_TRY(register_self(snapshot, std::move(record), false));
    }
    TIFFIN_LET(after, membership_store_->read());
    snapshot = std::move(after);
    // A member may already have marked the new record, and no later change would show that.
    if (!is_registration_valid(snapshot)) return view_mismatch();
  } else if (renewal_start != Time()) {
    extend_lease(renewal_start, self_.incarnation);
    relies_on_peers_ = false;
  }
  trim_offline_records(snapshot);
  revision_seen_ = snapshot.revision;
  last_read_at_ = Clock::now();
  is_registering_ = false;
  const std::scoped_lock lock(mutex_);
  latest_ = std::make_shared<Snapshot>(std::move(snapshot));
  incarnation_ = self_.incarnation;
  for (const auto& [name, change] : own_updates) {
    if (own_updates_[name] == change) own_updates_.erase(name);
  }
  view_thread_.wake();
  return {};
}

// Compares the cluster's version, since etcd's global revision also counts other programs' writes.
Result<bool> MembershipManager::has_changed() {
  const bool peers_disagree = peers_disagree_.exchange(false);
  if (must_read_.exchange(false) || registration_ == 0 || is_registering_) return true;
  TIFFIN_LET(summary, membership_store_->read_summary());
  if (latest_->is_outdated_by(summary)) return true;
  // After a rollback of etcd, the version and even the revision can be the same as before.
  if (peers_disagree &&
      (summary.revision != latest_->revision || Clock::now() > last_read_at_ + (kShortTimeout / 4)))
    return true;
  revision_seen_ = summary.revision;
  return false;
}

// False if this node must register again. That is also the case if a member that detected data loss
// in etcd has marked this node's record `all_suspect` just after it rejoined.
bool MembershipManager::is_registration_valid(const Snapshot& snapshot) const {
  if (registration_ == 0 || !is_registered(snapshot, self_)) return false;
  const NodeRecord& record = snapshot.node_records.at(self_.name);
  const std::scoped_lock lock(mutex_);
  return !record.all_suspect || record.revision <= recovered_revision_ ||
         (recovery_ && recovery_->record.all_suspect);
}

Status MembershipManager::register_again(const Snapshot& snapshot, const LastSeen& last_seen) {
  registration_ = 0;
  const bool has_lost = has_lost_data(snapshot, last_seen);
  const Member* const same_name = find_member(snapshot, self_.name);
  if (!has_lost && same_name != nullptr && same_name->incarnation != self_.incarnation &&
      same_name->incarnation != incarnation_) {
    return fail(Code::kUnavailable,
                "the node at {} has registered with this node's name; give each its own address, "
                "and no copy of another's disk",
                printable(same_name->address));
  }
  for (const auto& [name, record] : records_to_repair(snapshot, last_seen)) {
    TIFFIN_LET(repaired, membership_store_->update_record(name, record,
                                                          find_member(snapshot, name) != nullptr));
    if (!repaired) return view_mismatch();
  }

  std::unique_lock lock(mutex_);
  const bool lease_is_valid = Clock::now() < lease_expiry_;
  NodeRecord record = record_on_rejoin(snapshot, last_seen, lease_is_valid, self_.incarnation);
  // This node may have taken writes after etcd removed it, which are then newer than the logged
  // ones.
  if (relies_on_peers_) downgrade_to_suspect(record);
  if (recovery_ && has_lost) {
    record.has_unlisted_writes =
        record.has_unlisted_writes || recovery_->record.may_have_missed_writes();
    record.ran_outside_cluster =
        record.ran_outside_cluster || recovery_->record.ran_outside_cluster;
  }
  // In this case etcd has lost this node, but no member has removed it.
  const bool keeps_incarnation = lease_is_valid && record.is_clean() && !recovery_;
  // The others' leases may still be valid. Keep them in the view until they can register again too.
  if (keeps_incarnation || has_lost)
    keep_members_until_ = std::max(keep_members_until_, Clock::now() + liveness_);
  std::vector<Member> witnesses = recovery_ ? recovery_->witnesses : std::vector<Member>();
  if (((has_lost && !lease_is_valid) || record.awaits_witnesses) && witnesses.empty())
    witnesses = last_seen.snapshot.members;
  lock.unlock();
  TIFFIN_TRY(register_self(snapshot, std::move(record), keeps_incarnation, std::move(witnesses)));
  if (has_lost) {
    log_warning("etcd was wiped or rolled back, and this node has registered again");
  } else if (!keeps_incarnation) {
    log_warning("this node was removed from the membership, and has rejoined");
  }
  return {};
}

Status MembershipManager::register_self(const Snapshot& snapshot, NodeRecord record,
                                        bool keeps_incarnation, std::vector<Member> witnesses) {
  if (find_member(snapshot, self_.name) == nullptr && snapshot.members.size() >= kMaxMembers) {
    return invalid("the cluster has {} nodes, its limit; start another", kMaxMembers);
  }
  const store::DiskIdentity& disk_identity = locked_store_.disk_identity();
  const bool was_member_before =
      latest_ || (disk_identity.identity != 0 && !disk_identity.is_new_identity);
  std::unique_lock lock(mutex_);
  if (!keeps_incarnation) {
    lease_expiry_ = {};
    locked_store_.serve_named_keys_until({});
    if (!std::exchange(is_registering_, true))
      self_.incarnation = random_uint64() | std::uint64_t{1} << 63U;
  }
  lock.unlock();
  record.disk_run_id = disk_identity.run_id;
  record.incarnation = self_.incarnation;
  record.etcd_id = snapshot.etcd_id;
  record.recreated = false;
  record.awaits_witnesses = !witnesses.empty();
  record.address = self_.address;
  if (const auto existing = snapshot.node_records.find(self_.name);
      existing != snapshot.node_records.end())
    record.edit_stamp = existing->second.edit_stamp;
  if (!record.missed) record.missed.emplace();
  const Time start = Clock::now();
  TIFFIN_LET(registered, membership_store_->register_member(self_, record, options_.liveness));
  if (!registered) return view_mismatch();

  lock.lock();
  if (!keeps_incarnation && was_member_before)
    recovery_ = {self_.incarnation, record, Clock::now() + kShortTimeout + liveness_,
                 std::move(witnesses)};
  if (!keeps_incarnation) is_known_removed_ = false;
  if (is_known_removed_) return view_mismatch();  // A notice has arrived meanwhile.
  recovered_revision_ = 0;
  registered_at_ = Clock::now();
  registration_ = ++registration_count_;
  lock.unlock();
  extend_lease(start, self_.incarnation);
  if (keeps_incarnation) return {};
  const Status recorded = hooks_.on_registered(record);
  // kInvalidArgument stops the retries, which cannot help a disk that has failed.
  return recorded.ok() ? recorded : Error{Code::kInvalidArgument, recorded.error().message};
}

void MembershipManager::trim_offline_records(const Snapshot& snapshot) {
  if (snapshot.node_records.size() <= snapshot.members.size() + kMaxOfflineNodes ||
      snapshot.members[0].name != self_.name) {
    return;
  }
  const auto offline = offline_records_of(snapshot);
  // Prefer nodes without disks, since a node with disks cannot start without its record.
  const auto oldest = std::ranges::min_element(offline, {}, [](const auto& entry) {
    return std::tuple(entry.second.disk_run_id != 0, !entry.second.all_suspect,
                      entry.second.revision);
  });
  static_cast<void>(membership_store_->delete_record(oldest->first, oldest->second));
}

Time MembershipManager::install_view() {
  const ViewPtr before = peers_.view();
  std::unique_lock lock(mutex_);
  const std::shared_ptr<const Snapshot> snapshot = latest_;
  const std::uint64_t incarnation = incarnation_;
  if (before && before->fingerprint == fingerprint_of(*snapshot)) return Time::max();
  lock.unlock();
  const auto view = std::make_shared<const View>(*snapshot, incarnation, before.get());
  const auto has_left = [&](const Member& member) {
    return find_member(*snapshot, member.name) == nullptr;
  };
  const bool removes_member = before && std::ranges::any_of(before->members, has_left);
  // The promises of an earlier incarnation hold too.
  const auto must_wait = [&] { return removes_member && Clock::now() < keep_members_until_; };

  lock.lock();
  if (must_wait()) return keep_members_until_;
  lock.unlock();
  send_removal_notices(peers_, *snapshot, incarnation, before.get());
  lock.lock();
  if (must_wait()) return keep_members_until_;
  locked_store_.set_sole_member(false);
  peers_.set_view(view);
  locked_store_.set_sole_member(view->size() == 1);
  lock.unlock();
  hooks_.on_view(before.get(), view);
  return Time::max();
}

std::optional<MembershipManager::Recovery> MembershipManager::recovery() const {
  const std::scoped_lock lock(mutex_);
  return recovery_;
}

Status MembershipManager::finish_recovery(const Recovery& recovery) {
  TIFFIN_LET(snapshot, membership_store_->read());
  const ViewPtr view = peers_.view();
  const std::string name = view->self_member().name;
  const NodeRecord& record = snapshot.node_records[name];
  if (record.incarnation != recovery.incarnation ||
      (record.all_suspect && !recovery.record.all_suspect))
    return view_mismatch();
  // A restored etcd also lists members that have died, so a witness must have replied too.
  const auto is_still_running = [&](const Member& witness) {
    const Member* const member = find_member(snapshot, witness.name);
    if (member == nullptr || member->process_id != witness.process_id) return false;
    const std::optional<NodeIndex> node_index = view->index_of(member->incarnation);
    return !node_index || peers_.is_healthy(*view, *node_index);
  };
  const bool lacks_witnesses = !recovery.witnesses.empty() &&
                               2 * std::ranges::count_if(recovery.witnesses, is_still_running) <=
                                   std::ssize(recovery.witnesses);
  if (!record.all_suspect && lacks_witnesses) {
    // The poll thread sees the mark, and starts another recovery.
    NodeRecord suspect = record;
    suspect.all_suspect = true;
    TIFFIN_TRY(update_record(name, suspect, true));
    poll_thread_.wake();
    return view_mismatch();
  }
  if (!record.is_clean()) {
    TIFFIN_TRY(update_record(name,
                             {.disk_run_id = record.disk_run_id,
                              .incarnation = record.incarnation,
                              .revision = record.revision,
                              .missed = membership::MissedWrites(),
                              .etcd_id = record.etcd_id,
                              .edit_stamp = record.edit_stamp,
                              .address = record.address},
                             true));
  }
  const std::scoped_lock lock(mutex_);
  if (!recovery_ || recovery_->incarnation != recovery.incarnation) return view_mismatch();
  recovery_.reset();
  recovered_revision_ = record.revision;
  locked_store_.serve_named_keys_until(lease_expiry_);
  return {};
}

std::pair<std::shared_ptr<const Snapshot>, OwnUpdates> MembershipManager::remembered() const {
  const std::scoped_lock lock(mutex_);
  return {latest_, own_updates_};
}

Result<Snapshot> MembershipManager::read_snapshot() {
  const auto [before, own_updates] = remembered();
  TIFFIN_LET(snapshot, membership_store_->read());
  if (!has_lost_data(snapshot, {*before, own_updates, self_.name})) return snapshot;
  must_read_ = true;
  poll_thread_.wake();
  return view_mismatch();
}

Status MembershipManager::update_record(const std::string& name, NodeRecord record,
                                        bool is_member) {
  if (!is_member) record.edit_stamp = record.edit_stamp.next();
  TIFFIN_LET(updated, membership_store_->update_record(name, record, is_member));
  if (!updated) return view_mismatch();
  const std::scoped_lock lock(mutex_);
  own_updates_[name] = {record.revision + 1, record.edit_stamp};
  return {};
}

bool MembershipManager::has_just_registered() const {
  const std::scoped_lock lock(mutex_);
  return Clock::now() < registered_at_ + (liveness_ / 5);
}

Status MembershipManager::check_fence() const {
  if (locked_store_.serves_named_keys()) return {};
  return fail(Code::kUnavailable,
              "this node is cut off from the cluster, or joining it, and serves no named keys; "
              "check etcd and the network");
}

}  // namespace tiffin::cluster
