#include "server/cluster/directory/location_query.h"

#include <algorithm>

#include "server/cluster/common/key_frames.h"

namespace tiffin::cluster {
namespace {

// A block without a record counts as a miss if more members than this could have it.
constexpr std::size_t kMaxCandidatesForBlock = 16;

}  // namespace

LocationQuery::LocationQuery(Peers& peers, const View& view, const wire::Keys& keys,
                             std::span<const Digest> digests, Options options, const Time& deadline)
    : peers_(peers),
      view_(view),
      keys_(keys),
      digests_(digests),
      options_(options),
      deadline_(deadline),
      named_(keys.scope.kind == KeyKind::kNamed),
      states_(digests.size()) {}

// A value may move between the two steps, so a key counts as absent only after two rounds that
// return the same candidates.
Status LocationQuery::run(KeyIndices indices) {
  for (const std::size_t index : indices) states_[index] = {};
  while (!indices.empty()) {
    TIFFIN_TRY(query_directory(indices));
    std::erase_if(indices, [&](std::size_t index) {
      State& state = states_[index];
      if (options_.depth != Depth::kDirectoryOnly || !state.has_record)
        return state.candidates.empty();
      for (const Candidate& candidate : state.candidates) {
        if (candidate.sequence != 0)
          state.replicas.push_back({{candidate.meta}, candidate.node_index});
      }
      return true;
    });
    query_candidates(indices);
    for (const std::size_t index : indices) {
      if (options_.depth == Depth::kAllReplicas) TIFFIN_TRY(states_[index].error);
      if (!states_[index].replicas.empty() || !named_) states_[index].error = {};
    }
    std::erase_if(indices, [&](std::size_t index) {
      State& state = states_[index];
      if (!state.replicas.empty() || !state.error.ok() || (!named_ && !state.has_record) ||
          std::ranges::is_permutation(state.candidates, state.previous_candidates)) {
        return true;
      }
      state.previous_candidates = state.candidates;
      return false;
    });
    if (!indices.empty() && Clock::now() >= deadline_) {
      return named_ ? fail(Code::kUnavailable, "a key keeps moving between nodes; try again")
                    : Status();
    }
  }
  const auto rank = [&](const Replica& replica) {
    // Readers on different nodes start with different replicas.
    return std::pair(~replica.meta.version,
                     (replica.node_index + view_.size() - view_.self) % view_.size());
  };
  for (State& state : states_) std::ranges::sort(state.replicas, {}, rank);
  return {};
}

Status LocationQuery::query_directory(const KeyIndices& indices) {
  const bool from_both = options_.depth == Depth::kAllReplicas;
  for (const std::size_t index : indices) {
    State& state = states_[index];
    view_.placement.prefetch(digests_[index]);
    state.candidates.clear();
    state.has_record = state.answered = state.complete = state.pending = false;
  }
  for (std::size_t round = 0; round < (from_both ? 1 : 2); ++round) {
    KeysByNode by_node;
    for (const std::size_t index : indices) {
      const State& state = states_[index];
      // While a new directory node is being synced, the other one still has a block's record.
      if (state.answered && (named_ || state.has_record || state.complete)) continue;
      Placement::DirectoryNodes nodes = view_.placement.directory_nodes(digests_[index]);
      if (nodes[1] == view_.self) std::swap(nodes[0], nodes[1]);
      if (round == 0) by_node[nodes[0]].push_back(index);
      if ((from_both || round == 1) && nodes[1] != nodes[0]) by_node[nodes[1]].push_back(index);
    }
    const Status called = fan_out_frames(
        view_, by_node, rpc_options(),
        [&](NodeIndex directory_node, const KeyIndices& subset, const RpcOptions& rpc) -> Status {
          const Status status = call_directory_node(directory_node, subset, rpc);
          return peers_.has_stopped(view_.members[directory_node]) ? Status() : status;
        });
    if (from_both) TIFFIN_TRY(called);
  }
  for (const std::size_t index : indices) {
    if (states_[index].answered || (!named_ && !from_both && view_.size() > kMaxCandidatesForBlock))
      continue;
    for (NodeIndex node_index = 0; node_index < view_.size(); ++node_index)
      add_candidate(states_[index], {node_index, 0, {}});
  }
  return {};
}

Status LocationQuery::check_responsive(NodeIndex node_index) {
  if (options_.depth == Depth::kAllReplicas ||
      peers_.health(view_, node_index) != transport::Health::kUnresponsive)
    return {};
  return fail(Code::kUnavailable, "the node at {} does not answer; check it and the network",
              view_.members[node_index].address);
}

Status LocationQuery::call_directory_node(NodeIndex directory_node, const KeyIndices& indices,
                                          const RpcOptions& rpc) {
  TIFFIN_TRY(check_responsive(directory_node));
  DirectoryLookup request{.require_same_view = named_ || options_.depth == Depth::kAllReplicas,
                          .writing = options_.writing,
                          .watch = options_.watch};
  for (const std::size_t index : indices) {
    request.digests.push_back({digests_[index]});
    if (!options_.claims.empty()) request.claims.push_back(options_.claims[index]);
  }
  TIFFIN_LET(reply, peers_.call(view_, directory_node, std::move(request), rpc));
  if (reply.records.size() != indices.size())
    return transport::protocol_error(view_.members[directory_node].address);
  add_reply(reply, indices);
  return {};
}

void LocationQuery::add_reply(const DirectoryLookupReply& reply, const KeyIndices& indices) {
  std::vector<NodeIndex> unsynced;
  for (NodeIndex node_index = 0; !reply.same_view && node_index < view_.size(); ++node_index)
    unsynced.push_back(node_index);
  for (const std::uint64_t member : reply.unsynced) {
    if (const auto node_index = view_.index_of(member); node_index && reply.same_view)
      unsynced.push_back(*node_index);
  }
  const bool complete = unsynced.empty();
  if (!named_ && options_.depth != Depth::kAllReplicas && unsynced.size() > kMaxCandidatesForBlock)
    unsynced.clear();
  const std::scoped_lock lock(mutex_);
  for (std::size_t i = 0; i < indices.size(); ++i) {
    State& state = states_[indices[i]];
    state.answered = true;
    state.complete = complete;
    for (const DirectoryLookupReply::Record& record : reply.records[i]) {
      if (const auto node_index = view_.index_of(record.replica_node))
        add_candidate(state, {*node_index, record.sequence, record.meta});
    }
    for (const NodeIndex node_index : unsynced) add_candidate(state, {node_index, 0, {}});
  }
}

void LocationQuery::add_candidate(State& state, const Candidate& candidate) const {
  if (candidate.node_index == view_.self && !options_.claims.empty()) return;
  state.has_record = state.has_record || candidate.sequence != 0;
  state.highest_version = std::max(state.highest_version, candidate.meta.version);
  const auto known =
      std::ranges::find(state.candidates, candidate.node_index, &Candidate::node_index);
  if (known == state.candidates.end()) {
    state.candidates.push_back(candidate);
  } else if (known->sequence < candidate.sequence) {
    *known = candidate;
  }
}

void LocationQuery::query_candidates(const KeyIndices& indices) {
  KeysByNode by_node;
  for (const std::size_t index : indices) {
    for (const Candidate& candidate : states_[index].candidates)
      by_node[candidate.node_index].push_back(index);
  }
  const auto query = [&](NodeIndex replica, const KeyIndices& subset,
                         const RpcOptions& rpc) -> Status {
    const Status status = call_candidate(replica, subset, rpc);
    if (status.ok()) return {};
    // A read treats a refused connection as a miss. A write needs a reply.
    const bool is_miss = options_.depth != Depth::kAllReplicas &&
                         peers_.health(view_, replica) == transport::Health::kConnectionRefused;
    const std::scoped_lock lock(mutex_);
    for (const std::size_t index : subset) {
      states_[index].is_partial = true;
      if (!is_miss) states_[index].error = status;
    }
    return {};
  };
  static_cast<void>(fan_out_frames(view_, by_node, rpc_options(), query));
}

Status LocationQuery::call_candidate(NodeIndex replica, const KeyIndices& indices,
                                     const RpcOptions& rpc) {
  TIFFIN_TRY(check_responsive(replica));
  ReplicaStat request{.keys = keys_at(keys_, indices),
                      .writing = options_.writing,
                      .for_client = options_.for_client};
  TIFFIN_LET(reply, peers_.call(view_, replica, std::move(request), rpc));
  if (reply.items.size() != indices.size())
    return transport::protocol_error(view_.members[replica].address);
  const std::scoped_lock lock(mutex_);
  for (std::size_t i = 0; i < indices.size(); ++i) {
    const ReplicaStatReply::Item& item = reply.items[i];
    State& state = states_[indices[i]];
    state.pending = state.pending || item.pending;
    state.highest_version = std::max(state.highest_version, item.meta.version);
    if (item.meta.size > 0) state.replicas.push_back({item, replica});
  }
  return {};
}

// A new replica is claimed before its bytes are read. So if it was read before its source was
// deleted, the next directory lookup shows it, and the loop deletes it too.
Status LocationQuery::delete_older(KeyIndices indices,
                                   std::span<const std::uint64_t> version_limits, bool force,
                                   std::span<Outcome> outcomes) {
  options_.claims = {};
  std::vector<std::vector<Candidate>> deleted(states_.size());
  for (bool has_queried = false; !indices.empty(); has_queried = true) {
    KeysByNode by_node;
    std::erase_if(indices, [&](std::size_t index) {
      const std::size_t before = deleted[index].size();
      for (const Candidate& candidate : states_[index].candidates) {
        // A newer record may be only a claim, while the node still stores an old value.
        const bool is_old =
            candidate.sequence != 0 && candidate.meta.version < version_limits[index];
        const bool is_done = is_old ? std::ranges::count(deleted[index], candidate) > 0
                                    : std::ranges::count(deleted[index], candidate.node_index,
                                                         &Candidate::node_index) > 0;
        if (is_done) continue;
        deleted[index].push_back(candidate);
        by_node[candidate.node_index].push_back(index);
      }
      return has_queried && deleted[index].size() == before;
    });
    TIFFIN_TRY(fan_out(by_node, [&](NodeIndex replica, const KeyIndices& subset) -> Status {
      DeleteOlder request{
          .keys = keys_at(keys_, subset), .force = force, .is_repair = options_.is_repair};
      for (const std::size_t index : subset)
        request.version_limits.push_back(version_limits[index]);
      TIFFIN_LET(responses, peers_.call_per_key(view_, replica, std::move(request), subset.size(),
                                                {deadline_}));
      const std::scoped_lock lock(mutex_);
      for (std::size_t i = 0; i < subset.size(); ++i)
        outcomes[subset[i]] = std::max(outcomes[subset[i]], responses[i]);
      return {};
    }));
    TIFFIN_TRY(query_directory(indices));
  }
  return {};
}

}  // namespace tiffin::cluster
