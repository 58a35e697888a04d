// The interface to the store (etcd) that lists a cluster's members and keeps a record for each
// node, which tracks the writes that the node missed while it was offline. Values never pass
// through it.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "tiffin/node.h"
#include "util/namespaces.h"
#include "util/random.h"

namespace tiffin::membership {

// A member is named by this prefix and its disks' identity, or by its address if it has no disks.
inline constexpr std::string_view kDiskNamePrefix = "disk-";

struct Member {
  bool has_disk() const { return name.starts_with(kDiskNamePrefix) && name != address; }

  std::string name;               // Stays the same across restarts.
  std::uint64_t incarnation = 0;  // A random id, new at each start and after each removal.
  std::string address;
  std::string host;
  std::string release;
  // The rest is for clients that choose among the nodes themselves.
  std::string socket;  // The node's private Unix socket, if it has one.
  std::uint64_t memory_bytes = 0;
  std::string label;
  std::uint64_t process_id = 0;  // A random id, new only at each start.
};

// The named keys that were written while a node was offline, each as the low half of its digest.
struct MissedWrites {
  // The members (by incarnation) whose in-memory logs have such writes, with the first position.
  std::map<std::uint64_t, std::uint64_t> writers;
  // The writes that members have copied here from their logs.
  std::set<std::uint64_t> written;
  std::set<std::uint64_t> replaced;  // Removed or overwritten.
};

// Identifies the last edit that other nodes made to an offline node's record. etcd's revisions
// cannot do that, because after a rollback a later write reuses the revision of a lost one.
struct EditStamp {
  EditStamp next() const { return {count + 1, random_uint64()}; }
  // False only if a record with this stamp cannot descend from a record with `earlier`.
  bool may_follow(const EditStamp& earlier) const {
    return count > earlier.count || *this == earlier;
  }
  bool operator==(const EditStamp&) const = default;

  std::uint64_t count = 0;
  std::uint64_t id = 0;
};

// What a node has missed. It is kept for each member name, also while the node is offline.
struct NodeRecord {
  static constexpr std::size_t kMaxInvalidatedNamespaces = 64;

  bool may_have_missed_writes() const {
    return has_unlisted_writes || ran_outside_cluster ||
           (missed &&
            !(missed->writers.empty() && missed->written.empty() && missed->replaced.empty()));
  }
  bool is_clean() const {
    return !may_have_missed_writes() && !all_suspect && !awaits_witnesses &&
           invalidated_namespaces.empty();
  }
  // Records that keys of `ns` were removed, and returns false if it is listed already. If only some
  // were removed, or the list is full, all of the node's values become suspect instead.
  bool add_invalidation(const NamespaceSet& ns, bool removes_all = true) {
    if (std::ranges::count(invalidated_namespaces, ns) > 0) return false;
    all_suspect = !removes_all || invalidated_namespaces.size() >= kMaxInvalidatedNamespaces;
    if (!all_suspect) invalidated_namespaces.emplace_back(ns);
    return true;
  }

  std::uint64_t disk_run_id = 0;  // Identifies the disks' last start. 0 without disks.
  std::uint64_t incarnation = 0;
  bool has_unlisted_writes = false;  // `missed` lacks some of the writes.
  bool ran_outside_cluster = false;  // The disks were used outside the cluster.
  bool all_suspect = false;          // The node may have missed anything.
  std::vector<NamespaceSet> invalidated_namespaces;
  std::int64_t revision = 0;  // The record's etcd revision when it was read. 0 if there is none.
  // Absent if the record was last written by a release that keeps no such list.
  std::optional<MissedWrites> missed = std::nullopt;
  std::uint64_t etcd_id = 0;  // Snapshot::etcd_id when the node registered.
  bool recreated = false;     // etcd lost the record, and another member wrote it back.
  // The node registered after etcd had lost its record. Only that process can still show, through
  // its former members, that it has missed nothing.
  bool awaits_witnesses = false;
  EditStamp edit_stamp = {};  // Only other nodes change it.
  std::string address =
      {};  // Where `incarnation` listens. Empty once a node without disks has stopped.
};

// Changes whenever one cluster's keys in etcd change, regardless of what else etcd holds.
struct Version {
  bool operator==(const Version&) const = default;

  std::int64_t last_write = 0;
  std::int64_t key_count = 0;  // The number of keys: an expired lease deletes one without a write.
};

struct Summary {
  Version version;
  std::int64_t revision = 0;
};

struct Snapshot {
  bool is_outdated_by(const Summary& summary) const {
    return summary.version != version || summary.revision < revision;
  }

  std::vector<Member> members;  // Sorted by name.
  std::map<std::string, NodeRecord> node_records;
  std::int64_t revision = 0;  // etcd's global revision.
  Version version = {};
  std::uint64_t etcd_id = 0;  // Changes when etcd is restored under a new cluster token.
};

struct Renewal {
  bool lease_is_alive = false;
  std::int64_t revision = 0;
};

// Thread-safe. Record updates are compare-and-swap: they return false if the record's revision has
// changed since it was read.
class MembershipStore {
 public:
  virtual ~MembershipStore() = default;

  virtual Result<Snapshot> read() = 0;
  // Returns Snapshot::revision without reading the snapshot.
  virtual Result<std::int64_t> revision(std::chrono::milliseconds timeout) = 0;
  // Returns the snapshot's version and revision, at the cost of reading one key.
  virtual Result<Summary> read_summary() = 0;
  // Adds `member` under an etcd lease with a TTL of `liveness`, and writes its record.
  virtual Result<bool> register_member(const Member& member, const NodeRecord& record,
                                       std::chrono::seconds liveness) = 0;
  virtual Result<Renewal> renew(std::chrono::milliseconds timeout) = 0;
  virtual Status deregister() = 0;

  // Also returns false if `is_member` is wrong about whether the node is registered.
  virtual Result<bool> update_record(const std::string& name, const NodeRecord& record,
                                     bool is_member) = 0;
  virtual Result<bool> delete_record(const std::string& name, const NodeRecord& record) = 0;
};

Result<std::unique_ptr<MembershipStore>> make_etcd_membership_store(const EtcdOptions& options,
                                                                    const std::string& cluster);

}  // namespace tiffin::membership
