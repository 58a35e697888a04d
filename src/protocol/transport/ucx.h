// Transfers payloads through UCX, and so over RDMA where the hosts have it. The library is loaded
// on first use, and nothing links to it.
//
// UCX neither encrypts nor authenticates. A sender gives the receiver the address of each large
// message and a key to read it with, and a node's key covers its whole arena.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "protocol/transport/endpoint.h"
#include "protocol/transport/messages.h"
#include "protocol/transport/payload_transport.h"
#include "util/clock.h"

namespace tiffin::transport {

// A UCX context, which the connections of a node or of a client share.
class Ucx;

// Each connection has a worker, with its own queues and pinned buffers. Further ones use TCP.
inline constexpr std::size_t kMaxUcxWorkers = 256;

// Registers `arena`, if it is not empty. UCX's TCP transport is restricted to the interface that
// has the address `local`, unless that is the wildcard.
Result<std::shared_ptr<Ucx>> open_ucx(std::span<std::byte> arena, const IpAddress& local,
                                      std::size_t max_workers = kMaxUcxWorkers);

// Returns the context for a connection with this local address.
using UcxSource = std::function<Result<std::shared_ptr<Ucx>>(const IpAddress& local)>;

// For a client, which loads UCX only if a node offers it.
UcxSource open_ucx_on_demand();

class UcxTransport : public PayloadTransport {
 public:
  virtual UseUcx local_endpoint() const = 0;
  virtual Status connect(const UseUcx& remote) = 0;
  // Sends one message and receives one, as the peer does. `connection` must use this transport.
  virtual Status test(Connection& connection, Time deadline) = 0;
};

Result<std::unique_ptr<UcxTransport>> make_ucx_transport(std::shared_ptr<Ucx> ucx);

}  // namespace tiffin::transport
