// Reservations, and the puts that wait for room.
//
// A request gets what fits now, and the client asks again for the rest after its commit. So a
// request never waits for memory that it holds itself. The node keeps no deadline for either: only
// the client knows when it has stopped copying.
#pragma once

#include <list>
#include <map>
#include <string>
#include <vector>

#include "protocol/wire/messages.h"
#include "server/cluster/pool.h"
#include "server/node/mailbox.h"
#include "server/node/peer_exit.h"
#include "server/node/reservation.h"
#include "server/node/waits.h"
#include "storage/store/store.h"

namespace tiffin::node {

class Writes {
 public:
  static constexpr std::size_t kMaxParkedBytes = 64 * kMiB;
  static constexpr std::size_t kMaxParked = 4096;

  // `pool` is null on a lone node.
  Writes(cluster::Desk& desk, cluster::Pool* pool, Waits& waits, Mailbox& mailbox)
      : desk_(desk), store_(desk.store()), pool_(pool), waits_(waits), mailbox_(mailbox) {}

  // `body` is the encoded request, which is kept if it has to wait.
  Status reserve(RequestId request, const wire::Reserve& reserve, std::string_view body);
  Status commit(RequestId request, const wire::Commit& commit);
  // Ends a reservation that is filled, and hands its slots to the caller.
  Result<cluster::Put> take(RequestId reservation);
  // Null if there is none.
  std::shared_ptr<Reservation> find(RequestId reservation) const;
  void cancel(RequestId request);
  void cancel_parked(SessionId session);
  // What a GPU was filling stays reserved until the process at `socket` has exited.
  void end_session(SessionId session, const Fd& socket);
  // Frees that memory. Returns when to call again.
  Time release_after_exits(Time now);

  // Call after anything that may have made room. Returns when to call again in any case.
  Time retry_parked(Time now);
  std::size_t parked_count() const { return parked_.size(); }

 private:
  struct Parked {
    RequestId request;
    wire::Reserve reserve;  // Points into `body`.
    std::string body;
    Time came;
  };

  struct ExitingClient {
    PeerExit exit;
    std::vector<std::shared_ptr<Reservation>> reservations;
  };

  Status check(const wire::Reserve& reserve) const;
  Status check_quota(const wire::Reserve& reserve) const;
  bool try_answer(RequestId request, const wire::Reserve& reserve, Time came);
  // True if a spill is about to make room for what was not granted.
  bool grant(const wire::Reserve& reserve, wire::Grants& grants, std::vector<store::Slot>& slots);
  bool has_value(const wire::Reserve& reserve, std::string_view key);
  std::uint64_t footprint_of(const wire::Reserve& reserve);
  void abort(const std::vector<store::Slot>& slots);
  void unpark_if(const std::function<bool(const Parked&)>& condition);

  cluster::Desk& desk_;
  store::Store& store_;
  cluster::Pool* pool_;
  Waits& waits_;
  Mailbox& mailbox_;
  std::map<RequestId, std::shared_ptr<Reservation>> reservations_;
  std::list<ExitingClient> exiting_;
  std::list<Parked> parked_;  // Oldest first.
  std::size_t parked_bytes_ = 0;
  Time next_retry_;
};

}  // namespace tiffin::node
