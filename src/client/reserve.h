// The two round trips of a put, reserve and commit, and the checks that precede them.
#pragma once

#include <chrono>

#include "client/call.h"

namespace tiffin::client {

Result<wire::PinSetting> pin_setting(Pin pin, std::chrono::milliseconds soft_ttl);

Status check_item(const Call& call, const wire::Reserve::Item& item);
Error no_space_error(std::string_view key, std::uint64_t size);

Result<wire::Reserve> empty_request(const Call& call, const PutOptions& options);
// If the request is blocked until the deadline, the result has kNoSpace for every item.
Result<wire::ReserveReply> reserve_space(const Call& call, const CancelGuard& cancel_guard,
                                         const wire::Reserve& request);
// `replica_bytes` is the size of the further replicas. Copying them extends the deadline.
Result<wire::Outcomes> commit(Call& call, std::uint64_t reservation, std::uint64_t replica_bytes);

}  // namespace tiffin::client
