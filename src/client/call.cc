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

// The host waits for the fence, instead of a CUDA stream, so that the wait can be cancelled and
// holds nothing in the store.
Status Call::reach(const Gpu& gpu) {
  device_ = &gpu.device();
  const Time start = Clock::now();
  TIFFIN_LET(host_access, connection_->prepare_for(*device_));
  host_access_ = host_access;
  deadline_.extend(Clock::now() - start);
  while (gpu.fence() != nullptr) {
    TIFFIN_LET(passed, gpu.fence()->has_passed());
    if (passed) break;
    TIFFIN_TRY(deadline_.check("the GPU's earlier work; raise the timeout"));
    // Each query contends with the engine for the driver's lock, so the polling backs off.
    constexpr std::chrono::microseconds kShortestPause{50};
    constexpr std::chrono::milliseconds kLongestPause{1};
    std::this_thread::sleep_for(
        std::clamp<Clock::duration>((Clock::now() - start) / 8, kShortestPause, kLongestPause));
  }
  return {};
}

void Call::time(Operation operation, Code failure, std::uint64_t sampled_from) const {
  const std::chrono::nanoseconds taken = Clock::now() - deadline_.began();
  connection_->count_call(
      {operation, failure, static_cast<std::uint64_t>(taken.count()), sampled_from});
}

}  // namespace tiffin::client
