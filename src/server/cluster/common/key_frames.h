// Helpers for operations on more keys than fit in one frame, or in one hold of the store's lock.
#pragma once

#include "server/cluster/common/peers.h"

namespace tiffin::cluster {

// A long batch releases the store's lock after this many keys.
inline constexpr std::size_t kKeysPerLock = 1024;

// Like fan_out(), but visits a node once for each frame of its keys. All of the visits run in
// parallel, so any batch takes one round of messages.
Status fan_out_frames(
    const View& view, const KeysByNode& by_node, const RpcOptions& rpc,
    const std::function<Status(NodeIndex, const KeyIndices&, const RpcOptions&)>& visit);

// Returns the member that has each of the addresses, which a client has passed back.
std::vector<std::optional<NodeIndex>> members_at(const View& view,
                                                 std::span<const std::string> addresses);

}  // namespace tiffin::cluster
