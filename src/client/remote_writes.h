// Fills a reservation on a node that shares no memory with this client.
#pragma once

#include <span>

#include "client/call.h"

namespace tiffin::client {

// `values` are those that were reserved, in order. They are on the call's GPU, if it has one.
Status write_remotely(Call& call, std::uint64_t reservation,
                      std::span<const std::span<const Source>> values);

}  // namespace tiffin::client
