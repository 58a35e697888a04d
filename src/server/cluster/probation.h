// What a node does about the writes and invalidations that it missed while it was away. A value
// that is known to be removed or replaced is dropped. One that only may be is dropped too, unless
// it has a hard pin: then it is hidden.
#pragma once

#include "server/cluster/site.h"

namespace tiffin::cluster {

// How many objects are served no more.
struct Withdrawn {
  void report() const;

  std::uint64_t replaced = 0;
  std::uint64_t dropped = 0;
  std::uint64_t hidden = 0;
};

// Deals with what the note says of whole namespaces. It comes before the node serves anything.
Withdrawn withdraw_voided(const Site& site, const roster::Note& note);

// Withdraws the named keys that may have changed, and lets the node serve the rest. Adds to
// `withdrawn`, also when it fails and has to be repeated.
Status serve_probation(const Site& site, const Membership::Probation& probation,
                       Withdrawn& withdrawn);

}  // namespace tiffin::cluster
