#include "server/cluster/membership/node_records.h"

#include <algorithm>

namespace tiffin::cluster {
namespace {

const membership::NodeRecord* find_record(const membership::Snapshot& snapshot,
                                          const std::string& name) {
  const auto found = snapshot.node_records.find(name);
  return found != snapshot.node_records.end() ? &found->second : nullptr;
}

bool is_at_record_limit(const membership::Snapshot& snapshot) {
  return snapshot.node_records.size() >= kMaxOfflineNodes;
}

// Whether a record that this node has seen is now missing, or older than it was.
bool is_lost(const membership::Snapshot& snapshot, const LastSeen& last_seen,
             const std::string& name) {
  const membership::NodeRecord* const record = find_record(snapshot, name);
  if (record == nullptr) return !is_at_record_limit(snapshot);
  const auto is_older_than = [&](std::int64_t revision, const membership::EditStamp& edit_stamp) {
    return record->revision < revision || !record->edit_stamp.may_follow(edit_stamp);
  };
  const membership::NodeRecord& remembered = last_seen.snapshot.node_records.at(name);
  const auto own = last_seen.own_updates.find(name);
  return is_older_than(remembered.revision, remembered.edit_stamp) ||
         (own != last_seen.own_updates.end() &&
          is_older_than(own->second.min_revision, own->second.edit_stamp));
}

// Returns why etcd cannot show what these previously clustered disks have missed; empty if it can.
std::string reason_to_refuse(const membership::Snapshot& snapshot,
                             const membership::NodeRecord* record,
                             const store::DiskIdentity& disk_identity,
                             const NetworkOptions& options) {
  if (!disk_identity.cluster.empty() && disk_identity.cluster != options.cluster) {
    return fmt::format("the disks belong to the cluster '{}', not '{}'; check --cluster",
                       printable(disk_identity.cluster), printable(options.cluster));
  }
  if (record == nullptr) {
    return fmt::format(
        "the disks have been in a cluster, but {} has no record of them in the cluster '{}'; check "
        "--etcd and --cluster",
        options.etcd.name, printable(options.cluster));
  }
  if (record->etcd_id == 0 || record->etcd_id == snapshot.etcd_id) return {};
  return fmt::format("{} was restored from a backup, which may not show what the disks have missed",
                     options.etcd.name);
}

// Builds the record of a node whose own is missing. Any node that had seen it would have restored
// it on registering, so only nodes that joined the wiped etcd can have written anything.
membership::NodeRecord record_after_loss(const membership::Snapshot& snapshot,
                                         const LastSeen& last_seen) {
  membership::NodeRecord record{.all_suspect = is_at_record_limit(snapshot)};
  membership::MissedWrites& missed = record.missed.emplace();
  for (const auto& [name, other] : snapshot.node_records) {
    const membership::NodeRecord* const known = find_record(last_seen.snapshot, name);
    if (other.recreated || (known != nullptr && known->incarnation == other.incarnation)) continue;
    missed.writers[other.incarnation] = 0;
  }
  return record;
}

}  // namespace

std::string name_of(const store::DiskIdentity& disk_identity) {
  return fmt::format("{}{:08x}", membership::kDiskNamePrefix, disk_identity.identity);
}

void downgrade_to_suspect(membership::NodeRecord& record) {
  record.has_unlisted_writes = record.may_have_missed_writes();
  record.all_suspect = record.all_suspect || !record.invalidated_namespaces.empty();
  record.invalidated_namespaces.clear();
  record.missed.emplace();
}

const membership::Member* find_member(const membership::Snapshot& snapshot,
                                      const std::string& name) {
  const auto found =
      std::ranges::lower_bound(snapshot.members, name, {}, &membership::Member::name);
  return found != snapshot.members.end() && found->name == name ? &*found : nullptr;
}

Result<membership::NodeRecord> record_at_start(const membership::Snapshot& snapshot,
                                               const std::string& name,
                                               const store::DiskIdentity& disk_identity,
                                               const NetworkOptions& options) {
  const membership::NodeRecord* const existing = find_record(snapshot, name);
  membership::NodeRecord record = existing != nullptr ? *existing : membership::NodeRecord{};
  if (disk_identity.identity == 0 || disk_identity.is_new_identity)
    return membership::NodeRecord{.revision = record.revision};

  record.all_suspect = record.all_suspect || record.awaits_witnesses;
  if (const std::string reason = reason_to_refuse(snapshot, existing, disk_identity, options);
      !reason.empty()) {
    if (options.force_join == ForceJoin::kNever && !disk_identity.is_detached) {
      return invalid(
          "{}. Nothing was changed. To join anyway, start once with `--force-join keep` if no key "
          "was removed or replaced while this node was away, or else with `--force-join hide`",
          reason);
    }
    downgrade_to_suspect(record);
    record.all_suspect = record.all_suspect || options.force_join != ForceJoin::kKeep;
  } else if (disk_identity.ran_standalone ||
             (record.disk_run_id != disk_identity.run_id &&
              record.disk_run_id != disk_identity.previous_run_id)) {
    downgrade_to_suspect(record);
    record.ran_outside_cluster = true;
  } else if (!record.missed && !disk_identity.cluster.empty()) {
    // A member of an earlier release has rewritten the record without its list of writes.
    record.has_unlisted_writes = true;
  }
  return record;
}

membership::NodeRecord tracked_record(const membership::Snapshot& snapshot,
                                      const store::DiskIdentity& disk_identity,
                                      const NetworkOptions& options) {
  const membership::NodeRecord* const record = find_record(snapshot, name_of(disk_identity));
  if (!reason_to_refuse(snapshot, record, disk_identity, options).empty() || record->recreated ||
      record->awaits_witnesses)
    return {.all_suspect = true};
  return *record;
}

bool has_lost_data(const membership::Snapshot& snapshot, const LastSeen& last_seen) {
  const membership::NodeRecord* const own = find_record(snapshot, last_seen.name);
  return own == nullptr || own->recreated || snapshot.revision < last_seen.snapshot.revision ||
         snapshot.etcd_id != last_seen.snapshot.etcd_id ||
         std::ranges::any_of(
             last_seen.snapshot.node_records,
             [&](const auto& remembered) {
               return is_lost(snapshot, last_seen, remembered.first);
             });
}

std::map<std::string, membership::NodeRecord> records_to_repair(
    const membership::Snapshot& snapshot, const LastSeen& last_seen) {
  std::map<std::string, membership::NodeRecord> repairs;
  for (const auto& [name, remembered] : last_seen.snapshot.node_records) {
    const membership::NodeRecord* const current = find_record(snapshot, name);
    const bool was_offline = find_member(last_seen.snapshot, name) == nullptr;
    const bool needs_no_record = was_offline && remembered.all_suspect &&
                                 remembered.disk_run_id == 0 && remembered.address.empty();
    if (name == last_seen.name || needs_no_record) continue;
    if (current == nullptr && is_lost(snapshot, last_seen, name)) {
      membership::NodeRecord& record = repairs[name] = remembered;
      downgrade_to_suspect(record);
      record.all_suspect = record.all_suspect || was_offline;
      record.revision = 0;
      record.etcd_id = snapshot.etcd_id;
      record.recreated = true;
    } else if (current != nullptr && was_offline && !current->all_suspect &&
               (current->recreated || is_lost(snapshot, last_seen, name))) {
      (repairs[name] = *current).all_suspect = true;
    }
    // Later writes skip a record with this mark, so only its stamp can show that it is lost again.
    if (const auto repair = repairs.find(name); repair != repairs.end() && was_offline)
      repair->second.edit_stamp = repair->second.edit_stamp.next();
  }
  return repairs;
}

membership::NodeRecord record_on_rejoin(const membership::Snapshot& snapshot,
                                        const LastSeen& last_seen, bool lease_is_valid,
                                        std::uint64_t attempted) {
  const membership::NodeRecord* const existing = find_record(snapshot, last_seen.name);
  if (existing == nullptr)
    return lease_is_valid ? membership::NodeRecord{} : record_after_loss(snapshot, last_seen);
  membership::NodeRecord record = *existing;
  const bool is_current =
      record.incarnation == attempted ||
      record.incarnation == last_seen.snapshot.node_records.at(last_seen.name).incarnation;
  if (lease_is_valid && has_lost_data(snapshot, last_seen) && !(is_current && record.all_suspect))
    return {.revision = record.revision};
  if (!record.missed) record.has_unlisted_writes = true;
  if (!is_current) downgrade_to_suspect(record);
  return record;
}

}  // namespace tiffin::cluster
