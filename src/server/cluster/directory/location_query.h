// LocationQuery finds the replicas of a batch of keys in two steps. It asks the directory nodes for
// candidates, which are the nodes with a location record and those that are not synced. Then it
// asks the candidates what they actually store.
#pragma once

#include "server/cluster/common/peers.h"

namespace tiffin::cluster {

class LocationQuery {
 public:
  enum class Depth : std::uint8_t {
    kDirectoryOnly,  // A location record is enough.
    kAnyReplica,     // One replica node must confirm the value.
    kAllReplicas,    // Both directory nodes and all candidates must reply.
  };
  struct Options {
    Depth depth = Depth::kAnyReplica;
    bool writing = false;
    bool watch = false;
    bool for_client = false;
    bool is_repair = false;  // See DeleteOlder.
    // One claim for each key, to record at its directory nodes. The results then omit this node.
    std::span<const DirectoryEntry> claims = {};
  };
  struct Replica : ReplicaStatReply::Item {
    NodeIndex node_index = 0;
  };
  struct KeyLocations {
    std::vector<Replica> replicas;      // Newest first.
    std::uint64_t highest_version = 0;  // Includes claimed values that are not stored yet.
    bool pending = false;
    bool is_partial = false;  // A candidate did not reply, so there may be more replicas.
    Status error;             // Set if no replica was found, but a candidate did not reply.
  };

  // `keys` and `digests` must outlive the query. Only delete_older() limits them to one frame.
  LocationQuery(Peers& peers, const View& view, const wire::Keys& keys,
                std::span<const Digest> digests, Options options, const Time& deadline);

  // With Depth::kAllReplicas, an error for any key fails the whole query.
  Status run(KeyIndices indices);
  Status run() { return run(all_indices(states_.size())); }
  // Runs only the first step.
  Status query_directory(const KeyIndices& indices);
  const KeyLocations& operator[](std::size_t index) const { return states_[index]; }

  // Deletes the values below each key's version limit, including replicas that are being created.
  // Raises a key's outcome to kYes if a value was deleted, and to kLeased if a lease kept it.
  Status delete_older(KeyIndices indices, std::span<const std::uint64_t> version_limits, bool force,
                      std::span<Outcome> outcomes);

 private:
  struct Candidate {
    NodeIndex node_index;
    std::uint64_t sequence;  // 0 for a node that has no record, but may have the key.
    ValueMeta meta;
    bool operator==(const Candidate& other) const {
      return node_index == other.node_index && sequence == other.sequence;
    }
  };
  struct State : KeyLocations {
    std::vector<Candidate> candidates;
    std::vector<Candidate> previous_candidates;
    bool has_record = false;
    bool answered = false;  // A directory node has replied.
    bool complete = false;  // All members were synced with that node.
  };

  Status call_directory_node(NodeIndex directory_node, const KeyIndices& indices,
                             const RpcOptions& rpc);
  void add_reply(const DirectoryLookupReply& reply, const KeyIndices& indices);
  void add_candidate(State& state, const Candidate& candidate) const;
  void query_candidates(const KeyIndices& indices);
  Status call_candidate(NodeIndex replica, const KeyIndices& indices, const RpcOptions& rpc);
  RpcOptions rpc_options() const {
    return options_.depth == Depth::kAllReplicas ? RpcOptions{deadline_}
                                                 : RpcOptions::with_short_timeout(deadline_);
  }
  // Fails at once for a member that recently timed out, unless the query needs every reply.
  Status check_responsive(NodeIndex node_index);

  Peers& peers_;
  const View& view_;
  const wire::Keys& keys_;
  std::span<const Digest> digests_;
  Options options_;
  const Time& deadline_;
  const bool named_;
  std::mutex mutex_;  // Guards `states_` during parallel calls.
  std::vector<State> states_;
};

}  // namespace tiffin::cluster
