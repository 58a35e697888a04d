// Lists and restores hidden values: hard pins that a node keeps but does not serve, because they
// may be stale.
#pragma once

#include "server/cluster/replication/context.h"

namespace tiffin::cluster {

// Standalone nodes use these three too.
wire::HiddenList list_hidden(const store::ObjectTable& objects, Slot first_slot);
bool is_hidden(const store::ObjectTable& objects, const wire::HiddenEntry& item);
// Returns false if the item is not hidden, or if its key has another value on this node.
bool reveal(store::Store& store, const wire::HiddenEntry& item);

// Restores each item like a put without overwrite. Of two items with the same key, the first wins.
Result<wire::Outcomes> restore_hidden(const ClusterContext& context,
                                      std::span<const wire::HiddenEntry> items,
                                      const Time& deadline);

}  // namespace tiffin::cluster
