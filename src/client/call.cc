#include "client/call.h"

#include <thread>

#include "client/dialer.h"

namespace tiffin::client {

Result<Call> Call::begin(const Client& client, const CallOptions& options, std::size_t keys) {
  if (keys > kMaxBatchKeys) {
    return invalid("the batch has {} keys and the limit is {}; split it", keys, kMaxBatchKeys);
  }
  if (options.stop.stop_requested()) return Deadline::cancelled();
  Deadline deadline(options, client.dialer_->options().timeout);
  TIFFIN_LET(connection, client.dialer_->connection(deadline));
  Call call(std::move(connection), {client.space_, client.kind_}, std::move(deadline));
  constexpr std::size_t kMaxBriefKeys = 16;
  call.is_brief_ = keys <= kMaxBriefKeys && call.connection_->is_local() && !options.gpu;
  if (options.gpu) [[unlikely]]
    TIFFIN_TRY(call.reach(*options.gpu));
  return call;
}

Call Call::resume(std::shared_ptr<Connection> connection, const CallOptions& options) {
  Deadline deadline(options, connection->options().timeout);
  return {std::move(connection), {}, std::move(deadline)};
}

// The wait is here and not in a stream, so that it can be given up, and holds nothing in the store.
Status Call::reach(const Gpu& gpu) {
  device_ = &gpu.device();
  const Time start = Clock::now();
  if (connection_->is_local())
    TIFFIN_TRY(connection_->gpu_link().pin(*device_, connection_->arena()));
  deadline_.extend(Clock::now() - start);
  while (gpu.fence() != nullptr) {
    TIFFIN_LET(passed, gpu.fence()->has_passed());
    if (passed) break;
    TIFFIN_TRY(deadline_.check("the GPU's earlier work; raise the timeout"));
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
  return {};
}

void Call::time(Operation operation, Code failure, std::uint64_t sampled_from) const {
  const std::chrono::nanoseconds taken = Clock::now() - deadline_.began();
  connection_->count_call(
      {operation, failure, static_cast<std::uint64_t>(taken.count()), sampled_from});
}

Status Call::copy(const kernels::CopyPlan& plan) {
  if (device_ == nullptr && plan.is_brief()) {
    plan.run_here();
    return {};
  }
  is_brief_ = false;
  const Time start = Clock::now();
  const Clock::duration allowance = allowance_for(plan.bytes());
  if (device_ != nullptr) {
    if (deadline_.stop().stop_requested()) return Deadline::cancelled();
    TIFFIN_TRY(device_->run(plan));
    deadline_.extend(std::min(Clock::now() - start, allowance));
    return {};
  }
  const Time limit = deadline_.at() + allowance;
  const bool finished = plan.run(connection_->options().copy_threads, [&] {
    return !deadline_.stop().stop_requested() && Clock::now() < limit;
  });
  deadline_.extend(std::min(Clock::now() - start, allowance));
  if (finished) return {};
  if (deadline_.stop().stop_requested()) return Deadline::cancelled();
  return deadline_.expired("a copy; check that the host is not swapping, or raise the timeout");
}

Status Call::copy_regardless(const kernels::CopyPlan& plan) const {
  if (device_ != nullptr) return device_->run(plan);
  plan.run(connection_->options().copy_threads, [] { return true; });
  return {};
}

}  // namespace tiffin::client
