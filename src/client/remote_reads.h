// Reads values straight from the other nodes that have them.
#pragma once

#include <span>

#include "client/lookup.h"
#include "client/streams.h"
#include "protocol/transport/reading.h"

namespace tiffin::client {

// Of a position that the lookup found elsewhere.
struct RemoteRead {
  std::size_t position;
  net::Want want;
};

// Whether read_remotely() suits a value with this buffer. If not, fetch() copies it from staging.
inline bool can_receive_into(const Call& call, std::span<const Target> buffer) {
  return call.device() != nullptr || suits_socket(buffer);
}

// The buffers are on the call's GPU, if it has one.
// Tries each holder in turn, and looks again for what has moved. A size stays 0 for a miss.
// A block that cannot be reached is a miss. A named key that cannot be reached fails the call.
Status read_remotely(Call& call, Lookup& lookup, std::span<RemoteRead> reads);

// For a call with no GPU: brings the values into memory of the lookup's own, or makes them absent
// there.
Status stage_remotely(Call& call, Lookup& lookup, std::span<const std::size_t> positions);

}  // namespace tiffin::client
