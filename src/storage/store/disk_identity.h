// The identity and history that a node's drives record. A cluster uses them to recognise the node,
// and to check that the drives were not used elsewhere in the meantime.
#pragma once

#include <cstdint>
#include <string>

namespace tiffin::store {

struct DiskIdentity {
  std::uint32_t identity = 0;    // 0 if the drives have never been in a cluster.
  bool is_new_identity = false;  // The identity was created at this start-up.
  std::uint64_t previous_run_id = 0;
  // In a cluster it is derived from `previous_run_id`, so a failed start-up and its retry agree.
  std::uint64_t run_id = 0;
  std::string cluster;          // Empty if the drives have had none, or only in format 1.
  bool is_detached = false;     // An operator has run `tiffin disk detach`.
  bool ran_standalone = false;  // They ran standalone since they were last in a cluster.
};

}  // namespace tiffin::store
