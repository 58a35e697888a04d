// The counts of clients on the network, which share no table with the node.
#pragma once

#include "protocol/wire/messages.h"
#include "storage/store/store.h"

namespace tiffin::node {

// What a local client would see of each key in the index.
std::vector<std::uint8_t> fates_of(const store::ObjectTable& objects, const wire::Keys& keys);

void take_counts(store::Store& store, const wire::Count& count);

}  // namespace tiffin::node
