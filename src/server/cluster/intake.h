// Takes copies in: the receiver's half of every replica, spill, repair and drain.
#pragma once

#include "server/cluster/site.h"

namespace tiffin::cluster {

Result<wire::Outcomes> take_in(const Site& site, const Pull& request, const Report& report);

// Whether a value would push nothing out, nor soon be spilled again.
bool has_room_to_spare(LockedStore& desk, std::uint64_t bytes) TIFFIN_REQUIRES(store_mutex);

}  // namespace tiffin::cluster
