#include "client/remote_writes.h"

#include "client/copier.h"
#include "client/gpu_streaming.h"
#include "client/streams.h"

namespace tiffin::client {
namespace {

using Values = std::span<const std::span<const Source>>;
// Sends the payload of the values from `first` to `end`.
using SendValues = std::function<Status(net::Link&, std::size_t first, std::size_t end)>;

Status fill(Call& call, std::uint64_t reservation, std::span<const std::uint64_t> sizes,
            const SendValues& send_values) {
  Connection& connection = call.connection();
  std::vector<Errand> errands;
  for (std::size_t first = 0; const std::size_t end : cut_for_streams(connection, sizes)) {
    net::Fill request{connection.session(), reservation, static_cast<std::uint32_t>(first), {}};
    Errand& errand = errands.emplace_back(Errand{connection.address()});
    for (std::size_t i = first; i < end; ++i) errand.bytes += request.sizes.emplace_back(sizes[i]);
    errand.exchange = [request, first, end, &send_values](net::Link& link) -> Status {
      TIFFIN_TRY(link.send(request));
      TIFFIN_TRY(send_values(link, first, end));
      const Result<wire::Number> answer = link.await<wire::Number>();
      // A node that replies with an error has not read the payload, so the connection is unusable.
      return answer.ok() ? Status() : link.fail_for_good(answer.error());
    };
    first = end;
  }
  TIFFIN_TRY(run_errands(connection, call.deadline(), errands));
  for (const Errand& errand : errands) TIFFIN_TRY(errand.outcome);
  return {};
}

Status fill_from_gpu(Call& call, std::uint64_t reservation, Values values,
                     std::span<const std::uint64_t> sizes) {
  std::vector<net::ValueBuffer<const std::byte>> on_gpu;
  for (std::size_t i = 0; i < values.size(); ++i) on_gpu.push_back({values[i], sizes[i]});
  GpuStreamer streamer(call);
  Status filled =
      fill(call, reservation, sizes, [&](net::Link& link, std::size_t first, std::size_t end) {
        return streamer.send(link, std::span(on_gpu).subspan(first, end - first));
      });
  TIFFIN_TRY(streamer.gpu_status());
  return filled;
}

// Values whose runs are too short for a socket are first gathered into a staging buffer.
Status fill_from_host(Call& call, std::uint64_t reservation, Values values,
                      std::span<const std::uint64_t> sizes) {
  std::uint64_t staged_bytes = 0;
  for (std::size_t i = 0; i < values.size(); ++i)
    staged_bytes += suits_socket(values[i]) ? 0 : footprint(sizes[i]);
  TIFFIN_LET(staging, make_staging(staged_bytes + 1));
  std::vector<std::byte*> joined(values.size());
  kernels::CopyPlan plan;
  std::byte* next = staging.get();
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (suits_socket(values[i])) continue;
    joined[i] = std::exchange(next, next + footprint(sizes[i]));
    plan.gather(joined[i], values[i]);
  }
  TIFFIN_TRY(copy(call, plan, Direction::kToHost));
  return fill(call, reservation, sizes, [&](net::Link& link, std::size_t first, std::size_t end) {
    net::Payload payload;
    for (std::size_t i = first; i < end; ++i) {
      if (joined[i] != nullptr) {
        payload.add(std::span(joined[i], sizes[i]));
      } else {
        payload.add(values[i], sizes[i]);
      }
    }
    return link.send_payload(payload);
  });
}

}  // namespace

Status fill_remotely(Call& call, std::uint64_t reservation, Values values) {
  std::vector<std::uint64_t> sizes;
  for (const std::span<const Source> value : values) {
    std::uint64_t& size = sizes.emplace_back(0);
    for (const Source& piece : value) size += piece.size();
  }
  return call.device() != nullptr ? fill_from_gpu(call, reservation, values, sizes)
                                  : fill_from_host(call, reservation, values, sizes);
}

}  // namespace tiffin::client
