#pragma once

#include <chrono>

#include "client/call.h"

namespace tiffin::client {

Result<wire::PinSetting> pin_setting(Pin pin, std::chrono::milliseconds soft_ttl);

// Client::put_many, within a call that has begun.
Batch<bool> put_many(Call& call, std::span<const PutItem> items, const PutOptions& options);

}  // namespace tiffin::client
