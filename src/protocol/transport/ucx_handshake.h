// Moves a link's payloads from TCP to UCX, if a test message crosses in each direction.
//
// After an error the link is either broken, or both ends have stayed on TCP.
#pragma once

#include "protocol/transport/link.h"
#include "protocol/transport/ucx.h"

namespace tiffin::net {

// For the caller, once the node has offered UCX.
Status request_ucx(Link& link, const UcxSource& source);

// For the node, when a link begins with a UseUcx or a UcxOutcome.
Status answer_about_ucx(Link& link, const UcxSource& source, const Letter& letter);

}  // namespace tiffin::net
