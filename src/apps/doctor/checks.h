// Declares the individual checks of `tiffin doctor`.
#pragma once

#include <optional>

#include "apps/doctor/doctor.h"
#include "util/errors.h"

namespace tiffin::doctor {

// The node that serves the socket now. Its memory counts as available, since a restart frees it.
struct RunningNode {
  std::uint64_t pid = 0;
  std::uint64_t memory_bytes = 0;
};

struct CheckContext {
  const NodeOptions& options;
  std::optional<RunningNode> running_node;
};

// Most error messages end with a remedy after a semicolon. `remedy` is for those that do not.
Finding make_finding(std::string check, Level level, const Error& error,
                     std::string remedy = "check the flags and the host's limits");

Finding check_memory(const CheckContext& context);
Finding check_huge_pages();
Finding check_numa(const CheckContext& context);
Finding check_io_uring(const NodeOptions& options);
Finding check_object_store(const ObjectStoreOptions& options);
void check_disks(const CheckContext& context, Findings& findings);

}  // namespace tiffin::doctor
