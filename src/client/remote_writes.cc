#include "client/remote_writes.h"

#include "client/streams.h"

namespace tiffin::client {

Status fill_remotely(Call& call, std::uint64_t reservation,
                     std::span<const std::span<const Source>> values) {
  const auto needs_staging = [&](std::span<const Source> value) {
    return call.device() != nullptr || !suits_socket(value);
  };
  std::vector<std::uint64_t> sizes;
  std::uint64_t staged_bytes = 0;
  for (const std::span<const Source> value : values) {
    std::uint64_t& size = sizes.emplace_back(0);
    for (const Source& piece : value) size += piece.size();
    if (needs_staging(value)) staged_bytes += footprint(size);
  }
  TIFFIN_LET(staging, make_staging(staged_bytes + 1, call.device()));

  Connection& connection = call.connection();
  const std::vector<std::size_t> ends = cut_for_streams(connection, sizes);
  std::vector<net::Payload> payloads(ends.size());
  std::vector<Errand> errands;
  kernels::CopyPlan plan;
  std::byte* next = staging.get();
  for (std::size_t at = 0; const std::size_t end : ends) {
    net::Fill request{connection.session(), reservation, static_cast<std::uint32_t>(at), {}};
    net::Payload& payload = payloads[errands.size()];
    for (; at < end; ++at) {
      request.sizes.push_back(sizes[at]);
      if (needs_staging(values[at])) {
        plan.gather(next, values[at]);
        payload.add(std::span(std::exchange(next, next + footprint(sizes[at])), sizes[at]));
      } else {
        payload.add(values[at], sizes[at]);
      }
    }
    const auto exchange = [request, &payload](net::Link& link) -> Status {
      TIFFIN_TRY(link.send(request));
      TIFFIN_TRY(link.send_payload(payload));
      const Result<wire::Number> answer = link.await<wire::Number>();
      // A node that refuses has not read the payload.
      return answer.ok() ? Status() : link.fail_for_good(answer.error());
    };
    errands.push_back(
        {.address = connection.address(), .bytes = payload.bytes(), .exchange = exchange});
  }
  if (plan.bytes() > 0) TIFFIN_TRY(call.copy(plan));
  TIFFIN_TRY(run_errands(connection, call.deadline(), errands));
  for (const Errand& errand : errands) TIFFIN_TRY(errand.outcome);
  return {};
}

}  // namespace tiffin::client
