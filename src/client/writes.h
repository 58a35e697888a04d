// The entry point for puts that the KV layer shares with Client.
#pragma once

#include "client/call.h"

namespace tiffin::client {

// Client::put_many, within a call that has begun.
Batch<bool> put_many(Call& call, std::span<const PutItem> items, const PutOptions& options);

}  // namespace tiffin::client
