#include "client/streams.h"

#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <numeric>

#include "util/thread.h"
#include "util/workers.h"

namespace tiffin::client {

Status run_errands(Connection& connection, Deadline& deadline, std::span<Errand> errands) {
  const std::thread::id caller = std::this_thread::get_id();
  std::atomic<bool> cancelled = false;
  const auto given_up = [&] {
    const bool is_caller = std::this_thread::get_id() == caller;
    if (connection.is_closed() ||
        (is_caller ? deadline.is_cancelled() : deadline.stop().stop_requested())) {
      cancelled = true;
    }
    return cancelled.load();
  };
  const Time start = Clock::now();
  in_parallel(
      errands.size(),
      [&](std::size_t number) {
        Errand& errand = errands[number];
        errand.outcome = connection.links().with(
            errand.address, {deadline.at(), errand.silence, given_up}, errand.exchange);
      },
      given_up);
  if (cancelled) return Deadline::cancelled();
  std::uint64_t moved = 0;
  for (const Errand& errand : errands) moved += errand.outcome.ok() ? errand.bytes : 0;
  deadline.extend(std::min(Clock::now() - start, allowance_for(moved)));
  return {};
}

std::vector<std::size_t> cut_for_streams(const Connection& connection,
                                         std::span<const std::uint64_t> sizes) {
  constexpr std::uint64_t kLeastBytesPerStream = kMiB;
  constexpr unsigned kMostByDefault = 4;
  const unsigned chosen = connection.options().streams;
  const std::uint64_t total = std::reduce(sizes.begin(), sizes.end());
  // Each stream also keeps a core busy in the kernel.
  const std::uint64_t streams =
      chosen != 0 ? chosen : std::clamp(usable_cores() / 2, 1U, kMostByDefault);
  const std::uint64_t share = std::max(divide_up(total, streams), kLeastBytesPerStream);
  std::vector<std::size_t> ends;
  for (std::size_t i = 0, first = 0, bytes = 0; i < sizes.size(); ++i) {
    bytes += sizes[i];
    if (bytes < share && i + 1 - first < wire::kMaxListItems && i + 1 < sizes.size()) continue;
    ends.push_back(first = i + 1);
    bytes = 0;
  }
  return ends;
}

Result<std::shared_ptr<std::byte>> make_staging(std::uint64_t bytes) {
  // Huge pages avoid most of a large buffer's page faults.
  const std::uint64_t unit = bytes >= 2 * kHugePageBytes ? kHugePageBytes : kGranuleBytes;
  const std::uint64_t size = round_up(bytes, unit);
  auto* const memory = static_cast<std::byte*>(std::aligned_alloc(unit, size));
  if (memory == nullptr) {
    return fail(Code::kUnavailable, "cannot allocate {} for a transfer; ask for less at once",
                format_size(bytes));
  }
  if (unit == kHugePageBytes) ::madvise(memory, size, MADV_HUGEPAGE);
  return std::shared_ptr<std::byte>(memory, [](std::byte* unused) { std::free(unused); });
}

}  // namespace tiffin::client
