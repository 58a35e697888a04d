#include "protocol/transport/links.h"

#include <poll.h>

#include <cerrno>

#include "protocol/transport/endpoint.h"
#include "protocol/transport/ucx_handshake.h"

namespace tiffin::net {
namespace {

constexpr std::chrono::seconds kRemembered{3};
// Well below the peer's idle timeout, since a close by the peer could lose a request.
constexpr std::chrono::seconds kSpareLinkLife{30};
constexpr std::size_t kMaxIdleLinks = 16;
constexpr std::chrono::seconds kUcxRetryInterval{60};

// Returns the errno of the connection attempt, or 0.
Result<int> connect(Link& link, const IpAddress& address) {
  if (::connect(link.socket().get(), address.get(), address.length) == 0) return 0;
  if (errno != EINPROGRESS) return errno;
  for (short events = 0; events == 0;) {
    TIFFIN_LET(seen, link.sleep(POLLOUT));
    events = seen;
  }
  int cause = 0;
  socklen_t size = sizeof cause;
  ::getsockopt(link.socket().get(), SOL_SOCKET, SO_ERROR, &cause, &size);
  return cause;
}

bool is_quiet(const Link& link) {
  pollfd socket{link.socket().get(), POLLIN | POLLRDHUP, 0};
  return ::poll(&socket, 1, 0) == 0;
}

}  // namespace

Status Links::with(const std::string& address, const Patience& patience,
                   const std::function<Status(Link&)>& exchange) {
  std::unique_ptr<Link> link = take_idle(address);
  if (!link) {
    TIFFIN_LET(dialled, dial(address, patience, false));
    link = std::move(dialled);
  }
  link->be_patient(patience);
  const Status outcome = exchange(*link);
  if (!link->is_broken()) {
    link->be_patient({});
    note(address, Health::kWell, std::move(link));
  } else if (!outcome.ok() && outcome.error().code != Code::kCancelled) {
    note(address, Health::kSilent);
  }
  return outcome;
}

Result<std::unique_ptr<Link>> Links::dial(const std::string& address, const Patience& patience,
                                          bool for_session) {
  Health health = Health::kSilent;
  const auto attempt = [&]() -> Result<std::unique_ptr<Link>> {
    TIFFIN_LET(endpoint, Endpoint::parse(address));
    TIFFIN_LET(candidates, resolve(endpoint));
    int cause = 0;
    for (const IpAddress& candidate : candidates) {
      TIFFIN_LET(socket, make_socket(candidate));
      tune(socket);
      auto link = std::make_unique<Link>(std::move(socket), address);
      link->be_patient(patience);
      TIFFIN_LET(connected, connect(*link, candidate));
      cause = connected;
      if (cause != 0) continue;
      const Status greeted = open(*link, for_session);
      if (greeted.ok()) return link;
      if (!link->is_broken()) health = Health::kForeign;
      return greeted.error();
    }
    if (cause == ECONNREFUSED) health = Health::kGone;
    errno = cause;
    Error error = errno_error(fmt::format("connect to {}", address));
    error.message += "; check that a node runs there with --listen, and the network";
    return error;
  };
  Result<std::unique_ptr<Link>> link = attempt();
  if (!link.ok() && link.error().code != Code::kCancelled) note(address, health);
  return link;
}

Status Links::open(Link& link, bool for_session) {
  TIFFIN_LET(offers_ucx, greet(link, terms_, for_session));
  if (for_session || !terms_.ucx) return {};
  Status uses_ucx =
      offers_ucx ? try_ucx(link) : invalid("that node does not offer UCX; give it --transport ucx");
  if (link.is_broken()) return uses_ucx;
  if (terms_.ucx_monitor) {
    terms_.ucx_monitor->count(link.peer(), uses_ucx);
  } else if (offers_ucx && !uses_ucx.ok() && fallback_log_throttle_.allow()) {
    log_warning("the connection to {} uses TCP instead of UCX: {}", link.peer(),
                uses_ucx.error().message);
  }
  return {};
}

Status Links::try_ucx(Link& link) {
  std::unique_lock lock(mutex_);
  const Peer& known = peers_[link.peer()];
  const std::string failure = Clock::now() < known.retry_ucx_at ? known.ucx_failure : "";
  lock.unlock();
  if (!failure.empty()) {
    TIFFIN_TRY(link.send(UcxOutcome{failure}));
    return Error{Code::kUnavailable, failure};
  }
  Status requested = request_ucx(link, terms_.ucx);
  if (requested.ok() || link.is_broken()) return requested;
  lock.lock();
  Peer& peer = peers_[link.peer()];
  peer.ucx_failure = requested.error().message;
  peer.retry_ucx_at = Clock::now() + kUcxRetryInterval;
  return requested;
}

Health Links::health(const std::string& address) {
  const std::scoped_lock lock(mutex_);
  const auto peer = peers_.find(address);
  const bool known = peer != peers_.end() && Clock::now() - peer->second.noted < kRemembered;
  return known ? peer->second.health : Health::kWell;
}

std::unique_ptr<Link> Links::take_idle(const std::string& address) {
  while (true) {
    std::unique_lock lock(mutex_);
    std::vector<Idle>& idle = peers_[address].idle;
    if (idle.empty()) return nullptr;
    Idle last = std::move(idle.back());
    idle.pop_back();
    lock.unlock();
    if (Clock::now() - last.since < kSpareLinkLife && is_quiet(*last.link))
      return std::move(last.link);
  }
}

void Links::note(const std::string& address, Health health, std::unique_ptr<Link> to_keep) {
  std::vector<Idle> closing;  // Declared first, so that they close outside the lock.
  const Time now = Clock::now();
  const std::scoped_lock lock(mutex_);
  Peer& peer = peers_[address];
  peer.health = health;
  peer.noted = now;
  // After a network partition, each idle connection would otherwise time out in turn.
  if (health != Health::kWell) closing.swap(peer.idle);
  if (to_keep && peer.idle.size() < kMaxIdleLinks) peer.idle.push_back({std::move(to_keep), now});
  if (now - last_tidied_ < kSpareLinkLife) return;
  last_tidied_ = now;
  for (auto& [name, other] : peers_) {
    for (Idle& idle : other.idle) {
      if (now - idle.since >= kSpareLinkLife) closing.push_back(std::move(idle));
    }
    std::erase_if(other.idle, [](const Idle& idle) { return !idle.link; });
  }
  std::erase_if(peers_, [&](const auto& entry) {
    return now - entry.second.noted > kSpareLinkLife && now >= entry.second.retry_ucx_at;
  });
}

}  // namespace tiffin::net
