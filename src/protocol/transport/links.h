// The links that one process has to nodes, and what it has lately seen of those. For any thread.
#pragma once

#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "protocol/transport/handshake.h"
#include "util/log.h"

namespace tiffin::net {

enum class Health : std::uint8_t {
  kWell,     // Or not known.
  kSilent,   // It may be running, and may have what it had.
  kGone,     // Its host refuses connections: it is not running, or a firewall rejects them.
  kForeign,  // It answers, but has another token or no version in common.
};

class Links {
 public:
  explicit Links(Terms terms) : terms_(std::move(terms)) {}

  // Runs `exchange` on a link to HOST:PORT. It must leave nothing half said, or else break the
  // link.
  Status with(const std::string& address, const Patience& patience,
              const std::function<Status(Link&)>& exchange);
  Result<std::unique_ptr<Link>> dial(const std::string& address, const Patience& patience,
                                     bool for_session);

  // A failure is remembered for a few seconds, or until a success.
  Health health(const std::string& address);

 private:
  struct Idle {
    std::unique_ptr<Link> link;
    Time since;
  };
  struct Peer {
    std::vector<Idle> idle;  // Oldest first.
    Health health = Health::kWell;
    Time noted;
    // Why UCX failed. Until `retry_ucx_at`, new links do not wait for it to fail again.
    std::string ucx_failure;
    Time retry_ucx_at;
  };

  Status open(Link& link, bool for_session);
  Status try_ucx(Link& link);
  std::unique_ptr<Link> take_idle(const std::string& address);
  void note(const std::string& address, Health health, std::unique_ptr<Link> to_keep = nullptr);

  Terms terms_;
  LogThrottle fallback_log_throttle_;
  std::mutex mutex_;
  std::map<std::string, Peer> peers_;
  Time last_tidied_ = Clock::now();
};

}  // namespace tiffin::net
