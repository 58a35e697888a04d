// Payloads through UCX, and so over RDMA where the hosts have it. The library is loaded on first
// use; nothing links to it.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "net/carrier.h"
#include "net/messages.h"

namespace tiffin::net {

// A context, which all links of a node or of a client share.
class Ucx;

// Registers `arena`, if it is not empty. With `local_only`, UCX is kept to the loopback device.
Result<std::shared_ptr<Ucx>> open_ucx(std::span<std::byte> arena, bool local_only);

// Gives the context for a link, which is told whether the link is over loopback.
using UcxSource = std::function<Result<std::shared_ptr<Ucx>>(bool local_only)>;

// For a client, which loads UCX only if a node offers it.
UcxSource open_ucx_on_demand();

// Both ends send and receive by tags, so neither learns an address in the other's memory.
class UcxCarrier : public Carrier {
 public:
  virtual UseUcx introduction() const = 0;
  virtual Status connect(const UseUcx& theirs) = 0;
};

Result<std::unique_ptr<UcxCarrier>> make_ucx_carrier(std::shared_ptr<Ucx> ucx);

}  // namespace tiffin::net
