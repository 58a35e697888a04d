#include "client/dialer.h"

namespace tiffin::client {
namespace {

Error closed() { return {Code::kUnavailable, "the store is closed; open or connect again"}; }

}  // namespace

// Sessions are opened and destroyed outside the lock, so no call waits for another's deadline.
Result<std::shared_ptr<Connection>> Dialer::connection(const Deadline& deadline) {
  Current& current = current_.get();
  std::shared_ptr<Connection> stale;
  {
    const std::scoped_lock lock(current.mutex);
    if (current.connection && current.connection->usable()) [[likely]]
      return current.connection;
    stale = std::move(current.connection);
  }
  if (stale) log_disconnect(*stale);
  stale.reset();
  if (closed_) return closed();

  TIFFIN_LET(fresh, Connection::open(address_, options_, deadline));
  if (has_logged_disconnect_.exchange(false))
    log_info("reconnected to the node at '{}'", printable(address_));
  const std::scoped_lock lock(current.mutex);
  if (closed_) return closed();
  if (current.connection) return current.connection;
  // An idle client would otherwise keep a dead node's arena in memory, beside the next node's.
  if (fresh->is_local()) {
    TIFFIN_TRY(fresh->watch([dialer = weak_from_this(), ended = std::weak_ptr(fresh)] {
      if (const std::shared_ptr<Dialer> self = dialer.lock()) self->drop(ended);
    }));
  }
  return current.connection = fresh;
}

void Dialer::drop(const std::weak_ptr<Connection>& ended) {
  const std::shared_ptr<Connection> stale = ended.lock();
  Current& current = current_.get();
  std::unique_lock lock(current.mutex);
  if (!stale || current.connection != stale) return;
  current.connection.reset();
  lock.unlock();
  log_disconnect(*stale);
}

void Dialer::log_disconnect(Connection& connection) {
  if (!log_throttle_.allow()) return;
  has_logged_disconnect_ = true;
  log_warning("lost the connection to the node at '{}', and the next call connects again: {}",
              printable(address_), connection.disconnect_reason());
}

void Dialer::close() {
  closed_ = true;
  Current& current = current_.get();
  std::unique_lock lock(current.mutex);
  const std::shared_ptr<Connection> last = std::move(current.connection);
  lock.unlock();
  if (last) last->close();
}

}  // namespace tiffin::client
