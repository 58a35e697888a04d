// A View is the list of members at one moment, with the placement that follows from it. Nodes
// change named keys only together with nodes whose view has the same fingerprint.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <unordered_map>

#include "server/cluster/placement.h"
#include "server/membership/roster.h"

namespace tiffin::cluster {

// Covers the offline nodes too, so that a join followed by a leave gives a new fingerprint.
std::uint64_t fingerprint_of(const roster::Snapshot& snapshot);

// Returns the records of the nodes that are not members now, by name.
std::map<std::string, roster::Note> absentees_of(const roster::Snapshot& snapshot);

struct View {
  // `incarnation` is this node's, and must be in the snapshot.
  View(const roster::Snapshot& snapshot, std::uint64_t incarnation, const View* previous);

  Seat size() const { return static_cast<Seat>(members.size()); }
  const roster::Member& me() const { return members[self]; }
  std::optional<Seat> seat_of(std::uint64_t incarnation) const {
    const auto found = seats.find(incarnation);
    return found != seats.end() ? std::optional(found->second) : std::nullopt;
  }
  bool contains(std::uint64_t incarnation) const { return seats.contains(incarnation); }
  // Returns two nodes, or one in a cluster of one.
  std::vector<Seat> homes(const Digest& digest) const {
    const Placement::Homes both = placement.homes(digest);
    return {both.begin(), both.end() - (both[0] == both[1] ? 1 : 0)};
  }
  bool is_home(Seat seat, const Digest& digest) const {
    const Placement::Homes both = placement.homes(digest);
    return both[0] == seat || both[1] == seat;
  }

  std::vector<roster::Member> members;
  std::unordered_map<std::uint64_t, Seat> seats;
  Placement placement;
  std::uint64_t fingerprint;
  Seat self = 0;
  std::size_t hosts = 0;
  std::size_t absent_with_disks = 0;
  // Set while an offline node's record may not list this node as a writer of named keys.
  mutable std::atomic<bool> absent_trust_names = false;
  // Set if an invalidation must be added to some offline node's record.
  bool absent_trust_any = false;
};

using ViewPtr = std::shared_ptr<const View>;

// The retryable error for a request or an attempt that was made in an outdated view.
Error other_view();

}  // namespace tiffin::cluster
