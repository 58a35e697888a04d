// Lists the hard pins that a node has hidden, and serves them again at an operator's word.
#pragma once

#include "server/cluster/site.h"

namespace tiffin::cluster {

// These three are also for a lone node.
wire::HiddenList list_hidden(const store::ObjectTable& objects, Slot first_slot);
bool is_hidden(const store::ObjectTable& objects, const wire::Hidden& item);
// False if it is not hidden, or if its key has another value on this node.
bool reveal(store::Store& store, const wire::Hidden& item);

// Like a put without overwrite. Of two values of one key, the earlier item wins.
Result<wire::Outcomes> restore_hidden(const Site& site, std::span<const wire::Hidden> items,
                                      const Time& until);

}  // namespace tiffin::cluster
