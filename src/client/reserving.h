// The two round trips of a put, reserve and commit, and the checks that precede them.
#pragma once

#include <chrono>

#include "client/call.h"

namespace tiffin::client {

Result<wire::PinSetting> pin_setting(Pin pin, std::chrono::milliseconds soft_ttl);
std::uint64_t size_of(const PutItem& item);
Status check_item(const Call& call, const wire::Reserve::Item& item);
Error no_room(std::string_view key, std::uint64_t size);

// Returns a request with these options, and no items yet.
Result<wire::Reserve> empty_request(const Call& call, const PutOptions& options);
// If the request is blocked until the deadline, the result has kNoSpace for every item.
Result<wire::Grants> ask_for_room(const Call& call, const Claim& claim,
                                  const wire::Reserve& request);
// `bytes_to_copy` is the size of the further replicas. Copying them extends the deadline.
Result<wire::Outcomes> commit(Call& call, std::uint64_t reservation, std::uint64_t bytes_to_copy);

}  // namespace tiffin::client
