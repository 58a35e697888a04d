#include "net/ucx_monitor.h"

#include "base/errors.h"

namespace tiffin::net {

void UcxMonitor::count_fallback(std::string_view peer, std::string_view reason) {
  constexpr std::chrono::seconds kLogInterval{10};
  const std::uint64_t count = ++fallbacks_;
  const Time now = Clock::now();
  const std::scoped_lock lock(mutex_);
  if (!log_ || now < next_line_) return;
  next_line_ = now + kLogInterval;
  log_(
      fmt::format("the link with {} uses TCP instead of UCX ({} so far): {}", peer, count, reason));
}

}  // namespace tiffin::net
