// Pure functions that decide from the node records what a node may have missed when it registers.
// They also detect and repair data loss in etcd, which may have been wiped or rolled back.
#pragma once

#include <map>
#include <string>

#include "server/membership/membership_store.h"
#include "storage/store/store.h"

namespace tiffin::cluster {

// With more offline nodes than this, the record of one of them is deleted.
inline constexpr std::size_t kMaxOfflineNodes = 1024;

const membership::Member* find_member(const membership::Snapshot& snapshot,
                                      const std::string& name);

// A node is named after its disks, so that its record follows it to any address. The identity must
// not be 0.
std::string name_of(const store::DiskIdentity& disk_identity);

// Turns the record's known writes into possible ones. This is for a record that may be older than
// the node's values, and so must not cause a hard pin to be deleted.
void downgrade_to_suspect(membership::NodeRecord& record);

// Returns the record that a starting node registers with. Fails if etcd cannot show what the node's
// disks have missed, unless the join is forced.
Result<membership::NodeRecord> record_at_start(const membership::Snapshot& snapshot,
                                               const std::string& name,
                                               const store::DiskIdentity& disk_identity,
                                               const NetworkOptions& options);

// Returns the record of disks that have not joined again yet. It is `all_suspect` unless etcd has
// tracked all that they have missed, whatever a forced join would assume.
membership::NodeRecord tracked_record(const membership::Snapshot& snapshot,
                                      const store::DiskIdentity& disk_identity,
                                      const NetworkOptions& options);

// An update that this node made to a node record.
struct OwnUpdate {
  bool operator==(const OwnUpdate&) const = default;

  std::int64_t min_revision = 0;
  membership::EditStamp edit_stamp;
};
using OwnUpdates = std::map<std::string, OwnUpdate>;  // By node name.

// What a running node knew of the membership before it read the snapshot that is being checked.
struct LastSeen {
  const membership::Snapshot& snapshot;
  const OwnUpdates& own_updates;  // Made since `snapshot` was read.
  const std::string& name;
};

// Whether etcd has lost something that this node saw there.
bool has_lost_data(const membership::Snapshot& snapshot, const LastSeen& last_seen);

// Returns the other nodes' records that must be rewritten after such a loss, by name. A member's
// record is restored, so that its missed writes are tracked again. A node that was offline is
// marked as having possibly missed anything.
std::map<std::string, membership::NodeRecord> records_to_repair(
    const membership::Snapshot& snapshot, const LastSeen& last_seen);

// Returns the record with which a running node registers again. If `lease_is_valid`, no member can
// have removed it yet. `attempted` is the incarnation of a registration that got no response.
membership::NodeRecord record_on_rejoin(const membership::Snapshot& snapshot,
                                        const LastSeen& last_seen, bool lease_is_valid,
                                        std::uint64_t attempted);

}  // namespace tiffin::cluster
