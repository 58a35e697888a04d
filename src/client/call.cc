#include "client/call.h"

#include "client/reconnector.h"
#include "protocol/wire/block_messages.h"
#include "util/blocking.h"

namespace tiffin::client {

Result<Call> Call::begin(const Client& client, const CallOptions& options, std::size_t keys) {
  if (keys > kMaxBatchKeys) {
    return invalid("the batch has {} keys and the limit is {}; split it", keys, kMaxBatchKeys);
  }
  if (options.stop.stop_requested()) return Deadline::cancelled();
  Deadline deadline(options, client.reconnector_->options().timeout);
  TIFFIN_LET(session, client.reconnector_->session(deadline));
  Call call(std::move(session), {client.namespace_name_, client.kind_}, std::move(deadline));
  constexpr std::size_t kMaxFastKeys = 16;
  call.is_fast_ = keys <= kMaxFastKeys && call.session_->is_local() && !options.gpu;
  if (call.scope_.kind == KeyKind::kBlock && call.session_->is_local() &&
      call.session_->table().header().may_have_invalid_blocks.get() != 0) [[unlikely]] {
    TIFFIN_TRY(call.send_request(wire::CheckNamespace{call.scope_.namespace_name}));
  }
  if (options.gpu) [[unlikely]]
    TIFFIN_TRY(call.prepare_gpu(*options.gpu));
  return call;
}

Call Call::resume(std::shared_ptr<Session> session, const CallOptions& options) {
  Deadline deadline(options, session->options().timeout);
  return {std::move(session), {}, std::move(deadline)};
}

// The host waits for the fence, instead of a CUDA stream, so that the wait can be cancelled and
// holds nothing in the store.
Status Call::prepare_gpu(const Gpu& gpu) {
  device_ = &gpu.device();
  const Time start = Clock::now();
  TIFFIN_LET(host_access, session_->prepare_for(*device_));
  host_access_ = host_access;
  deadline_.extend(Clock::now() - start);
  while (gpu.fence() != nullptr) {
    TIFFIN_LET(passed, gpu.fence()->has_passed());
    if (passed) break;
    TIFFIN_TRY(deadline_.check("the GPU's earlier work; raise the timeout"));
    // On an idle stream the fence passes sooner than the shortest sleep would end. After that the
    // polling backs off, because each query contends with the engine for the driver's lock.
    constexpr std::chrono::microseconds kMinPause{50};
    constexpr std::chrono::milliseconds kMaxPause{1};
    if (const Clock::duration waited = Clock::now() - start; waited < kMinPause) {
      yield();
    } else {
      sleep_for(std::clamp<Clock::duration>(waited / 8, kMinPause, kMaxPause));
    }
  }
  return {};
}

void Call::record_duration(Operation operation, Code failure, std::uint64_t sampled_from) const {
  const std::chrono::nanoseconds taken = Clock::now() - deadline_.started();
  session_->count_call(
      {operation, failure, static_cast<std::uint64_t>(taken.count()), sampled_from});
}

}  // namespace tiffin::client
