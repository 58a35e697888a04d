// The calls that an operator makes of a cluster.
#include "client/call.h"

namespace tiffin {

Result<std::vector<NodeInfo>> Client::nodes(const CallOptions& call) const {
  TIFFIN_LET(begun, client::Call::begin(*this, call));
  TIFFIN_LET(reply, begun.ask(wire::ListNodes{}));
  return std::vector<NodeInfo>(reply.items.begin(), reply.items.end());
}

Result<DrainProgress> Client::drain(bool on, const CallOptions& call) const {
  TIFFIN_LET(begun, client::Call::begin(*this, call));
  TIFFIN_LET(reply, begun.ask(wire::Drain{on}));
  return DrainProgress(reply);
}

}  // namespace tiffin
