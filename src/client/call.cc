#include "client/call.h"

#include "client/dialer.h"

namespace tiffin::client {

Result<Call> Call::begin(const Client& client, const CallOptions& options, std::size_t keys) {
  if (keys > kMaxBatchKeys) {
    return invalid("the batch has {} keys and the limit is {}; split it", keys, kMaxBatchKeys);
  }
  if (options.stop.stop_requested()) return Deadline::cancelled();
  Deadline deadline(options, client.dialer_->options().timeout);
  TIFFIN_LET(connection, client.dialer_->connection(deadline));
  return Call(std::move(connection), {client.space_, client.kind_}, std::move(deadline));
}

Clock::duration Call::allowance(std::uint64_t bytes) {
  return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(
      static_cast<double>(bytes) / static_cast<double>(kSlowestCopyBytesPerSecond)));
}

Status Call::copy(const kernels::CopyPlan& plan) {
  if (plan.is_brief()) {
    plan.run_here();
    return {};
  }
  const Time start = Clock::now();
  const Clock::duration allowance = Call::allowance(plan.bytes());
  const Time limit = deadline_.at() + allowance;
  const bool finished = plan.run(connection_->options().copy_threads, [&] {
    return !deadline_.stop().stop_requested() && Clock::now() < limit;
  });
  deadline_.extend(std::min(Clock::now() - start, allowance));
  if (finished) return {};
  if (deadline_.stop().stop_requested()) return Deadline::cancelled();
  return deadline_.expired("a copy; check that the host is not swapping, or raise the timeout");
}

}  // namespace tiffin::client
