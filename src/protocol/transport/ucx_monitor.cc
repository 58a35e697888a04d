#include "protocol/transport/ucx_monitor.h"

#include "util/errors.h"
#include "util/log.h"

namespace tiffin::net {

void UcxMonitor::count(std::string_view peer, const Status& uses_ucx) {
  constexpr std::chrono::seconds kLogInterval{10};
  if (uses_ucx.ok()) {
    ++links_;
    return;
  }
  const std::uint64_t total = ++fallbacks_;
  const Time now = Clock::now();
  const std::scoped_lock lock(mutex_);
  if (now < next_line_) return;
  next_line_ = now + kLogInterval;
  log_warning("the link with {} uses TCP instead of UCX ({} so far): {}", peer, total,
              uses_ucx.error().message);
}

}  // namespace tiffin::net
