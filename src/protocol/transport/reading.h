// Reads values from one node into the caller's memory.
#pragma once

#include <span>

#include "protocol/transport/link.h"

namespace tiffin::net {

struct Want {
  Read::Item item;
  std::span<const Target> buffer;  // Has `item.room`.
  // Of the value, once the part that was asked for has arrived and been verified. 0: it has not.
  std::uint64_t size = 0;
};

// Receives one payload, in place of Link::receive_payload.
using Receiver = std::function<Status(Link&, std::span<const ValueBuffer<std::byte>>)>;

// Up to wire::kMaxListItems. After a failure, those with a size still count. The buffers of the
// others may have been written to.
Status read_values(Link& link, const Scope& scope, std::span<Want* const> wants,
                   bool for_copy = false, const Receiver& receiver = nullptr);

}  // namespace tiffin::net
