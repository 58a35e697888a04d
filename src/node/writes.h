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

#include "node/mailbox.h"
#include "node/waits.h"
#include "store/store.h"
#include "wire/messages.h"

namespace tiffin::node {

store::PinRequest pin_request(const wire::PinSetting& setting);

class Writes {
 public:
  static constexpr std::size_t kMaxParkedBytes = 64 * kMiB;
  static constexpr std::size_t kMaxParked = 4096;

  Writes(store::Store& store, Waits& waits, Mailbox& mailbox)
      : store_(store), waits_(waits), mailbox_(mailbox) {}

  // `body` is the encoded request, which is kept if it has to wait.
  Status reserve(RequestId request, const wire::Reserve& reserve, std::string_view body);
  Status commit(RequestId request, const wire::Commit& commit);
  void cancel(RequestId request);
  void cancel_parked(SessionId session);
  void end_session(SessionId session);

  // Call after anything that may have made room. Returns when to call again in any case.
  Time retry_parked(Time now);
  std::size_t parked_count() const { return parked_.size(); }

 private:
  struct Reservation {
    std::vector<store::Slot> slots;
    wire::PinSetting pin;
    bool overwrite;
    bool atomic;
    bool named;
  };
  struct Parked {
    RequestId request;
    wire::Reserve reserve;  // Points into `body`.
    std::string body;
  };

  Status check(const wire::Reserve& reserve) const;
  bool try_answer(RequestId request, const wire::Reserve& reserve);
  void grant(const wire::Reserve& reserve, wire::Grants& grants, std::vector<store::Slot>& slots);
  bool group_may_fit(const wire::Reserve& reserve);
  void abort(const std::vector<store::Slot>& slots);
  void unpark_if(const std::function<bool(const Parked&)>& condition);

  store::Store& store_;
  Waits& waits_;
  Mailbox& mailbox_;
  std::map<RequestId, Reservation> reservations_;
  std::list<Parked> parked_;  // Oldest first.
  std::size_t parked_bytes_ = 0;
  Time next_retry_;
};

}  // namespace tiffin::node
