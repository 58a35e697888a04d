// Recovery of a node that rejoins: it applies the writes and invalidations that it missed while it
// was offline. A value that was certainly removed or replaced is deleted. A value that only may
// have been is suspect: it is hidden if it has a hard pin, and deleted otherwise.
#pragma once

#include "server/cluster/site.h"

namespace tiffin::cluster {

// Counts the objects that recovery has taken out of service.
struct Withdrawn {
  void report() const;

  std::uint64_t replaced = 0;
  std::uint64_t dropped = 0;
  std::uint64_t hidden = 0;
};

// Applies the record's invalidated namespaces and `all_suspect`. Runs before the node serves
// anything.
Withdrawn withdraw_voided(const Site& site, const roster::Note& note);

// Deletes or hides the named keys that may have changed, and then lets the node serve the rest.
// Adds to `counts`, even if it fails and has to be repeated.
Status serve_probation(const Site& site, const Membership::Probation& probation,
                       Withdrawn& withdrawn);

}  // namespace tiffin::cluster
