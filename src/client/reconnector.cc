#include "client/reconnector.h"

namespace tiffin::client {
namespace {

Error closed() { return {Code::kUnavailable, "the store is closed; open or connect again"}; }

}  // namespace

// Sessions are opened and destroyed outside the lock, so no call waits for another's deadline.
Result<std::shared_ptr<Session>> Reconnector::session(const Deadline& deadline) {
  Current& current = current_.get();
  std::shared_ptr<Session> stale;
  {
    const std::scoped_lock lock(current.mutex);
    if (current.session && current.session->usable()) [[likely]]
      return current.session;
    stale = std::move(current.session);
  }
  if (stale) log_disconnect(*stale);
  stale.reset();
  if (closed_) return closed();

  TIFFIN_LET(fresh, Session::open(address_, options_, deadline));
  if (has_logged_disconnect_.exchange(false))
    log_info("reconnected to the node at '{}'", printable(address_));
  const std::scoped_lock lock(current.mutex);
  if (closed_) return closed();
  if (current.session) return current.session;
  // An idle client would otherwise keep a dead node's arena in memory, beside the next node's.
  if (fresh->is_local()) {
    TIFFIN_TRY(fresh->watch([reconnector = weak_from_this(), ended = std::weak_ptr(fresh)] {
      if (const std::shared_ptr<Reconnector> self = reconnector.lock()) self->drop(ended);
    }));
  }
  return current.session = fresh;
}

void Reconnector::drop(const std::weak_ptr<Session>& ended) {
  const std::shared_ptr<Session> stale = ended.lock();
  Current& current = current_.get();
  std::unique_lock lock(current.mutex);
  if (!stale || current.session != stale) return;
  current.session.reset();
  lock.unlock();
  log_disconnect(*stale);
}

void Reconnector::log_disconnect(Session& session) {
  if (!log_throttle_.allow()) return;
  has_logged_disconnect_ = true;
  log_warning("lost the connection to the node at '{}', and the next call connects again: {}",
              printable(address_), session.disconnect_reason());
}

void Reconnector::close() {
  closed_ = true;
  Current& current = current_.get();
  std::unique_lock lock(current.mutex);
  const std::shared_ptr<Session> last = std::move(current.session);
  lock.unlock();
  if (last) last->close();
}

}  // namespace tiffin::client
