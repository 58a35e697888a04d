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

namespace tiffin::node {

class Writes {
 public:
  static constexpr std::size_t kMaxParkedBytes = 64 * kMiB;
  static constexpr std::size_t kMaxParked = 4096;

  // `pool` is null on a lone node.
  Writes(LockedStore& desk, cluster::Pool* pool, Mailbox& mailbox)
      : desk_(desk), pool_(pool), mailbox_(mailbox) {}

  // `body` is the encoded request, which is kept if it has to wait.
  Status serve(RequestId request, const wire::Reserve& reserve, std::string_view body)
      TIFFIN_REQUIRES(store_mutex);
  // Ends a reservation that is filled, and hands its slots to the caller.
  Result<cluster::Put> take(RequestId reservation) TIFFIN_REQUIRES(store_mutex);
  // Null if there is none.
  std::shared_ptr<Reservation> find(RequestId reservation) const TIFFIN_REQUIRES(store_mutex);
  void cancel(RequestId request) TIFFIN_REQUIRES(store_mutex);
  void cancel_parked(SessionId session);
  // What a GPU was filling stays reserved until the process at `socket` has exited.
  void end_session(SessionId session, const Fd& socket) TIFFIN_REQUIRES(store_mutex);
  // Frees that memory. Returns when to call again.
  Time release_after_exits(Time now) TIFFIN_REQUIRES(store_mutex);

  // Call after anything that may have made room. Returns when to call again in any case.
  Time retry_parked(Time now) TIFFIN_REQUIRES(store_mutex);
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

  Status check(const wire::Reserve& reserve) const TIFFIN_REQUIRES(store_mutex);
  Status check_quota(const wire::Reserve& reserve) const TIFFIN_REQUIRES(store_mutex);
  bool try_answer(RequestId request, const wire::Reserve& reserve, Time came)
      TIFFIN_REQUIRES(store_mutex);
  // True if a spill is about to make room for what was not granted.
  bool grant(const wire::Reserve& reserve, wire::Grants& grants, std::vector<store::Slot>& slots)
      TIFFIN_REQUIRES(store_mutex);
  bool has_value(const wire::Reserve& reserve, std::string_view key) TIFFIN_REQUIRES(store_mutex);
  std::uint64_t footprint_of(const wire::Reserve& reserve) TIFFIN_REQUIRES(store_mutex);
  void abort(const std::vector<store::Slot>& slots) TIFFIN_REQUIRES(store_mutex);
  void unpark_if(const std::function<bool(const Parked&)>& condition);

  LockedStore& desk_;
  cluster::Pool* pool_;
  Mailbox& mailbox_;
  std::map<RequestId, std::shared_ptr<Reservation>> reservations_;
  std::list<ExitingClient> exiting_;
  std::list<Parked> parked_;  // Oldest first.
  std::size_t parked_bytes_ = 0;
  Time next_retry_;
};

}  // namespace tiffin::node
