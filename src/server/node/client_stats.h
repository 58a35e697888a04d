// Collects the statistics of clients on the network, which share no ReaderTable with the node.
#pragma once

#include "protocol/wire/messages.h"
#include "storage/store/store.h"

namespace tiffin::node {

// Returns, for each key, the LookupResult that a local client would get from the index.
std::vector<std::uint8_t> lookup_results_of(const store::ObjectTable& objects,
                                            const wire::Keys& keys);

void add_client_counts(store::Store& store, const wire::Count& count);

}  // namespace tiffin::node
