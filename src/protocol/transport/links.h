// A thread-safe pool of connections to nodes, which also tracks the recent health of each node.
#pragma once

#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "protocol/transport/handshake.h"
#include "util/log.h"

namespace tiffin::net {

enum class Health : std::uint8_t {
  kWell,     // Also if nothing is known.
  kSilent,   // The node may still be running, with all its values.
  kGone,     // The node is not running, or a firewall rejects connections.
  kForeign,  // The node replies, but has another token or protocol version.
};

class Links {
 public:
  explicit Links(Terms terms) : terms_(std::move(terms)) {}

  // Runs `exchange` on a connection to HOST:PORT. The connection is reused afterwards, so
  // `exchange` must either complete its request and reply, or mark the connection as broken.
  Status with(const std::string& address, const Patience& patience,
              const std::function<Status(Link&)>& exchange);
  Result<std::unique_ptr<Link>> dial(const std::string& address, const Patience& patience,
                                     bool for_session);

  // A failure is reported for a few seconds, or until a request succeeds.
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
    // Why UCX last failed. Until `retry_ucx_at`, new connections use TCP without testing UCX.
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
