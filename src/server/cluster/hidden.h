// Lists and restores hidden values: hard pins that a node keeps but does not serve, because they
// may be stale.
#pragma once

#include "server/cluster/site.h"

namespace tiffin::cluster {

// Standalone nodes use these three too.
wire::HiddenList list_hidden(const store::ObjectTable& objects, Slot first_slot);
bool is_hidden(const store::ObjectTable& objects, const wire::Hidden& item);
// Returns false if the item is not hidden, or if its key has another value on this node.
bool reveal(store::Store& store, const wire::Hidden& item);

// Restores each item like a put without overwrite. Of two items with the same key, the first wins.
Result<wire::Outcomes> restore_hidden(const Site& site, std::span<const wire::Hidden> items,
                                      const Time& until);

}  // namespace tiffin::cluster
