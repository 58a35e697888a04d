// Counts the messages that a lookup, a put, a join and a death cost in a large cluster.
#pragma once

#include <cstddef>

namespace tiffin::simulation {

// Prints a table. Returns false if the cluster did not settle, or a call failed.
bool print_message_costs(std::size_t nodes);

}  // namespace tiffin::simulation
