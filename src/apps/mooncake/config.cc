#include "apps/mooncake/config.h"

#include <algorithm>

#include "apps/mooncake/log.h"
#include "util/errors.h"

namespace tiffin::mooncake {

Result<PutOptions> Config::to_options(std::size_t key_count, const SoftPinLimits& limits) const {
  if (replica_num == 0) return invalid("replica_num is 0; give 1 or more");
  if (group_ids && group_ids->size() != key_count) {
    return invalid("there are {} keys and {} group_ids; give one for each key", key_count,
                   group_ids->size());
  }
  const bool is_soft = soft_pin_action == SoftPinAction::kEnable;
  if (soft_pin_ttl_ms && (!is_soft || std::cmp_greater(*soft_pin_ttl_ms, limits.max_ttl.count()))) {
    return invalid("soft_pin_ttl_ms needs SoftPinAction.ENABLE, and at most {} ms",
                   limits.max_ttl.count());
  }
  if (group_ids && !std::ranges::all_of(*group_ids, &std::string::empty))
    log_once("group_ids is not honoured: each key is leased and evicted by itself");
  if (nof_replica_num > 0 || dfs_replica_num > 0) {
    return invalid(
        "no copies are made on NVMe-oF or a shared file system; set nof_replica_num and "
        "dfs_replica_num to 0, and use replica_num and enable_ssd_offload");
  }

  PutOptions options{
      .soft_pin_ttl =
          soft_pin_ttl_ms ? std::chrono::milliseconds(*soft_pin_ttl_ms) : limits.default_ttl,
      .wait_for_room = false,
      .replicas = static_cast<unsigned>(std::min<std::uint64_t>(replica_num, kMaxReplicas))};
  if (is_soft && options.soft_pin_ttl.count() > 0) options.pin = Pin::kSoft;
  if (with_hard_pin) options.pin = Pin::kHard;
  return options;
}

}  // namespace tiffin::mooncake
