// A View is the list of members at one moment, with the placement that follows from it. Nodes
// change named keys only together with nodes whose view has the same fingerprint.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <unordered_map>

#include "server/cluster/common/placement.h"
#include "server/membership/membership_store.h"

namespace tiffin::cluster {

// Covers the offline nodes too, so that a join followed by a leave gives a new fingerprint.
std::uint64_t fingerprint_of(const membership::Snapshot& snapshot);

// Returns the records of the nodes that are not members now, by name.
std::map<std::string, membership::NodeRecord> offline_records_of(
    const membership::Snapshot& snapshot);

struct View {
  // `incarnation` is this node's, and must be in the snapshot.
  View(const membership::Snapshot& snapshot, std::uint64_t incarnation, const View* previous);

  NodeIndex size() const { return static_cast<NodeIndex>(members.size()); }
  const membership::Member& self_member() const { return members[self]; }
  std::optional<NodeIndex> index_of(std::uint64_t incarnation) const {
    const auto found = node_indices.find(incarnation);
    return found != node_indices.end() ? std::optional(found->second) : std::nullopt;
  }
  bool contains(std::uint64_t incarnation) const { return node_indices.contains(incarnation); }
  // Returns two nodes, or one in a cluster of one.
  std::vector<NodeIndex> directory_nodes(const Digest& digest) const {
    const Placement::DirectoryNodes both = placement.directory_nodes(digest);
    return {both.begin(), both.end() - (both[0] == both[1] ? 1 : 0)};
  }
  bool is_directory_node(NodeIndex node_index, const Digest& digest) const {
    const Placement::DirectoryNodes both = placement.directory_nodes(digest);
    return both[0] == node_index || both[1] == node_index;
  }

  std::vector<membership::Member> members;
  std::unordered_map<std::uint64_t, NodeIndex> node_indices;
  Placement placement;
  std::uint64_t fingerprint;
  NodeIndex self = 0;
  std::size_t host_count = 0;
  std::size_t offline_with_disks = 0;
  std::set<std::uint64_t> offline_incarnations;
  // Of the offline nodes that may come back, unless a member has the address now.
  std::set<std::string> offline_addresses;
  // Set while an offline node's record may not list this node as a writer of named keys.
  mutable std::atomic<bool> must_register_writer = false;
  // Set if an invalidation must be added to some offline node's record.
  bool must_record_invalidation = false;
};

using ViewPtr = std::shared_ptr<const View>;

// The retryable error for a request or an attempt that was made in an outdated view.
Error view_mismatch();

}  // namespace tiffin::cluster
