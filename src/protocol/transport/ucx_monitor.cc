#include "protocol/transport/ucx_monitor.h"

namespace tiffin::transport {

void UcxMonitor::count(std::string_view peer, const Status& uses_ucx) {
  if (uses_ucx.ok()) {
    ++connections_;
    return;
  }
  const std::uint64_t total = ++fallbacks_;
  if (!log_throttle_.allow()) return;
  log_warning("the connection with {} uses TCP instead of UCX ({} so far): {}", peer, total,
              uses_ucx.error().message);
}

}  // namespace tiffin::transport
