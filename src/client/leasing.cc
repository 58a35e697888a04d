#include "client/leasing.h"

#include "client/parts.h"

namespace tiffin {
namespace client {

Result<Lease> take_lease(const Call& call, Keys keys, std::chrono::milliseconds ttl) {
  if (ttl.count() <= 0 || ttl > kMaxLeaseTtl) {
    return invalid("a lease of {} ms is out of range; give 1 ms to {} hour", ttl.count(),
                   kMaxLeaseTtl.count());
  }
  Claim claim(call.connection());
  LeaseId id = LeaseId::kNone;
  std::vector<bool> held;
  for (const Keys part : parts_of(keys)) {
    TIFFIN_LET(reply, call.ask(wire::Lease{{call.scope(), {part.begin(), part.end()}},
                                           claim.id(),
                                           static_cast<std::uint64_t>(ttl.count()),
                                           !call.connection().reads_disk_directly()}));
    if (reply.outcomes.size() != part.size()) return Channel::malformed_answer();
    for (const wire::Outcome outcome : reply.outcomes) {
      held.push_back(outcome == wire::Outcome::kYes);
    }
    id = reply.lease;
  }
  claim.keep();
  return Lease(call.shared_connection(), claim.id(), id, std::move(held));
}

void end_lease_for(const Call& call, LeaseId lease, Keys keys) {
  for (const Keys part : parts_of(keys)) {
    call.connection().channel().tell(
        wire::EndLease{{call.scope(), {part.begin(), part.end()}}, lease});
  }
}

void finish_read(const Call& call, LeaseId lease, Keys keys_read, const index::Tally& counts) {
  if (lease == LeaseId::kNone) {
    call.connection().count_reads(counts);
  } else {
    end_lease_for(call, lease, keys_read);
  }
}

}  // namespace client

Lease& Lease::operator=(Lease&& other) noexcept {
  std::swap(connection_, other.connection_);
  std::swap(origin_, other.origin_);
  std::swap(id_, other.id_);
  std::swap(held_, other.held_);
  return *this;
}

Lease::~Lease() {  // NOLINT(bugprone-exception-escape): its Results are checked.
  const std::shared_ptr<client::Connection> connection = connection_.lock();
  if (connection && !connection->stamp().inherited()) {
    connection->channel().tell(wire::Cancel{origin_});
  }
}

Status Lease::release(const CallOptions& call) const {
  const std::shared_ptr<client::Connection> connection = connection_.lock();
  if (!connection || connection->stamp().inherited()) return {};
  client::Channel& channel = connection->channel();
  if (!connection->usable()) {
    channel.tell(wire::Cancel{origin_});
    return {};
  }
  const client::Deadline deadline(call, connection->options().timeout);
  TIFFIN_TRY(channel.ask(channel.new_id(), wire::EndLease{{}, id_}, deadline));
  return {};
}

Result<Lease> Client::lease(Keys keys, std::chrono::milliseconds ttl,
                            const CallOptions& call) const {
  for (const std::string_view key : keys) TIFFIN_TRY(check_key(key));
  TIFFIN_LET(begun, client::Call::begin(*this, call, keys.size()));
  return begun.finish(client::Operation::kLease, client::take_lease(begun, keys, ttl));
}

}  // namespace tiffin
