// Who is in a cluster, and what those who are away have missed. It is never on the data path.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "tiffin/node.h"
#include "util/random.h"

namespace tiffin::roster {

// A member with disks goes by this and their identity, and one without by its address.
inline constexpr std::string_view kDiskNamePrefix = "disk-";

struct Member {
  bool has_disk() const { return name.starts_with(kDiskNamePrefix) && name != address; }

  std::string name;               // Outlasts a restart.
  std::uint64_t incarnation = 0;  // New at each start, and after each expulsion.
  std::string address;
  std::string host;
  std::string release;
  // For clients that choose among the nodes themselves.
  std::string socket;  // Empty unless it has a private one, which only its own host can reach.
  std::uint64_t memory_bytes = 0;
  std::string label;
};

// The named keys that were written while a node was away. A key goes by its digest's low half.
struct MissedWrites {
  // By incarnation: members whose own logs have such writes, from this position on.
  std::map<std::uint64_t, std::uint64_t> writers;
  // What members have copied here from their logs.
  std::set<std::uint64_t> written;
  std::set<std::uint64_t> replaced;  // Removed or overwritten.
};

// Identifies the last change that others made to a note while its node was away. etcd's revisions
// cannot do that: after a rollback, any later write takes the revision of a lost one.
struct Amendment {
  Amendment next() const { return {count + 1, random_word()}; }
  // False only if a note with this amendment cannot descend from one with `earlier`.
  bool may_follow(const Amendment& earlier) const {
    return count > earlier.count || *this == earlier;
  }
  bool operator==(const Amendment&) const = default;

  std::uint64_t count = 0;
  std::uint64_t id = 0;
};

// Kept for each name, also while its node is away.
struct Note {
  bool has_missed_names() const {
    return stale_names || void_names ||
           (missed &&
            !(missed->writers.empty() && missed->written.empty() && missed->replaced.empty()));
  }
  bool is_clean() const { return !has_missed_names() && !void_all && void_spaces.empty(); }

  std::uint64_t run = 0;  // Of the node's disks.
  std::uint64_t incarnation = 0;
  bool stale_names = false;  // Named keys were written without it, and `missed` lacks some.
  bool void_names = false;   // It has run outside the cluster.
  bool void_all = false;     // It may have missed anything.
  std::vector<std::string> void_spaces;
  std::int64_t revision = 0;  // The roster's, as it was read. 0: there is no note.
  // None if a release that keeps no such list wrote the note last.
  std::optional<MissedWrites> missed = std::nullopt;
  std::uint64_t etcd_id = 0;  // The snapshot's, when the node enrolled.
  bool recreated = false;     // The roster had lost it, and another member remembered it.
  Amendment amendment = {};   // The note's own node leaves it as it is.
};

// Differs after each change to one cluster's roster, whatever else etcd holds.
struct Version {
  bool operator==(const Version&) const = default;

  std::int64_t last_write = 0;
  std::int64_t keys = 0;  // A lease ends with no write, but takes a key.
};

struct Summary {
  Version version;
  std::int64_t revision = 0;
};

struct Snapshot {
  std::vector<Member> members;  // By name.
  std::map<std::string, Note> notes;
  std::int64_t revision = 0;  // Of all that etcd holds.
  Version version = {};
  std::uint64_t etcd_id = 0;  // New when etcd is restored from a backup under a new token.
};

struct Renewal {
  bool in_time = false;
  std::int64_t revision = 0;
};

// For any thread. A call that changes a note gives false if the note has changed since it was read.
class Roster {
 public:
  virtual ~Roster() = default;

  virtual Result<Snapshot> read() = 0;
  // What read() would give as its revision, at less cost.
  virtual Result<std::int64_t> revision(std::chrono::milliseconds patience) = 0;
  // What read() would give as its version and revision. The answer has one key.
  virtual Result<Summary> summarize() = 0;
  // Lists `member` until it has not renewed for `liveness`, and writes its note.
  virtual Result<bool> enrol(const Member& member, const Note& note,
                             std::chrono::seconds liveness) = 0;
  virtual Result<Renewal> renew(std::chrono::milliseconds patience) = 0;
  virtual Status resign() = 0;

  // Also gives false unless the node is listed, or is not, as `listed` says.
  virtual Result<bool> amend(const std::string& name, const Note& note, bool listed) = 0;
  virtual Result<bool> forget(const std::string& name, const Note& note) = 0;
};

Result<std::unique_ptr<Roster>> make_etcd_roster(const EtcdOptions& options,
                                                 const std::string& cluster);

}  // namespace tiffin::roster
