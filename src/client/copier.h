// Copier runs a call's copy plans in order. On a GPU they run in the background, so the caller can
// meanwhile build the next plan or send requests to the node.
#pragma once

#include <optional>

#include "client/call.h"
#include "client/gpu/transfer.h"

namespace tiffin::client {

// The destructor waits for the GPU, so declare a copier after the references and reservations that
// keep its part of the arena in place.
class Copier {
 public:
  // "Device" in `direction` means the caller's buffers. A host-to-host copy ignores the direction.
  Copier(Call& call, Direction direction);

  // Neither the deadline nor a cancellation stops the copies that are started afterwards.
  void ignore_deadline() { obeys_deadline_ = false; }

  // Time spent in these calls extends the deadline. On a GPU, rotations must be started separately
  // and are done in place; see gpu::Transfer.
  Status start(const kernels::CopyPlan& plan);
  Status start(std::span<const kernels::Rotation> rotations);
  Status finish();
  // Whether finish() is known not to wait. It makes no call to the GPU.
  bool has_finished() const { return !transfer_ || transfer_->has_finished(); }
  // For a call without a GPU: runs kernels::run_in_parts().
  Status run_in_parts(std::size_t parts, std::uint64_t bytes,
                      const kernels::PartPlanner& plan_part);
  // Calls `step`, which copies a little on the host, until it returns false. Its time extends the
  // deadline like that of a plan of `bytes`.
  Status repeat(std::uint64_t bytes, const std::function<bool()>& step);

 private:
  template <class F>
  Status with_credit(std::uint64_t bytes, F step);
  Status check_interrupt() const;

  Call& call_;
  Direction direction_;
  std::optional<gpu::Transfer> transfer_;
  bool obeys_deadline_ = true;
  Clock::duration credit_{};  // How long the bytes started so far may take beyond the deadline.
};

Status copy(Call& call, const kernels::CopyPlan& plan, Direction direction);

}  // namespace tiffin::client
