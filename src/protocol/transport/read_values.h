// Reads values from one node into the caller's memory.
#pragma once

#include <span>

#include "protocol/transport/connection.h"

namespace tiffin::transport {

struct ReadRequest {
  Read::Item item;
  std::span<const Target> buffer;  // Has `item.buffer_bytes` bytes.
  // The value's full size, set once the requested part has arrived and been verified. Otherwise 0.
  std::uint64_t size = 0;
  bool needs_membership = false;   // See Read.
  std::uint8_t element_bytes = 1;  // Set with `size`. See PutOptions.
  std::uint64_t value_id = 0;      // Set with `size`. See ReadChunk.
  std::uint32_t put_time = 0;      // The same.
};

// Receives one payload, in place of Connection::receive_payload.
using Receiver = std::function<Status(Connection&, std::span<const ValueBuffer<std::byte>>)>;

// Reads up to wire::kMaxListItems values. After a failure, the reads that have a size are still
// valid, and the buffers of the others may have been written to.
Status read_values(Connection& connection, const Scope& scope, std::span<ReadRequest* const> reads,
                   bool for_replication = false, const Receiver& receiver = nullptr);

}  // namespace tiffin::transport
