#include "client/numa_preference.h"

#include <sched.h>

namespace tiffin::client {

NumaNodeId preferred_numa_node(const Call& call) {
  // A remote client's NUMA node means nothing on the node's host.
  if (!call.session().is_local()) return kAnyNumaNode;
  if (const gpu::Device* const device = call.device()) {
    // The calling thread may run on another socket than the GPU's.
    const std::optional<unsigned> next_to_gpu = device->numa_node();
    return next_to_gpu ? static_cast<NumaNodeId>(*next_to_gpu) : kAnyNumaNode;
  }
  unsigned cpu = 0;
  unsigned numa_node = 0;
  return ::getcpu(&cpu, &numa_node) == 0 ? static_cast<NumaNodeId>(numa_node) : kAnyNumaNode;
}

}  // namespace tiffin::client
