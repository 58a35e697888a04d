// Moves a payload between a link and a GPU through the staging ring. One buffer crosses the network
// while another crosses the bus, and values may be of any size.
#pragma once

#include <span>

#include "client/call.h"
#include "protocol/transport/link.h"

namespace tiffin::client {

// For the threads of one call's links. When a function returns, the GPU has finished its part.
class GpuStreamer {
 public:
  explicit GpuStreamer(const Call& call) : call_(call) {}

  // In place of Link::receive_payload. The bytes for a region with no data are dropped.
  Status receive(net::Link& link, std::span<const net::ValueBuffer<std::byte>> values);
  // In place of Link::send_payload.
  Status send(net::Link& link, std::span<const net::ValueBuffer<const std::byte>> values);

  // The GPU's first failure. It is no fault of the node, so another replica would not help.
  Status gpu_status();

 private:
  Status break_off(net::Link& link, const Error& error);

  const Call& call_;
  std::mutex mutex_;
  Status gpu_status_;
};

}  // namespace tiffin::client
