// Reads values directly from the nodes that have replicas of them.
#pragma once

#include <span>

#include "client/lookup.h"
#include "client/transfer_tasks.h"
#include "protocol/transport/read_values.h"

namespace tiffin::client {

// The read of a key that the lookup found on another node.
struct RemoteRead {
  std::size_t key_index;
  transport::ReadRequest request;
};

// Whether read_remotely() is efficient with this buffer. If not, fetch() stages the value.
inline bool can_receive_into(const Call& call, std::span<const Target> buffer) {
  return call.device() != nullptr || is_socket_friendly(buffer);
}

// The buffers are on the call's GPU, if it has one. Tries each replica in turn, and looks up again
// the values that have moved. A size stays 0 for a miss. An unreachable block is a miss, but an
// unreachable named key fails the call.
Status read_remotely(Call& call, Lookup& lookup, std::span<RemoteRead> reads);

// For a call with no GPU: reads the values into memory that the lookup owns, or makes them misses.
Status stage_remotely(Call& call, Lookup& lookup, std::span<const std::size_t> key_indices);

}  // namespace tiffin::client
