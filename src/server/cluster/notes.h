// Pure functions that decide from the node records what a node may have missed when it registers.
// They also detect and repair data loss in etcd, which may have been wiped or rolled back.
#pragma once

#include <map>
#include <string>

#include "server/membership/roster.h"
#include "storage/store/store.h"

namespace tiffin::cluster {

// With more offline nodes than this, the record of one of them is deleted.
inline constexpr std::size_t kMaxAbsentees = 1024;

// Returns null if no member has this name.
const roster::Member* find_member(const roster::Snapshot& snapshot, const std::string& name);

// Returns the record that a starting node registers with. Fails if etcd cannot show what the node's
// disks have missed, unless the join is forced.
Result<roster::Note> note_at_start(const roster::Snapshot& snapshot, const std::string& name,
                                   const store::Lineage& lineage, const NetworkOptions& options);

// An update that this node made to a node record.
struct OwnChange {
  bool operator==(const OwnChange&) const = default;

  std::int64_t least_revision = 0;
  roster::Amendment amendment;
};
using OwnChanges = std::map<std::string, OwnChange>;  // By node name.

// What a running node knew of the membership before it read the snapshot that is being checked.
struct Memory {
  const roster::Snapshot& snapshot;
  const OwnChanges& amended;  // Made since `snapshot` was read.
  const std::string& name;
};

// Whether etcd has lost something that this node saw there.
bool has_lost_data(const roster::Snapshot& snapshot, const Memory& memory);

// Returns the other nodes' records that must be rewritten after such a loss, by name. A member's
// record is restored, so that its missed writes are tracked again. A node that was offline is
// marked as having possibly missed anything.
std::map<std::string, roster::Note> notes_to_repair(const roster::Snapshot& snapshot,
                                                    const Memory& memory);

// Returns the record with which a running node registers again. If `lease_is_valid`, no member can
// have removed it yet. `attempted` is the incarnation of a registration that got no response.
roster::Note note_on_return(const roster::Snapshot& snapshot, const Memory& memory, bool unbroken,
                            std::uint64_t attempted);

}  // namespace tiffin::cluster
