#include "client/copier.h"

namespace tiffin::client {

Copier::Copier(Call& call, Direction direction) : call_(call), direction_(direction) {
  if (call.device() != nullptr)
    transfer_.emplace(*call.device(), direction, call.host_access().settings);
}

template <class F>
Status Copier::with_credit(std::uint64_t bytes, F step) {
  const Time start = Clock::now();
  credit_ += transfer_allowance(bytes);
  Status status = step();
  const Clock::duration used = std::min(Clock::now() - start, credit_);
  credit_ -= used;
  call_.extend(used);
  return status;
}

Status Copier::check_interrupt() const {
  const Deadline& deadline = call_.deadline();
  if (!obeys_deadline_) return {};
  if (deadline.stop().stop_requested()) return Deadline::cancelled();
  if (Clock::now() < deadline.expiry() + credit_) return {};
  return deadline.expired("a copy; check that the host is not swapping, or raise the timeout");
}

Status Copier::start(const kernels::CopyPlan& plan) {
  if (!transfer_ && plan.is_small()) {
    plan.run_on_caller();
    return {};
  }
  const unsigned threads = call_.session().options().copy_threads;
  return with_credit(plan.bytes(), [&]() -> Status {
    if (!transfer_)
      return plan.run(threads, [&] { return check_interrupt().ok(); }) ? Status()
                                                                       : check_interrupt();
    if (plan.copies().empty()) return {};
    if (direction_ == Direction::kWithinDevice) return transfer_->start(plan.copies());
    return transfer_->start_with_arena(plan.copies(), call_.host_access(), threads,
                                       [&] { return check_interrupt(); });
  });
}

Status Copier::start(std::span<const kernels::Rotation> rotations) {
  return transfer_ ? with_credit(0, [&] { return transfer_->start(rotations); }) : Status();
}

Status Copier::finish() {
  return transfer_ ? with_credit(0, [&] { return transfer_->finish(); }) : Status();
}

Status Copier::run_in_parts(std::size_t parts, std::uint64_t bytes,
                            const kernels::PartPlanner& plan_part) {
  const unsigned threads = call_.session().options().copy_threads;
  const auto should_continue = [&] {
    return bytes < kernels::kMinNonTemporalBytes || check_interrupt().ok();
  };
  return with_credit(bytes, [&] {
    return kernels::run_in_parts(parts, bytes, plan_part, threads, should_continue)
               ? Status()
               : check_interrupt();
  });
}

Status Copier::repeat(std::uint64_t bytes, const std::function<bool()>& step) {
  return with_credit(bytes, [&]() -> Status {
    while (step()) TIFFIN_TRY(check_interrupt());
    return {};
  });
}

Status copy(Call& call, const kernels::CopyPlan& plan, Direction direction) {
  Copier copier(call, direction);
  TIFFIN_TRY(copier.start(plan));
  return copier.finish();
}

}  // namespace tiffin::client
