// What a node does about the writes and invalidations that it missed while it was away.
#pragma once

#include "cluster/site.h"

namespace tiffin::cluster {

// Invalidates what the note says was invalidated. It comes before the node is listed again.
void drop_voided(const Site& site, const roster::Note& note);

// Drops the named keys that their homes do not confirm, and lets the node serve the rest. Returns
// how many it dropped in `dropped`, also when it has to be repeated.
Status serve_probation(const Site& site, const Membership::Probation& probation,
                       std::uint64_t& dropped);

}  // namespace tiffin::cluster
