// The members at one moment. Nodes change named keys only among those that have the same view.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <unordered_map>

#include "server/cluster/placement.h"
#include "server/membership/roster.h"

namespace tiffin::cluster {

// Covers those who are away too, so that a roster that changes back still gives a new one.
std::uint64_t fingerprint_of(const roster::Snapshot& snapshot);

// The notes of those who are not members.
std::map<std::string, roster::Note> absentees_of(const roster::Snapshot& snapshot);

struct View {
  // The snapshot lists `incarnation`, which is this node's.
  View(const roster::Snapshot& snapshot, std::uint64_t incarnation, const View* previous);

  Seat size() const { return static_cast<Seat>(members.size()); }
  const roster::Member& me() const { return members[self]; }
  std::optional<Seat> seat_of(std::uint64_t incarnation) const {
    const auto found = seats.find(incarnation);
    return found != seats.end() ? std::optional(found->second) : std::nullopt;
  }
  // One or two.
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
  // Whether the note of someone who is away may have yet to say that this node writes named keys;
  // or that anything changes.
  mutable std::atomic<bool> absent_trust_names = false;
  bool absent_trust_any = false;
};

using ViewPtr = std::shared_ptr<const View>;

}  // namespace tiffin::cluster
