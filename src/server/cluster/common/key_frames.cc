#include "server/cluster/common/key_frames.h"

#include <algorithm>

#include "util/thread_pool.h"

namespace tiffin::cluster {

Status fan_out_frames(
    const View& view, const KeysByNode& by_node, const RpcOptions& rpc,
    const std::function<Status(NodeIndex, const KeyIndices&, const RpcOptions&)>& visit) {
  const auto fits = [](const auto& entry) { return entry.second.size() <= wire::kMaxListItems; };
  if (std::ranges::all_of(by_node, fits)) return fan_out(view, by_node, rpc, visit);
  std::vector<std::pair<NodeIndex, KeyIndices>> frames;
  for (const auto& [node_index, indices] : by_node) {
    for (std::span left(indices); !left.empty();) {
      const std::span frame = left.first(std::min(left.size(), wire::kMaxListItems));
      frames.emplace_back(node_index, KeyIndices(frame.begin(), frame.end()));
      left = left.subspan(frame.size());
    }
  }
  // This node's own frames come last, so that it works on them while the others are under way.
  std::ranges::stable_partition(frames,
                                [&](const auto& frame) { return frame.first != view.self; });
  std::vector<Status> outcomes(frames.size());
  in_parallel(frames.size(),
              [&](std::size_t i) { outcomes[i] = visit(frames[i].first, frames[i].second, rpc); });
  for (const Status& outcome : outcomes) TIFFIN_TRY(outcome);
  return {};
}

std::vector<std::optional<NodeIndex>> members_at(const View& view,
                                                 std::span<const std::string> addresses) {
  std::unordered_map<std::string_view, NodeIndex> by_address;
  for (NodeIndex node_index = 0; node_index < view.size(); ++node_index)
    by_address[view.members[node_index].address] = node_index;
  std::vector<std::optional<NodeIndex>> members;
  for (const std::string& address : addresses) {
    const auto found = by_address.find(address);
    members.push_back(found != by_address.end() ? std::optional(found->second) : std::nullopt);
  }
  return members;
}

}  // namespace tiffin::cluster
