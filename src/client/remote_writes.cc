#include "client/remote_writes.h"

#include "client/copier.h"
#include "client/gpu_streaming.h"
#include "client/transfer_tasks.h"

namespace tiffin::client {
namespace {

using Values = std::span<const std::span<const Source>>;
// Sends the payload of the values from `first` to `end`.
using SendValues =
    std::function<Status(transport::Connection&, std::size_t first, std::size_t end)>;

Status send_writes(Call& call, std::uint64_t reservation, std::span<const std::uint64_t> sizes,
                   const SendValues& send_values) {
  Session& session = call.session();
  std::vector<TransferTask> tasks;
  for (std::size_t first = 0; const std::size_t end : split_across_streams(session, sizes)) {
    transport::Write request{
        session.session_id(), reservation, static_cast<std::uint32_t>(first), {}};
    TransferTask& task = tasks.emplace_back(TransferTask{session.address()});
    for (std::size_t i = first; i < end; ++i) task.bytes += request.sizes.emplace_back(sizes[i]);
    task.exchange = [request, first, end,
                     &send_values](transport::Connection& connection) -> Status {
      TIFFIN_TRY(connection.send(request));
      TIFFIN_TRY(send_values(connection, first, end));
      const Result<wire::NumberReply> reply = connection.receive_reply<wire::NumberReply>();
      // A node that replies with an error has not read the payload, so the connection is unusable.
      return reply.ok() ? Status() : connection.mark_broken(reply.error());
    };
    first = end;
  }
  TIFFIN_TRY(run_transfer_tasks(session, call.deadline(), tasks));
  for (const TransferTask& task : tasks) TIFFIN_TRY(task.outcome);
  return {};
}

Status write_from_gpu(Call& call, std::uint64_t reservation, Values values,
                      std::span<const std::uint64_t> sizes) {
  std::vector<transport::ValueBuffer<const std::byte>> on_gpu;
  for (std::size_t i = 0; i < values.size(); ++i) on_gpu.push_back({values[i], sizes[i]});
  GpuStreamer streamer(call);
  Status filled =
      send_writes(call, reservation, sizes,
                  [&](transport::Connection& connection, std::size_t first, std::size_t end) {
                    return streamer.send(connection, std::span(on_gpu).subspan(first, end - first));
                  });
  TIFFIN_TRY(streamer.gpu_status());
  return filled;
}

// Values whose runs are too short for a socket are first gathered into a staging buffer.
Status write_from_host(Call& call, std::uint64_t reservation, Values values,
                       std::span<const std::uint64_t> sizes) {
  std::uint64_t staged_bytes = 0;
  for (std::size_t i = 0; i < values.size(); ++i)
    staged_bytes += is_socket_friendly(values[i]) ? 0 : footprint(sizes[i]);
  TIFFIN_LET(staging, allocate_staging(staged_bytes + 1));
  std::vector<std::byte*> joined(values.size());
  kernels::CopyPlan plan;
  std::byte* next = staging.get();
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (is_socket_friendly(values[i])) continue;
    joined[i] = std::exchange(next, next + footprint(sizes[i]));
    plan.gather(joined[i], values[i]);
  }
  TIFFIN_TRY(copy(call, plan, Direction::kToHost));
  return send_writes(call, reservation, sizes,
                     [&](transport::Connection& connection, std::size_t first, std::size_t end) {
                       transport::Payload payload;
                       for (std::size_t i = first; i < end; ++i) {
                         if (joined[i] != nullptr) {
                           payload.add(std::span(joined[i], sizes[i]));
                         } else {
                           payload.add(values[i], sizes[i]);
                         }
                       }
                       return connection.send_payload(payload);
                     });
}

}  // namespace

Status write_remotely(Call& call, std::uint64_t reservation, Values values) {
  std::vector<std::uint64_t> sizes;
  for (const std::span<const Source> value : values) sizes.push_back(size_of(value));
  return call.device() != nullptr ? write_from_gpu(call, reservation, values, sizes)
                                  : write_from_host(call, reservation, values, sizes);
}

}  // namespace tiffin::client
