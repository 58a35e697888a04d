// Tracks open reservations, and the puts that wait while space is made or until memory is free.
//
// A request is granted what fits now, and the client requests the rest after its commit, so a
// request never waits for memory that it holds itself. Neither has a deadline on the node, because
// the node cannot detect when a client has stopped copying.
#pragma once

#include <list>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "protocol/wire/messages.h"
#include "server/cluster/cluster_member.h"
#include "server/node/peer_exit.h"
#include "server/node/reservation.h"
#include "server/node/reserve_attempt.h"
#include "server/node/responder.h"

namespace tiffin::node {

class PendingWrites {
 public:
  static constexpr std::size_t kMaxBlockedBytes = 64 * kMiB;
  static constexpr std::size_t kMaxBlocked = 4096;

  // `cluster_member` is null on a standalone node.
  PendingWrites(LockedStore& locked_store, cluster::ClusterMember* cluster_member,
                Responder& responder)
      : locked_store_(locked_store), cluster_member_(cluster_member), responder_(responder) {}

  // `body` is the encoded request, which is copied if the put must wait.
  Status serve(RequestId request, const wire::Reserve& reserve, std::string_view body)
      TIFFIN_REQUIRES(store_mutex);
  // Ends a filled reservation, and passes the ownership of its slots to the caller.
  Result<cluster::PendingPut> take_filled(RequestId reservation) TIFFIN_REQUIRES(store_mutex);
  std::shared_ptr<Reservation> find(RequestId reservation) const TIFFIN_REQUIRES(store_mutex);
  void cancel(RequestId request) TIFFIN_REQUIRES(store_mutex);
  void cancel_blocked(SessionId session) TIFFIN_REQUIRES(store_mutex);
  // Memory that a GPU was filling stays reserved until the process at `socket` has exited.
  void end_session(SessionId session, const Fd& socket) TIFFIN_REQUIRES(store_mutex);
  // Frees the memory of clients that have exited since. Returns when to call again.
  Time release_after_exits(Time now) TIFFIN_REQUIRES(store_mutex);

  // Does a bounded part of the work for the waiting puts. Call it in each turn, since anything may
  // have freed memory. Returns the latest time for the next call.
  Time retry_blocked(Time now) TIFFIN_REQUIRES(store_mutex);
  std::size_t blocked_count() const { return blocked_.size() + active_.size(); }

 private:
  struct WaitingPut {
    RequestId request;
    wire::Reserve reserve;  // Points into `body`.
    std::string body;
    Time arrived_at;
    std::unique_ptr<ReserveAttempt> attempt;  // Null unless one is under way.
    bool has_blocked = false;
  };
  using WaitingPuts = std::list<WaitingPut>;

  struct ExitingClient {
    PeerExit exit;
    std::vector<std::shared_ptr<Reservation>> reservations;
  };

  Status check(const wire::Reserve& reserve) const TIFFIN_REQUIRES(store_mutex);
  Status check_quota(const wire::Reserve& reserve) const TIFFIN_REQUIRES(store_mutex);
  void advance(WaitingPuts::iterator put, store::WorkBudget& budget) TIFFIN_REQUIRES(store_mutex);
  // Responds with the result of an attempt that has ended. Returns false if the put must block.
  bool try_respond(RequestId request, const wire::Reserve& reserve, ReserveAttempt& attempt,
                   Time arrived_at) TIFFIN_REQUIRES(store_mutex);
  bool should_block(const wire::Reserve& reserve, ReserveAttempt& attempt, Time arrived_at)
      TIFFIN_REQUIRES(store_mutex);
  void block(WaitingPuts::iterator put) TIFFIN_REQUIRES(store_mutex);
  void remove_waiting_if(const std::function<bool(const WaitingPut&)>& condition)
      TIFFIN_REQUIRES(store_mutex);

  LockedStore& locked_store_;
  cluster::ClusterMember* cluster_member_;
  Responder& responder_;
  std::map<RequestId, std::shared_ptr<Reservation>> reservations_;
  std::list<ExitingClient> exiting_;
  WaitingPuts active_;   // Their attempts are under way or due.
  WaitingPuts blocked_;  // Their last attempts found no space.
  std::size_t waiting_bytes_ = 0;
  Clock::duration retry_time_{};  // Spent on blocked puts since `active_` was last empty.
  Time next_retry_;
};

}  // namespace tiffin::node
