// Payloads through UCX, and so over RDMA where the hosts have it. The library is loaded on first
// use; nothing links to it.
//
// UCX neither encrypts nor authenticates. A sender gives the receiver the address of each large
// message and a key to read it with, and a node's key is that of its whole arena.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "protocol/transport/carrier.h"
#include "protocol/transport/endpoint.h"
#include "protocol/transport/messages.h"
#include "util/clock.h"

namespace tiffin::net {

// A context, which the links of a node or of a client share.
class Ucx;

// Each link has a worker, with queues and pinned buffers of its own. Further links use TCP.
inline constexpr std::size_t kMaxUcxWorkers = 256;

// Registers `arena`, if it is not empty. UCX's TCP transport is kept to the interface that has the
// address `local`, unless that is the wildcard.
Result<std::shared_ptr<Ucx>> open_ucx(std::span<std::byte> arena, const IpAddress& local,
                                      std::size_t max_workers = kMaxUcxWorkers);

// Gives the context for a link with this address at our end.
using UcxSource = std::function<Result<std::shared_ptr<Ucx>>(const IpAddress& local)>;

// For a client, which loads UCX only if a node offers it.
UcxSource open_ucx_on_demand();

class UcxCarrier : public Carrier {
 public:
  virtual UseUcx introduction() const = 0;
  virtual Status connect(const UseUcx& theirs) = 0;
  // Sends one message and receives one, as the other end does. `link` must be using this carrier.
  virtual Status test(Link& link, Time until) = 0;
};

Result<std::unique_ptr<UcxCarrier>> make_ucx_carrier(std::shared_ptr<Ucx> ucx);

}  // namespace tiffin::net
