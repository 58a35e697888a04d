// Transfers a payload between a connection and a GPU through the staging ring. One buffer is on the
// network while the GPU copies another, and values may be of any size.
#pragma once

#include <span>

#include "client/call.h"
#include "protocol/transport/connection.h"

namespace tiffin::client {

// Shared by the transfer threads of one call. When a function returns, its GPU copies have ended.
class GpuStreamer {
 public:
  explicit GpuStreamer(const Call& call) : call_(call) {}

  // Replaces Connection::receive_payload. The bytes for a region with null data are dropped.
  Status receive(transport::Connection& connection,
                 std::span<const transport::ValueBuffer<std::byte>> values);
  // Replaces Connection::send_payload.
  Status send(transport::Connection& connection,
              std::span<const transport::ValueBuffer<const std::byte>> values);

  // Returns the GPU's first error. The node did not cause it, so another replica would not help.
  Status gpu_status();

 private:
  Status abort_transfer(transport::Connection& connection, const Error& error);

  const Call& call_;
  std::mutex mutex_;
  Status gpu_status_;
};

}  // namespace tiffin::client
