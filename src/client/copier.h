// Runs a call's copy plans one after another. On a GPU they run in the background, so the caller
// can plan the next one, or talk to the node, meanwhile.
#pragma once

#include <optional>

#include "client/call.h"
#include "client/gpu/transfer.h"

namespace tiffin::client {

// The destructor waits for the GPU, so declare a copier after the holds and reservations that keep
// its part of the arena in place.
class Copier {
 public:
  // The caller's buffers are the device's side. A host-to-host copy ignores the direction.
  Copier(Call& call, Direction direction);

  // Neither the deadline nor a cancellation stops what is started after this.
  void ignore_deadline() { obeys_deadline_ = false; }

  // The time that these take is given back to the deadline. A GPU takes rotations only separately,
  // and in place; see gpu::Transfer.
  Status start(const kernels::CopyPlan& plan);
  Status start(std::span<const kernels::Rotation> rotations);
  Status finish();

 private:
  template <class F>
  Status with_credit(std::uint64_t bytes, F step);
  Status keep_going() const;

  Call& call_;
  Direction direction_;
  std::optional<gpu::Transfer> transfer_;
  bool obeys_deadline_ = true;
  Clock::duration credit_{};  // What the bytes so far may still take beyond the deadline.
};

// Starts and finishes one plan.
Status copy(Call& call, const kernels::CopyPlan& plan, Direction direction);

}  // namespace tiffin::client
