// Changes the pins of keys that several holders may have pinned.
#pragma once

#include "tiffin/client.h"

namespace tiffin::client {

// Like Client::pin_many(), but a hard pin stays, and a new soft pin never shortens an earlier one.
Batch<bool> pin_unless_stronger(const Client& client, Keys keys, Pin pin,
                                std::chrono::milliseconds soft_ttl, const CallOptions& call);

}  // namespace tiffin::client
