#include "client/leases.h"

#include "client/split_for_frames.h"

namespace tiffin {
namespace client {

Status check_lease_ttl(std::chrono::milliseconds ttl) {
  if (ttl.count() > 0 && ttl <= kMaxLeaseTtl) return {};
  return invalid("a lease of {} ms is out of range; give 1 ms to {} hour", ttl.count(),
                 kMaxLeaseTtl.count());
}

Result<Lease> acquire_lease(const Call& call, Keys keys, std::chrono::milliseconds ttl) {
  TIFFIN_TRY(check_lease_ttl(ttl));
  CancelGuard cancel_guard(call.session());
  LeaseId id = LeaseId::kNone;
  std::vector<bool> held;
  for (const Keys part : split_for_frames(keys)) {
    TIFFIN_LET(reply, call.send_request(wire::Lease{{call.scope(), {part.begin(), part.end()}},
                                                    cancel_guard.id(),
                                                    static_cast<std::uint64_t>(ttl.count()),
                                                    !call.session().reads_disk_directly()}));
    if (reply.outcomes.size() != part.size()) return Channel::malformed_reply();
    for (const wire::Outcome outcome : reply.outcomes) {
      held.push_back(outcome == wire::Outcome::kYes);
    }
    id = reply.lease;
  }
  cancel_guard.dismiss();
  return Lease(call.shared_session(), cancel_guard.id(), id, std::move(held));
}

void end_lease_for(const Call& call, LeaseId lease, Keys keys) {
  for (const Keys part : split_for_frames(keys)) {
    call.session().channel().send(
        wire::EndLease{{call.scope(), {part.begin(), part.end()}}, lease});
  }
}

void finish_read(const Call& call, LeaseId lease, Keys keys_read, const shm::ReadCounters& counts) {
  if (lease == LeaseId::kNone) {
    call.count_reads(counts);
  } else {
    end_lease_for(call, lease, keys_read);
  }
}

}  // namespace client

Lease& Lease::operator=(Lease&& other) noexcept {
  std::swap(session_, other.session_);
  std::swap(origin_, other.origin_);
  std::swap(id_, other.id_);
  std::swap(held_, other.held_);
  return *this;
}

Lease::~Lease() {  // NOLINT(bugprone-exception-escape): its Results are checked.
  const std::shared_ptr<client::Session> session = session_.lock();
  if (session && !session->stamp().is_inherited()) {
    session->channel().send(wire::Cancel{origin_});
  }
}

Status Lease::release(const CallOptions& call) const {
  const std::shared_ptr<client::Session> session = session_.lock();
  if (!session || session->stamp().is_inherited()) return {};
  client::Channel& channel = session->channel();
  if (!session->usable()) {
    channel.send(wire::Cancel{origin_});
    return {};
  }
  const client::Deadline deadline(call, session->options().timeout);
  TIFFIN_TRY(channel.send_request(channel.new_id(), wire::EndLease{{}, id_}, deadline));
  return {};
}

Result<Lease> Client::lease(Keys keys, std::chrono::milliseconds ttl,
                            const CallOptions& call) const {
  for (const std::string_view key : keys) TIFFIN_TRY(check_key(key));
  TIFFIN_LET(active_call, client::Call::begin(*this, call, keys.size()));
  return active_call.finish(client::Operation::kLease,
                            client::acquire_lease(active_call, keys, ttl));
}

}  // namespace tiffin
