#include "client/gpu_streaming.h"

#include "util/kernels/region_cursor.h"

namespace tiffin::client {
namespace {

using gpu::StagingRing;

static_assert(transport::kMaxMessageBytes <= StagingRing::kBufferBytes);

// The contents of one staging buffer, described for the connection and for the GPU.
struct PayloadPart {
  StagingRing::Buffer buffer;
  transport::Payload payload;
  kernels::CopyPlan plan;
};

// Splits values into parts, only where a transport would begin a new message anyway.
template <class Byte>
class PayloadSplitter {
 public:
  explicit PayloadSplitter(std::span<const transport::ValueBuffer<Byte>> values) : values_(values) {
    skip_ended();
  }

  bool has_more() const { return left_ > 0; }

  PayloadPart next(StagingRing::Buffer buffer) {
    PayloadPart part{std::move(buffer), {}, {}};
    for (std::uint64_t filled = 0; has_more(); skip_ended()) {
      const std::uint64_t bytes = std::min(left_, transport::kMaxMessageBytes);
      if (filled + bytes > StagingRing::kBufferBytes) break;
      const std::span message(part.buffer.data() + filled, bytes);
      part.payload.add(message);
      add_copies(message, part.plan);
      filled += bytes;
      left_ -= bytes;
    }
    return part;
  }

 private:
  void skip_ended() {
    for (; left_ == 0 && !values_.empty(); values_ = values_.subspan(1)) {
      cursor_ = kernels::RegionCursor<Byte>(values_[0].regions);
      left_ = values_[0].length;
    }
  }

  void add_copies(std::span<std::byte> message, kernels::CopyPlan& plan) {
    while (!message.empty()) {
      const BasicRegion<Byte> region = cursor_.next(message.size());
      if constexpr (std::is_const_v<Byte>) {
        plan.gather(message.data(), {&region, 1});
      } else if (region.data != nullptr) {
        plan.scatter(message, {&region, 1});
      }
      message = message.subspan(region.size());
    }
  }

  std::span<const transport::ValueBuffer<Byte>> values_;  // The values after the current one.
  kernels::RegionCursor<Byte> cursor_;
  std::uint64_t left_ = 0;  // The bytes left of the current value.
};

}  // namespace

Status GpuStreamer::receive(transport::Connection& connection,
                            std::span<const transport::ValueBuffer<std::byte>> values) {
  gpu::HostAccess& host = call_.host_access();
  PayloadSplitter splitter(values);
  if (!splitter.has_more()) return {};
  gpu::Transfer transfer(*call_.device(), Direction::kToDevice, host.settings);
  kernels::RunningHash checksum;
  while (splitter.has_more()) {
    Result<StagingRing::Buffer> buffer =
        host.ring->acquire([&] { return connection.check_timeouts(); });
    if (!buffer.ok()) return abort_transfer(connection, buffer.error());
    PayloadPart part = splitter.next(std::move(*buffer));
    TIFFIN_TRY(connection.receive_part(part.payload, checksum));
    if (const Status started = transfer.start(part.plan.copies(), part.buffer); !started.ok())
      return abort_transfer(connection, started.error());
  }
  TIFFIN_TRY(connection.verify_checksum(checksum));
  const Status finished = transfer.finish();
  return finished.ok() ? finished : abort_transfer(connection, finished.error());
}

Status GpuStreamer::send(transport::Connection& connection,
                         std::span<const transport::ValueBuffer<const std::byte>> values) {
  gpu::HostAccess& host = call_.host_access();
  PayloadSplitter splitter(values);
  if (!splitter.has_more()) return {};
  gpu::Transfer transfer(*call_.device(), Direction::kToHost, host.settings);
  kernels::RunningHash checksum;
  std::optional<PayloadPart> unsent;
  const auto send_unsent = [&]() -> Status {
    if (!unsent) return {};
    TIFFIN_TRY(unsent->buffer.wait());
    TIFFIN_TRY(connection.send_part(unsent->payload, checksum));
    unsent.reset();
    return {};
  };
  const auto send_all = [&]() -> Status {
    while (splitter.has_more()) {
      TIFFIN_LET(buffer,
                 host.ring->acquire_next(send_unsent, [&] { return connection.check_timeouts(); }));
      PayloadPart part = splitter.next(std::move(buffer));
      TIFFIN_TRY(transfer.start(part.plan.copies(), part.buffer));
      TIFFIN_TRY(send_unsent());
      unsent.emplace(std::move(part));
    }
    return send_unsent();
  };
  const Status sent = send_all();
  return sent.ok() ? connection.send_checksum(checksum) : abort_transfer(connection, sent.error());
}

// If the connection is not broken, the GPU caused the error. The connection is in the middle of a
// payload, so it must still be closed. Marking it as cancelled keeps the node's health unaffected.
Status GpuStreamer::abort_transfer(transport::Connection& connection, const Error& error) {
  if (connection.is_broken()) return error;
  const std::scoped_lock lock(mutex_);
  if (gpu_status_.ok()) gpu_status_ = error;
  return connection.mark_broken(Deadline::cancelled());
}

Status GpuStreamer::gpu_status() {
  const std::scoped_lock lock(mutex_);
  return gpu_status_;
}

}  // namespace tiffin::client
