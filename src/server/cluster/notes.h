// What a node concludes from the roster's notes when it enrols. These functions change nothing.
#pragma once

#include <map>
#include <string>

#include "server/membership/roster.h"
#include "storage/store/store.h"

namespace tiffin::cluster {

// Beyond this, the roster forgets the node that has been away longest.
inline constexpr std::size_t kMaxAbsentees = 1024;

// Null if it is not listed.
const roster::Member* find_member(const roster::Snapshot& snapshot, const std::string& name);

// For a node that is starting. Fails if the roster cannot say what its disks have missed.
Result<roster::Note> note_at_start(const roster::Snapshot& snapshot, const std::string& name,
                                   const store::Lineage& lineage, const NetworkOptions& options);

// A change that this node made to a note.
struct OwnChange {
  bool operator==(const OwnChange&) const = default;

  std::int64_t least_revision = 0;
  roster::Amendment amendment;
};
using OwnChanges = std::map<std::string, OwnChange>;  // By the note's name.

// What a running node knows of the roster, as it was before the read that is being judged.
struct Memory {
  const roster::Snapshot& snapshot;
  const OwnChanges& amended;  // Since `snapshot` was read.
  const std::string& name;
};

// Whether etcd has lost something that this node saw there: it was emptied or rolled back.
bool has_lost_data(const roster::Snapshot& snapshot, const Memory& memory);

// The other nodes' notes that must be written after such a loss, by name. A member gets its note
// back, so that it is told what it misses. A node that was away may have missed anything.
std::map<std::string, roster::Note> notes_to_repair(const roster::Snapshot& snapshot,
                                                    const Memory& memory);

// For a running node that must enrol again. It is `unbroken` if no member can have dropped it.
// `attempted` is the incarnation of an enrolment whose answer did not come.
roster::Note note_on_return(const roster::Snapshot& snapshot, const Memory& memory, bool unbroken,
                            std::uint64_t attempted);

}  // namespace tiffin::cluster
