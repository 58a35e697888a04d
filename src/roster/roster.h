// Who is in a cluster, and what those who are away have missed. It is never on the data path.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "tiffin/node.h"

namespace tiffin::roster {

struct Member {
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

// Kept for each name, also while its node is away.
struct Note {
  bool is_clean() const { return !stale_names && !void_names && !void_all && void_spaces.empty(); }

  std::uint64_t run = 0;  // Of the node's disks.
  std::uint64_t incarnation = 0;
  bool stale_names = false;  // Named keys were written or removed without it.
  bool void_names = false;   // It has run outside the cluster.
  bool void_all = false;
  std::vector<std::string> void_spaces;
  std::int64_t revision = 0;  // The roster's, as it was read. 0: there is no note.
};

struct Snapshot {
  std::vector<Member> members;  // By name.
  std::map<std::string, Note> notes;
  std::int64_t revision = 0;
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
